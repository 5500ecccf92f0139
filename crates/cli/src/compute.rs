//! The options of every command that computes.

use crate::profile::Profile;
use anyhow::{Result, ensure};
use std::{num::NonZeroUsize, path::PathBuf};
use tensorite::{Device, Registry};
use tensorite_models::{Context, ContextOptions, Model};

#[derive(clap::Args)]
pub(crate) struct ComputeArgs {
    /// Threads to compute with [default: as many as affinity and quotas allow]
    #[arg(short, long, value_name = "N")]
    pub(crate) threads: Option<NonZeroUsize>,

    /// The device, as `tensorite devices` names it [default: the best one]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,

    /// Time every step: print a summary, and write a trace for Perfetto or Chrome
    #[arg(long, value_name = "TRACE.json")]
    pub(crate) profile: Option<PathBuf>,
}

impl ComputeArgs {
    /// The device that was named, or the best one.
    pub(crate) fn device(&self) -> Result<Device> {
        ensure!(self.device.len() < 2, "computing on several devices is not supported: name one in --device");
        let registry = Registry::new();
        let device = match self.device.first() {
            Some(name) => registry.device(name)?,
            None => registry.best()?,
        };
        tracing::debug!("computing on {}: {}", device.info().name, device.info().description);
        Ok(device)
    }

    /// An empty sequence of at most `length` tokens, computed `batch` at a time if that is given.
    pub(crate) fn context(&self, model: &Model, length: usize, batch: Option<NonZeroUsize>) -> Result<Context> {
        let mut options = ContextOptions::default();
        options.length = length;
        options.batch = batch.map_or(options.batch, NonZeroUsize::get);
        options.stream.threads = self.threads;
        options.stream.profile = self.profile.is_some();
        Ok(Context::new(model, &options)?)
    }

    /// The collector of step times, which does nothing without `--profile`.
    pub(crate) fn profiler(&self) -> Result<Profile> {
        Profile::new(self.profile.as_deref())
    }
}
