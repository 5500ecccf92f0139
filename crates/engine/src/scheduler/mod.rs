//! Continuous batching: which tokens of which sequences make the next step. It knows no device.
//!
//! As in vLLM, sequences are served in the order of their arrival, a step has a budget of tokens that replies and
//! pieces of prompts share, and the youngest sequence is set aside when pages run out, to be read again later. So the
//! oldest is never set aside, and each becomes the oldest in turn.

mod cache;
mod pool;
mod prefixes;
#[cfg(test)]
mod simulation;

pub(crate) use cache::{Geometry, Grow, Holding, PAGES, STATES, WINDOW_PAGES};
pub(crate) use pool::Bounds;

use cache::Cache;
use std::{collections::VecDeque, mem};
use tensorite_models::Variant;

/// The pages between the checkpoints of a prompt, and of a reply. A prompt's piece must end at one, so those are fewer.
const PROMPT_INTERVAL: usize = 16;
const REPLY_INTERVAL: usize = 4;
/// A sequence keeps so many of its latest, and those at multiples of this many pages.
const LATEST_CHECKPOINTS: usize = 2;
const LASTING_INTERVAL: usize = 64;

/// How much a step may hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    pub(crate) tokens: usize,
    /// At most `tokens`, so that each gets one.
    pub(crate) sequences: usize,
    /// Whether replies wait while there is a prompt to read.
    pub(crate) prompts_first: bool,
    /// The tokens that the device multiplies together, so that one more costs as much as many. 1 if there is no such number.
    pub(crate) tile: usize,
}

/// A request's tokens and its part of the cache, with whatever else the caller keeps for it.
pub(crate) struct Sequence<T> {
    pub(crate) job: T,
    /// The prompt, and then the reply so far.
    pub(crate) tokens: Vec<u32>,
    pub(crate) prompt: usize,
    pub(crate) variant: Variant,
    /// How many of the prompt's tokens were in the cache when it first ran.
    pub(crate) cached: Option<usize>,
    /// A guess at the next tokens, for the next step to check.
    pub(crate) draft: Vec<u32>,
    pub(crate) holding: Holding,
    /// Where it parts from the prefixes that were known. The next one to do so finds a checkpoint there.
    fork: usize,
    /// The pages of its checkpoints that later ones replace.
    passing: VecDeque<u32>,
    last_step: u64,
    /// The last step that it sat out, or is to.
    last_rest: u64,
}

impl<T> Sequence<T> {
    pub(crate) fn new(job: T, tokens: Vec<u32>, variant: Variant) -> Self {
        let (prompt, draft, holding, passing) = (tokens.len(), Vec::new(), Holding::default(), VecDeque::new());
        Self {
            job,
            tokens,
            prompt,
            variant,
            cached: None,
            draft,
            holding,
            fork: 0,
            passing,
            last_step: 0,
            last_rest: 0,
        }
    }

    /// How many tokens must be read before the next is chosen.
    pub(crate) fn unread(&self) -> usize {
        self.tokens.len() - self.holding.len
    }

    /// The next length at which it leaves a checkpoint, and whether that one lasts.
    fn next_checkpoint(&self, geometry: Geometry) -> (usize, bool) {
        let (len, page) = (self.holding.len, geometry.page);
        if !geometry.needs_checkpoints() {
            return (usize::MAX, false);
        }
        // The next turn may lack the last few tokens of this prompt, such as those that open the reasoning.
        let turn = self.prompt.saturating_sub(page / 4 + 1) / page * page;
        let interval = if len < self.prompt { PROMPT_INTERVAL } else { REPLY_INTERVAL };
        let regular = (len + 1).next_multiple_of(interval * page);
        let special = [turn, self.fork].into_iter().filter(|mark| (len + 1..=regular).contains(mark)).min();
        special.map_or((regular, regular.is_multiple_of(LASTING_INTERVAL * page)), |mark| (mark, true))
    }
}

