//! `tensorite graph`: the steps that a model would run, without loading its weights.

use crate::{Usage, compute::ComputeArgs, locate::ModelArg};
use anyhow::{Result, ensure};
use std::{
    io::{self, Write},
    num::NonZeroUsize,
};
use tensorite_models::Logits;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The tokens that are computed at once
    #[arg(short, long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,

    /// The tokens that the context holds
    #[arg(short, long, value_name = "N", default_value = "4096")]
    ctx_size: NonZeroUsize,

    /// Print a graph for Graphviz, not a table
    #[arg(long)]
    dot: bool,

    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (batch, length) = (args.batch.get(), args.ctx_size.get());
    args.compute.common.refuse_watching("graph runs nothing")?;
    ensure!(batch <= length, Usage(format!("a batch of {batch} tokens does not fit a context of {length} (-c)")));
    let (mut compute, _) = args.compute.prepare()?;
    compute.set_batch(Some(args.batch));
    let gguf = args.model.open()?;
    let info = compute.place(&gguf, length, Logits::Last)?.estimate()?;
    let text = if args.dot { info.to_dot() } else { format!("{info}\n") };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
