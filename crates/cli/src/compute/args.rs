//! The options of every command that computes.

use super::Compute;
use crate::{Usage, profile::Profile, progress::note};
use anyhow::{Context as _, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::num::{NonZeroUsize, ParseIntError};
use std::path::PathBuf;
use tensorite::{DType, Device, DeviceKind, Registry, gguf::Gguf};
use tensorite_models::{Adapter, PlacementOptions, Ranks};

#[derive(clap::Args)]
pub(crate) struct DeviceArgs {
    /// Threads to compute with [default: as many as affinity and quotas allow]
    #[arg(short, long, value_name = "N")]
    pub(crate) threads: Option<NonZeroUsize>,

    /// The devices, as `tensorite devices` names them, separated by commas [default: the best one]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    device: Vec<String>,

    /// Time every step: print a summary, and write a trace for Perfetto or Chrome
    #[arg(long, value_name = "TRACE.json")]
    pub(crate) profile: Option<PathBuf>,

    /// Compare every step with the reference, and stop at the first that differs or yields NaN (slow)
    #[arg(long, conflicts_with = "profile")]
    pub(crate) verify: bool,
}

impl DeviceArgs {
    /// For a command that has no run to profile or verify.
    pub(crate) fn refuse_watching(&self, reason: &str) -> Result<()> {
        ensure!(self.profile.is_none(), Usage(format!("{reason}, so it takes no --profile")));
        ensure!(!self.verify, Usage(format!("{reason}, so it takes no --verify")));
        Ok(())
    }

    /// The devices that were named, or the best one. It says so if that leaves a GPU unused.
    pub(crate) fn devices(&self, registry: &Registry) -> Result<Vec<Device>> {
        self.devices_for(registry, None)
    }

    fn devices_for(&self, registry: &Registry, gpu_layers: Option<usize>) -> Result<Vec<Device>> {
        let mut devices = Vec::new();
        for name in &self.device {
            let device = registry.device(name)?;
            ensure!(!devices.contains(&device), Usage(format!("--device names {name} twice")));
            devices.push(device);
        }
        if devices.is_empty() {
            devices.push(registry.best()?);
        }
        devices
            .iter()
            .for_each(|device| tracing::debug!("computing on {}: {}", device.name(), device.info().description));

        let is_asked = gpu_layers > Some(0) && devices.iter().all(|device| device.info().kind == DeviceKind::Cpu);
        let reason = match (self.device.is_empty(), is_asked) {
            (true, false) if gpu_layers != Some(0) => registry.missing_gpu(),
            (true, true) => registry.missing_gpu().or(Some("none was found, so --gpu-layers has no effect".into())),
            (false, true) => Some("--device names none, so --gpu-layers has no effect".into()),
            _ => None,
        };
        let subject = if devices[0].info().kind == DeviceKind::Cpu { "No GPU is" } else { "The best GPU is not" };
        reason.inspect(|reason| note(format_args!("{subject} used: {reason}.")));
        Ok(devices)
    }
}

/// The options of the commands that run a model.
#[derive(clap::Args)]
pub(crate) struct ComputeArgs {
    #[command(flatten)]
    pub(crate) common: DeviceArgs,

    /// A LoRA adapter for the model, as a GGUF file
    #[arg(long, value_name = "FILE")]
    lora: Option<PathBuf>,

    /// Each device's share of the layers, such as 3,1 [default: by free memory]
    #[arg(long, value_name = "SHARE", value_delimiter = ',', value_parser = share)]
    tensor_split: Option<Vec<f64>>,

    /// The most layers that are not on the CPU [default: as many as fit]
    #[arg(long, value_name = "N", value_parser = layers, allow_negative_numbers = true)]
    gpu_layers: Option<usize>,

    /// The type of the attention cache. The quantized ones take 53% and 28% of the memory
    #[arg(long, value_name = "TYPE", default_value = "f16", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(["f16", "q8_0", "q4_0"]).try_map(|name| name.parse::<DType>()))]
    cache_type: DType,

    #[arg(skip)]
    job: Option<(Ranks, Sharing)>,
}

/// What the ranks of a job share.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sharing {
    Layers,
    Gradients,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share: &f64| share.is_finite() && *share >= 0.0).ok_or("a share is a number, 0 or more")
}

/// llama.cpp has words for no limit.
fn layers(text: &str) -> Result<usize, ParseIntError> {
    if ["all", "auto", "-1"].contains(&text) { Ok(usize::MAX) } else { text.parse() }
}

impl ComputeArgs {
    /// Makes this process one of several ranks. A profile is of rank 0 alone.
    pub(crate) fn join(&mut self, ranks: &Ranks, sharing: Sharing) {
        self.common.profile.take_if(|_| ranks.own() > 0);
        self.job = Some((ranks.clone(), sharing));
    }

    /// Finds the devices, so that a wrong name is known before a download or a load.
    pub(crate) fn prepare(&self) -> Result<(Compute, Profile)> {
        let (registry, mut options) = (Registry::new(), PlacementOptions::default());
        // Only an engine that speculates uses it.
        options.draft_layer = false;
        options.devices = self.common.devices_for(&registry, self.gpu_layers)?;
        if let Some(shares) = &self.tensor_split {
            let (given, wanted) = (shares.len(), options.devices.len());
            ensure!(
                given == wanted,
                Usage(format!("--tensor-split needs a share for each device: {wanted}, not {given}"))
            );
            ensure!(shares.iter().any(|&share| share > 0.0), Usage("--tensor-split needs a share above 0".into()));
        }
        (options.shares, options.gpu_layers) = (self.tensor_split.clone(), self.gpu_layers);
        if let Some(path) = &self.lora {
            options.adapter = Some(Adapter::from_gguf(&Gguf::open(path)?).with_context(|| path.display().to_string())?);
        }
        if let Some((ranks, Sharing::Layers)) = &self.job {
            ensure!(!self.common.verify, Usage("--verify would see only the layers of rank 0: run it alone".into()));
            options.ranks = Some(ranks.clone());
        }
        options.context.cache = self.cache_type;
        options.context.stream.threads = self.common.threads;
        options.context.stream.profile = self.common.profile.is_some();
        let (verify, ranks) = (self.common.verify, self.job.clone().map(|(ranks, _)| ranks));
        Ok((
            Compute { registry, options, verify, ranks, used: Vec::new(), sequences: None },
            Profile::new(&self.common)?,
        ))
    }
}
