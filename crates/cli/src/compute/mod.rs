//! Puts a model on its devices, as a command's options say.

mod args;
mod engine;

pub(crate) use args::{ComputeArgs, DeviceArgs, Sharing};
pub(crate) use engine::{SpeculationArgs, first_length, longest_context};

use crate::{Usage, progress::note, ranks};
use anyhow::{Result, ensure};
use std::{collections::BTreeSet, num::NonZeroUsize};
use tensorite::{DType, Device, DeviceKind, Fallback, Registry, StreamOptions, gguf::Gguf};
use tensorite_models::{
    Adapter, Config, Context, EncoderOptions, Logits, Model, Placement, PlacementOptions, Ranks, Trainer,
    TrainerOptions,
};
use tensorite_text::Tokenizer;

/// An encoder runs on the first of the devices. The others, and then the CPU, take the ops that it lacks.
pub(crate) fn encoder_options(registry: &Registry, devices: &[Device]) -> EncoderOptions {
    let cpu = registry.devices().iter().find(|device| device.info().kind == DeviceKind::Cpu);
    let mut options = EncoderOptions::default();
    options.fallbacks = devices[1..].iter().chain(cpu.filter(|cpu| !devices.contains(cpu))).cloned().collect();
    options
}

/// How many of a model's tokens differ from a tokenizer's.
pub(crate) fn other_tokens(gguf: &Gguf, tokenizer: &Tokenizer) -> Result<usize> {
    let own = Tokenizer::from_gguf(gguf.metadata())?;
    let sizes = [&own, tokenizer].map(Tokenizer::vocabulary_size);
    let shared = 0..sizes[0].min(sizes[1]) as u32;
    Ok(shared.filter(|&token| own.bytes(token) != tokenizer.bytes(token)).count() + sizes[0].abs_diff(sizes[1]))
}

/// Loads a model and makes its contexts as the user asked.
#[derive(Clone)]
pub(crate) struct Compute {
    registry: Registry,
    options: PlacementOptions,
    pub(crate) verify: bool,
    ranks: Option<Ranks>,
    /// The devices that the model uses, once it is loaded.
    pub(crate) used: Vec<Device>,
    /// The most requests that its engine runs at once, if the user said.
    pub(crate) sequences: Option<usize>,
}

impl Compute {
    /// Sets the most tokens that are computed at once, if that is given.
    pub(crate) fn set_batch(&mut self, batch: Option<NonZeroUsize>) {
        self.options.context.batch = batch.map_or(self.options.context.batch, NonZeroUsize::get);
    }

    /// The most tokens that are computed at once.
    pub(crate) fn batch(&self) -> usize {
        self.options.context.batch
    }

    /// The device and options for a model that turns out to be an encoder.
    pub(crate) fn for_encoder(&self) -> Result<(&Device, EncoderOptions)> {
        let PlacementOptions { devices, shares, gpu_layers, adapter, context, .. } = &self.options;
        for (flag, is_given) in [
            ("--tensor-split", shares.is_some()),
            ("--gpu-layers", gpu_layers.is_some()),
            ("--lora", adapter.is_some()),
            ("--cache-type", context.cache != DType::F16),
        ] {
            ensure!(!is_given, Usage(format!("the model is an encoder, which takes no {flag}")));
        }
        let mut options = encoder_options(&self.registry, devices);
        options.stream = context.stream.clone();
        Ok((&devices[0], options))
    }

    /// Places a model and loads it.
    pub(crate) fn load(&mut self, gguf: &Gguf, length: usize, logits: Logits) -> Result<Model> {
        Ok(self.place(gguf, length, logits)?.load()?)
    }

