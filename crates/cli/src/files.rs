//! The user's own files: texts in, results out.

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};

/// A file's exact text.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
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
        let fill = |file: &File| {
            let mut writer = BufWriter::new(file);
            fill(&mut writer).and_then(|()| writer.flush())
        };
        let written = if self.in_place {
            File::create(&self.path).and_then(|file| fill(&file))
        } else {
            AtomicWriteFile::open(&self.path).and_then(|draft| fill(draft.as_file()).and_then(|()| draft.commit()))
        };
        written.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}
