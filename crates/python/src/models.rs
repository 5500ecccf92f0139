//! From a model's name to a file, and from one file to another.

use crate::{devices, errors::Result, waiting::in_background};
use pyo3::prelude::*;
use std::{num::NonZeroUsize, path::PathBuf};
use tensorite::gguf::Gguf;
use tensorite_hub::{Hub, Name, Observer};
use tensorite_models::{Adapter, EncoderConfig, PlacementOptions};

/// What is being done, how much of it is done, and how much there is. A note has no amount.
type Progress = (String, u64, u64);

struct Reporter<'a>(&'a dyn Fn(Progress));

impl Observer for Reporter<'_> {
    fn task(&self, what: &str) -> Box<dyn Fn(u64, u64) + '_> {
        let (what, shown) = (what.to_owned(), std::cell::Cell::new(None));
        // A report waits for the interpreter, so there is one for each thousandth.
        Box::new(move |done, total| {
            let share = Some(done.saturating_mul(1000).checked_div(total).unwrap_or(done >> 20));
            if shown.replace(share) != share {
                self.0((what.clone(), done, total.max(done).max(1)));
            }
        })
    }

    fn note(&self, line: &str) {
        self.0((line.into(), 0, 0));
    }
}

fn reporting<T: Send + 'static>(
    progress: &Bound<'_, PyAny>,
    work: impl FnOnce(&Reporter) -> tensorite::Result<T> + Send + 'static,
) -> Result<T> {
    in_background(progress.py(), |report| progress.call1(report).map(drop), |report| work(&Reporter(report)))
}

#[pyfunction]
pub(crate) fn locate(name: PathBuf, progress: &Bound<'_, PyAny>) -> Result<PathBuf> {
    reporting(progress, move |reporter| Ok(Hub::from_env().locate(&Name::parse(&name)?, reporter)?.gguf))
}

#[pyfunction]
pub(crate) fn is_encoder(py: Python<'_>, path: PathBuf) -> Result<bool> {
    Ok(py.detach(|| Gguf::open(path).map(|gguf| EncoderConfig::is_meant(gguf.metadata())))?)
}

/// The keys of the dictionary that `tensorite.convert` passes.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Conversion {
    #[pyo3(item("type"))]
    mix: String,
    pure: bool,
    imatrix: Option<PathBuf>,
    lora: Option<PathBuf>,
    threads: Option<NonZeroUsize>,
}

#[pyfunction]
pub(crate) fn convert(name: PathBuf, output: PathBuf, given: Conversion, progress: &Bound<'_, PyAny>) -> Result<()> {
    let (mut options, mix) = (tensorite_convert::Options::default(), given.mix.parse::<tensorite_convert::Mix>()?);
    (options.mix, options.imatrix, options.threads) =
        (if given.pure { mix.pure() } else { mix }, given.imatrix, given.threads);
    options.lora = given.lora;
    reporting(progress, move |reporter| {
        let input = Hub::from_env().original(&Name::parse(&name)?, reporter)?;
        tensorite_convert::convert(&input, &output, &options, &reporter.task(&format!("Converting to {mix}")))
    })
}

/// How a model is loaded: the keys of the dictionary that `tensorite.Model` keeps.
#[derive(Clone, FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Loading {
    devices: Vec<String>,
    threads: Option<NonZeroUsize>,
    gpu_layers: Option<usize>,
    cache_type: String,
    pub(crate) adapter: Option<PathBuf>,
    pub(crate) context_length: Option<NonZeroUsize>,
    pub(crate) speculate: bool,
}

impl Loading {
    pub(crate) fn placement(&self, py: Python<'_>) -> Result<PlacementOptions> {
        let mut options = PlacementOptions::default();
        let names = self.devices.iter().map(|name| Some(&**name)).chain(self.devices.is_empty().then_some(None));
        options.devices = names.map(|name| devices::device(py, name)).collect::<Result<_>>()?;
        (options.gpu_layers, options.draft_layer) = (self.gpu_layers, self.speculate);
        (options.context.cache, options.context.stream.threads) = (self.cache_type.parse()?, self.threads);
        let open =
            |path: &PathBuf| Adapter::from_gguf(&Gguf::open(path)?).map_err(|error| error.context(path.display()));
        options.adapter = py.detach(|| self.adapter.as_ref().map(open).transpose())?;
        Ok(options)
    }
}
