//! The options that decide what is learnt, and their defaults.

use super::checkpoint::{Identity, UNSET};
use super::{USUAL_RANK, batches::Batches, documents::Document};
use crate::{Usage, progress::note};
use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use tensorite::train::{Decay, Schedule};
use tensorite_models::{Adapter, Config, TrainerOptions};

/// The tokens in a window of text, unless the user sets them or the model was trained for fewer.
const USUAL_WINDOW: usize = 512;

/// Without --steps or --epochs: so many passes, but enough steps for a small file to be learnt.
const USUAL_PASSES: usize = 3;
const FEWEST_STEPS: usize = 100;

/// Without --validation, this many tokens are held out, if they are at most a twentieth. A smaller file is likely to
/// say each thing only once.
const USUAL_VALIDATION: usize = 4096;

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub(crate) struct TrainingArgs {
    /// Steps of the optimizer [default: 3 passes over the file, but at least 100]
    #[arg(long, value_name = "N", value_parser = count())]
    steps: Option<usize>,

    /// Passes over the file, in place of --steps
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=10_000))]
    epochs: Option<usize>,

    /// The adapter's rank. With --lora, training goes on from that adapter instead
    #[arg(long, value_name = "R", default_value_t = USUAL_RANK, value_parser = count(), conflicts_with = "lora")]
    rank: usize,

    /// The adapter's changes are scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "A", value_parser = positive, conflicts_with = "lora")]
    alpha: Option<f32>,

    /// The highest learning rate
    #[arg(long, value_name = "RATE", default_value_t = 5e-4, value_parser = positive, alias = "learning-rate")]
    lr: f32,

    /// How the learning rate falls to zero after the warm-up
    #[arg(long, value_name = "HOW", default_value = "cosine", value_parser = ["cosine", "linear", "constant"])]
    schedule: String,

    /// The steps in which the learning rate rises [default: a twentieth of them]
    #[arg(long, value_name = "STEPS")]
    warmup: Option<usize>,

    /// AdamW's weight decay
    #[arg(long, value_name = "X", default_value_t = 0.01, value_parser = fraction)]
    weight_decay: f32,

    /// The greatest norm of a step's gradient
    #[arg(long, value_name = "NORM", default_value_t = 1.0, value_parser = positive)]
    clip: f32,

    /// The most tokens in a window of text, or in a chat [default: 512, or what the longest chat needs]
    #[arg(short, long, value_name = "N", value_parser = count())]
    ctx_size: Option<usize>,

    /// The most tokens that are computed at once; short examples share a batch [default: as -c]
    #[arg(short, long, value_name = "N", value_parser = count())]
    batch: Option<usize>,

    /// The batches whose gradients make one step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count())]
    pub(crate) accumulate: usize,

    /// The share of the file that is not learnt but measured, such as 0.05 [default: 4,096 tokens of a large file]
    #[arg(long, value_name = "SHARE", value_parser = fraction)]
    validation: Option<f32>,

    /// Decides the adapter's first values, the order of the examples, and what is held out
    #[arg(short, long, value_name = "S", default_value_t = 0)]
    seed: u64,

    /// Keep the file's order, cut texts at the same places in each pass, and hold out the end
    #[arg(long)]
    no_shuffle: bool,

    /// Keep every layer's values instead of computing them twice: faster, in much more memory
    #[arg(long)]
    no_recompute: bool,
}

/// Steps are counted in `f32`, as are the places in a batch.
pub(crate) fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 24)
}

fn positive(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|number: &f32| number.is_finite() && *number > 0.0).ok_or("it is a number above 0")
}

fn fraction(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|number| (0.0..1.0).contains(number)).ok_or("it is a number from 0 to below 1")
}

impl TrainingArgs {
    fn alpha(&self) -> f32 {
        self.alpha.unwrap_or(2.0 * self.rank as f32)
    }

