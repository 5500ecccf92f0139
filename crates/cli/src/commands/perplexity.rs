//! `tensorite perplexity`: how well a model predicts a text, and how far it is from another model.

use crate::{chunks::ChunkArgs, compute::ComputeArgs, locate::ModelArg};
use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};
use tensorite::gguf::Gguf;
use tensorite_models::{Comparison, Logits, Quality};
use tensorite_text::Tokenizer;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    #[command(flatten)]
    text: ChunkArgs,

    /// Add the KL divergence from this model, and how often the likeliest token agrees
    #[arg(long, value_name = "MODEL")]
    against: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (data, (mut compute, mut profile)) = (args.text.read()?, args.compute.prepare()?);
    let gguf = args.model.open()?;
    let chunks = args.text.cut(data, &gguf)?;
    let other = args.against.as_deref().map(|name| open_reference(name, &gguf)).transpose().context("--against")?;
    let model = compute.load(&gguf, chunks.length, Logits::All)?;
    let mut context = compute.context(&model, chunks.length)?;
    let load = |gguf: Gguf| {
        let mut compute = compute.for_reference();
        compute.load(&gguf, chunks.length, Logits::All).and_then(|model| compute.context(&model, chunks.length))
    };
    let (mut reference, mut quality) = (other.map(load).transpose().context("--against")?, Quality::default());
    chunks.each("Scoring", |chunk| quality.add(chunk, &mut context, reference.as_mut()))?;

    let own = quality.perplexity()?;
    let mut text = format!("PPL = {:.4} +/- {:.5}", own.value, own.error);
    let mut figures =
        json!({"perplexity": own.value, "error": own.error, "chunks": chunks.count(), "tokens": quality.tokens()});
    if let Some(Comparison { perplexity, divergence, same_top, .. }) = quality.comparison()? {
        text += &format!("\nPPL of the other model = {:.4} +/- {:.5}", perplexity.value, perplexity.error);
        text += &format!("\nKL divergence = {:.6} +/- {:.6}", divergence.value, divergence.error);
        text += &format!("\nSame top token = {:.2}% +/- {:.2}%", 100.0 * same_top.value, 100.0 * same_top.error);
        for (name, own) in [("against_perplexity", perplexity), ("kl_divergence", divergence), ("same_top", same_top)] {
            (figures[name], figures[format!("{name}_error")]) = (own.value.into(), own.error.into());
        }
    }
    writeln!(io::stdout(), "{}", if args.json { figures.to_string() } else { text })?;

    profile.record("the chunks", context.session());
    let limits = profile.limits(context.session(), &compute.used);
    profile.finish(&limits)
}

fn open_reference(name: &Path, model: &Gguf) -> Result<Gguf> {
    let (gguf, tokenizer) = (ModelArg::new(name).open()?, Tokenizer::from_gguf(model.metadata())?);
    let others = crate::compute::other_tokens(&gguf, &tokenizer)?;
    ensure!(others == 0, "{others} of its tokens are not the model's, so their predictions cannot be compared");
    Ok(gguf)
}