/// One sequence's part of a step.
pub(crate) struct Piece {
    /// Its place among the running ones.
    pub(crate) sequence: usize,
    /// What is read, with any draft at the end.
    pub(crate) tokens: Vec<u32>,
    /// How many of the last tokens need logits: none within a prompt, or else one more than the draft has.
    pub(crate) rows: usize,
    /// Where those start among the step's.
    pub(crate) first_row: usize,
    /// The slot in which its recurrent state ends.
    pub(crate) state: Option<u32>,
}

impl Piece {
    pub(crate) fn draft(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.rows.saturating_sub(1)..]
    }
}

/// What to do next.
pub(crate) enum Next<T> {
    /// Compute these, which have one variant, and then [`commit`](Scheduler::commit) each or [`abort`](Scheduler::abort) all.
    Step(Vec<Piece>),
    /// This one does not fit even alone, and has left the scheduler.
    Outgrown(Sequence<T>),
    Idle,
}

pub(crate) struct Scheduler<T> {
    budget: Budget,
    cache: Cache,
    /// Both are in the order of arrival, and all that run came before all that wait.
    pub(crate) running: Vec<Sequence<T>>,
    pub(crate) waiting: VecDeque<Sequence<T>>,
    pub(crate) steps: u64,
    /// How often a sequence was set aside.
    pub(crate) preemptions: u64,
}

impl<T> Scheduler<T> {
    pub(crate) fn new(budget: Budget, geometry: Geometry, bounds: [Bounds; 3]) -> Self {
        let (running, waiting) = (Vec::new(), VecDeque::new());
        Self { budget, cache: Cache::new(geometry, bounds), running, waiting, steps: 0, preemptions: 0 }
    }

    /// Starts over with an empty cache. The sequences that ran wait again.
    pub(crate) fn restart(&mut self, bounds: [Bounds; 3]) {
        while !self.running.is_empty() {
            self.preempt();
        }
        self.cache = Cache::new(self.cache.geometry, bounds);
    }

    /// The pages that running sequences hold, and all that there are.
    pub(crate) fn pages(&self) -> [usize; 2] {
        [self.cache.pages_in_use(), self.cache.pools[PAGES].size()]
    }

    /// Those that run, and those that were set aside, at the head of the queue.
    pub(crate) fn started(&mut self) -> impl Iterator<Item = &mut Sequence<T>> {
        self.running.iter_mut().chain(self.waiting.iter_mut().take_while(|own| own.cached.is_some()))
    }

    pub(crate) fn next(&mut self, grow: Grow) -> Next<T> {
        self.admit(grow);
        loop {
            // A step has one adapter's weights and one rope, so variants take turns.
            let is_due = self.due();
            let Some(first) = self.running.iter().filter(|own| is_due(own)).min_by_key(|own| own.last_step) else {
                return self.waiting.pop_front().map_or(Next::Idle, Next::Outgrown);
            };
            let variant = first.variant;
            let step = self.steps + 1;
            let is_chosen = |own: &Sequence<T>| own.variant == variant && is_due(own) && own.last_rest < step;
            self.rest_overflow(is_chosen);
            let pieces = self.fill(is_chosen, grow);
            if !pieces.is_empty() {
                self.steps += 1;
                pieces.iter().for_each(|piece| self.running[piece.sequence].last_step = self.steps);
                return Next::Step(pieces);
            }
            // All that were chosen have been set aside, so none need rest.
            self.running.iter_mut().for_each(|own| own.last_rest = own.last_rest.min(self.steps));
        }
    }

    /// Where a few replies would begin another tile, as many sit the step out, by turns. All are then done sooner.
    fn rest_overflow(&mut self, is_chosen: impl Fn(&Sequence<T>) -> bool) {
        let mut chosen = Vec::from_iter(self.running.iter_mut().filter(|own| is_chosen(own)));
        let (tile, overflow) = (self.budget.tile, chosen.len() % self.budget.tile);
        let are_replies = || chosen.iter().all(|own| own.unread() + own.draft.len() == 1);
        if chosen.len() > tile && (1..=tile / 3).contains(&overflow) && are_replies() {
            chosen.sort_by_key(|own| own.last_rest);
            chosen[..overflow].iter_mut().for_each(|own| own.last_rest = self.steps + 1);
        }
    }

