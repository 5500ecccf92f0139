//! The options of a run, their defaults, and what follows from them and the data.

use crate::checkpoint::{Identity, UNSET};
use crate::{batches::Batches, documents::Document};
use std::time::Duration;
use tensorite::train::{Decay, Schedule};
use tensorite::{Result, ensure};
use tensorite_models::{Adapter, Config, PlacementOptions, Ranks, TrainerOptions};

/// The rank of a new adapter unless the user sets it.
pub const USUAL_RANK: usize = 16;

/// The tokens in a window of text, unless the user sets them or the model was trained for fewer.
const USUAL_WINDOW: usize = 512;

/// Without steps or epochs: so many passes, but enough steps for a small file to be learnt.
const USUAL_PASSES: usize = 3;
const FEWEST_STEPS: usize = 100;

/// Without a share, this many tokens are held out, if they are at most a twentieth. A smaller file is likely to say each
/// thing only once.
const USUAL_VALIDATION: usize = 4096;

/// Steps are counted in `f32`, as are the places in a batch.
const LARGEST_COUNT: usize = 1 << 24;
const MOST_EPOCHS: usize = 10_000;

/// How to fine-tune. The names are those of the command's flags.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Steps of the optimizer. By default, 3 passes over the data, but at least 100.
    pub steps: Option<usize>,
    /// Passes over the data, in place of `steps`.
    pub epochs: Option<usize>,
    /// That of a new adapter; 16 by default.
    pub rank: usize,
    /// A new adapter's changes are scaled by this over the rank. By default, twice the rank.
    pub alpha: Option<f32>,
    /// The highest learning rate; 0.0005 by default.
    pub lr: f32,
    /// How it falls after the warm-up; along a cosine by default.
    pub schedule: Decay,
    /// The steps in which it rises. By default, a twentieth of them.
    pub warmup: Option<usize>,
    /// AdamW's; 0.01 by default.
    pub weight_decay: f32,
    /// The greatest norm of a step's gradient; 1 by default.
    pub clip: f32,
    /// The most tokens in a window of text, or in a chat. By default, 512 or what the longest chat needs.
    pub ctx_size: Option<usize>,
    /// The most tokens that are computed at once. By default, as many as an example may have.
    pub batch: Option<usize>,
    /// The batches whose gradients make one step; 1 by default.
    pub accumulate: usize,
    /// The share of the data that is not learnt but measured. By default, 4,096 tokens of a large file.
    pub validation: Option<f32>,
    /// The steps between those measurements; 50 by default.
    pub validate_every: usize,
    /// Decides the adapter's first values, the order of the examples, and what is held out.
    pub seed: u64,
    /// If false, the data's order is kept, texts are cut at the same places in each pass, and the end is held out.
    pub shuffle: bool,
    /// If false, every layer's values are kept and not computed twice: faster, in much more memory.
    pub recompute: bool,
    /// The time between checkpoints; a minute by default.
    pub checkpoint_every: Duration,
    /// Whether to start anew even if there is a checkpoint.
    pub restart: bool,
    /// The devices, their shares, and in `context.stream` the threads. With an `adapter`, training goes on from that.
    pub placement: PlacementOptions,
    /// The processes that train together. Each adds `accumulate` batches to a step.
    #[doc(hidden)]
    pub ranks: Option<Ranks>,
    /// Whether messages spell an option as a flag.
    #[doc(hidden)]
    pub are_flags: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            steps: None,
            epochs: None,
            rank: USUAL_RANK,
            alpha: None,
            lr: 5e-4,
            schedule: Decay::Cosine,
            warmup: None,
            weight_decay: 0.01,
            clip: 1.0,
            ctx_size: None,
            batch: None,
            accumulate: 1,
            validation: None,
            validate_every: 50,
            seed: 0,
            shuffle: true,
            recompute: true,
            checkpoint_every: Duration::from_secs(60),
            restart: false,
            placement: PlacementOptions::default(),
            ranks: None,
            are_flags: false,
        }
    }
}

