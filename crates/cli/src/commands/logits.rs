//! `tensorite logits`: a model's raw output, for comparing with other programs.

use crate::{
    Usage,
    compute::ComputeArgs,
    files::{Output, STANDARD_INPUT, read_text},
    locate::{ModelArg, Needs},
    npy,
};
use anyhow::{Context, Result, anyhow, ensure};
use std::io::{self, IsTerminal};
use std::{num::NonZeroUsize, path::PathBuf};
use tensorite_models::{Logits, check_logits};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// Token ids, separated by commas, or as `tokenize` prints them [default: from standard input]
    #[arg(long, value_name = "IDS", value_parser = ids)]
    tokens: Vec<Ids>,

    /// Read them from a file
    #[arg(short, long, conflicts_with = "tokens")]
    file: Option<PathBuf>,

    /// Where to write the float32 array [tokens, vocabulary]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,

    /// Feed this many tokens at a time [default: all]
    #[arg(short, long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    #[command(flatten)]
    compute: ComputeArgs,
}

type Ids = Box<[u32]>;

fn ids(text: &str) -> Result<Ids> {
    let list = text.trim().strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    ensure!(!list.trim().is_empty(), "there are no token ids");
    list.split(',').map(|id| id.trim().parse().map_err(|_| anyhow!("\"{:.40}\" is no token id", id.trim()))).collect()
}

impl Args {
    fn tokens(&self) -> Result<Ids> {
        if !self.tokens.is_empty() {
            return Ok(self.tokens.concat().into());
        }
        let is_given = self.file.is_some() || !io::stdin().is_terminal();
        ensure!(is_given, Usage("give token ids with --tokens or --file, or pipe them in from `tokenize`".into()));
        let file = self.file.clone().unwrap_or(STANDARD_INPUT.into());
        ids(&read_text(&file)?)
            .with_context(|| self.file.as_ref().map_or("standard input".into(), |it| it.display().to_string()))
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (output, (mut compute, mut profile)) = (Output::new(&args.output)?, args.compute.prepare()?);
    let tokens = args.tokens()?;
    let count = tokens.len();
    compute.set_batch(args.batch.or(NonZeroUsize::new(count)));
    let model = compute.load(&args.model.open_for(Needs::Logits)?, count, Logits::All)?;
    let mut context = compute.context(&model, count)?;
    let logits = context.feed(&tokens, Logits::All)?;
    check_logits(logits)?;
    output.write(|out| {
        npy::write_header(out, count, model.config().vocabulary)?;
        npy::write_values(out, logits)
    })?;

    profile.record("the logits", context.session());
    let limits = profile.limits(context.session(), &compute.used);
    profile.finish(&limits)
}