    /// Places a model so that a context of `length` fits beside it, and tells the user what is worth knowing.
    pub(crate) fn place<'a>(&mut self, gguf: &'a Gguf, length: usize, logits: Logits) -> Result<Placement<'a>> {
        (self.options.context.length, self.options.logits) = (length, logits);
        if let Some(ranks) = self.options.ranks.as_ref().filter(|ranks| ranks.own() == 0) {
            ranks::order_loading(ranks, &self.identity(gguf)?, &self.options.context)?;
        }
        let placement = Placement::new(gguf, &self.registry, &self.options)?;
        self.tell_placement(&placement)?;
        Ok(placement)
    }

    pub(crate) fn tell_placement(&mut self, placement: &Placement<'_>) -> tensorite::Result<()> {
        self.used = placement.devices();
        let verbose = tracing::enabled!(tracing::Level::DEBUG);
        if verbose || self.used.len() > 1 || self.used != self.options.devices || self.options.ranks.is_some() {
            let rank = self.ranks().map(|ranks| format!("rank {}, ", ranks.own())).unwrap_or_default();
            placement.parts()?.iter().for_each(|part| note(format!("{rank}{part}")));
        }
        let PlacementOptions { devices, shares, gpu_layers, .. } = &self.options;
        if shares.is_none() && *gpu_layers != Some(0) && self.used.iter().all(|it| it.info().kind == DeviceKind::Cpu) {
            let gpus = devices.iter().filter(|device| device.info().kind > DeviceKind::Cpu);
            gpus.for_each(|gpu| note(format_args!("{} is not used: it has no room for a layer.", gpu.name())));
        }
        self.tell_fallbacks(placement.fallbacks().iter());
        Ok(())
    }

    /// Names the ops that run on another device than their own.
    pub(crate) fn tell_fallbacks<'a>(&self, fallbacks: impl Iterator<Item = &'a Fallback>) {
        if tracing::enabled!(tracing::Level::DEBUG) {
            let mut seen = BTreeSet::new();
            fallbacks.filter(|fallback| seen.insert(fallback.to_string())).for_each(note);
        } else {
            let kinds = fallbacks.map(|one| (one.from.name(), one.to.name(), one.op.name()));
            for kinds in Vec::from_iter(BTreeSet::from_iter(kinds)).chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
                let ((from, to, _), ops) = (kinds[0], Vec::from_iter(kinds.iter().map(|kind| kind.2)).join(", "));
                note(format_args!("Some ops run on {to}, because {from} lacks them: {ops} (-v says why)."));
            }
        }
    }

    /// The devices that were named, or the best one.
    pub(crate) fn named(&self) -> &[Device] {
        &self.options.devices
    }

    /// The ranks that this process is one of, unless it is alone.
    pub(crate) fn ranks(&self) -> Option<&Ranks> {
        self.ranks.as_ref()
    }

    /// What must be the same on all the ranks that share a model's layers.
    pub(crate) fn identity(&self, gguf: &Gguf) -> Result<tensorite_tuning::Identity> {
        let adapter = self.options.adapter.as_ref().map(tensorite_tuning::of_adapter).unwrap_or_default();
        Ok(vec![("model", ranks::fingerprint(gguf)?), ("adapter", adapter)])
    }

    pub(crate) fn stream(&self) -> &StreamOptions {
        &self.options.context.stream
    }

    pub(crate) fn refuse_cache_type(&self, work: &str) -> Result<()> {
        let is_plain = self.options.context.cache == DType::F16;
        ensure!(is_plain, Usage(format!("{work} keeps no cache, so it takes no --cache-type")));
        Ok(())
    }

    /// For one that gets what the first has left of the devices, in this process alone.
    fn for_second_model(&self) -> Self {
        let mut own = self.clone();
        (own.options.adapter, own.options.ranks, own.options.shares, own.ranks) = (None, None, None, None);
        own
    }

    /// The same for one that the first is compared with, which shows what an adapter or a quantized cache changes too.
    pub(crate) fn for_reference(&self) -> Self {
        let mut own = self.for_second_model();
        (own.options.context.cache, own.options.context.stream.profile) = (DType::F16, false);
        own
    }

    /// Where a model may be placed for training.
    pub(crate) fn for_training(&self) -> Result<(&Registry, PlacementOptions)> {
        self.refuse_cache_type("training")?;
        Ok((&self.registry, self.options.clone()))
    }

    /// Loads a model to train on batches of so many tokens, with the adapter that was named or else a new one.
    pub(crate) fn load_to_train(
        &mut self,
        gguf: &Gguf,
        tokens: usize,
        training: &TrainerOptions,
        new: impl FnOnce(&Config) -> tensorite::Result<Adapter>,
    ) -> Result<(Model, Adapter)> {
        let (registry, options) = self.for_training()?;
        let (placement, start) = tensorite_tuning::place(gguf, registry, options, tokens, training, new)?;
        self.tell_placement(&placement)?;
        Ok((placement.load()?, start))
    }

    /// A trainer that computes as the user asked.
    pub(crate) fn trainer(&self, model: Model, start: Adapter, mut options: TrainerOptions) -> Result<Trainer> {
        (options.stream, options.ranks) = (self.stream().clone(), self.ranks.clone());
        let mut trainer = Trainer::new(&model, &start, &options)?;
        trainer.session().set_verify(self.verify);
        Ok(trainer)
    }

    /// An empty sequence of at most `length` tokens.
    pub(crate) fn context(&self, model: &Model, length: usize) -> Result<Context> {
        let mut options = self.options.context.clone();
        options.length = length;
        let mut context = Context::new(model, &options)?;
        context.session().set_verify(self.verify);
        Ok(context)
    }
}
