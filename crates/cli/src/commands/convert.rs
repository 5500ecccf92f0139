//! `tensorite convert`: converts and quantizes a model.

use crate::{
    files::Output,
    locate::ModelArg,
    progress::{Bar, note},
};
use anyhow::Result;
use indicatif::HumanBytes;
use std::{fs, num::NonZeroUsize, path::PathBuf};
use tensorite_convert::{Mix, Options, convert};
use tensorite_files::is_stream;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The GGUF file to write
    #[arg(value_name = "OUT.gguf")]
    output: PathBuf,
    #[arg(long = "type", value_name = "TYPE", help = type_help())]
    mix: Mix,
    /// An importance matrix from `imatrix` or llama-imatrix, which tells the quantizers which columns matter most
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// A LoRA adapter to merge into the weights, as a GGUF file
    #[arg(long, value_name = "ADAPTER")]
    lora: Option<PathBuf>,
    /// Give every matrix the named type, and none a wider one
    #[arg(long)]
    pure: bool,
    /// How many threads quantize [default: as many as this process may use]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

fn type_help() -> String {
    let names: Vec<_> = Mix::ALL.iter().map(|mix| mix.name()).collect();
    format!("The weights' types: {}", names.join(", "))
}

pub(crate) fn run(args: Args) -> Result<()> {
    Output::new(&args.output)?;
    let (input, output) = (args.model.original()?, &args.output);

    let mut options = Options::default();
    options.mix = if args.pure { args.mix.pure() } else { args.mix };
    (options.imatrix, options.lora, options.threads) = (args.imatrix, args.lora, args.threads);
    // Made at the first progress, so that a model that is refused prints its error and nothing else.
    let bar = std::cell::LazyCell::new(|| Bar::bytes(format_args!("Converting to {}", args.mix)));
    convert(&input, output, &options, &|done, total| bar.set(done, total))?;
    drop(bar);
    let size =
        if is_stream(output) { String::new() } else { format!(" ({})", HumanBytes(fs::metadata(output)?.len())) };
    note(format_args!("Wrote {}{size}", output.display()));
    if options.imatrix.is_none() && args.mix.needs_importance() {
        note(format_args!("An importance matrix makes {} models far better: see --imatrix", args.mix));
    }
    Ok(())
}
