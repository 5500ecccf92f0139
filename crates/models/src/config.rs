//! A model's family and sizes, from a GGUF file's metadata.

use crate::encoder;
use crate::keys::{HEADLESS, Keys, MAX_SIZE};
use crate::weights::EMBEDDING;
use std::{fmt, sync::Arc};
use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Error, Result};
use tensorite_families::Architecture;
pub(crate) use tensorite_families::Family;

fn family(metadata: &Metadata) -> Result<&'static Family> {
    let name: &str = metadata.require("general.architecture")?;
    if metadata.optional("general.type")? == Some("adapter") {
        return Err(Error::invalid("the file is an adapter, not a model: name its model, and give it to --lora"));
    }
    if encoder::ARCHITECTURES.contains(&name) {
        return Err(Error::unsupported(format!(
            "a {name} model is an encoder, which predicts no tokens: use `tensorite embed` or `rerank`"
        )));
    }
    Family::named(name).ok_or_else(|| {
        let known: Vec<_> = Family::all().map(|family| family.architecture).collect();
        Error::unsupported(format!("cannot run the architecture {name:?}; the families are {}", known.join(", ")))
    })
}

pub(crate) fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<()> {
    let unknown = tokens.iter().find(|&&id| id as usize >= vocabulary);
    unknown.map_or(Ok(()), |id| Err(Error::invalid(format!("there is no token {id} in a vocabulary of {vocabulary}"))))
}

/// A model's sizes.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The family, as GGUF names it.
    pub architecture: &'static str,
    /// How many tokens there are, and so how many logits a position has.
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub trained_context: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The values in a token's hidden state.
    pub width: usize,
    /// Each layer's blocks, and their tensors.
    pub(crate) model: Arc<Architecture>,
}

impl Config {
    /// Fails unless the metadata is a decoder's, which shows before there is a file.
    #[doc(hidden)]
    pub fn check_family(metadata: &Metadata) -> Result<()> {
        family(metadata).map(drop)
    }

    /// The sizes that a file states, without loading it.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let config = Self::of_layers(gguf)?;
        if Keys::new(gguf.metadata(), config.architecture).get(HEADLESS)? == Some(true) {
            let problem = "the model was saved without its output matrix, and predicts no tokens";
            return Err(Error::unsupported(format!("{problem}: use `tensorite embed`")));
        }
        Ok(config)
    }

    /// Likewise, where no logits are wanted.
    pub(crate) fn of_layers(gguf: &Gguf) -> Result<Self> {
        let family = family(gguf.metadata())?;
        let model = family.describe(gguf, || vocabulary(gguf))?;
        let Architecture { vocabulary, trained_context, width, .. } = model;
        let (architecture, layers) = (family.architecture, model.layers.len());
        Ok(Self { architecture, vocabulary, trained_context, layers, width, model: Arc::new(model) })
    }

    /// The values that a token takes from one layer to the next: its hidden states, and any embeddings that
    /// later layers read.
    pub(crate) fn carried(&self) -> usize {
        let ngrams = self.model.ngrams.as_ref().map_or(0, |ngrams| ngrams.width());
        self.model.hidden() + self.layers * self.model.layer_embedding + ngrams
    }

    /// The most tokens that the model can compute rightly.
    #[doc(hidden)]
    pub fn longest(&self) -> usize {
        self.model.limit.map_or(MAX_SIZE, |(most, _)| most)
    }

    /// The length past which a sequence has LongRoPE's second table, if the model has one.
    #[doc(hidden)]
    pub fn short_length(&self) -> Option<usize> {
        self.model.short_length
    }

    /// Whether a sequence of so many tokens is past that.
    #[doc(hidden)]
    pub fn is_long(&self, tokens: usize) -> bool {
        self.model.is_long(tokens)
    }

    /// Fails if the model lacks one of these tokens.
    #[doc(hidden)]
    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        check_tokens(tokens, self.vocabulary)
    }

    /// Whether tokens choose among experts.
    #[doc(hidden)]
    pub fn has_experts(&self) -> bool {
        self.model.layers.iter().any(|layer| layer.mixture().is_some())
    }

    /// Fails if a sequence of this length would be computed wrongly.
    pub(crate) fn check_length(&self, tokens: usize) -> Result<()> {
        if let Some((most, missing)) = self.model.limit
            && tokens > most
        {
            let problem = format!("past {most} tokens this model needs {missing}, which is not supported");
            return Err(Error::unsupported(format!("the sequence has {tokens} tokens: {problem}")));
        }
        Ok(())
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { architecture, vocabulary, layers, width, .. } = self;
        write!(f, "Config({architecture}, {layers} layers of {width}, {vocabulary} tokens)")
    }
}

/// The embedding's rows. Files without a tokenizer have them too, and many files have no `vocab_size`.
pub(crate) fn vocabulary(gguf: &Gguf) -> Result<usize> {
    let name = format!("{EMBEDDING}.weight");
    let tensor = gguf.tensor(&name).ok_or_else(|| Error::malformed(format!("the tensor {name} is missing")))?;
    match tensor.ty()?.shape[..] {
        [rows @ 1..=MAX_SIZE, _] => Ok(rows),
        ref shape => Err(Error::malformed(format!("the tensor {name} is {shape:?}, which is no table of tokens"))),
    }
}
