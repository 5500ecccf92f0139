//! LoRA adapters (Hu et al., 2021), in the GGUF form that llama.cpp defines.
//!
//! A matrix `W: [outputs, inputs]` gets a pair `W.lora_a: [rank, inputs]` and `W.lora_b: [outputs, rank]`, and then
//! acts as `W + alpha / rank · B · A`. Experts have a pair each, on an outer axis. The embedding is looked up, not
//! multiplied, so its pair is `[vocabulary, rank]` and `[width, rank]`.
//!
//! An adapter may also hold whole norms, which take the place of the model's.

use crate::Config;
use crate::weights::is_table;
use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};
use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Array, DType, Error, Result, TensorType, ensure};

pub(crate) const DOWN: &str = "lora_a";
pub(crate) const UP: &str = "lora_b";
/// In a graph, an adapter's norm has this after its name, to tell it from the model's.
pub(crate) const REPLACEMENT: &str = "replacement";
const NORM: &str = "_norm.weight";

const KIND: &str = "general.type";
const ARCHITECTURE: &str = "general.architecture";
const METHOD: &str = "adapter.type";
const ALPHA: &str = "adapter.lora.alpha";
const TRIGGER: &str = "adapter.alora.invocation_tokens";

/// Low-rank changes to some of a model's matrices, in the host's memory. Clones share them.
///
/// ```no_run
/// use tensorite::{Registry, gguf::Gguf};
/// use tensorite_models::{Adapter, Model};
///
/// let model = Model::load(&Gguf::open("model.gguf")?, &Registry::new().best()?)?;
/// let adapted = model.with_adapter(&Adapter::from_gguf(&Gguf::open("adapter.gguf")?)?)?;
/// # Ok::<(), tensorite::Error>(())
/// ```
#[derive(Clone, PartialEq)]
pub struct Adapter {
    pub(crate) architecture: String,
    pub(crate) alpha: f32,
    /// Whole pairs and norms, by their names in a file.
    pub(crate) tensors: Arc<BTreeMap<String, Array>>,
}

impl Adapter {
    /// Reads an adapter, such as one that llama.cpp's converter made from PEFT's.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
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

        let mut tensors = BTreeMap::new();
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
            tensors.insert(name.to_owned(), Array::from_gguf(gguf, name)?);
        }
        if tensors.is_empty() {
            return Err(Error::malformed("the adapter changes no matrix"));
        }
        Ok(Self { architecture: metadata.require::<&str>(ARCHITECTURE)?.into(), alpha, tensors: tensors.into() })
    }

    /// An adapter to train, which changes nothing yet. It has a pair for each matrix of the layers, but for routers
    /// and routed experts. Its changes will be scaled by `alpha / rank`.
    pub fn untrained(config: &Config, rank: usize, alpha: f32, seed: u64) -> Result<Self> {
        let width = config.width;
        ensure!((1..=width).contains(&rank), "the rank is {rank}, and must be from 1 to the model's width of {width}");
        ensure!(alpha.is_finite() && alpha > 0.0, "alpha is {alpha}, and must be finite and positive");
        let (mut random, mut tensors) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
        for matrix in config.model.tensors.iter().filter(|tensor| tensor.is_adapted) {
            let (outputs, inputs) = (matrix.shape[0], matrix.shape[1]);
            // The range that PEFT starts from, so that learning rates carry over.
            let (mut down, bound) = (Array::zeros(DType::F32, &[rank, inputs])?, (inputs as f32).sqrt());
            down.as_mut_slice()?.fill_with(|| (2.0 * random.f32() - 1.0) / bound);
            let up = Array::zeros(down.dtype(), &[outputs, rank])?;
            tensors.extend([(DOWN, down), (UP, up)].map(|(half, array)| (format!("{}.{half}", matrix.name), array)));
        }
        Ok(Self { architecture: config.architecture.into(), alpha, tensors: tensors.into() })
    }

    /// Writes a file that llama.cpp loads too. It appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut metadata = Metadata::new();
        metadata.insert(ARCHITECTURE, self.architecture.as_str());
        metadata.insert(KIND, "adapter");
        metadata.insert(METHOD, "lora");
        metadata.insert(ALPHA, self.alpha);
        Array::save_gguf(path, &metadata, self.tensors())
    }

    /// Each change is scaled by this over its rank. If it is 0, none is scaled.
    pub fn alpha(&self) -> f32 {
        self.alpha
    }

    /// The halves of each pair, and any norms, in the order of their names.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.tensors.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// The same, by their names in a graph.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = (String, &Array)> {
        let input = |name: &str| if name.ends_with(NORM) { format!("{name}.{REPLACEMENT}") } else { name.to_owned() };
        self.tensors().map(move |(name, array)| (input(name), array))
    }

    /// The inverse of [`inputs`](Self::inputs).
    pub(crate) fn of_inputs(architecture: &str, alpha: f32, inputs: Vec<(&str, Array)>) -> Self {
        let in_file = |name: &str| name.strip_suffix(&format!(".{REPLACEMENT}")).unwrap_or(name).to_owned();
        let tensors = BTreeMap::from_iter(inputs.into_iter().map(|(name, array)| (in_file(name), array)));
        Self { architecture: architecture.into(), alpha, tensors: tensors.into() }
    }

    /// Checks what it has for a weight against that weight's type, if the model has it.
    pub(crate) fn check(&self, name: &str, weight: Option<TensorType>) -> Result<()> {
        let fault = |problem: String| Err(Error::invalid(format!("the adapter is for another model: {problem}")));
        let has_pair = self.tensors.contains_key(&format!("{name}.{UP}"));
        if let Some(norm) = self.tensors.get(name).filter(|_| !has_pair) {
            return match weight.is_some_and(|ty| ty.shape == norm.shape()) {
                true => Ok(()),
                false => fault(format!("it has {} for {name}, and this one has no such norm", norm.shape())),
            };
        }
        // These may have two axes, but are in no product.
        let weight = weight.filter(|_| ![NORM, "conv1d.weight", "conv.weight"].iter().any(|end| name.ends_with(end)));
        let Some((outer, &[outputs, inputs])) = weight.as_ref().and_then(|ty| ty.shape.split_last_chunk()) else {
            return fault(format!("it changes {name}, and this one has no such matrix"));
        };
        let [down, up] = [DOWN, UP].map(|half| self.tensors[&format!("{name}.{half}")].shape());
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
}

/// The name of the weight that a graph's input changes, if it is an adapter's.
pub(crate) fn changed_by(name: &str) -> Option<&str> {
    name.rsplit_once('.').filter(|(_, half)| [DOWN, UP, REPLACEMENT].contains(half)).map(|(weight, _)| weight)
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let matrices = self.tensors.keys().filter(|name| name.ends_with(UP)).count();
        write!(f, "Adapter({matrices} matrices of {}, alpha {})", self.architecture, self.alpha)
    }
}
