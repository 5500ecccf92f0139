//! `tensorite logits`: a model's raw output, for comparing with other programs.

use crate::{
    compute::{ComputeArgs, check_logits},
    files::Output,
    locate::{ModelArg, Needs},
    npy,
};
use anyhow::Result;
use std::{num::NonZeroUsize, path::PathBuf};
use tensorite_models::Logits;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// Token ids, separated by commas
    #[arg(long, value_name = "ID", value_delimiter = ',', required = true)]
    tokens: Vec<u32>,

    /// Where to write the float32 array [tokens, vocabulary]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,

    /// Feed this many tokens at a time [default: all]
    #[arg(short, long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (output, (mut compute, mut profile)) = (Output::new(&args.output)?, args.compute.prepare()?);
    let count = args.tokens.len();
    compute.set_batch(args.batch.or(NonZeroUsize::new(count)));
    let model = compute.load(&args.model.open_for(Needs::Logits)?, count, Logits::All)?;
    let mut context = compute.context(&model, count)?;
    let logits = context.feed(&args.tokens, Logits::All)?;
    check_logits(logits)?;
    output.write(|out| {
        npy::write_header(out, count, model.config().vocabulary)?;
        npy::write_values(out, logits)
    })?;

    profile.record("the logits", context.session());
    let limits = profile.limits(context.session(), &compute.used);
    profile.finish(&limits)
}