impl Options {
    /// Fails for what is wrong whatever the model and the data are. [`finetune`](crate::finetune) checks this too.
    pub fn check(&self) -> Result<()> {
        for (flag, count, most) in [
            ("--steps", self.steps, LARGEST_COUNT),
            ("--epochs", self.epochs, MOST_EPOCHS),
            ("--rank", Some(self.rank), LARGEST_COUNT),
            ("--ctx-size", self.ctx_size, LARGEST_COUNT),
            ("--batch", self.batch, LARGEST_COUNT),
            ("--accumulate", Some(self.accumulate), LARGEST_COUNT),
            ("--validate-every", Some(self.validate_every), LARGEST_COUNT),
        ] {
            let count = count.unwrap_or(1);
            ensure!((1..=most).contains(&count), "{} is {count}, and must be from 1 to {most}", self.name(flag));
        }
        for (flag, value) in [("--alpha", self.alpha()), ("--lr", self.lr), ("--clip", self.clip)] {
            ensure!(value.is_finite() && value > 0.0, "{} is {value}, and must be a number above 0", self.name(flag));
        }
        for (flag, value) in [("--weight-decay", self.weight_decay), ("--validation", self.validation.unwrap_or(0.0))] {
            ensure!((0.0..1.0).contains(&value), "{} is {value}, and must be from 0 to below 1", self.name(flag));
        }
        let [steps, epochs, length, batch] = ["--steps", "--epochs", "--ctx-size", "--batch"].map(|it| self.name(it));
        ensure!(self.steps.is_none() || self.epochs.is_none(), "{steps} cannot be used with {epochs}");
        if let Some((most, size)) = self.ctx_size.zip(self.batch) {
            ensure!(size >= most, "a batch of {size} tokens ({batch}) cannot hold an example of {most} ({length})");
        }
        self.steps.map_or(Ok(()), |steps| self.warmup(steps).map(drop))
    }

    /// An option as the caller spells it.
    pub(crate) fn name(&self, flag: &str) -> String {
        if self.are_flags { flag.into() } else { format!("`{}`", flag.trim_start_matches('-').replace('-', "_")) }
    }

    fn alpha(&self) -> f32 {
        self.alpha.unwrap_or(2.0 * self.rank as f32)
    }

    fn warmup(&self, steps: usize) -> Result<usize> {
        let warmup = self.warmup.unwrap_or(steps / 20);
        ensure!(warmup <= steps, "{} is longer than the run, which has {steps} steps", self.name("--warmup"));
        Ok(warmup)
    }

    /// The batches in a step, of all ranks together.
    pub(crate) fn batches_in_step(&self) -> usize {
        self.accumulate * self.ranks.as_ref().map_or(1, Ranks::count)
    }

    /// Whether this rank computes the batch of this index. The first also tells the caller, and touches files.
    pub(crate) fn is_own(&self, index: usize) -> bool {
        self.ranks.as_ref().is_none_or(|ranks| index % ranks.count() == ranks.own())
    }

    pub(crate) fn untrained(&self, config: &Config) -> Result<Adapter> {
        Adapter::untrained(config, self.rank, self.alpha(), self.seed)
    }

    pub(crate) fn trainer(&self) -> TrainerOptions {
        let mut options = TrainerOptions::default();
        (options.clip, options.recompute) = (self.clip, self.recompute);
        (options.stream, options.ranks) = (self.placement.context.stream.clone(), self.ranks.clone());
        options.optimizer.weight_decay = self.weight_decay;
        options
    }

    /// The most tokens that a chat may have, and what sets that limit.
    pub(crate) fn longest_chat(&self, config: &Config) -> (usize, String) {
        match (self.ctx_size, self.batch) {
            (Some(length), _) => (length, self.name("--ctx-size") + " is"),
            (None, Some(batch)) if batch < config.trained_context => (batch, self.name("--batch") + " is"),
            _ => (config.trained_context, "the model was trained for".into()),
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
        let (size, seed) = (self.batch.unwrap_or(longest), self.shuffle.then_some(self.seed));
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
        ensure!(!is_denied, "the file is too small to hold out a part: leave out {}", self.name("--validation"));
        Ok(held)
    }

    pub(crate) fn rates(&self, batches: &Batches) -> Result<Schedule> {
        let steps_for =
            |passes| (0..passes).map(|pass| batches.pass(pass).len()).sum::<usize>().div_ceil(self.batches_in_step());
        let steps = self.steps.or_else(|| self.epochs.map(steps_for));
        let steps = steps.unwrap_or_else(|| steps_for(USUAL_PASSES).max(FEWEST_STEPS));
        let mut schedule = Schedule::new(self.lr, steps);
        (schedule.warmup, schedule.decay) = (self.warmup(steps)?, self.schedule);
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
            ("--schedule", format!("{:?}", self.schedule).to_lowercase()),
            ("--warmup", shown(self.warmup)),
            ("--weight-decay", self.weight_decay.to_string()),
            ("--clip", self.clip.to_string()),
            ("--ctx-size", shown(self.ctx_size)),
            ("--batch", shown(self.batch)),
            ("--accumulate", self.batches_in_step().to_string()),
            ("--validation", shown(self.validation)),
            ("--seed", self.seed.to_string()),
            ("--no-shuffle", shown((!self.shuffle).then_some("set"))),
        ]
    }
}
