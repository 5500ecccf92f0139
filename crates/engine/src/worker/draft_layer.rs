//! Guesses from the model's own layer for multi-token prediction.
//!
//! It follows a step: it reads the hidden states of the tokens that stand, and its last row is the first guess. Each
//! further guess comes from its own hidden state and the guess before. All sequences share these steps.

use super::{Loaded, MOST_TO_SPECULATE, StepRow, Worker};
use crate::scheduler::{Piece, Sequence};
use std::ops::Range;
use tensorite::Result;
use tensorite_models::{PAGE, Segment};

/// One sequence's part of the layer's steps.
struct Chain {
    sequence: usize,
    /// The sequence's length without guesses, which join its tokens for the while.
    len: usize,
    /// What the next step reads.
    positions: Range<usize>,
    /// The guesses that are wanted. With 0, one is made as a probe.
    wanted: Option<usize>,
}

impl Worker<'_> {
    /// Where each piece starts, if the layer should follow this step.
    pub(super) fn starts_to_follow(&mut self, pieces: &[Piece]) -> Option<Vec<usize>> {
        let Ok(Loaded { costs, guess_cost: Some(cost), .. }) = self.loaded else { return None };
        let (count, running) = (self.scheduler.running.len(), &mut self.scheduler.running);
        let mut wants = |piece: &Piece| {
            let Sequence { job, tokens, .. } = &mut running[piece.sequence];
            job.drafts.wanted(tokens, costs, costs.shared(cost, count), count).is_some()
        };
        let pays = count <= MOST_TO_SPECULATE && pieces.iter().any(&mut wants);
        pays.then(|| pieces.iter().map(|piece| running[piece.sequence].holding.len).collect())
    }

    /// Follows a step that has been committed, and leaves each reply its guesses.
    pub(super) fn follow(&mut self, pieces: &[Piece], starts: &[usize]) -> Result<()> {
        let (may_guess, count, width) = (self.may_speculate(), self.scheduler.running.len(), self.shared.config.width);
        let Ok(Loaded { runner, costs, guess_cost: Some(cost), .. }) = &mut self.loaded else { return Ok(()) };
        let (all, costs, mut chains, mut hidden, mut row) = (runner.hidden()?, *costs, Vec::new(), Vec::new(), 0);
        for (&Piece { sequence, tokens: ref read, rows, .. }, &start) in pieces.iter().zip(starts) {
            let own = &mut self.scheduler.running[sequence];
            let (len, is_due) =
                (own.tokens.len(), may_guess && rows > 0 && !own.job.is_over() && costs.allow_draft(own.unread()));
            let is_due = is_due && own.job.lookup.length(&own.tokens, own.prompt, costs, count) <= 1;
            let wanted = own.job.drafts.wanted(&own.tokens, costs, costs.shared(*cost, count), count);
            let positions = start..(start + read.len()).min(len - 1);
            hidden.extend_from_slice(&all[row * width..][..positions.len() * width]);
            row += read.len();
            if !positions.is_empty() {
                chains.push(Chain { sequence, len, positions, wanted: wanted.filter(|_| is_due) });
            }
        }
        let outcome = self.guess(chains.iter_mut().collect(), hidden);
        for Chain { sequence, len, wanted, .. } in chains {
            let Sequence { job, tokens, .. } = &mut self.scheduler.running[sequence];
            wanted.into_iter().for_each(|wanted| job.drafts.keep(len, tokens.split_off(len), wanted));
        }
        outcome
    }

    /// Runs the layer until each chain has its guesses, or has no page for more.
    fn guess(&mut self, mut chains: Vec<&mut Chain>, mut hidden: Vec<f32>) -> Result<()> {
        let Ok(loaded) = &mut self.loaded else { return Ok(()) };
        let (running, width) = (&mut self.scheduler.running, self.shared.config.width);
        while let Some(first) = chains.first() {
            let segments = Vec::from_iter(chains.iter().map(|Chain { sequence, positions, wanted, .. }| {
                let Sequence { tokens, holding, .. } = &running[*sequence];
                let (past, tokens) = (&tokens[..positions.start], &tokens[positions.start + 1..=positions.end]);
                let (rows, pages) = (usize::from(wanted.is_some()), &holding.pages[..]);
                Segment { past, tokens, rows, pages, window_pages: &[], skipped: 0, states: [None; 2] }
            }));
            let Some(logits) = loaded.runner.start_draft(running[first.sequence].variant, &segments, hidden)? else {
                break;
            };
            chains.retain(|chain| chain.wanted.is_some());
            if let Some(sampler) = &mut loaded.sampler {
                sampler.clear();
                for (row, chain) in chains.iter().enumerate() {
                    let Sequence { job, tokens, prompt, .. } = &running[chain.sequence];
                    sampler.set(row, &job.rules.sampler, (tokens, *prompt), None)?;
                }
                sampler.start(loaded.runner.session(), &logits)?;
            }
            let drawn = loaded.wait()?;
            let mut going_on = Vec::new();
            for (index, chain) in chains.drain(..).enumerate() {
                let Sequence { job, tokens, holding, .. } = &mut running[chain.sequence];
                let logits = Some((&logits, index, &mut self.row[..], &mut self.stats.fetched_rows));
                tokens.push(job.sample(&mut StepRow { drawn: drawn.get(index), logits }, tokens, true)?);
                chain.positions = chain.positions.end..chain.positions.end + 1;
                if Some(tokens.len() - chain.len) < chain.wanted && chain.positions.end <= holding.pages.len() * PAGE {
                    going_on.push((index, chain));
                }
            }
            let all = if going_on.is_empty() { Vec::new() } else { loaded.runner.hidden()? };
            hidden = going_on.iter().flat_map(|(index, _)| &all[index * width..][..width]).copied().collect();
            chains = going_on.into_iter().map(|(_, chain)| chain).collect();
        }
        Ok(())
    }
}
