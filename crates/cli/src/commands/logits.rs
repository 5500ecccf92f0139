//! `tensorite logits`: a model's raw output, for comparing with other programs.

use crate::{compute::ComputeArgs, files::Output, locate::ModelArg};
use anyhow::Result;
use std::{
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
};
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
    let model = compute.load(&args.model.open()?, count, Logits::All)?;
    let mut context = compute.context(&model, count)?;
    let logits = context.feed(&args.tokens, Logits::All)?;
    output.write(|out| write_npy(out, [count, model.config().vocabulary], logits))?;

    profile.record("the logits", context.session());
    let limits = profile.limits(context.session(), &compute.used);
    profile.finish(&limits)
}

/// NumPy's format, version 1: a magic string, the header's length, a Python dictionary, and the values.
fn write_npy(out: &mut dyn Write, [rows, columns]: [usize; 2], values: &[f32]) -> io::Result<()> {
    /// Holds any two sizes, and starts the values at byte 128, a multiple of 64 as the format asks.
    const HEADER: u16 = 118;
    out.write_all(b"\x93NUMPY\x01\x00")?;
    out.write_all(&HEADER.to_le_bytes())?;
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    writeln!(out, "{header:0$}", usize::from(HEADER) - 1)?;
    values.chunks(columns).try_for_each(|row| out.write_all(&Vec::from_iter(row.iter().flat_map(|x| x.to_le_bytes()))))
}
