//! The user's own files: texts in, results out.

use anyhow::{Context, Result, ensure};
use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::OnceLock,
};
use tensorite_files::{decode_text, is_same_file};
use tensorite_text::ChatTemplate;
use tensorite_tuning::{Data, Format};

/// What stands for standard input in place of a text's file.
pub(crate) const STANDARD_INPUT: &str = "-";

/// The most bytes in a text that is not a prompt. Texts are held in memory.
const LONGEST_TEXT: u64 = 4 << 30;

/// What this run of the program will write. Some inputs, such as those in the cache, are known only when they are opened.
static OUTPUTS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// A file's text, with its own line ends.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_at_most(path, LONGEST_TEXT)
}

/// A file's text, with LF for each line end and none after the last line, so that it is the same from any editor.
pub(crate) fn read_prose(path: &Path, limit: Option<u64>) -> Result<String> {
    let mut text = read_at_most(path, limit.unwrap_or(LONGEST_TEXT))?.replace("\r\n", "\n").replace('\r', "\n");
    text.truncate(text.strip_suffix('\n').map_or(text.len(), str::len));
    Ok(text)
}

#[derive(clap::Args)]
pub(crate) struct FormatArg {
    /// How to read the file [default: jsonl if its name or its beginning says so]
    #[arg(long, value_parser = ["text", "jsonl"])]
    format: Option<String>,
}

impl FormatArg {
    /// The texts or chats of a file.
    pub(crate) fn data(&self, path: &Path, text: String) -> Data {
        let mut data = Data::new(path, text);
        data.format = self.format.as_ref().map(|name| if name == "text" { Format::Text } else { Format::Jsonl });
        data
    }
}

/// The file of `--chat-template`, if one is given.
pub(crate) fn read_template(path: Option<&Path>) -> Result<Option<ChatTemplate>> {
    let template = path.map(|file| anyhow::Ok(ChatTemplate::new(&read_prose(file, None)?)?));
    template.transpose().context("--chat-template")
}

fn read_at_most(path: &Path, limit: u64) -> Result<String> {
    let is_piped = path == Path::new(STANDARD_INPUT);
    let read = || {
        let too_long = || format!("it is longer than the limit of {} MiB", limit >> 20);
        let source: Box<dyn Read> = if is_piped {
            protect("/dev/stdin".as_ref(), "text")?;
            Box::new(io::stdin())
        } else {
            ensure!(path.metadata()?.len() <= limit, too_long());
            Box::new(File::open(path)?)
        };
        let mut bytes = Vec::new();
        ensure!(source.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit, too_long());
        Ok(decode_text(&bytes)?)
    };
    read()
        .with_context(|| format!("cannot read {}", if is_piped { Path::new("standard input") } else { path }.display()))
}

/// Fails if a command would write over a file that its arguments name, or write one twice.
pub(crate) fn refuse_overwriting(matches: &clap::ArgMatches) -> Result<()> {
    let Some((command, matches)) = matches.subcommand() else { return Ok(()) };
    let path = |id: &str| matches.try_get_one::<PathBuf>(id).ok().flatten().cloned();
    let (output, trace, trains) = (path("output"), path("profile"), command == "finetune");
    let checkpoint = output.as_deref().filter(|_| trains).map(tensorite_tuning::checkpoint_path);
    let outputs = OUTPUTS.get_or_init(|| [output, checkpoint, trace].into_iter().flatten().collect());
    for (index, later) in outputs.iter().enumerate() {
        let is_taken = outputs[..index].iter().any(|earlier| is_same_file(earlier, later));
        ensure!(!is_taken, "{} is the output itself; name another file for the trace", later.display());
    }

    // Every other path is an input.
    for id in matches.ids().map(clap::Id::as_str).filter(|id| !["output", "profile"].contains(id)) {
        let what = match id {
            "model" => "model",
            "file" => "text",
            "imatrix" => "importance matrix",
            "lora" => "adapter",
            _ => "input",
        };
        // Training may go on from the adapter that it replaces.
        let outputs = &outputs[usize::from(trains && id == "lora")..];
        path(id).map_or(Ok(()), |input| protect_from(outputs, &input, what))?;
    }
    Ok(())
}

/// Fails if this run would write over any part of an input.
pub(crate) fn protect(input: &Path, what: &str) -> Result<()> {
    protect_from(OUTPUTS.get().map_or(&[], Vec::as_slice), input, what)
}

fn protect_from(outputs: &[PathBuf], input: &Path, what: &str) -> Result<()> {
    Ok(outputs.iter().try_for_each(|output| tensorite_convert::refuse_overwriting(input, what, output))?)
}

/// A file that is known to be writable, before the work that fills it.
pub(crate) struct Output(PathBuf);

impl Output {
    pub(crate) fn new(path: &Path) -> Result<Self> {
        let output = Self(path.to_owned());
        tensorite_files::Output::check(path).with_context(|| output.failure())?;
        Ok(output)
    }

    pub(crate) fn write(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.stream(|out| Ok(fill(out)?))
    }

    /// Like [`write`](Self::write), for contents that are computed on the way, which can fail for other reasons.
    pub(crate) fn stream(&self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let write = || -> Result<()> {
            let mut out = tensorite_files::Output::create(&self.0)?;
            fill(&mut out)?;
            Ok(out.finish()?)
        };
        write().map_err(|error| if error.is::<io::Error>() { error.context(self.failure()) } else { error })
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.0.display())
    }
}
