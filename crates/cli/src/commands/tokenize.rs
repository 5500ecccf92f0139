//! `tensorite tokenize`: a text's ids, with no special token added or read.

use crate::{files::read_text, locate::ModelArg};
use anyhow::Result;
use std::{
    io::{self, Write},
    path::PathBuf,
};
use tensorite_text::Tokenizer;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// A file with the text, whose line ends are kept; - is standard input
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,

    /// The text itself
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let text = args.file.as_deref().map(read_text).transpose()?.or(args.prompt).unwrap_or_default();
    let ids = Tokenizer::from_gguf(args.model.open()?.metadata())?.encode(&text)?;
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&ids)?)?)
}
