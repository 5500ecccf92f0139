//! One request on the engine's thread. Its tokens are chosen between steps, and become events during the next.

use crate::reply::Sender;
use crate::shortlist::Shortlist;
use crate::{Event, Finish, FinishReason, Usage, drafter::Drafts, speculation::Lookup, writer::Writer};
use std::{mem, time::Instant};
use tensorite::{Error, Result};
use tensorite_text::{Constraint, LogProbabilities, Sampler, Tokenizer};

/// The tokens that are listed for a grammar, which may forbid the likeliest, or for log-probabilities.
const LISTED: usize = 64;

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
    fn shortlist(&self) -> Option<&Shortlist>;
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

    /// How many tokens of a row the device should list, or `None` if that would not save fetching the row.
    pub(crate) fn shortlist_len(&self) -> Option<usize> {
        let len = self.rules.sampler.shortlist_len().filter(|_| self.rules.log_probabilities <= Some(LISTED))?;
        let needs_more = self.rules.constraint.is_some() || self.rules.log_probabilities.is_some();
        Some(if needs_more { len.max(LISTED) } else { len })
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

    /// The token that a draft's logits give, with the noise that the model's own will have.
    pub(crate) fn guess(&self, row: &mut dyn Row, tokens: &[u32]) -> Result<u32> {
        let (sampler, prompt) = (&self.rules.sampler, self.usage.prompt_tokens);
        let list = row.shortlist().filter(|list| list.log_total.is_finite());
        let listed = list.and_then(|list| sampler.sample_shortlist(&list.tokens, list.log_total, tokens, prompt, None));
        listed.map_or_else(|| sampler.sample_at(row.whole()?, tokens, prompt, None), Ok)
    }

    fn try_to_choose(&mut self, row: &mut dyn Row, tokens: &mut Vec<u32>) -> Result<Option<FinishReason>> {
        const DAMAGED: &str = "the logits are not finite (NaN or infinity): the model may be damaged";
        let check = |is_finite: bool| is_finite.then_some(()).ok_or_else(|| Error::malformed(DAMAGED));
        let (end, prompt) = (self.end(), self.usage.prompt_tokens);
        let Rules { sampler, constraint, log_probabilities, limit } = &mut self.rules;
        let allowed = constraint.as_mut().map(Constraint::allowed).transpose()?;
        let list = row.shortlist();
        check(list.is_none_or(|list| list.log_total.is_finite()))?;
        let listed = list.and_then(|Shortlist { tokens: list, log_total }| {
            let token = sampler.sample_shortlist(list, *log_total, tokens, prompt, allowed)?;
            let Some(top) = *log_probabilities else { return Some((token, None)) };
            Some((token, Some(LogProbabilities::of_shortlist(list, *log_total, token, top)?)))
        });
        let (token, log_probabilities) = match listed {
            Some(chosen) => chosen,
            None => {
                let logits = row.whole()?;
                // With no early exit, it is vectorized.
                check(logits.iter().fold(true, |all, logit| all & logit.is_finite()))?;
                let token = sampler.sample_at(logits, tokens, prompt, allowed)?;
                (token, log_probabilities.map(|top| LogProbabilities::new(logits, token, top)).transpose()?)
            }
        };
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