    fn due(&self) -> impl Fn(&Sequence<T>) -> bool + use<T> {
        let is_prompt = |own: &Sequence<T>| own.tokens.len() == own.prompt;
        let only_prompts = self.budget.prompts_first && self.running.iter().any(is_prompt);
        move |own| !only_prompts || is_prompt(own)
    }

    /// Starts waiting sequences while the step has tokens to spare. The later one starts, the more prefixes it finds.
    fn admit(&mut self, grow: Grow) {
        let is_counted = |own: &&Sequence<T>| !self.budget.prompts_first || own.tokens.len() == own.prompt;
        let mut unread: usize = self.running.iter().filter(is_counted).map(Sequence::unread).sum();
        while unread < self.budget.tokens && self.running.len() < self.budget.sequences && self.has_room_for_next() {
            let Some(next) = self.waiting.front_mut() else { return };
            // A spare page for each reply keeps it from being set aside at once.
            let Some((mut holding, fork)) = self.cache.resume(next.variant, &next.tokens, self.running.len()) else {
                return;
            };
            if !self.cache.reserve_pages(&mut holding, next.tokens.len(), grow) {
                return self.cache.retire(holding, next.variant, &next.tokens);
            }
            next.cached.get_or_insert(holding.len);
            (next.holding, next.fork) = (holding, fork);
            unread += next.unread();
            self.running.extend(self.waiting.pop_front());
        }
    }

    /// Whether windowed and recurrent layers can serve one more sequence.
    fn has_room_for_next(&self) -> bool {
        let (geometry, most) = (self.cache.geometry, |pool: usize| self.cache.pools[pool].bounds.most);
        let window = |own: &Sequence<T>| (own.tokens.len() / geometry.page + 1).min(geometry.window_pages());
        let windows = || self.running.iter().chain(self.waiting.front()).map(window).sum::<usize>();
        let has_windows = || windows() + self.budget.tokens.div_ceil(geometry.page) <= most(WINDOW_PAGES);
        let has_states = !geometry.is_recurrent || self.running.len() + 1 < most(STATES);
        self.running.is_empty() || has_states && (geometry.window.is_none() || has_windows())
    }

    /// Gives each chosen sequence a token, and what is left of the budget to the oldest that can use it.
    fn fill(&mut self, is_chosen: impl Fn(&Sequence<T>) -> bool, grow: Grow) -> Vec<Piece> {
        let mut spare = self.budget.tokens - self.running.iter().filter(|own| is_chosen(own)).count();
        let (mut pieces, mut index, mut first_row) = (Vec::new(), 0, 0);
        while let Some(own) = self.running.get_mut(index) {
            if !is_chosen(own) {
                index += 1;
                continue;
            }
            let (start, unread) = (own.holding.len, own.unread());
            let most = (spare + 1).min(own.next_checkpoint(self.cache.geometry).0 - start);
            own.draft.truncate(most.saturating_sub(unread));
            let (count, drafted) = (unread.min(most), own.draft.len());
            match self.cache.reserve_step(&mut own.holding, start + count + drafted, drafted > 0, grow) {
                Some(state) => {
                    let tokens = [&own.tokens[start..start + count], &mem::take(&mut own.draft)].concat();
                    let rows = if count == unread { 1 + drafted } else { 0 };
                    spare -= tokens.len() - 1;
                    pieces.push(Piece { sequence: index, tokens, rows, first_row, state });
                    (index, first_row) = (index + 1, first_row + rows);
                }
                None if drafted > 0 => own.draft.clear(),
                None => self.preempt(),
            }
        }
        pieces
    }

    /// Sets the youngest running sequence aside. What it has read stays in the index until the room is needed.
    fn preempt(&mut self) {
        let mut youngest = self.running.pop().expect("one is running");
        self.cache.retire(mem::take(&mut youngest.holding), youngest.variant, &youngest.tokens);
        youngest.passing.clear();
        youngest.draft.clear();
        self.waiting.push_front(youngest);
        self.preemptions += 1;
    }

