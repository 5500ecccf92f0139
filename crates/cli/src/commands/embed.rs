//! `tensorite embed`: a unit vector for each line of a text.

use crate::{
    encoding::{Encoded, EncoderArgs, Encoding, lines},
    files::{Output, read_text},
    locate::{ModelArg, Needs},
    npy,
};
use anyhow::Result;
use std::path::PathBuf;
use tensorite_models::Pooling;
use tensorite_text::{Sequence, Tokenizer};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The texts, one on each line; - is standard input
    #[arg(short, long)]
    file: PathBuf,

    /// Where to write the float32 array [lines, width]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,

    /// How the tokens' vectors become the line's [default: the model's own way]
    #[arg(long, value_name = "HOW", ignore_case = true)]
    pooling: Option<PoolingArg>,

    #[command(flatten)]
    encoder: EncoderArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PoolingArg {
    Mean,
    Cls,
    Last,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (text, output) = (read_text(&args.file)?, Output::new(&args.output)?);
    let pooling = args.pooling.map(|pooling| match pooling {
        PoolingArg::Mean => Pooling::Mean,
        PoolingArg::Cls => Pooling::Cls,
        PoolingArg::Last => Pooling::Last,
    });
    let mut encoding = Encoding::new(&args.model, Needs::Vectors, &args.encoder, pooling)?;
    let encode = |tokenizer: &Tokenizer, line: &str, limit| {
        let Sequence { tokens, dropped, .. } = tokenizer.encode_sequence(line, limit)?;
        Ok(Encoded { tokens: tokens.len(), input: tokens, is_cut: dropped > 0 })
    };
    output.stream(|out| {
        npy::write_header(out, lines(&text).count(), encoding.config().width)?;
        let write = |vectors: &[f32]| Ok(npy::write_values(out, vectors)?);
        encoding.run(("Embedding", &text), encode, |encoder, window| encoder.embed(window), write)
    })?;
    encoding.finish("")
}