    /// What clap cannot check.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some((length, batch)) = self.ctx_size.zip(self.batch) {
            let fault = format!("a batch of {batch} tokens (-b) cannot hold an example of {length} (-c)");
            ensure!(batch >= length, Usage(fault));
        }
        Ok(())
    }

    pub(crate) fn untrained(&self, config: &Config) -> tensorite::Result<Adapter> {
        Adapter::untrained(config, self.rank, self.alpha(), self.seed)
    }

    pub(crate) fn trainer(&self) -> TrainerOptions {
        let mut options = TrainerOptions::default();
        (options.clip, options.recompute) = (self.clip, !self.no_recompute);
        options.optimizer.weight_decay = self.weight_decay;
        options
    }

    /// The most tokens that a chat may have, and what sets that limit.
    pub(crate) fn longest_chat(&self, config: &Config) -> (usize, &'static str) {
        match (self.ctx_size, self.batch) {
            (Some(length), _) => (length, "-c is"),
            (None, Some(batch)) if batch < config.trained_context => (batch, "-b is"),
            _ => (config.trained_context, "the model was trained for"),
        }
    }

    /// The documents with the sizes that suit them. `start` is the token that the model begins a text with.
    pub(crate) fn batches(&self, documents: Vec<Document>, start: Option<u32>, config: &Config) -> Batches {
        let window = self.ctx_size.unwrap_or(USUAL_WINDOW.min(self.longest_chat(config).0));
        let mut longest = window;
        for document in &documents {
            let Document::Chat(examples) = document else { continue };
            longest = examples.iter().map(|example| example.inputs().len()).fold(longest, usize::max);
        }
        if longest > config.trained_context {
            note(format_args!(
                "The model was trained for {} tokens, and may lose its way beyond them.",
                config.trained_context
            ));
        }
        let (size, seed) = (self.batch.unwrap_or(longest), Some(self.seed).filter(|_| !self.no_shuffle));
        Batches { documents, start, window, size, seed }
    }

    pub(crate) fn hold_out(&self, batches: &mut Batches) -> Result<Batches> {
        let all = batches.inputs();
        let wanted = match self.validation {
            Some(share) => (all as f64 * f64::from(share)).ceil() as usize,
            None if all >= 20 * USUAL_VALIDATION => USUAL_VALIDATION,
            None => 0,
        };
        let held = batches.hold_out(wanted);
        let is_denied = self.validation.is_some() && wanted > 0 && held.inputs() == 0;
        ensure!(!is_denied, "the file is too small to hold out a part: leave out --validation");
        Ok(held)
    }

    pub(crate) fn schedule(&self, batches: &Batches) -> Result<Schedule> {
        let steps_for =
            |passes| (0..passes).map(|pass| batches.pass(pass).len()).sum::<usize>().div_ceil(self.accumulate);
        let steps = self.steps.or_else(|| self.epochs.map(steps_for));
        let steps = steps.unwrap_or_else(|| steps_for(USUAL_PASSES).max(FEWEST_STEPS));
        let mut schedule = Schedule::new(self.lr, steps);
        schedule.warmup = self.warmup.unwrap_or(steps / 20);
        ensure!(schedule.warmup <= steps, Usage(format!("--warmup is longer than the run, which has {steps} steps")));
        schedule.decay = match &self.schedule[..] {
            "cosine" => Decay::Cosine,
            "linear" => Decay::Linear,
            _ => Decay::Constant,
        };
        Ok(schedule)
    }

    /// The options that change what is learnt.
    pub(crate) fn identity(&self) -> Identity {
        fn shown(option: Option<impl ToString>) -> String {
            option.map_or(UNSET.into(), |value| value.to_string())
        }
        vec![
            ("--steps", shown(self.steps)),
            ("--epochs", shown(self.epochs)),
            ("--rank", self.rank.to_string()),
            ("--alpha", self.alpha().to_string()),
            ("--lr", self.lr.to_string()),
            ("--schedule", self.schedule.clone()),
            ("--warmup", shown(self.warmup)),
            ("--weight-decay", self.weight_decay.to_string()),
            ("--clip", self.clip.to_string()),
            ("--ctx-size", shown(self.ctx_size)),
            ("--batch", shown(self.batch)),
            ("--accumulate", self.accumulate.to_string()),
            ("--validation", shown(self.validation)),
            ("--seed", self.seed.to_string()),
            ("--no-shuffle", shown(self.no_shuffle.then_some("set"))),
        ]
    }
}
