//! Who holds which part of the KV cache: running sequences, or the prefix index until the room is needed.
//!
//! Layers that keep every key share one pool of pages, windowed layers another, and recurrent layers a pool of states.
//! The last two keep only the present, so a prefix can be resumed only where a [`Checkpoint`] was left.

use super::pool::{Bounds, Pool};
use super::prefixes::{Checkpoint, Parent, Prefixes};
use tensorite_models::Variant;

/// The places of the pools in an array.
pub(crate) const PAGES: usize = 0;
pub(crate) const WINDOW_PAGES: usize = 1;
pub(crate) const STATES: usize = 2;

/// Asks for the pools to have these sizes, and says whether they do now.
pub(crate) type Grow<'a> = &'a mut dyn FnMut([usize; 3]) -> bool;

/// What a model's layers keep.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    /// The tokens in a page.
    pub(crate) page: usize,
    pub(crate) window: Option<usize>,
    pub(crate) is_recurrent: bool,
}

impl Geometry {
    pub(super) fn needs_checkpoints(self) -> bool {
        self.window.is_some() || self.is_recurrent
    }

    /// The most pages that the window of one token touches.
    pub(crate) fn window_pages(self) -> usize {
        self.window.map_or(0, |window| (window - 1).div_ceil(self.page) + 1)
    }
}

/// One sequence's part of the cache.
#[derive(Default)]
pub(crate) struct Holding {
    /// How many tokens it has.
    pub(crate) len: usize,
    pub(crate) pages: Vec<u32>,
    /// How many of the pages are in the index. Those are full, and never written again.
    indexed: usize,
    pub(crate) present: Checkpoint,
}

pub(super) struct Cache {
    pub(super) geometry: Geometry,
    pub(super) pools: [Pool; 3],
    prefixes: Prefixes,
}

impl Cache {
    pub(super) fn new(geometry: Geometry, bounds: [Bounds; 3]) -> Self {
        Self { geometry, pools: bounds.map(Pool::new), prefixes: Prefixes::default() }
    }

    /// The pages that running sequences hold.
    pub(super) fn pages_in_use(&self) -> usize {
        self.pools[PAGES].size() - self.pools[PAGES].free() - self.prefixes.idle()
    }

    /// Takes up the longest prefix of `tokens` that can be resumed, short of the last token, whose logits are wanted.
    /// With it comes the length of the whole pages that match, which may be more.
    ///
    /// It gives nothing unless the pages for all the tokens, and `spare` more, can be had.
    pub(super) fn resume(&mut self, variant: Variant, tokens: &[u32], spare: usize) -> Option<(Holding, usize)> {
        let (page, needs_checkpoint) = (self.geometry.page, self.geometry.needs_checkpoints());
        let known = &tokens[..tokens.len() - 1];
        let mut pages = self.prefixes.path(variant, known, page);
        let matched = pages.len() * page;

        // A page that is not full leaves the index, to be filled in place. That must not cost more than it saves.
        let tails = self.prefixes.tails(Parent::after(variant, &pages), &known[matched..], page);
        let tails = tails.into_iter().filter(|&(tail, agreeing, len)| match needs_checkpoint {
            true => agreeing == len && self.prefixes.has_checkpoint(tail),
            false => 2 * agreeing >= len,
        });
        let tail = tails.max_by_key(|&(_, agreeing, _)| agreeing);
        if needs_checkpoint && tail.is_none() {
            pages.truncate(pages.iter().rposition(|&page| self.prefixes.has_checkpoint(page)).map_or(0, |at| at + 1));
        }
        let in_use = pages.iter().filter(|&&page| !self.prefixes.is_idle(page)).count();
        if self.pages_in_use() + tokens.len().div_ceil(page) - in_use + spare > self.pools[PAGES].bounds.most {
            return None;
        }

        pages.iter().for_each(|&page| self.prefixes.pin(page));
        let mut holding = Holding { len: pages.len() * page, indexed: pages.len(), pages, ..Holding::default() };
        if let Some((tail, agreeing, _)) = tail {
            holding.present = self.prefixes.remove(tail).unwrap_or_default();
            holding.pages.push(tail);
            holding.len += agreeing;
        } else if let Some(&last) = holding.pages.last().filter(|_| needs_checkpoint) {
            holding.present = self.prefixes.replace_checkpoint(last, None).expect("the path ends at one");
            self.leave_checkpoint(&holding);
        }
        Some((holding, matched))
    }

    /// Gives a sequence the pages for `len` tokens in the layers that keep them all.
    pub(super) fn reserve_pages(&mut self, holding: &mut Holding, len: usize, grow: Grow) -> bool {
        let lacking = len.div_ceil(self.geometry.page).saturating_sub(holding.pages.len());
        let has_room = self.make_room(PAGES, lacking, grow);
        holding.pages.extend((0..lacking).filter(|_| has_room).map(|_| self.pools[PAGES].take()));
        has_room
    }

