//! The user's own files: texts in, results out.

use anyhow::{Context, Result, anyhow, ensure};
use atomic_write_file::AtomicWriteFile;
use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

/// A file's exact text.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || {
        String::from_utf8(fs::read(path)?).map_err(|error| {
            let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            anyhow!("line {} is not valid UTF-8", 1 + before.iter().filter(|&&byte| byte == b'\n').count())
        })
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Whether two paths lead to one regular file.
pub(crate) fn is_same_file(a: &Path, b: &Path) -> bool {
    a.is_file() && a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}

/// Fails if a command would write over a file that it reads, or write one twice.
pub(crate) fn refuse_overwriting(matches: &clap::ArgMatches) -> Result<()> {
    const INPUTS: [(&str, &str); 4] =
        [("model", "model"), ("file", "text"), ("imatrix", "importance matrix"), ("lora", "adapter")];
    let Some((command, matches)) = matches.subcommand() else { return Ok(()) };
    let path = |id| matches.try_get_one::<PathBuf>(id).ok().flatten();
    for (written, (read, what)) in ["output", "profile"].into_iter().flat_map(|own| INPUTS.map(|input| (own, input))) {
        // Training may go on from the adapter that it replaces.
        let is_meant = (command, written, read) == ("finetune", "output", "lora");
        if let Some((output, input)) = path(written).zip(path(read)).filter(|_| !is_meant) {
            ensure!(!is_same_file(input, output), "{} is the {what} itself; name another file", output.display());
        }
    }
    if let Some((output, trace)) = path("output").zip(path("profile")) {
        let is_same = std::path::absolute(output)? == std::path::absolute(trace)? || is_same_file(output, trace);
        ensure!(!is_same, "{} is the output itself; name another file for the trace", trace.display());
    }
    Ok(())
}

/// A file that will appear whole or not at all.
pub(crate) struct Output {
    path: PathBuf,
    /// Whether it is a device or a pipe, which must be written to and not replaced.
    in_place: bool,
}

impl Output {
    /// Checks that the file can be made, before the work that fills it.
    pub(crate) fn new(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), "cannot write {}: it is a folder", path.display());
        let in_place = path.exists() && !path.is_file();
        let output = Self { path: if path.is_file() { path.canonicalize()? } else { path.to_owned() }, in_place };
        if !in_place {
            AtomicWriteFile::open(&output.path).with_context(|| output.failure())?;
        }
        Ok(output)
    }

    pub(crate) fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.stream(|out| Ok(fill(out)?))
    }

    /// Like [`write`](Self::write), for contents that are computed on the way, which can fail for other reasons.
    pub(crate) fn stream(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let fill = |file: &File| -> Result<()> {
            let mut writer = BufWriter::new(file);
            fill(&mut writer)?;
            Ok(writer.flush()?)
        };
        let write = || {
            if self.in_place {
                return fill(&File::create(&self.path)?);
            }
            let draft = AtomicWriteFile::open(&self.path)?;
            fill(draft.as_file())?;
            Ok(draft.commit()?)
        };
        write().map_err(|error| if error.is::<io::Error>() { error.context(self.failure()) } else { error })
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}
