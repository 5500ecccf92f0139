//! The `tensorite` command.
//!
//! Results go to standard output, and everything else to standard error. Commands return their failures here.

#![forbid(unsafe_code)]

mod chunks;
mod commands;
mod compute;
mod encoding;
mod files;
mod locate;
#[cfg(feature = "mpi")]
mod mpi;
mod npy;
mod profile;
mod progress;
mod ranks;
mod sampling;
mod spellings;
mod terminal;

use anyhow::Context;
use clap::{CommandFactory, FromArgMatches, Parser};
use std::{env, fmt, io, process::ExitCode};
use tracing_subscriber::EnvFilter;

/// Runs, fine-tunes, measures and converts language models.
#[derive(Parser)]
#[command(name = "tensorite", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,

    /// Log what is being done (-vv for more); TENSORITE_LOG takes any tracing filter
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 100)]
    verbose: u8,
}

/// Wrong usage that the parser cannot see, which exits with the same status as what it can.
#[derive(Debug)]
struct Usage(String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

fn main() -> ExitCode {
    let command = Cli::command();
    let matches = match spellings::translate(&command, env::args_os()) {
        Ok(words) => command.get_matches_from(words),
        Err(error) => return exit_status(Err(error)).into(),
    };
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let ready = start_logging(cli.verbose).and_then(|()| files::refuse_overwriting(&matches));
    ExitCode::from(exit_status(ready.and_then(|()| run(cli.command))))
}

#[cfg(not(feature = "mpi"))]
fn run(command: commands::Command) -> anyhow::Result<()> {
    command.run_among(None)
}

#[cfg(feature = "mpi")]
fn run(command: commands::Command) -> anyhow::Result<()> {
    let (job, ranks) = mpi::Job::start()?;
    let (own, is_alone) = (ranks.own(), ranks.count() == 1);
    let result = command.run_among(Some(ranks).filter(|_| !is_alone));
    if result.is_err() && !is_alone {
        job.abort(exit_status(result.map_err(|it| if own > 0 { it.context(format!("rank {own}")) } else { it })));
    }
    result
}

/// Prints the failure, if there is one.
fn exit_status(result: anyhow::Result<()>) -> u8 {
    let Some(error) = result.err().filter(|error| !is_closed_pipe(error)) else { return 0 };
    progress::note(terminal::one_line(&format!("error: {error:#}")));
    if error.is::<Usage>() { 2 } else { 1 }
}

fn start_logging(verbose: u8) -> anyhow::Result<()> {
    // hf-hub logs failures that it also returns.
    let default = ["warn,hf_hub=off", "debug,h2=warn,hyper_util=warn", "trace"][usize::from(verbose.min(2))];
    let filter = EnvFilter::try_new(env::var("TENSORITE_LOG").unwrap_or_else(|_| default.into()))
        .map_err(|error| anyhow::anyhow!("{error}"))
        .context("TENSORITE_LOG is not a tracing filter")?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .init();
    Ok(())
}

/// Whether the reader of our output left, as `head` does, which is no failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    let kind = kind.or_else(|| error.downcast_ref::<serde_json::Error>()?.io_error_kind());
    kind == Some(io::ErrorKind::BrokenPipe)
}
