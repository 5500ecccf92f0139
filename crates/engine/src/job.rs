//! One request on the engine's thread. Its tokens are chosen between steps, and become events during the next.

use crate::reply::Sender;
use crate::sampling::{DeviceSampler, Drawn};
use crate::{Event, Finish, FinishReason, Usage, drafter::Drafts, speculation::Lookup, writer::Writer};
use std::{mem, time::Instant};
use tensorite::Result;
use tensorite::backend::sampling::Draw;
use tensorite_models::{check_logits, damaged_logits};
use tensorite_text::{Constraint, LogProbabilities, Sampler, Tokenizer};

/// A request that has been checked, on its way to that thread.
pub(crate) struct Order {
    pub(crate) tokens: Vec<u32>,
    pub(crate) adapter: usize,
    pub(crate) writer: Option<Writer>,
    pub(crate) rules: Rules,
    pub(crate) sender: Sender,
    pub(crate) submitted: Instant,
}

/// How a reply's tokens are chosen.
pub(crate) struct Rules {
    pub(crate) sampler: Sampler,
    pub(crate) constraint: Option<Constraint>,
    pub(crate) log_probabilities: Option<usize>,
    /// The most tokens in the reply, and what that limit is.
    pub(crate) limit: (usize, FinishReason),
}

/// The logits of one position.
pub(crate) trait Row {
    /// What the device found there, if it samples.
    fn drawn(&self) -> Option<&Drawn>;
    /// Fetches them all.
    fn whole(&mut self) -> Result<&[f32]>;
}

pub(crate) struct Job<'t> {
    pub(crate) rules: Rules,
    pub(crate) lookup: Lookup,
    pub(crate) drafts: Drafts,
    pub(crate) usage: Usage,
    /// Once it is known.
    pub(crate) outcome: Option<Result<FinishReason>>,
    tokenizer: Option<&'t Tokenizer>,
    writer: Option<Writer>,
    unsent: Vec<(u32, Option<LogProbabilities>)>,
    sender: Sender,
    submitted: Instant,
}

impl<'t> Job<'t> {
    /// With it come its tokens.
    pub(crate) fn new(order: Order, tokenizer: Option<&'t Tokenizer>, drafts: Drafts) -> (Self, Vec<u32>) {
        let Order { tokens, writer, rules, sender, submitted, .. } = order;
        let (usage, unsent) = (Usage { prompt_tokens: tokens.len(), ..Usage::default() }, Vec::new());
        let lookup = Lookup::new();
        (Self { rules, lookup, drafts, usage, outcome: None, tokenizer, writer, unsent, sender, submitted }, tokens)
    }

    pub(crate) fn is_over(&self) -> bool {
        self.outcome.is_some() || self.sender.is_cancelled()
    }

    /// Tells the device how to draw the token after `tokens` from one row, and those after each of a draft's from the next.
    pub(crate) fn prepare(
        &mut self,
        device: &mut DeviceSampler,
        first_row: usize,
        tokens: &mut Vec<u32>,
        draft: &[u32],
    ) -> Result<()> {
        let (Rules { sampler, constraint, log_probabilities, .. }, len) = (&mut self.rules, tokens.len());
        device.list(*log_probabilities);
        tokens.extend(draft);
        let prepared = (0..=draft.len()).try_for_each(|row| {
            let allowed = constraint.as_mut().map(Constraint::allowed).transpose()?;
            device.set(first_row + row, sampler, (&tokens[..len + row], self.usage.prompt_tokens), allowed)?;
            constraint.iter_mut().zip(draft.get(row)).try_for_each(|(constraint, &token)| constraint.push(token))
        });
        tokens.truncate(len);
        prepared.and_then(|()| constraint.iter_mut().try_for_each(|constraint| constraint.rewind(draft.len())))
    }

    /// The length at which the sequence ends at the latest.
    pub(crate) fn end(&self) -> usize {
        self.usage.prompt_tokens + self.rules.limit.0
    }

