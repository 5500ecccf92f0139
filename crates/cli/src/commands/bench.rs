//! `tensorite bench`: times the same work as llama-bench.

use super::bench_sequences;
use crate::{
    Usage,
    compute::ComputeArgs,
    locate::{ModelArg, Needs},
    profile::AllLimits,
};
use anyhow::{Result, ensure};
use clap::builder::ArgPredicate::IsPresent;
use serde_json::json;
use std::{
    fmt,
    io::{self, Write},
    num::NonZeroUsize,
    time::Instant,
};
use tensorite::Device;
use tensorite_models::{Context, Logits, Ranks};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) model: ModelArg,

    /// Lengths of prompts to read; 0 skips the test
    #[arg(short = 'p', long, value_name = "N", value_delimiter = ',', default_value = "512")]
    #[arg(default_value_if("train", "true", "1024"), default_value_if("sequences", IsPresent, "0"))]
    pub(super) n_prompt: Vec<usize>,

    /// Numbers of tokens to generate; 0 skips the test
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128")]
    #[arg(default_value_if("sequences", IsPresent, "64"))]
    n_gen: Vec<usize>,

    /// Numbers of tokens that are in the cache before each test
    #[arg(short = 'd', long, alias = "n-depth", value_name = "N", value_delimiter = ',', default_value = "0")]
    #[arg(default_value_if("sequences", IsPresent, "256"))]
    depth: Vec<usize>,

    /// Generate for so many sequences at once, through the engine (then -p 0 -n 64 -d 256 by default)
    #[arg(long, value_name = "N", value_delimiter = ',')]
    sequences: Vec<NonZeroUsize>,

    /// Timed runs of each test
    #[arg(short, long, value_name = "RUNS", default_value = "5")]
    pub(super) repetitions: NonZeroUsize,

    /// The most tokens that are computed at once [default: 512]
    #[arg(short, long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    /// Skip the untimed run before each test
    #[arg(long)]
    pub(super) no_warmup: bool,

    /// Print one JSON object for each test, and do not measure the bandwidth
    #[arg(long)]
    pub(super) json: bool,

    /// Time steps of finetune instead, on -p tokens (then 1024 by default), and give their memory
    #[arg(long, conflicts_with_all = ["n_gen", "depth", "batch", "sequences"])]
    pub(super) train: bool,

    /// The rank of the adapter that is trained [default: 16]
    #[arg(long, value_name = "R", requires = "train", conflicts_with = "lora")]
    pub(super) rank: Option<NonZeroUsize>,

    /// Train without computing layers twice: faster, in much more memory
    #[arg(long, requires = "train")]
    pub(super) no_recompute: bool,

    #[command(flatten)]
    pub(super) compute: ComputeArgs,
}

#[derive(Clone, Copy)]
enum Test {
    /// All the tokens at once, until the last one's logits are on the host.
    Prompt(usize),
    /// One token at a time, each until its logits are on the host.
    Generation(usize),
    /// So many steps, each of which gives so many sequences their likeliest token.
    Batch { sequences: usize, steps: usize },
}

impl Test {
    fn tokens(self) -> usize {
        let (Self::Prompt(tokens) | Self::Generation(tokens) | Self::Batch { steps: tokens, .. }) = self;
        tokens
    }

    /// The tokens in the cache at its end.
    fn length(self, depth: usize) -> usize {
        match self {
            Self::Batch { sequences, steps } => bench_sequences::cache_tokens(sequences, depth, steps),
            _ => depth.saturating_add(self.tokens()),
        }
    }

    fn warm_up(self) -> Self {
        match self {
            Self::Generation(_) => Self::Generation(1),
            _ => self,
        }
    }