    /// Between steps, lets the running sequences that have passed LongRoPE's short length start over with its second table.
    pub(crate) fn lengthen(&mut self, short_length: usize) {
        for own in self.running.iter_mut().filter(|own| !own.variant.is_long && own.tokens.len() > short_length) {
            self.cache.retire(mem::take(&mut own.holding), own.variant, &own.tokens);
            own.passing.clear();
            (own.variant.is_long, own.fork) = (true, 0);
        }
    }

    /// Enters a piece that was computed. The tokens that were chosen from its rows must have joined its sequence: all
    /// but the last agree with the draft. One that got none must be removed before the next step.
    pub(crate) fn commit(&mut self, piece: &Piece) {
        let (own, geometry) = (&mut self.running[piece.sequence], self.cache.geometry);
        let ((mark, lasts), end) = (own.next_checkpoint(geometry), own.holding.len + piece.tokens.len());
        let len = (own.tokens.len() - 1).clamp(end - piece.rows.saturating_sub(1), end);
        if let Some(state) = piece.state.filter(|_| len < end) {
            // The state has read a rejected token. The one before the step is still there.
            return self.cache.pools[STATES].release(state);
        }
        self.cache.advance(&mut own.holding, own.variant, &own.tokens[..len], piece.state);
        if len == mark {
            let page = self.cache.leave_checkpoint(&own.holding);
            own.passing.extend((!lasts).then_some(page));
            if own.passing.len() > LATEST_CHECKPOINTS {
                self.cache.drop_checkpoint(own.passing.pop_front().expect("it has some"));
            }
        }
    }

    /// Removes the sequences of a step that failed, and trusts nothing that it may have written.
    pub(crate) fn abort(&mut self, pieces: &[Piece]) -> Vec<Sequence<T>> {
        let remove = |piece: &Piece| {
            let mut own = self.running.remove(piece.sequence);
            if let Some(state) = piece.state.filter(|_| piece.state != own.holding.present.state) {
                self.cache.pools[STATES].release(state);
            }
            self.cache.release(mem::take(&mut own.holding));
            own
        };
        pieces.iter().rev().map(remove).collect()
    }

    /// After a step that was committed has failed, forgets all that any has written. Removes the sequences that were in
    /// that step or a later one. The others wait again.
    pub(crate) fn distrust(&mut self, step: u64) -> Vec<Sequence<T>> {
        while !self.running.is_empty() {
            self.preempt();
        }
        while self.cache.evict(PAGES) {}
        self.remove(|own| own.last_step >= step)
    }

    /// Between steps, removes the sequences that have ended or were cancelled.
    pub(crate) fn remove(&mut self, is_over: impl Fn(&Sequence<T>) -> bool) -> Vec<Sequence<T>> {
        let mut over = Vec::from_iter(self.running.extract_if(.., |own| is_over(own)));
        over.iter_mut().for_each(|own| self.cache.retire(mem::take(&mut own.holding), own.variant, &own.tokens));
        let mut waiting = Vec::from(mem::take(&mut self.waiting));
        over.extend(waiting.extract_if(.., |own| is_over(own)));
        self.waiting = waiting.into();
        over
    }

    /// Likewise for the running ones, while a step without drafts is in flight. Their pieces leave it, as if they had never
    /// been computed. Only a recurrent state that was overwritten cannot go back, and keeps the token that it has read.
    pub(crate) fn withdraw(
        &mut self,
        pieces: &mut Vec<Piece>,
        is_over: impl Fn(&Sequence<T>) -> bool,
    ) -> Vec<Sequence<T>> {
        let mut over = Vec::new();
        for index in (0..self.running.len()).rev() {
            if !is_over(&self.running[index]) {
                continue;
            }
            for piece in Vec::from_iter(pieces.extract_if(.., |piece| piece.sequence == index)) {
                match piece.state {
                    Some(_) if piece.state == self.running[index].holding.present.state => self.commit(&piece),
                    state => state.into_iter().for_each(|state| self.cache.pools[STATES].release(state)),
                }
            }
            pieces.iter_mut().for_each(|piece| piece.sequence -= usize::from(piece.sequence > index));
            let mut own = self.running.remove(index);
            self.cache.retire(mem::take(&mut own.holding), own.variant, &own.tokens);
            over.push(own);
        }
        over
    }
}
