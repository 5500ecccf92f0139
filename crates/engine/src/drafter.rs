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
    /// How much of it is worth checking. Of a probe, nothing is.
    len: usize,
}

impl Drafts {
    /// A model's own layer was trained to agree with it: DeepSeek-V3's report finds 85 to 90% of its guesses right.
    pub(crate) fn new(from_own_layer: bool) -> Self {
        Self {
            record: if from_own_layer { Record::settled(0.85) } else { Record::new(0.8) },
            last: (0, Vec::new()),
            len: 0,
        }
    }

    /// The length of draft that pays after these tokens: 0 for a probe, or `None` if it is not time for one.
    pub(crate) fn wanted(&mut self, tokens: &[u32], costs: Costs, guess: f32, sequences: usize) -> Option<usize> {
        if tokens.len() > self.last.0 {
            for (guess, token) in std::mem::take(&mut self.last.1).iter().zip(&tokens[self.last.0..]) {
                self.record.note(guess == token);
                if guess != token {
                    break;
                }
            }
        }
        let len = self.record.best_length(costs, guess, sequences);
        let may_pay = |record: Record| record.best_length(costs, guess, sequences) > 0;
        let is_due = || tokens.len() >= self.last.0 + PROBE_INTERVAL && may_pay(Record::new(1.0));
        // After a short run of bad luck, the next probe does not wait.
        (len > 0 || may_pay(self.record.after_success()) || is_due()).then_some(len)
    }

    /// Keeps guesses that follow so many tokens, of which `len` were wanted.
    pub(crate) fn keep(&mut self, start: usize, guesses: Vec<u32>, len: usize) {
        (self.len, self.last) = (len.min(guesses.len()), (start, guesses));
    }

    /// What is to be checked after these tokens.
    pub(crate) fn after(&self, tokens: &[u32]) -> &[u32] {
        if self.last.0 == tokens.len() { &self.last.1[..self.len] } else { &[] }
    }
}

/// What a guess that reads so many bytes costs, in steps of the model.
pub(crate) fn cost(bytes: u64, model: &Model) -> f32 {
    let time = |bytes: u64| bytes as f32 + OVERHEAD.min(bytes as f32);
    time(bytes) / time(bytes_per_token(model))
}

fn bytes_per_token(model: &Model) -> u64 {
    model.devices().iter().map(|device| model.bytes_per_token(device)).sum()
}

impl Drafter {
    pub(crate) fn new(model: Model, target: &Model, options: &ContextOptions) -> Self {
        Self { cost: cost(bytes_per_token(&model), target), model, options: options.clone(), contexts: Vec::new() }
    }

    /// It draws with the reply's own sampler, and so with the noise that the large model will have.
    pub(crate) fn draft(
        &mut self,
        drafts: &mut Drafts,
        (tokens, prompt): (&[u32], usize),
        (sampler, vocabulary): (&Sampler, usize),
        costs: Costs,
        sequences: usize,
    ) -> Result<()> {
        let Some(len) = drafts.wanted(tokens, costs, self.cost, sequences) else { return Ok(()) };
        let (context, mut all) = (self.context_for(tokens)?, tokens.to_vec());
        if context.length() < all.len() + len {
            context.grow((all.len() + len).next_power_of_two())?;
        }
        for _ in 0..len.max(1) {
            let logits = context.feed(&all[context.tokens().len()..], Logits::Last)?;
            all.push(sampler.sample_at(&logits[..logits.len().min(vocabulary)], &all, prompt, None)?);
        }
        drafts.keep(tokens.len(), all.split_off(tokens.len()), len);
        Ok(())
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
