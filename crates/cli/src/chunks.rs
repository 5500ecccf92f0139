//! A text to measure a model on, cut into chunks as llama.cpp cuts it. What is left over is dropped.

use crate::{
    files::{FormatArg, read_prose},
    progress::Bar,
};
use anyhow::{Context, Result, ensure};
use std::{num::NonZeroUsize, path::PathBuf};
use tensorite::gguf::Gguf;
use tensorite_text::Tokenizer;
use tensorite_tuning::Data;

#[derive(clap::Args)]
pub(crate) struct ChunkArgs {
    /// The text, or chats as for `finetune`; - is standard input
    #[arg(short, long)]
    pub(crate) file: PathBuf,

    #[command(flatten)]
    format: FormatArg,

    /// The tokens in a chunk
    #[arg(short, long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(4..))]
    ctx_size: u32,

    /// Read only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
}

pub(crate) struct Chunks {
    tokens: Vec<u32>,
    pub(crate) length: usize,
}

impl ChunkArgs {
    pub(crate) fn read(&self) -> Result<Data> {
        Ok(self.format.data(&self.file, read_prose(&self.file, None)?))
    }

    /// Each chunk begins with the model's start token, if it has one.
    pub(crate) fn cut(&self, data: Data, gguf: &Gguf) -> Result<Chunks> {
        let start = Tokenizer::from_gguf(gguf.metadata())?.start_token();
        let mut tokens = data
            .tokens(gguf.metadata())
            .with_context(|| format!("cannot read {} (--format text takes it as it is)", self.file.display()))?;
        let (count, length) = (tokens.len(), self.ctx_size as usize);
        ensure!(
            count >= length,
            "the text has {count} tokens, but one chunk needs {length}: use more text, or lower -c"
        );
        tokens.truncate(length * (count / length).min(self.chunks.map_or(usize::MAX, NonZeroUsize::get)));
        tokens.iter_mut().step_by(length).for_each(|first| *first = start.unwrap_or(*first));
        Ok(Chunks { tokens, length })
    }
}

impl Chunks {
    pub(crate) fn count(&self) -> usize {
        self.tokens.len() / self.length
    }

    /// Has `read` work on each, with a bar that says what it is `doing`.
    pub(crate) fn each(&self, doing: &str, mut read: impl FnMut(&[u32]) -> tensorite::Result<()>) -> Result<()> {
        let bar = Bar::count(format_args!("{doing} {} chunks of {} tokens", self.count(), self.length));
        for (done, chunk) in (0..).zip(self.tokens.chunks(self.length)) {
            bar.set(done, self.count() as u64);
            read(chunk)?;
        }
        Ok(())
    }
}