    /// Adds the token that follows `tokens`, or ends the reply. `now` is when its step ended.
    pub(crate) fn choose(&mut self, row: &mut dyn Row, tokens: &mut Vec<u32>, now: Instant) {
        let elapsed = now.saturating_duration_since(self.submitted);
        if tokens.len() == self.usage.prompt_tokens {
            self.usage.prompt_time = elapsed;
        }
        self.usage.reply_time = elapsed - self.usage.prompt_time;
        self.outcome = self.try_to_choose(row, tokens).transpose();
    }

    /// The token that a row gives after `tokens`. A guess has the noise that the model's own token will have, but no mask.
    pub(crate) fn sample(&mut self, row: &mut dyn Row, tokens: &[u32], is_guess: bool) -> Result<u32> {
        let Rules { sampler, constraint, .. } = &mut self.rules;
        match row.drawn().filter(|_| sampler.draw_at(0).is_some()).map(|drawn| drawn.token) {
            Some(Draw::DAMAGED) => Err(damaged_logits()),
            Some(token) => token.try_into().map_err(|_| Sampler::no_token()),
            None => {
                let allowed = constraint.as_mut().filter(|_| !is_guess).map(Constraint::allowed).transpose()?;
                let logits = row.whole()?;
                check_logits(logits).and_then(|()| sampler.sample_at(logits, tokens, self.usage.prompt_tokens, allowed))
            }
        }
    }

    fn try_to_choose(&mut self, row: &mut dyn Row, tokens: &mut Vec<u32>) -> Result<Option<FinishReason>> {
        let (end, token) = (self.end(), self.sample(row, tokens, false)?);
        let Rules { sampler, constraint, log_probabilities, limit } = &mut self.rules;
        let log_probabilities = log_probabilities.map(|top| {
            match row.drawn().and_then(|drawn| drawn.list.as_ref()).filter(|_| sampler.draw_at(0).is_some()) {
                Some(list) => Ok(list.log_probabilities(top)),
                None => LogProbabilities::new(row.whole()?, token, top),
            }
        });
        let log_probabilities = log_probabilities.transpose()?;
        tokens.push(token);
        if tokens.len() > end {
            return Ok(Some(limit.1.clone()));
        }
        if self.tokenizer.is_some_and(|tokenizer| tokenizer.ends_turn(token)) {
            return Ok(Some(FinishReason::EndOfTurn));
        }
        constraint.iter_mut().try_for_each(|constraint| constraint.push(token))?;
        self.unsent.push((token, log_probabilities));
        Ok((tokens.len() == end).then(|| limit.1.clone()))
    }

    /// Sends the events for the tokens that were chosen since the last call, and the end if it has come.
    pub(crate) fn deliver(&mut self) {
        let (mut events, mut text) = (Vec::new(), self.writer.as_mut().zip(self.tokenizer));
        for (id, log_probabilities) in mem::take(&mut self.unsent) {
            if text.as_ref().is_some_and(|(writer, _)| writer.stop.found().is_some()) {
                break;
            }
            events.push(Event::Token { id, log_probabilities });
            self.usage.reply_tokens += 1;
            if let Some((writer, tokenizer)) = &mut text {
                writer.push(tokenizer, id, &mut events);
                self.usage.reasoning_tokens += usize::from(writer.parser.is_reasoning());
            }
        }
        if let Some((writer, tokenizer)) = text {
            if matches!(self.outcome, Some(Ok(_))) && writer.stop.found().is_none() {
                writer.finish(tokenizer, &mut events);
            }
            if let Some(stop) = writer.stop.found() {
                self.outcome = Some(Ok(FinishReason::Stop(stop.into())));
            } else if writer.parser.calls() > 0 && self.outcome == Some(Ok(FinishReason::EndOfTurn)) {
                self.outcome = Some(Ok(FinishReason::ToolCalls));
            }
        }
        let finish =
            self.outcome.clone().map(|outcome| Ok(Event::Finish(Finish { reason: outcome?, usage: self.usage })));
        if !events.is_empty() || finish.is_some() {
            self.sender.report(self.usage);
            self.sender.send(events.into_iter().map(Ok).chain(finish));
        }
    }
}
