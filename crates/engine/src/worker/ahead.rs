//! Starts a step before the host has seen the tokens of the one before.
//!
//! While a step runs, it is entered as done, with a [`PENDING`] token for each reply. The next is scheduled and staged, and
//! the device puts the true tokens in its inputs. So between the two, the GPU waits only for one launch. Masks and
//! penalties do need the true tokens, and are worked out while the later step runs.

use super::{Flight, Loaded, MOST_TO_SPECULATE, StepRow, Worker, segments};
use crate::job::Job;
use crate::scheduler::{Next, Piece, Sequence};
use crate::{Moment, drafter, sampling::Drawn};
use std::time::Instant;
use tensorite::Result;
use tensorite_models::PENDING;

/// The row from which its last token is being drawn.
fn pending_row<T>(own: &Sequence<T>) -> Option<usize> {
    own.tokens.last()?.checked_sub(PENDING).map(|row| row as usize)
}

impl<'t> Worker<'t> {
    /// Whether the next step needs nothing that the host would learn from this one.
    pub(super) fn may_run_ahead(&mut self, Flight { pieces, followed, .. }: &Flight) -> bool {
        let Ok(Loaded { can_run_ahead: true, costs, guess_cost, .. }) = self.loaded else { return false };
        let (count, running) = (self.scheduler.running.len(), &mut self.scheduler.running);
        // The next step overwrites the logits.
        let is_plain =
            |piece: &Piece| piece.rows <= 1 && running[piece.sequence].job.rules.sampler.draw_at(0).is_some();
        if followed.is_some() || !pieces.iter().all(is_plain) {
            return false;
        }
        // A draft needs the last token, and gains more than this does.
        let may_draft = |Sequence { job, tokens, prompt, .. }: &mut Sequence<Job>| {
            job.lookup.expects_draft(tokens, *prompt, costs, count)
        };
        let expects_draft = self.options.speculate
            && count <= MOST_TO_SPECULATE
            && (running.iter_mut().any(may_draft)
                || self.drafter.is_some() && count <= drafter::MOST_SEQUENCES
                || guess_cost.is_some()
                    && (!self.scheduler.waiting.is_empty() || self.starts_to_follow(pieces).is_some()));
        !expects_draft
    }

    /// Ends a step whose sampling has started, and leaves the next in flight, if there is one.
    pub(super) fn run_ahead(&mut self, pieces: &[Piece]) {
        let (moment, step) = (self.count(pieces), self.scheduler.steps);
        for piece in pieces {
            let tokens = &mut self.scheduler.running[piece.sequence].tokens;
            tokens.extend((piece.rows > 0).then_some(PENDING + piece.first_row as u32));
            self.scheduler.commit(piece);
        }
        let is_last = |own: &Sequence<Job>| pending_row(own).is_some() && own.tokens.len() >= own.job.end();
        let mut leaving = self.scheduler.remove(|own| own.job.is_over() || is_last(own));

        let mut next = Vec::new();
        match self.hand_over(&mut next, moment) {
            Ok((started, drawn, now)) => {
                for own in self.scheduler.started().chain(&mut leaving) {
                    let Some(row) = pending_row(own) else { continue };
                    let (drawn, len) = (drawn.get(row), own.tokens.len());
                    own.tokens.pop();
                    if own.job.outcome.is_none() {
                        own.job.choose(&mut StepRow { drawn, logits: None }, &mut own.tokens, now);
                    }
                    // Whatever became of the reply, the next step reads this.
                    own.tokens.resize(len, drawn.map_or(0, |drawn| drawn.token.max(0).cast_unsigned()));
                }
                match started {
                    Ok(logits) => {
                        self.ahead = (!next.is_empty()).then_some(Flight { pieces: next, logits, followed: None })
                    }
                    Err(error) => self.abort(&next, &error),
                }
            }
            Err(error) => {
                self.abort(&next, &error);
                leaving.extend(self.scheduler.distrust(step));
                leaving.drain(..).for_each(|own| self.fail(own.job, &error));
            }
        }
        self.ended.extend(leaving.into_iter().map(|own| own.job));
    }

    /// Schedules the `next` step, waits for the one in flight, and starts the next at once. Gives how that went, and then
    /// the results of the one that has ended, with its time.
    fn hand_over(&mut self, next: &mut Vec<Piece>, moment: Moment) -> Result<(Started, Vec<Drawn>, Instant)> {
        let Loaded { runner, sampler, .. } = self.loaded.as_mut().map_err(|error| error.clone())?;
        let (sampler, mut waited) = (sampler.as_mut().expect("the device samples"), Ok(()));
        self.shared.config.short_length().into_iter().for_each(|most| self.scheduler.lengthen(most));
        let scheduled = self.scheduler.next(&mut |sizes| {
            // Growing waits too, and would take the step's failure for its own.
            waited = waited.clone().and(runner.session().synchronize());
            super::grow(runner, sizes)
        });
        match scheduled {
            Next::Step(pieces) => *next = pieces,
            // It comes up again once its token is known.
            Next::Outgrown(sequence) => self.scheduler.waiting.push_front(sequence),
            Next::Idle => {}
        }
        let running = &self.scheduler.running;
        let variant = next.first().map(|first| running[first.sequence].variant);
        let staged = variant.map(|variant| runner.stage(variant, &segments(running, next), sampler.tokens()));

        waited.and(runner.session().synchronize())?;
        let now = Instant::now();
        self.hooks.watch.iter_mut().for_each(|watch| watch(runner.session(), moment));
        let started = staged.map_or(Ok(None), |staged| staged.and_then(|()| runner.start_staged()));
        Ok((started, sampler.finish()?, now))
    }

    /// Takes the replies that have ended from a step that was started ahead.
    pub(super) fn withdraw(&mut self, pieces: &mut Vec<Piece>) {
        self.ended.extend(self.scheduler.withdraw(pieces, |own| own.job.is_over()).into_iter().map(|own| own.job));
    }
}

/// A step's logits, if it has any, or why it did not start.
type Started = Result<Option<tensorite::Tensor>>;
