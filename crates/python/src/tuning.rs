//! Fine-tuning, on the caller's thread.

use crate::errors::Result;
use crate::{devices::registry, models::Loading};
use pyo3::prelude::*;
use std::{ops::ControlFlow, path::PathBuf, time::Duration};
use tensorite::{Error, gguf::Gguf, train::Decay};
use tensorite_tuning::{Data, Options, Progress};

/// The keys of `tensorite.TuningOptions`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Given {
    steps: Option<usize>,
    epochs: Option<usize>,
    rank: Option<usize>,
    alpha: Option<f32>,
    lr: Option<f32>,
    schedule: Option<String>,
    warmup: Option<usize>,
    weight_decay: Option<f32>,
    clip: Option<f32>,
    ctx_size: Option<usize>,
    batch: Option<usize>,
    accumulate: Option<usize>,
    validation: Option<f32>,
    validate_every: Option<usize>,
    seed: Option<u64>,
    shuffle: Option<bool>,
    recompute: Option<bool>,
    checkpoint_every: Option<u64>,
    restart: Option<bool>,
}

impl Given {
    fn options(self) -> tensorite::Result<Options> {
        let mut options = Options::default();
        macro_rules! set {
            ($($name:ident)+) => { $(self.$name.into_iter().for_each(|value| options.$name = value.into());)+ };
        }
        set!(steps epochs rank alpha lr warmup weight_decay clip ctx_size batch accumulate validation validate_every);
        set!(seed shuffle recompute restart);
        options.checkpoint_every = self.checkpoint_every.map_or(options.checkpoint_every, Duration::from_secs);
        options.schedule = match self.schedule.as_deref() {
            None => options.schedule,
            Some("constant") => Decay::Constant,
            Some("linear") => Decay::Linear,
            Some("cosine") => Decay::Cosine,
            Some(other) => {
                return Err(Error::invalid(format!("the schedule is constant, linear or cosine, not {other:?}")));
            }
        };
        Ok(options)
    }
}

#[derive(FromPyObject)]
pub(crate) enum Source {
    File(PathBuf),
    Lines(Vec<String>),
}

/// `hear` gets the fields of each step. An exception, Ctrl-C too, is raised once the checkpoint is up to date.
#[pyfunction]
pub(crate) fn finetune(
    path: PathBuf,
    loading: Loading,
    data: Source,
    output: PathBuf,
    given: Given,
    hear: &Bound<'_, PyAny>,
) -> Result<()> {
    let (py, hear, mut options, mut raised) = (hear.py(), hear.as_unbound(), given.options()?, None);
    options.placement = loading.placement(py)?;
    let tell = |py: Python<'_>, progress| {
        if let Progress::Step(step) = progress {
            let (loss, seconds) = (step.loss.mean(), step.time.as_secs_f64());
            let rates = (step.learning_rate, step.gradient_norm);
            hear.call1(
                py,
                (step.number, step.steps, loss, step.validation_loss, rates.0, rates.1, step.tokens, seconds),
            )?;
        }
        py.check_signals()
    };
    let outcome = py.detach(|| {
        let data = match data {
            Source::File(path) => Data::open(path)?,
            Source::Lines(lines) => Data::new("<list>.jsonl", lines.join("\n")),
        };
        tensorite_tuning::finetune(Gguf::open(path)?, registry(), data, &output, &options, |progress| {
            raised = raised.take().or_else(|| Python::attach(|py| tell(py, progress)).err());
            if raised.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })
    });
    raised.map_or_else(|| Ok(outcome?), |error| Err(error.into()))
}
