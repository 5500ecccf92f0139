//! `tensorite finetune`: trains a LoRA adapter.

use crate::files::{Output, read_text};
use crate::tuning::checkpoint::{self, Checkpoint};
use crate::tuning::documents::{self, Document, Format};
use crate::tuning::options::{TrainingArgs, count};
use crate::tuning::{batches::Batches, run::Run};
use crate::{Usage, compute::ComputeArgs, locate::ModelArg, progress::note, ranks};
use anyhow::{Context, Result, ensure};
use std::{path::PathBuf, time::Duration};
use tensorite::gguf::Gguf;
use tensorite_files::is_stream;
use tensorite_models::{Adapter, Config, Ranks};
use tensorite_text::Tokenizer;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// What to learn: a plain text, or JSON lines with chats; - is standard input
    #[arg(short, long)]
    file: PathBuf,

    /// How to read the file [default: jsonl if its name or its beginning says so]
    #[arg(long)]
    format: Option<Format>,

    /// Where to write the adapter. Until then, ADAPTER.gguf.checkpoint lets the same command resume
    #[arg(short, long, value_name = "ADAPTER.gguf")]
    output: PathBuf,

    /// Start anew even if there is a checkpoint
    #[arg(long)]
    restart: bool,

    /// The seconds between checkpoints; 0 for one after each step
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    checkpoint_every: u64,

    /// The steps between measurements of the validation loss
    #[arg(long, value_name = "STEPS", default_value_t = 50, value_parser = count())]
    validate_every: usize,

    /// Print one JSON object for each step
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    pub(super) compute: ComputeArgs,

    #[command(flatten)]
    training: TrainingArgs,
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    args.training.check()?;
    let (mut compute, mut profile) = args.compute.prepare()?;
    let ranks = compute.ranks().cloned();
    let (ranks, is_first) = (ranks.as_ref(), ranks.as_ref().is_none_or(|ranks| ranks.own() == 0));
    args.training.accumulate *= ranks.map_or(1, Ranks::count);
    let training = &args.training;
    let (text, gguf) = ranks::first_then_others(ranks, || {
        let text = read_text(&args.file)?;
        is_first.then(|| check_output(&args)).transpose()?;
        Ok((text, args.model.open()?))
    })?;
    let mut batches = read(&args, text, &gguf)?;
    let held = training.hold_out(&mut batches)?;
    let (schedule, options) = (training.schedule(&batches)?, training.trainer());
    // No batch spans passes.
    let largest = batches.size.min(batches.inputs().max(held.inputs()));
    let (model, start) = compute.load_to_train(&gguf, largest, &options, |config| training.untrained(config))?;

    let mut identity = vec![("model weights", checkpoint::of_tensors(&gguf)?)];
    identity.extend(training.identity());
    identity.push(("data", checkpoint::of_batches(&batches.pass(0))));
    identity.push(("starting weights", checkpoint::of_adapter(&start)));
    drop(gguf);
    // Validating is a sum over all ranks, so they must do it at the same steps.
    let same = [&identity[..], &[("--validate-every", args.validate_every.to_string())]].concat();
    ranks.map(|ranks| ranks::agree(ranks, &same)).transpose()?;
    let checkpoint = Checkpoint::beside(&args.output, identity);
    is_first.then(|| Output::new(&checkpoint.path)).transpose()?;
    let earlier = if args.restart || !is_first { None } else { checkpoint.find()? };

    let summary = summary(&start, schedule.steps, &batches, &held);
    let mut trainer = compute.trainer(model, start, options)?;
    is_first.then(|| note(summary));
    match earlier {
        Some(file) => {
            checkpoint.restore(&file, &mut trainer)?;
            note(format_args!("Resuming after step {} from {}.", trainer.steps(), checkpoint.path.display()));
        }
        None if is_first => checkpoint.remove()?,
        None => {}
    }
    trainer.follow_first_rank()?;

    let run = Run {
        batches: &batches,
        accumulate: training.accumulate,
        schedule,
        validation: &held.pass(0),
        validate_every: args.validate_every,
        checkpoint: &checkpoint,
        checkpoint_every: Duration::from_secs(args.checkpoint_every),
        json: args.json,
        ranks,
    };
    let adapter = run.finish(&mut trainer, |trainer| {
        compute.tell_fallbacks(trainer.runs().flat_map(|run| &run.fallbacks));
        profile.record("the first step", trainer.session());
    })?;
    let Some(adapter) = adapter else { return Ok(()) };
    adapter.save(&args.output)?;
    checkpoint.remove()?;
    note(format_args!("Wrote {}.", args.output.display()));
    let limits = profile.limits(trainer.session(), &compute.used);
    profile.finish(&limits)
}

fn check_output(args: &Args) -> Result<()> {
    Output::new(&args.output)?;
    ensure!(
        !is_stream(&args.output),
        "{} is not a regular file, so no checkpoint can lie beside it",
        args.output.display()
    );
    let is_model = |file: Gguf| !file.metadata().optional("general.type").is_ok_and(|kind| kind == Some("adapter"));
    ensure!(
        !Gguf::open(&args.output).is_ok_and(is_model),
        Usage(format!("{} is a model, which the adapter would replace: give -o another name", args.output.display()))
    );
    Ok(())
}

fn read(args: &Args, text: String, gguf: &Gguf) -> Result<Batches> {
    let (config, tokenizer) = (Config::from_gguf(gguf)?, Tokenizer::from_gguf(gguf.metadata())?);
    documents::read((&args.file, &text), args.format, &tokenizer, gguf.metadata(), args.training.longest_chat(&config))
        .map(|documents| args.training.batches(documents, tokenizer.start_token(), &config))
        .with_context(|| format!("cannot learn from {}", args.file.display()))
}

fn summary(start: &Adapter, steps: usize, batches: &Batches, held: &Batches) -> String {
    let values: usize = start.tensors().map(|(_, array)| array.shape().elements()).sum();
    let chats = batches.documents.iter().filter(|document| matches!(document, Document::Chat(_))).count();
    format!(
        "Training {values} weights for {steps} steps on {} tokens (chats: {chats}, texts: {}), with {} tokens held out.",
        batches.inputs(),
        batches.documents.len() - chats,
        held.inputs(),
    )
}
