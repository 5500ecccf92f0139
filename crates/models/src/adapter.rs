//! LoRA adapters in the host's memory. `tensorite_families::lora` has their form.

use crate::Config;
use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};
use tensorite::{Array, DType, Result, TensorType, ensure, gguf::Gguf};
use tensorite_families::lora::{self, NORM};
pub(crate) use tensorite_families::lora::{DOWN, UP};

/// In a graph, an adapter's norm has this after its name, to tell it from the model's.
pub(crate) const REPLACEMENT: &str = "replacement";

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
        let (architecture, alpha) = lora::check_file(gguf)?;
        let tensors = gguf.tensors().map(|own| Ok((own.name().to_owned(), Array::from_gguf(gguf, own.name())?)));
        Ok(Self { architecture: architecture.into(), alpha, tensors: Arc::new(tensors.collect::<Result<_>>()?) })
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
        Array::save_gguf(path, &lora::metadata(&self.architecture, self.alpha), self.tensors())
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
        lora::check_change(name, weight.map(|ty| ty.shape), |name| self.tensors.get(name).map(Array::shape))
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
