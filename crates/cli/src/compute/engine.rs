//! Starts an engine as a command's options say.

use super::{Compute, other_tokens};
use crate::{Usage, locate::ModelArg, progress::note};
use anyhow::{Context as _, Result, ensure};
use std::path::PathBuf;
use tensorite::{Error, ErrorKind, gguf::Gguf};
use tensorite_engine::{Engine, EngineOptions, Hooks, Processor};
use tensorite_models::Logits;

/// The sizes of a family differ in a few control tokens.
const MOST_OTHER_TOKENS: usize = 128;

/// The cache's first length, unless the user sets it, the model was trained for less, or a prompt needs more.
const USUAL_LENGTH: usize = 4096;

/// The most tokens in a sequence, as `--ctx-size` gives them.
pub(crate) fn longest_context(given: Option<usize>, trained: usize) -> usize {
    let longest = given.filter(|&length| length > 0).unwrap_or(trained);
    if longest > trained {
        note(format_args!("The model was trained for {trained} tokens, and may lose its way beyond them."));
    }
    longest
}

/// The cache's length at the start. One that the user gave is there whole, and another grows as needed.
pub(crate) fn first_length(given: Option<usize>, needed: usize, longest: usize) -> usize {
    if given.is_some() { longest } else { needed.max(USUAL_LENGTH).min(longest) }
}

#[derive(clap::Args)]
pub(crate) struct SpeculationArgs {
    /// Guess tokens ahead and check them together, which never changes the distribution
    #[arg(long, value_name = "on|off", default_value = "on", value_parser = ["on", "off"], hide_possible_values = true)]
    speculate: String,

    /// A small model with the same tokens, to make such guesses
    #[arg(long, value_name = "MODEL")]
    draft: Option<PathBuf>,
}

impl Compute {
    /// For a cache that starts with `length` tokens, and sequences of up to `longest`.
    pub(crate) fn engine_options(&self, length: usize, longest: usize) -> EngineOptions {
        let mut options = EngineOptions::default();
        (options.context, options.longest) = (self.options.context.clone(), Some(longest));
        (options.context.length, options.sequences) = (length, self.sequences.unwrap_or(options.sequences));
        options
    }

    /// Loads the model, with its layers placed for a cache of `length`. One that outgrows a GPU places them anew.
    pub(crate) fn engine(
        &mut self,
        (name, gguf, processor): (&ModelArg, Gguf, impl Into<Option<Processor>>),
        speculation: &SpeculationArgs,
        [length, longest]: [usize; 2],
        mut hooks: Hooks,
    ) -> Result<Engine> {
        let mut options = self.engine_options(length, longest);
        options.speculate = speculation.speculate == "on";
        ensure!(
            options.speculate || speculation.draft.is_none(),
            Usage("--draft is of no use with --speculate off".into())
        );
        let processor = processor.into();
        let draft = speculation.draft.as_deref().map(|path| open_draft(&ModelArg::new(path), processor.as_ref()));
        let draft = draft.transpose().context("--draft")?;
        self.options.draft_layer = options.will_use_draft_layer(draft.is_some());
        let model = self.load(&gguf, length, Logits::Last)?;
        drop(gguf);
        options.draft = draft
            .map(|draft| self.for_second_model().load(&draft, length, Logits::Last))
            .transpose()
            .context("--draft")?;

        let (mut compute, name) = (self.clone(), name.clone());
        hooks.reload = Some(Box::new(move |length| {
            note(format_args!("A context of {length} tokens does not fit, so the layers are placed again."));
            let model = name.open().and_then(|gguf| compute.load(&gguf, length, Logits::Last));
            model.map_err(|error| {
                error.downcast().unwrap_or_else(|other| Error::new(ErrorKind::Io, format!("{other:#}")))
            })
        }));
        Ok(Engine::with_hooks(model, processor, options, hooks)?)
    }
}

fn open_draft(name: &ModelArg, processor: Option<&Processor>) -> Result<Gguf> {
    let tokenizer = processor.context("the model has no vocabulary to compare with the draft's")?.tokenizer();
    let gguf = name.open()?;
    let others = other_tokens(&gguf, tokenizer)?;
    ensure!(others <= MOST_OTHER_TOKENS, "{others} of its tokens are not the model's: choose one of the same family");
    Ok(gguf)
}
