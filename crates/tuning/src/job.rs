//! A whole run: it reads the data, loads the model, finds any checkpoint, and writes the adapter.

use crate::checkpoint::{self, Checkpoint};
use crate::documents::{self, Data, Document};
use crate::{Host, Options, Progress, Start, batches::Batches, run::Run};
use std::{ops::ControlFlow, path::Path};
use tensorite::{Error, Registry, Result, ensure, gguf::Gguf};
use tensorite_files::{Output, is_same_file, is_stream};
use tensorite_models::{Adapter, Config, Placement, PlacementOptions, Trainer, TrainerOptions};
use tensorite_text::Tokenizer;

/// Trains an adapter for a model, and writes it to `output`, whole or not at all.
///
/// Until then a checkpoint lies beside `output`, from which the same call goes on. If `progress` breaks, the checkpoint
/// is brought up to date, and the error is [`Interrupted`](tensorite::ErrorKind::Interrupted).
pub fn finetune(
    model: Gguf,
    registry: &Registry,
    data: Data,
    output: &Path,
    options: &Options,
    mut progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<()> {
    finetune_with(model, registry, data, output, options, &mut progress).map(drop)
}

/// The same, for a caller that also wants the trainer.
pub fn finetune_with(
    gguf: Gguf,
    registry: &Registry,
    data: Data,
    output: &Path,
    options: &Options,
    host: &mut dyn Host,
) -> Result<Trainer> {
    options.check()?;
    let is_first = options.is_own(0);
    for path in [output, &checkpoint::path_for(output)].into_iter().filter(|_| is_first) {
        ensure!(!is_same_file(&data.name, path), "{} is the text itself; name another file", path.display());
        Output::check(path).map_err(|error| Error::from(error).context(format!("cannot write {}", path.display())))?;
    }
    is_first.then(|| check_output(output)).transpose()?;
    let mut batches = read(data, &gguf, options)?;
    let held = options.hold_out(&mut batches)?;
    let (schedule, training) = (options.rates(&batches)?, options.trainer());
    // No batch spans passes.
    let largest = batches.size.min(batches.inputs().max(held.inputs()));
    let (placement, start) =
        place(&gguf, registry, options.placement.clone(), largest, &training, |config| options.untrained(config))?;
    host.placed(&placement)?;
    let model = placement.load()?;

    let mut identity = vec![("model weights", checkpoint::of_tensors(&gguf)?)];
    identity.extend(options.identity());
    identity.push(("data", checkpoint::of_batches(&batches.pass(0))));
    identity.push(("starting weights", checkpoint::of_adapter(&start)));
    drop(gguf);
    // Validating is a sum over all ranks, so they must do it at the same steps.
    host.identified(&[&identity[..], &[("--validate-every", options.validate_every.to_string())]].concat())?;
    let checkpoint = Checkpoint::beside(output, identity);
    let earlier = if options.restart || !is_first { None } else { checkpoint.find(options)? };

    let mut trainer = Trainer::new(&model, &start, &training)?;
    host.opened(&mut trainer);
    match earlier {
        Some(file) => checkpoint.restore(&file, &mut trainer)?,
        None if is_first => checkpoint.remove()?,
        None => {}
    }
    trainer.follow_first_rank()?;
    let chats = batches.documents.iter().filter(|document| matches!(document, Document::Chat(_))).count();
    let summary = Start {
        weights: start.tensors().map(|(_, array)| array.shape().elements()).sum(),
        steps: schedule.steps,
        resumed: trainer.steps(),
        tokens: batches.inputs(),
        held_out: held.inputs(),
        chats,
        texts: batches.documents.len() - chats,
    };
    drop((model, start));

    let mut run =
        Run { options, batches: &batches, schedule, validation: &held.pass(0), checkpoint: &checkpoint, host };
    if let Some(adapter) = run.finish(&mut trainer, summary)? {
        adapter.save(output)?;
        checkpoint.remove()?;
    }
    Ok(trainer)
}

/// Fails for a name that an adapter must not get.
pub fn check_output(output: &Path) -> Result<()> {
    let shown = output.display();
    ensure!(!is_stream(output), "{shown} is not a regular file, so no checkpoint can lie beside it");
    let is_model = |file: Gguf| !file.metadata().optional("general.type").is_ok_and(|kind| kind == Some("adapter"));
    ensure!(
        !Gguf::open(output).is_ok_and(is_model),
        "{shown} is a model, which the adapter would replace: name another file"
    );
    Ok(())
}

/// Places a model to train on batches of so many tokens. With it comes the adapter of the options, or else a `new` one,
/// which is made only when the tensors have vouched for the model's sizes.
pub fn place<'a>(
    gguf: &'a Gguf,
    registry: &Registry,
    mut options: PlacementOptions,
    tokens: usize,
    training: &TrainerOptions,
    new: impl FnOnce(&Config) -> Result<Adapter>,
) -> Result<(Placement<'a>, Adapter)> {
    options.draft_layer = false;
    if options.adapter.is_none() {
        // The least of placements is enough to check the tensors.
        (options.context.length, options.context.batch) = (1, 1);
        Placement::new(gguf, registry, &options)?;
        options.adapter = Some(new(&Config::from_gguf(gguf)?)?);
    }
    (options.context.length, options.context.batch, options.training) = (tokens, tokens, Some(training.clone()));
    Ok((Placement::new(gguf, registry, &options)?, options.adapter.expect("it was given or made")))
}

fn read(data: Data, gguf: &Gguf, options: &Options) -> Result<Batches> {
    let (config, tokenizer) = (Config::from_gguf(gguf)?, Tokenizer::from_gguf(gguf.metadata())?);
    documents::read(&data, &tokenizer, gguf.metadata(), options.longest_chat(&config))
        .map(|documents| options.batches(documents, tokenizer.start_token(), &config))
        .map_err(|error| error.context(format_args!("cannot learn from {}", data.name.display())))
}
