//! `tensorite imatrix`: measures which columns of a model's matrices matter most, for `convert --imatrix`.

use crate::{Usage, chunks::ChunkArgs, compute::ComputeArgs, files::Output, locate::ModelArg, progress::note};
use anyhow::{Result, ensure};
use std::{num::NonZeroUsize, path::PathBuf};
use tensorite::gguf::Gguf;
use tensorite_models::{Importance, Logits};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    #[command(flatten)]
    text: ChunkArgs,

    /// Where to write the importance matrix, which llama-quantize reads too
    #[arg(short, long, value_name = "OUT.gguf")]
    output: PathBuf,

    #[command(flatten)]
    compute: ComputeArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    Output::new(&args.output)?;
    let is_other = |file: Gguf| !file.metadata().optional("general.type").is_ok_and(|kind| kind == Some("imatrix"));
    ensure!(
        !(args.output.is_file() && Gguf::open(&args.output).is_ok_and(is_other)),
        Usage(format!(
            "{} is a model or an adapter, which would be replaced: name another file",
            args.output.display()
        ))
    );
    let (data, (mut compute, mut profile)) = (args.text.read()?, args.compute.prepare()?);
    compute.refuse_cache_type("measuring")?;
    let gguf = args.model.open()?;
    let chunks = args.text.cut(data, &gguf)?;
    compute.set_batch(NonZeroUsize::new(chunks.length));
    let model = compute.load(&gguf, chunks.length, Logits::Last)?;
    let mut importance = Importance::new(&model, &gguf, chunks.length, compute.stream())?;
    drop(gguf);
    importance.session().set_verify(compute.verify);
    chunks.each("Measuring", |chunk| importance.add(chunk))?;

    // The file is often published, and its maker's folders should not be.
    importance.save(&args.output, &args.text.file.file_name().unwrap_or_default().to_string_lossy())?;
    note(format_args!("Wrote {}.", args.output.display()));
    let unused = 100.0 * (1.0 - importance.coverage()?);
    if unused > 0.0 {
        note(format_args!(
            "{unused:.2}% of the matrices are of experts that no token chose: more text would help them."
        ));
    }
    profile.record("the chunks", importance.session());
    let limits = profile.limits(importance.session(), &compute.used);
    profile.finish(&limits)
}
