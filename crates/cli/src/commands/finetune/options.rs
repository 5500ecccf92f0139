//! The flags that decide what is learnt.

use tensorite::train::Decay;
use tensorite_tuning::Options;

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub(super) struct TrainingArgs {
    /// Steps of the optimizer [default: 3 passes over the file, but at least 100]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,

    /// Passes over the file, in place of --steps
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    epochs: Option<usize>,

    /// The adapter's rank. With --lora, training goes on from that adapter instead
    #[arg(long, value_name = "R", default_value_t = Options::default().rank, conflicts_with = "lora")]
    rank: usize,

    /// The adapter's changes are scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "A", conflicts_with = "lora")]
    alpha: Option<f32>,

    /// The highest learning rate
    #[arg(long, value_name = "RATE", default_value_t = Options::default().lr, alias = "learning-rate")]
    lr: f32,

    /// How the learning rate falls to zero after the warm-up
    #[arg(long, value_name = "HOW", default_value = "cosine", value_parser = ["cosine", "linear", "constant"])]
    schedule: String,

    /// The steps in which the learning rate rises [default: a twentieth of them]
    #[arg(long, value_name = "STEPS")]
    warmup: Option<usize>,

    /// AdamW's weight decay
    #[arg(long, value_name = "X", default_value_t = Options::default().weight_decay)]
    weight_decay: f32,

    /// The greatest norm of a step's gradient
    #[arg(long, value_name = "NORM", default_value_t = Options::default().clip)]
    clip: f32,

    /// The most tokens in a window of text, or in a chat [default: 512, or what the longest chat needs]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<usize>,

    /// The most tokens that are computed at once; short examples share a batch [default: as -c]
    #[arg(short, long, value_name = "N")]
    batch: Option<usize>,

    /// The batches whose gradients make one step
    #[arg(long, value_name = "N", default_value_t = Options::default().accumulate)]
    accumulate: usize,

    /// The share of the file that is not learnt but measured, such as 0.05 [default: 4,096 tokens of a large file]
    #[arg(long, value_name = "SHARE")]
    validation: Option<f32>,

    /// The steps between measurements of that part's loss
    #[arg(long, value_name = "STEPS", default_value_t = Options::default().validate_every)]
    validate_every: usize,

    /// Decides the adapter's first values, the order of the examples, and what is held out
    #[arg(short, long, value_name = "S", default_value_t = Options::default().seed)]
    seed: u64,

    /// Keep the file's order, cut texts at the same places in each pass, and hold out the end
    #[arg(long)]
    no_shuffle: bool,

    /// Keep every layer's values instead of computing them twice: faster, in much more memory
    #[arg(long)]
    no_recompute: bool,
}

impl TrainingArgs {
    pub(super) fn options(&self) -> Options {
        let mut options = Options::default();
        (options.steps, options.epochs, options.warmup) = (self.steps, self.epochs, self.warmup);
        (options.rank, options.alpha, options.lr) = (self.rank, self.alpha, self.lr);
        (options.weight_decay, options.clip) = (self.weight_decay, self.clip);
        (options.ctx_size, options.batch, options.accumulate) = (self.ctx_size, self.batch, self.accumulate);
        (options.validation, options.validate_every, options.seed) = (self.validation, self.validate_every, self.seed);
        (options.shuffle, options.recompute, options.are_flags) = (!self.no_shuffle, !self.no_recompute, true);
        options.schedule = match &self.schedule[..] {
            "cosine" => Decay::Cosine,
            "linear" => Decay::Linear,
            _ => Decay::Constant,
        };
        options
    }
}
