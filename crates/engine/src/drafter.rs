//! Guesses from a smaller model with the same tokens.

use crate::speculation::{Costs, Record};
use tensorite::Result;
use tensorite_models::{Context, ContextOptions, Logits, Model};
use tensorite_text::Sampler;

/// With more sequences than this, a step has no time to spare.
pub(crate) const MOST_SEQUENCES: usize = 4;
/// While drafts do not pay, one token is guessed at this interval, to learn whether they would again.
const PROBE_INTERVAL: usize = 32;
/// What a step costs beside reading weights, in bytes that could be read meanwhile.
const OVERHEAD: f32 = 50e6;

pub(crate) struct Drafter {
    model: Model,
    options: ContextOptions,
    /// What one of its tokens costs, in steps of the large model.
    cost: f32,
    /// The most recently used is last.
    contexts: Vec<Context>,
}

/// How one sequence's drafts have fared.
pub(crate) struct Drafts {
    record: Record,
    /// The last one, and where it starts.
    last: (usize, Vec<u32>),
}

impl Drafts {
    pub(crate) fn new() -> Self {
        Self { record: Record::new(0.8), last: (0, Vec::new()) }
    }
}

impl Drafter {
    pub(crate) fn new(model: Model, target: &Model, options: &ContextOptions) -> Self {
        let time = |model: &Model| {
            let bytes = model.devices().iter().map(|device| model.bytes_per_token(device)).sum::<u64>() as f32;
            bytes + OVERHEAD.min(bytes)
        };
        Self { cost: time(&model) / time(target), model, options: options.clone(), contexts: Vec::new() }
    }

    /// It draws with the reply's own sampler, and so with the noise that the large model will have.
    pub(crate) fn draft(
        &mut self,
        drafts: &mut Drafts,
        (tokens, prompt): (&[u32], usize),
        (sampler, vocabulary): (&Sampler, usize),
        costs: Costs,
        sequences: usize,
    ) -> Result<Vec<u32>> {
        for (guess, token) in std::mem::take(&mut drafts.last.1).iter().zip(&tokens[drafts.last.0..]) {
            drafts.record.note(guess == token);
            if guess != token {
                break;
            }
        }
        let len = drafts.record.best_length(costs, self.cost, sequences);
        if len == 0 && tokens.len() < drafts.last.0 + PROBE_INTERVAL {
            return Ok(Vec::new());
        }
        let (context, mut all) = (self.context_for(tokens)?, tokens.to_vec());
        if context.length() < all.len() + len {
            context.grow((all.len() + len).next_power_of_two())?;
        }
        for _ in 0..len.max(1) {
            let logits = context.feed(&all[context.tokens().len()..], Logits::Last)?;
            all.push(sampler.sample_at(&logits[..logits.len().min(vocabulary)], &all, prompt, None)?);
        }
        drafts.last = (tokens.len(), all.split_off(tokens.len()));
        Ok(drafts.last.1[..len].to_vec())
    }

    /// One that holds a beginning of `tokens`: that which loses little by it, or else a new one, or the oldest.
    fn context_for(&mut self, tokens: &[u32]) -> Result<&mut Context> {
        let common =
            |own: &Context| own.tokens().iter().zip(&tokens[..tokens.len() - 1]).take_while(|(a, b)| a == b).count();
        let lost = |index: &usize| self.contexts[*index].tokens().len() - common(&self.contexts[*index]);
        let own = (0..self.contexts.len()).min_by_key(lost).filter(|index| lost(index) <= 16);
        let mut context = match own.or((self.contexts.len() == MOST_SEQUENCES).then_some(0)) {
            Some(index) => self.contexts.remove(index),
            None => Context::new(&self.model, &self.options)?,
        };
        context.truncate(common(&context));
        self.contexts.push(context);
        Ok(self.contexts.last_mut().expect("it was pushed"))
    }
}