    /// Appends random tokens to the context, and gives the tokens a second.
    fn run(self, context: &mut Context, random: &mut fastrand::Rng) -> Result<f64> {
        let vocabulary = context.model().config().vocabulary as u32;
        let tokens: Vec<_> = (0..self.tokens()).map(|_| random.u32(..vocabulary)).collect();
        let started = Instant::now();
        for piece in tokens.chunks(if let Self::Prompt(all) = self { all } else { 1 }) {
            context.feed(piece, Logits::Last)?;
        }
        Ok(tokens.len() as f64 / started.elapsed().as_secs_f64())
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Prompt(tokens) => format!("pp{tokens}"),
            Self::Generation(tokens) => format!("tg{tokens}"),
            Self::Batch { sequences, .. } => format!("batch{sequences}"),
        })
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    ensure!(
        !args.compute.common.verify,
        Usage("--verify would be all that bench times; give it to logits or run".into())
    );
    if args.train {
        return super::bench_training::run(&args);
    }
    let is_named_well = args.sequences.is_empty() || args.n_gen.len() == 1;
    ensure!(is_named_well, Usage("--sequences takes one number of steps for -n".into()));
    let generations = args.n_gen.iter().filter(|_| args.sequences.is_empty()).map(|&tokens| Test::Generation(tokens));
    let batches = args.sequences.iter().map(|count| Test::Batch { sequences: count.get(), steps: args.n_gen[0] });
    let tests = args.n_prompt.iter().copied().map(Test::Prompt).chain(generations).chain(batches);
    let tests: Vec<_> = tests.filter(|test| test.tokens() > 0).collect();
    ensure!(!tests.is_empty(), Usage("-p 0 and -n 0 leave nothing to measure".into()));
    let (mut compute, mut profile) = args.compute.prepare()?;
    compute.set_batch(args.batch);
    compute.set_batch(args.sequences.iter().copied().max().filter(|most| most.get() > compute.batch()));
    // One placement serves all tests, so that their speeds compare.
    let deepest = args.depth.iter().copied().fold(0, usize::max);
    let length = tests.iter().map(|test| test.length(deepest)).fold(0, usize::max);
    let model = compute.load(&args.model.open_for(Needs::Logits)?, length, Logits::Last)?;
    let devices = &compute.used;
    let bytes: f64 = devices.iter().map(|device| model.bytes_per_token(device) as f64).sum();

    // Rank 0 knows only its own devices and weights, which say nothing of the bandwidth of all.
    let ranks = compute.ranks().map_or(1, Ranks::count);

    let (mut out, mut limits, mut bandwidth) = (io::stdout(), AllLimits::default(), None);
    if !args.json || profile.is_on() {
        let mut context = compute.context(&model, 1)?;
        limits = AllLimits::measure(context.session(), devices);
        // Devices take turns, so the times that they need to read their weights add up.
        let seconds = |device| Some(model.bytes_per_token(device) as f64 / limits.of(device)?.bytes_per_second);
        bandwidth = devices.iter().map(seconds).sum::<Option<f64>>().map(|seconds| bytes / seconds);
        if !args.json {
            let described = devices.iter().map(|device| format!("{} ({})", device.name(), device.info().description));
            writeln!(out, "{}, threads: {}", Vec::from_iter(described).join(", "), context.session().threads())?;
            let gives = bandwidth.map(|bandwidth| format!("; memory gives {:.1} GB/s", bandwidth / 1e9));
            match ranks {
                1 => writeln!(
                    out,
                    "A generated token reads {:.1} MB of weights{}.\n",
                    bytes / 1e6,
                    gives.unwrap_or_default()
                ),
                _ => writeln!(out, "That is rank 0, which shares the layers with {} more.\n", ranks - 1),
            }?;
            let last = if ranks == 1 { "     GB/s  of bandwidth" } else { "" };
            writeln!(out, "test       depth    tokens/s     slowest     fastest{last}")?;
        }
    }

    let names = Vec::from_iter(devices.iter().map(Device::name)).join(",");
    for (&depth, &test) in args.depth.iter().flat_map(|depth| tests.iter().map(move |test| (depth, test))) {
        let title = format!("{test} at depth {depth}");
        let (samples, threads) = if let Test::Batch { sequences, steps } = test {
            let samples =
                bench_sequences::sample(&args, (&compute, &model), [sequences, depth, steps], &profile, title)?;
            (samples, compute.context(&model, 1)?.session().threads())
        } else {
            let mut context = compute.context(&model, test.length(depth))?;
            let samples = sample(&args, &mut context, test, depth)?;
            profile.record(&title, context.session());
            (samples, context.session().threads())
        };

        let [slowest, median, fastest] = spread(&samples);
        if args.json {
            let row = json!({
                "test": test.to_string(), "depth": depth, "device": names, "ranks": ranks,
                "threads": threads, "tokens_per_second": median, "samples": samples,
            });
            writeln!(out, "{row}")?;
            continue;
        }
        write!(out, "{test:<9} {depth:>6} {median:>11.2} {slowest:>11.2} {fastest:>11.2}")?;
        // A prompt shares each read of a weight among its tokens, so bandwidth says little about it.
        if let (Test::Generation(_), 1) = (test, ranks) {
            let read = median * bytes;
            let share = bandwidth.map(|bandwidth| format!(" {:>12.0}%", 100.0 * read / bandwidth));
            write!(out, " {:>8.1}{}", read / 1e9, share.unwrap_or_default())?;
        }
        writeln!(out)?;
    }
    profile.finish(&limits)
}

/// The least, the median and the greatest.
pub(super) fn spread(samples: &[f64]) -> [f64; 3] {
    let (mut sorted, len) = (samples.to_vec(), samples.len());
    sorted.sort_by(f64::total_cmp);
    [sorted[0], sorted[len / 2].midpoint(sorted[(len - 1) / 2]), sorted[len - 1]]
}

/// The speed of each timed run. Only their steps are left in the session's profile.
fn sample(args: &Args, context: &mut Context, test: Test, depth: usize) -> Result<Vec<f64>> {
    let random = &mut fastrand::Rng::with_seed(0);
    if depth > 0 {
        Test::Prompt(depth).run(context, random)?;
    }
    if !args.no_warmup {
        test.warm_up().run(context, random)?;
    }
    context.session().take_profile();
    let mut timed = || {
        context.truncate(depth);
        // A window or a recurrent state may have to be read again, which is not part of the test.
        context.feed(&[], Logits::None)?;
        test.run(context, random)
    };
    (0..args.repetitions.get()).map(|_| timed()).collect()
}
