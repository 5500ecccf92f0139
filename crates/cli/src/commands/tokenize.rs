//! `tensorite tokenize`: a text's ids, or the text of ids.

use crate::{
    files::read_text,
    locate::{ModelArg, Needs},
};
use anyhow::{Context, Result, bail};
use std::{
    io::{self, Write},
    path::PathBuf,
};
use tensorite_text::Tokenizer;

const MODEL_HELP: &str = "A model as for `run`, or a tokenizer.json";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
#[command(mut_arg("model", |model| model.help(MODEL_HELP)))]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// A file with the text, whose line ends are kept; - is standard input
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,

    /// The text itself
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Read control tokens, and put the model's start token first, as `run --raw` does
    #[arg(long)]
    special: bool,

    /// Take a JSON array of ids, and print their text as a JSON string
    #[arg(long, conflicts_with = "special")]
    decode: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let text = args.file.as_deref().map(read_text).transpose()?.or(args.prompt).unwrap_or_default();
    let tokenizer = open(&args.model)?;
    let output = if args.decode {
        let ids: Vec<u32> =
            serde_json::from_str(&text).context("--decode needs a JSON array of ids, such as [1, 2]")?;
        let size = tokenizer.vocabulary_size();
        if let Some(id) = ids.iter().find(|&&id| id as usize >= size) {
            bail!("there is no token {id}: the vocabulary has {size}");
        }
        serde_json::to_string(&tokenizer.decode(&ids))
    } else {
        serde_json::to_string(&if args.special { tokenizer.encode_prompt(&text) } else { tokenizer.encode(&text) }?)
    };
    Ok(writeln!(io::stdout(), "{}", output?)?)
}

fn open(model: &ModelArg) -> Result<Tokenizer> {
    let path = model.as_typed();
    if path.is_file() && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
        return Tokenizer::from_json(read_text(path)?).with_context(|| path.display().to_string());
    }
    Ok(Tokenizer::from_gguf(model.open_for(Needs::Tokens)?.metadata())?)
}
