//! `tensorite finetune`: trains a LoRA adapter.

mod options;
mod report;

use crate::compute::{Compute, ComputeArgs, longest_context};
use crate::files::{FormatArg, Output, read_text};
use crate::{Usage, locate::ModelArg, profile::Profile, progress::note, ranks};
use anyhow::Result;
use options::TrainingArgs;
use report::Report;
use std::{io, ops::ControlFlow, path::PathBuf, time::Duration};
use tensorite::Error;
use tensorite_models::{Config, Placement, Trainer};
use tensorite_tuning::{Identity, Options, Progress, checkpoint_path};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// What to learn: a plain text, or JSON with chats, as in OpenAI's form, ShareGPT or Alpaca; - is standard input
    #[arg(short, long)]
    file: PathBuf,

    #[command(flatten)]
    format: FormatArg,

    /// Where to write the adapter. Until then, ADAPTER.gguf.checkpoint lets the same command resume
    #[arg(short, long, value_name = "ADAPTER.gguf")]
    output: PathBuf,

    /// Start anew even if there is a checkpoint
    #[arg(long)]
    restart: bool,

    /// The seconds between checkpoints; 0 for one after each step
    #[arg(long, value_name = "SECONDS", default_value_t = Options::default().checkpoint_every.as_secs())]
    checkpoint_every: u64,

    /// Print one JSON object for each step
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    pub(super) compute: ComputeArgs,

    #[command(flatten)]
    training: TrainingArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let (mut options, usage) = (args.training.options(), |error: Error| Usage(error.to_string()));
    options.check().map_err(usage)?;
    let (compute, profile) = args.compute.prepare()?;
    let (registry, placement) = compute.for_training()?;
    (options.placement, options.ranks) = (placement, compute.ranks().cloned());
    (options.restart, options.checkpoint_every) = (args.restart, Duration::from_secs(args.checkpoint_every));
    let is_first = compute.ranks().is_none_or(|ranks| ranks.own() == 0);
    let (data, gguf) = ranks::first_then_others(compute.ranks(), || {
        let data = args.format.data(&args.file, read_text(&args.file)?);
        // What can be wrong with the output is found before a download.
        if is_first {
            Output::new(&args.output)?;
            tensorite_tuning::check_output(&args.output).map_err(usage)?;
        }
        Ok((data, args.model.open()?))
    })?;
    longest_context(options.ctx_size, Config::from_gguf(&gguf)?.trained_context);

    let report = Report::new(args.json, checkpoint_path(&args.output));
    let mut host = Host { compute: compute.clone(), profile, report, failure: None };
    let trainer = tensorite_tuning::finetune_with(gguf, registry, data, &args.output, &options, &mut host);
    host.failure.map_or(Ok(()), Err)?;
    let mut trainer = trainer?;
    if !is_first {
        return Ok(());
    }
    note(format_args!("Wrote {}.", args.output.display()));
    let limits = host.profile.limits(trainer.session(), &host.compute.used);
    host.profile.finish(&limits)
}

struct Host {
    compute: Compute,
    profile: Profile,
    report: Report,
    /// What has made it stop the run.
    failure: Option<io::Error>,
}

impl tensorite_tuning::Host for Host {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        self.failure = self.report.add(progress).err();
        if self.failure.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn placed(&mut self, placement: &Placement<'_>) -> tensorite::Result<()> {
        self.compute.tell_placement(placement)
    }

    fn identified(&mut self, identity: &Identity) -> tensorite::Result<()> {
        let agreed = self.compute.ranks().map_or(Ok(()), |ranks| ranks::agree(ranks, identity));
        agreed.map_err(|error| Error::invalid(format!("{error:#}")))
    }

    fn opened(&mut self, trainer: &mut Trainer) {
        trainer.session().set_verify(self.compute.verify);
    }

    fn stepped_once(&mut self, trainer: &mut Trainer) {
        self.compute.tell_fallbacks(trainer.runs().flat_map(|run| &run.fallbacks));
        self.profile.record("the first step", trainer.session());
    }
}
