//! LoRA adapters (Hu et al., 2021), in the GGUF form that llama.cpp defines.
//!
//! A matrix `W: [outputs, inputs]` gets a pair `W.lora_a: [rank, inputs]` and `W.lora_b: [outputs, rank]`, and then
//! acts as `W + alpha / rank · B · A`. Experts have a pair each, on an outer axis. The embedding is looked up, not
//! multiplied, so its pair is `[vocabulary, rank]` and `[width, rank]`.
//!
//! An adapter may also hold whole norms, which take the place of the model's.

use crate::is_table;
use tensorite_base::{Dims, Error, Result, ensure};
use tensorite_gguf::{Gguf, Metadata};

/// The ending of a pair's first half.
pub const DOWN: &str = "lora_a";
/// That of its second.
pub const UP: &str = "lora_b";
/// That of a norm.
pub const NORM: &str = "_norm.weight";

const KIND: &str = "general.type";
const ARCHITECTURE: &str = "general.architecture";
const METHOD: &str = "adapter.type";
const ALPHA: &str = "adapter.lora.alpha";
const TRIGGER: &str = "adapter.alora.invocation_tokens";

/// The keys of an adapter's file.
pub fn metadata(architecture: &str, alpha: f32) -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert(ARCHITECTURE, architecture);
    metadata.insert(KIND, "adapter");
    metadata.insert(METHOD, "lora");
    metadata.insert(ALPHA, alpha);
    metadata
}

/// The factor of a pair's change.
pub fn scale(alpha: f32, rank: usize) -> f32 {
    if alpha == 0.0 { 1.0 } else { alpha / rank as f32 }
}

/// Fails unless a file has only whole pairs and norms. Gives its architecture and its alpha.
pub fn check_file(gguf: &Gguf) -> Result<(&str, f32)> {
    let metadata = gguf.metadata();
    let kind = metadata.optional(KIND)?.unwrap_or("model");
    ensure!(kind == "adapter", "the file is no adapter: its {KIND} is {kind:?}");
    let method: &str = metadata.require(METHOD)?;
    if method != "lora" || metadata.get(TRIGGER).is_some() {
        let method = if method == "lora" { "activated LoRA" } else { method };
        return Err(Error::unsupported(format!("the adapter is of the type {method:?}; only plain LoRA works")));
    }
    let alpha = metadata.optional(ALPHA)?.unwrap_or(0.0f32);
    if !alpha.is_finite() {
        return Err(Error::malformed(format!("the key {ALPHA} is {alpha}")));
    }

    for tensor in gguf.tensors() {
        let (name, ty) = (tensor.name(), tensor.ty()?);
        let fault = |problem: &str| Err(Error::malformed(format!("the adapter's tensor {name} {problem}")));
        let other = match name.rsplit_once('.') {
            Some((weight, DOWN)) => Some(format!("{weight}.{UP}")),
            Some((weight, UP)) => Some(format!("{weight}.{DOWN}")),
            _ if name.ends_with(NORM) => None,
            _ => return fault(&format!("ends in neither {DOWN} nor {UP}")),
        };
        match other {
            None if !ty.dtype.is_float() => return fault(&format!("is {ty}, and a norm is of a float type")),
            Some(other) if gguf.tensor(&other).is_none() => {
                return fault(&format!("lacks its other half, {other}"));
            }
            Some(_) if ty.dtype.is_integer() || ty.shape.len() < 2 || ty.shape.elements() == 0 => {
                return fault(&format!("is {ty}, which is no matrix of weights"));
            }
            _ => {}
        }
    }
    if gguf.tensors().len() == 0 {
        return Err(Error::malformed("the adapter changes no matrix"));
    }
    Ok((metadata.require(ARCHITECTURE)?, alpha))
}

/// Fails unless the adapter's architecture is the model's.
pub fn check_architecture(adapter: &str, model: &str) -> Result<()> {
    ensure!(adapter == model, "the adapter is for another model: its architecture is {adapter:?}, not {model:?}");
    Ok(())
}

/// Checks what an adapter has for a weight against that weight's shape, if the model has it. `own` finds the shapes of
/// the adapter's tensors.
pub fn check_change(name: &str, weight: Option<Dims>, own: impl Fn(&str) -> Option<Dims>) -> Result<()> {
    let fault = |problem: String| Err(Error::invalid(format!("the adapter is for another model: {problem}")));
    let [Some(down), Some(up)] = [DOWN, UP].map(|half| own(&format!("{name}.{half}"))) else {
        return match own(name).filter(|&norm| Some(norm) != weight) {
            Some(norm) => fault(format!("it has {norm} for {name}, and this one has no such norm")),
            None => Ok(()),
        };
    };
    // These may have two axes, but are in no product.
    let weight = weight.filter(|_| ![NORM, "conv1d.weight", "conv.weight"].iter().any(|end| name.ends_with(end)));
    let Some((outer, &[outputs, inputs])) = weight.as_ref().and_then(|shape| shape.split_last_chunk()) else {
        return fault(format!("it changes {name}, and this one has no such matrix"));
    };
    let rank = up.row_len();
    let wanted = match is_table(name) {
        true => [[outputs, rank], [inputs, rank]],
        false => [[rank, inputs], [outputs, rank]],
    };
    let wanted = wanted.map(|half| [outer, &half].concat());
    if down[..] != wanted[0] || up[..] != wanted[1] {
        return fault(format!("it has {down} and {up} for {name}, not {:?} and {:?}", wanted[0], wanted[1]));
    }
    Ok(())
}
