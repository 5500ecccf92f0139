//! Converts safetensors models to GGUF, and quantizes them.
//!
//! An input is read as metadata and a list of weights that have not been loaded. A [`Mix`] gives each weight its type,
//! and all cores then encode them piece by piece, so that memory does not grow with the model.
//!
//! ```no_run
//! let mut options = tensorite_convert::Options::default();
//! options.mix = "q4_k_m".parse()?;
//! tensorite_convert::convert("SmolLM2-135M".as_ref(), "smollm2.gguf".as_ref(), &options, &|_done, _total| ())?;
//! # Ok::<(), tensorite_base::Error>(())
//! ```

#![forbid(unsafe_code)]

mod encode;
mod folder;
mod importance;
mod inputs;
mod merge;
mod mix;
mod vocabulary;

// For the hub, which asks before it downloads the weights.
#[doc(hidden)]
pub use folder::{SIDE_FILES, check_family, check_unlisted, named_files, named_weights};
#[doc(hidden)]
pub use inputs::{model_files, refuse_overwriting};
pub use mix::Mix;

use importance::Importance;
use std::path::{Path, PathBuf};
use std::{num::NonZeroUsize, thread};
use tensorite_base::{DType, Result, Source, TensorType};
use tensorite_families::json;
use tensorite_gguf::{Gguf, Metadata, QUANTIZATION_VERSION, Writer};

/// How to convert.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The types of the weights. `q8_0` by default.
    pub mix: Mix,
    /// An importance matrix as `tensorite imatrix` or llama-imatrix saves it, in GGUF or the older `.dat` form. It tells the quantizers which
    /// columns matter most.
    pub imatrix: Option<PathBuf>,
    /// A LoRA adapter, as a GGUF file. Its changes are added to the weights before those are rounded.
    pub lora: Option<PathBuf>,
    /// How many threads encode. By default, as many as affinity and quotas allow. The output does not depend on it.
    pub threads: Option<NonZeroUsize>,
}

/// Converts a GGUF file, or a folder with `config.json` and safetensors, to a GGUF file, whole or not at all. An output
/// that is any part of the input is refused.
///
/// `progress` is called on this thread with the bytes of weights written so far, and their total.
pub fn convert(input: &Path, output: &Path, options: &Options, progress: &dyn Fn(u64, u64)) -> Result<()> {
    refuse_overwriting(input, "model", output)?;
    options.imatrix.iter().try_for_each(|path| refuse_overwriting(path, "importance matrix", output))?;
    options.lora.iter().try_for_each(|path| refuse_overwriting(path, "adapter", output))?;
    let gguf = (!input.is_dir()).then(|| Gguf::open(input)).transpose()?;
    let model = gguf.as_ref().map_or_else(|| folder::read(input), Model::of_gguf);
    let mut model = model.map_err(|error| error.context(input.display()))?;
    if let Some(path) = &options.lora {
        merge::merge(&mut model, gguf.as_ref(), &Gguf::open(path)?).map_err(|error| error.context(path.display()))?;
    }
    let Model { mut metadata, weights } = model;
    metadata.insert("general.quantization_version", QUANTIZATION_VERSION);
    metadata.insert("general.file_type", options.mix.file_type());
    let importance = options.imatrix.as_deref().map(Importance::open).transpose()?;
    if let Some(importance) = &importance {
        importance.check(&weights)?;
        importance.describe(&mut metadata);
    }

    let dtypes = options.mix.choose(&metadata, &weights, importance.is_some());
    let table = weights.iter().zip(&dtypes).map(|(weight, &dtype)| (&weight.name, TensorType { dtype, ..weight.ty }));
    let mut writer = Writer::create(output, &metadata, table)?;
    let threads = options.threads.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
    encode::write_all(&weights, &dtypes, importance.as_ref(), threads, &mut writer, progress)?;
    writer.finish()
}

/// An input, in GGUF's terms.
struct Model<'a> {
    metadata: Metadata,
    weights: Vec<Weight<'a>>,
}

/// A tensor that has not been read yet.
struct Weight<'a> {
    name: String,
    /// What `source` holds.
    ty: TensorType,
    /// The type to write if the mix leaves this tensor alone, as it does norms and biases.
    plain: DType,
    source: Box<dyn Source + Send + 'a>,
}

impl<'a> Model<'a> {
    fn of_gguf(gguf: &'a Gguf) -> Result<Self> {
        let describes_file = |key: &str| key.starts_with("split.") || key == "general.alignment";
        let kept = gguf.metadata().iter().filter(|(key, _)| !describes_file(key));
        let weights = gguf.tensors().map(|tensor| {
            let ty = tensor.ty()?;
            Ok(Weight { name: tensor.name().to_owned(), ty, plain: ty.dtype, source: Box::new(tensor) })
        });
        Ok(Self {
            metadata: kept.map(|(key, value)| (key, value.clone())).collect(),
            weights: weights.collect::<Result<_>>()?,
        })
    }
}
