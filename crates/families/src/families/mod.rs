//! A file for each family, and the list of them.

mod deepseek2;
mod gemma;
mod gemma4;
mod glm4moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mamba2;
mod minimax_m2;
mod mistral3;
mod nemotron_h;
mod olmo2;
mod phi3;
mod qwen;
mod qwen2moe;
mod qwen35;
mod qwen4exp;
mod smollm3;

use crate::{Architecture, Builder, Folder, Layer, blocks::Block, json::Object, keys::Keys};
use tensorite_base::Result;
use tensorite_gguf::{Gguf, Metadata};

const FAMILIES: &[&[Family]] = &[
    llama::FAMILIES,
    qwen::FAMILIES,
    qwen2moe::FAMILIES,
    qwen35::FAMILIES,
    qwen4exp::FAMILIES,
    gemma::FAMILIES,
    gemma4::FAMILIES,
    gpt_oss::FAMILIES,
    deepseek2::FAMILIES,
    glm4moe::FAMILIES,
    minimax_m2::FAMILIES,
    granite::FAMILIES,
    nemotron_h::FAMILIES,
    mamba2::FAMILIES,
    lfm2::FAMILIES,
    mistral3::FAMILIES,
    phi3::FAMILIES,
    smollm3::FAMILIES,
    olmo2::FAMILIES,
    gpt2::FAMILIES,
];

/// The models that GGUF has under one architecture's name.
#[derive(Debug)]
pub struct Family {
    /// The value of `general.architecture`.
    pub architecture: &'static str,
    /// The values of `model_type` in `config.json`.
    pub model_types: &'static [&'static str],
    /// From `config.json` to GGUF's keys.
    pub(crate) translate: fn(&mut Folder<'_>) -> Result<()>,
    /// From those to layers.
    describe: fn(&mut Builder<'_>) -> Result<()>,
}

impl Family {
    /// Every family.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        FAMILIES.iter().copied().flatten()
    }

    /// The family with this name in GGUF.
    pub fn named(architecture: &str) -> Option<&'static Self> {
        Self::all().find(|family| family.architecture == architecture)
    }

    /// The family that a `config.json` names.
    pub fn of_config(config: &Object) -> Result<Option<&'static Self>> {
        let model_type = config.require("model_type")?;
        Ok(Self::all().find(|family| family.model_types.contains(&model_type)))
    }

    /// The model in a file. Where the keys leave a choice, its tensors decide.
    pub fn describe(&self, file: &Gguf, vocabulary: impl Fn() -> Result<usize>) -> Result<Architecture> {
        self.build(file.metadata(), Some(file), &[], vocabulary)
    }

    /// The model that a converter writes with these keys.
    pub fn describe_keys(&self, metadata: &Metadata, vocabulary: usize) -> Result<Architecture> {
        self.build(metadata, None, &[], || Ok(vocabulary))
    }

    /// Without a file, the tensors are those that a converter should write, with the `expected` ones.
    pub(crate) fn build(
        &self,
        metadata: &Metadata,
        file: Option<&Gguf>,
        expected: &[&str],
        vocabulary: impl Fn() -> Result<usize>,
    ) -> Result<Architecture> {
        let keys = Keys::new(metadata, self.architecture);
        keys.refuse_rotation()?;
        if keys.get("attention.causal")? == Some(false) {
            return Err(keys.unsupported("attention.causal", "a decoder's attention must be causal"));
        }
        let mut builder = Builder::new(keys, file, expected, vocabulary)?;
        (self.describe)(&mut builder)?;
        if builder.model.draft_layers.is_empty() {
            keys.refuse_variants()?;
        }
        let has_window = |layer: &Layer| matches!(layer.mixer(), Some(Block::Attention(own)) if own.has_window);
        let window = builder.model.window.filter(|_| builder.model.layers.iter().any(has_window));
        Ok(Architecture { window, ..builder.model })
    }
}
