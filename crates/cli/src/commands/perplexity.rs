//! `tensorite perplexity`: how well a model predicts a text, by llama.cpp's method so that figures compare.
//!
//! The text is cut into chunks of one context, and what is left over is dropped. Each chunk starts with an empty cache,
//! and only its second half is scored, so that every prediction has some text to go on.

use crate::{
    compute::{ComputeArgs, check_logits},
    files::read_prose,
    locate::ModelArg,
    progress::Bar,
};
use anyhow::{Result, ensure};
use serde_json::json;
use std::{
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
};
use tensorite_models::Logits;
use tensorite_text::Tokenizer;

/// How many tokens' logits are held at once. With a large vocabulary, each token's are half a megabyte.
const SCORED_AT_ONCE: usize = 256;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The text; - is standard input
    #[arg(short, long)]
    file: PathBuf,

    /// The tokens in a chunk
    #[arg(short, long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(4..))]
    ctx_size: u32,

    /// Score only the first N chunks
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (text, (mut compute, mut profile)) = (read_prose(&args.file, None)?, args.compute.prepare()?);
    let gguf = args.model.open()?;
    let tokenizer = Tokenizer::from_gguf(gguf.metadata())?;
    let mut tokens = Vec::from_iter(tokenizer.start_token());
    tokens.extend(tokenizer.encode(&text)?);

    let (count, length) = (tokens.len(), args.ctx_size as usize);
    ensure!(count >= length, "the text has {count} tokens, but one chunk needs {length}: use more text, or lower -c");
    let chunks = (count / length).min(args.chunks.map_or(usize::MAX, NonZeroUsize::get));
    let model = compute.load(&gguf, length, Logits::All)?;
    let (vocabulary, mut context) = (model.config().vocabulary, compute.context(&model, length)?);
    if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
        anyhow::bail!("the tokenizer gives token {id}, but the model has only {vocabulary}");
    }

    let bar = Bar::count(format_args!("Scoring {chunks} chunks of {length} tokens"));
    let mut losses = Vec::new();
    for (done, chunk) in tokens.chunks_exact_mut(length).take(chunks).enumerate() {
        bar.set(done as u64, chunks as u64);
        chunk[0] = tokenizer.start_token().unwrap_or(chunk[0]);
        context.truncate(0);
        context.feed(&chunk[..length / 2], Logits::None)?;
        let (inputs, targets) = (&chunk[length / 2..length - 1], &chunk[length / 2 + 1..]);
        for (inputs, targets) in inputs.chunks(SCORED_AT_ONCE).zip(targets.chunks(SCORED_AT_ONCE)) {
            let logits = context.feed(inputs, Logits::All)?;
            check_logits(logits)?;
            losses.extend(logits.chunks(vocabulary).zip(targets).map(|(logits, &target)| loss(logits, target)));
        }
    }
    drop(bar);

    let scored = losses.len();
    let mean = losses.iter().sum::<f64>() / scored as f64;
    ensure!(mean.exp().is_finite(), "the perplexity is too large for a number: the model may be damaged");
    let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / scored as f64;
    let (perplexity, error) = (mean.exp(), mean.exp() * (variance / (scored - 1).max(1) as f64).sqrt());
    let line = if args.json {
        json!({"perplexity": perplexity, "error": error, "chunks": chunks, "tokens": scored}).to_string()
    } else {
        format!("PPL = {perplexity:.4} +/- {error:.5}")
    };
    writeln!(io::stdout(), "{line}")?;

    profile.record("the chunks", context.session());
    let limits = profile.limits(context.session(), &compute.used);
    profile.finish(&limits)
}

/// Minus the logarithm of the target's probability.
fn loss(logits: &[f32], target: u32) -> f64 {
    let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - most).exp())).sum();
    total.ln() - f64::from(logits[target as usize] - most)
}
