//! The `MODEL` argument: from a file, a folder or the hub to a GGUF file on this machine.

use crate::{
    files::protect,
    progress::{Bar, note},
    terminal,
};
use anyhow::Result;
use std::path::{Path, PathBuf};
use tensorite::gguf::{Gguf, Metadata};
use tensorite_hub::{Hub, Name, Observer};
use tensorite_models::{Config, EncoderConfig};
use tensorite_text::Tokenizer;

#[derive(Clone, clap::Args)]
pub(crate) struct ModelArg {
    /// A GGUF file, a folder with config.json and safetensors, or hf:OWNER/REPO[@REVISION][:TYPE]
    #[arg(value_name = "MODEL")]
    model: PathBuf,
}

impl ModelArg {
    pub(crate) fn new(model: &Path) -> Self {
        Self { model: model.into() }
    }

    pub(crate) fn as_typed(&self) -> &Path {
        &self.model
    }

    /// Opens a decoder that is to run on text, after downloading and converting it if the cache lacks it.
    pub(crate) fn open(&self) -> Result<Gguf> {
        self.open_for(Needs::Text)
    }

    pub(crate) fn open_for(&self, needs: Needs) -> Result<Gguf> {
        let model = Hub::from_env().locate(&self.name()?, &needs)?;
        model.source.iter().chain([&model.gguf]).try_for_each(|path| protect(path, "model"))?;
        tracing::debug!("opening {}", model.gguf.display());
        Ok(Gguf::open(model.gguf)?)
    }

    /// The weights as they were published, to convert from: a GGUF file, or a folder of safetensors.
    pub(crate) fn original(&self) -> Result<PathBuf> {
        Ok(Hub::from_env().original(&self.name()?, &Needs::File)?)
    }

    pub(crate) fn name(&self) -> Result<Name> {
        Ok(Name::parse(&self.model)?)
    }
}

/// What a command needs of a model. One that cannot serve is refused before its weights are downloaded.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Needs {
    /// Any GGUF file will do.
    File,
    /// A tokenizer.
    Tokens,
    /// A family that runs.
    Family,
    /// Its tokenizer too, if it has one.
    Whole,
    /// A decoder.
    Logits,
    /// A decoder and a tokenizer.
    Text,
    /// An encoder or a decoder, and a tokenizer.
    Vectors,
    /// A reranker and a tokenizer.
    Scores,
}

impl Observer for Needs {
    fn task(&self, what: &str) -> Box<dyn Fn(u64, u64) + '_> {
        let bar = Bar::bytes(what);
        Box::new(move |done, total| bar.set(done, total))
    }

    fn note(&self, line: &str) {
        note(terminal::one_line(line));
    }

    fn accept(&self, metadata: &Metadata, header: Option<&Gguf>) -> tensorite::Result<()> {
        let is_encoder = match self {
            Self::File | Self::Tokens => None,
            Self::Family | Self::Whole => Some(EncoderConfig::is_meant(metadata)),
            Self::Logits | Self::Text => Some(false),
            Self::Vectors | Self::Scores => {
                EncoderConfig::check_use(metadata, header, *self == Self::Scores)?;
                None
            }
        };
        match (is_encoder, header) {
            (Some(true), Some(gguf)) => EncoderConfig::from_gguf(gguf).map(drop)?,
            (Some(false), Some(gguf)) => Config::from_gguf(gguf).map(drop)?,
            (Some(false), None) => Config::check_family(metadata)?,
            (Some(true), None) | (None, _) => {}
        }
        let has_tokenizer = metadata.get("tokenizer.ggml.tokens").is_some();
        if matches!(self, Self::Tokens | Self::Text | Self::Vectors | Self::Scores)
            || *self == Self::Whole && has_tokenizer
        {
            Tokenizer::from_gguf(metadata)?;
        }
        Ok(())
    }
}
