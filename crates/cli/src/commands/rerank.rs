//! `tensorite rerank`: how well each line of a text answers a query.

use crate::{
    encoding::{Encoded, EncoderArgs, Encoding},
    files::read_text,
    locate::{ModelArg, Needs},
    progress::note,
};
use anyhow::Result;
use std::{
    io::{self, Write},
    path::PathBuf,
};
use tensorite_text::{Pair, Tokenizer};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The query
    #[arg(short, long, value_name = "QUERY", allow_hyphen_values = true)]
    prompt: String,

    /// The documents, one on each line; - is standard input
    #[arg(short, long)]
    file: PathBuf,

    #[command(flatten)]
    encoder: EncoderArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let text = read_text(&args.file)?;
    let mut encoding = Encoding::new(&args.model, Needs::Scores, &args.encoder, None)?;
    let (mut scores, mut lost) = (Vec::new(), 0);
    let encode = |tokenizer: &Tokenizer, line: &str, limit| {
        let Pair { tokens, types, dropped, .. } = tokenizer.encode_pair(&args.prompt, line, limit)?;
        lost = dropped[0].max(lost);
        Ok(Encoded { tokens: tokens.len(), input: (tokens, types), is_cut: dropped[1] > 0 })
    };
    let keep = |window: &[f32]| {
        scores.extend_from_slice(window);
        Ok(())
    };
    encoding.run(("Scoring", &text), encode, |encoder, window| encoder.score(window), keep)?;
    writeln!(io::stdout(), "{}", serde_json::to_string(&scores)?)?;
    if lost > 0 {
        note(format_args!("The query lost up to {lost} of its last tokens, to leave room for the lines."));
    }
    encoding.finish(" with the query")
}
