//! `tensorite pull`: brings a model up to date in the cache, and checks it.

use crate::{
    locate::{ModelArg, Needs},
    terminal,
};
use anyhow::Result;
use std::io::{self, Write};
use tensorite::gguf::Gguf;
use tensorite_hub::Hub;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let path = Hub::from_env().pull(&args.model.name()?, &Needs::Whole)?.gguf;
    Gguf::open(&path)?;
    Ok(writeln!(io::stdout(), "{}", terminal::one_line(&path.to_string_lossy()))?)
}