    /// Gives a sequence all that a step needs to bring it to `len` tokens, and says in which slot its state ends. That
    /// is a new one if the old must outlast the step: for a checkpoint, or because the step `may_be_undone`.
    pub(super) fn reserve_step(
        &mut self,
        holding: &mut Holding,
        len: usize,
        may_be_undone: bool,
        grow: Grow,
    ) -> Option<Option<u32>> {
        self.reserve_pages(holding, len, grow).then_some(())?;
        let Checkpoint { window, skipped, state } = &mut holding.present;
        if self.geometry.window.is_some() {
            let lacking = len.div_ceil(self.geometry.page).saturating_sub(*skipped + window.len());
            self.make_room(WINDOW_PAGES, lacking, grow).then_some(())?;
            window.extend((0..lacking).map(|_| self.pools[WINDOW_PAGES].take()));
        }
        if !self.geometry.is_recurrent || state.is_some_and(|own| !may_be_undone && !self.pools[STATES].is_shared(own))
        {
            return Some(*state);
        }
        self.make_room(STATES, 1, grow).then(|| Some(self.pools[STATES].take()))
    }

    /// Frees `count` units of a pool, by growing it or by forgetting what was used longest ago.
    fn make_room(&mut self, pool: usize, count: usize, grow: Grow) -> bool {
        while self.pools[pool].free() < count {
            let (Bounds { kept, most, .. }, size) = (self.pools[pool].bounds, self.pools[pool].size());
            if size >= kept.min(most) && self.evict(pool) {
                continue;
            }
            if size >= most {
                return false;
            }
            // Growing copies the cache and compiles plans anew, so it doubles.
            let mut sizes = self.pools.each_ref().map(Pool::size);
            sizes[pool] = (size + count - self.pools[pool].free()).max(2 * size).min(most);
            while sizes[pool] > size && !grow(sizes) {
                self.pools[pool].bounds.most = sizes[pool] - 1;
                sizes[pool] = size.midpoint(sizes[pool]);
            }
            self.pools[pool].grow(sizes[pool]);
        }
        true
    }

    /// Forgets one thing that may hold some of a pool, if there is any.
    pub(super) fn evict(&mut self, pool: usize) -> bool {
        let oldest = if pool == PAGES { self.prefixes.oldest_page() } else { self.prefixes.oldest_checkpoint() };
        let Some(page) = oldest else { return false };
        self.drop_checkpoint(page);
        if pool == PAGES {
            self.prefixes.remove(page);
            self.pools[PAGES].release(page);
        }
        true
    }

    /// After a step, the sequence has these tokens, and its state lies in this slot.
    pub(super) fn advance(&mut self, holding: &mut Holding, variant: Variant, tokens: &[u32], state: Option<u32>) {
        let (page, present) = (self.geometry.page, &mut holding.present);
        if let Some(old) = std::mem::replace(&mut present.state, state).filter(|&old| Some(old) != state) {
            self.pools[STATES].release(old);
        }
        if let Some(window) = self.geometry.window {
            let skipped = (tokens.len() + 1).saturating_sub(window) / page;
            present.window.drain(..skipped - present.skipped).for_each(|old| self.pools[WINDOW_PAGES].release(old));
            present.skipped = skipped;
        }
        holding.len = tokens.len();
        while holding.indexed < tokens.len() / page {
            self.index_next(holding, variant, tokens);
        }
    }

    /// Enters the first page that the index lacks. Of two pages with the same tokens, the earlier serves both.
    fn index_next(&mut self, holding: &mut Holding, variant: Variant, tokens: &[u32]) {
        let (depth, page) = (holding.indexed, self.geometry.page);
        let (parent, own) = (Parent::after(variant, &holding.pages[..depth]), holding.pages[depth]);
        let tokens = &tokens[depth * page..tokens.len().min((depth + 1) * page)];
        (holding.pages[depth], holding.indexed) = (self.prefixes.insert(parent, tokens, depth, own), depth + 1);
        if holding.pages[depth] != own {
            self.pools[PAGES].release(own);
        }
    }

    /// Lets others resume where a sequence is now, which is where its last page in the index ends. Gives that page.
    pub(super) fn leave_checkpoint(&mut self, holding: &Holding) -> u32 {
        let (page, mut checkpoint) = (holding.pages[holding.indexed - 1], holding.present.clone());
        checkpoint.window.truncate(holding.indexed - checkpoint.skipped);
        checkpoint.window.iter().for_each(|&page| self.pools[WINDOW_PAGES].share(page));
        checkpoint.state.inspect(|&state| self.pools[STATES].share(state));
        self.drop_checkpoint(page);
        self.prefixes.replace_checkpoint(page, Some(checkpoint));
        page
    }

    pub(super) fn drop_checkpoint(&mut self, page: u32) {
        if let Some(checkpoint) = self.prefixes.replace_checkpoint(page, None) {
            self.release_checkpoint(&checkpoint);
        }
    }

    fn release_checkpoint(&mut self, checkpoint: &Checkpoint) {
        checkpoint.window.iter().for_each(|&page| self.pools[WINDOW_PAGES].release(page));
        checkpoint.state.inspect(|&state| self.pools[STATES].release(state));
    }

    /// Leaves all that a sequence has read to the index.
    pub(super) fn retire(&mut self, mut holding: Holding, variant: Variant, tokens: &[u32]) {
        if !holding.len.is_multiple_of(self.geometry.page) {
            let tokens = &tokens[..holding.len];
            self.index_next(&mut holding, variant, tokens);
        }
        if holding.len > 0 && self.geometry.needs_checkpoints() {
            self.leave_checkpoint(&holding);
        }
        self.release(holding);
    }

    /// Frees what only this sequence holds.
    pub(super) fn release(&mut self, holding: Holding) {
        let (indexed, own) = holding.pages.split_at(holding.indexed);
        self.prefixes.unpin(indexed);
        own.iter().for_each(|&page| self.pools[PAGES].release(page));
        self.release_checkpoint(&holding.present);
    }
}
