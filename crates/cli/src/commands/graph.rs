//! `tensorite graph`: the steps that a model would run, without loading its weights.

use crate::{
    Usage,
    compute::ComputeArgs,
    encoding,
    locate::{ModelArg, Needs},
};
use anyhow::{Result, ensure};
use std::{
    io::{self, Write},
    num::NonZeroUsize,
};
use tensorite_models::{Encoder, EncoderConfig, Logits};

/// The context of a language model, unless `-c` gives another.
const CONTEXT: usize = 4096;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The tokens that are computed at once [default: 1, or as in `embed` for an encoder]
    #[arg(short, long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    /// The tokens that the context holds, or that each line has for an encoder [default: 4096, or as in `embed`]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<NonZeroUsize>,

    /// Print a graph for Graphviz, not a table
    #[arg(long)]
    dot: bool,

    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    args.compute.common.refuse_watching("graph runs nothing")?;
    let (mut compute, _) = args.compute.prepare()?;
    let (gguf, length) = (args.model.open_for(Needs::Family)?, args.ctx_size.map(NonZeroUsize::get));
    let info = if EncoderConfig::is_meant(gguf.metadata()) {
        let (device, mut options) = compute.for_encoder()?;
        options.batch = args.batch;
        Encoder::estimate(&gguf, device, &options, encoding::limit(&EncoderConfig::from_gguf(&gguf)?, length)?)?
    } else {
        let (batch, length) = (args.batch.unwrap_or(NonZeroUsize::MIN), length.unwrap_or(CONTEXT));
        let misfit = Usage(format!("a batch of {batch} tokens does not fit a context of {length} (-c)"));
        ensure!(batch.get() <= length, misfit);
        compute.set_batch(Some(batch));
        compute.place(&gguf, length, Logits::Last)?.estimate()?
    };
    let text = if args.dot { info.to_dot() } else { format!("{info}\n") };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
