//! Steps over many sequences, whose keys lie in pools of pages.
//!
//! A step's page table lists each sequence's pages one after another, and a token's range counts keys in that table.
//! Steps are padded to a few sizes, so that a few plans serve them all. The padding's keys go to a spare page at the end
//! of each pool, and it sees none.

use super::step::{KEYS, Keys, Lone, Pass, ROWS, Rows, STATES, Shape, Step, WINDOW_KEYS};
use super::{Room, Runner, Sizes, borrowing::Borrowing, drafted::Drafted};
use crate::cache::{self, Capacity};
use crate::ranks::pipeline::pieces;
use crate::{Adapter, ContextOptions, Model};
use std::sync::Arc;
use tensorite::{Device, DeviceKind, Error, Result, Session, Tensor, ensure};
use tensorite_families::{Architecture, blocks::Block};

/// The tokens in a page. Kernels read tiles of as many keys.
pub const PAGE: usize = 64;

/// Enough for a GPU's every size of step up to 512 tokens, with and without prompts in it.
const PLANS: usize = 128;
/// The output matrix is read once for up to about this many rows, so fewer get no plan of their own.
const FEWEST_ROWS: usize = 8;
/// Likewise, empty batches of attention cost next to nothing up to this many.
const FEWEST_LONE: usize = 32;

/// One sequence's part of a step.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    /// The tokens that the cache has.
    pub past: &'a [u32],
    /// Those that it gains.
    pub tokens: &'a [u32],
    /// How many of the last need logits.
    pub rows: usize,
    /// The pages of both, in the layers that keep every key.
    pub pages: &'a [u32],
    /// Those in the layers with a window, less the first `skipped`.
    pub window_pages: &'a [u32],
    /// How many pages lie before the window.
    pub skipped: usize,
    /// The slots in which recurrent layers start and end. A new sequence starts in none.
    pub states: [Option<u32>; 2],
}

/// What the same tokens' keys depend on. A step has one, and so has a prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Variant {
    /// 0 for the model itself, or else one more than an adapter's place.
    pub adapter: usize,
    /// Whether the sequence is past the model's [short length](crate::Config::short_length).
    pub is_long: bool,
}

/// A model with a paged cache. Whoever uses it decides which page holds what.
pub struct PagedRunner {
    runner: Runner,
    model: Arc<Architecture>,
    window: Option<usize>,
    /// The lengths of the blocks of keys that sparse attention chooses.
    blocks: Vec<usize>,
    /// The pages of both kinds, and the states.
    sizes: [usize; 3],
    options: ContextOptions,
    /// `None` unless the draft layer is used.
    drafted: Option<Drafted>,
    /// `None` where a step takes far longer than compiling it.
    borrowing: Option<Borrowing>,
}

/// The size of step that holds this many tokens. There are eight in each octave, or sixteen where plans are cheap beside
/// the time that padding takes.
fn bucket(tokens: usize, are_plans_cheap: bool) -> usize {
    tokens.next_multiple_of(1 << tokens.ilog2().saturating_sub(3 + u32::from(are_plans_cheap)))
}

/// The tokens that need logits, and how many there are in all.
fn wanted_rows(segments: &[Segment]) -> (Vec<i32>, usize) {
    let (mut rows, mut count) = (Vec::new(), 0);
    for segment in segments {
        count += segment.tokens.len();
        rows.extend((count - segment.rows..count).map(|row| row as i32));
    }
    (rows, count)
}

impl PagedRunner {
    /// It starts with about the cache of a context with these options. No sequence will have over `longest` tokens.
    /// If it `drafts`, the model's layer for multi-token prediction, if there is one, gets a cache too.
    pub fn new(
        model: &Model,
        options: &ContextOptions,
        longest: usize,
        adapters: &[&Adapter],
        drafts: bool,
    ) -> Result<Self> {
        ContextOptions { length: longest, ..options.clone() }.check().and(options.check())?;
        if model.layout.ranks.is_some() && !adapters.is_empty() {
            return Err(Error::unsupported("requests cannot choose adapters when ranks share the layers"));
        }
        let own = Arc::clone(&model.config().model);
        let (window, pages) = (own.window.filter(|&len| len < longest), options.length.min(longest).div_ceil(PAGE));
        let window_pages = window.map_or(0, |len| pages.min(len.saturating_add(options.batch).div_ceil(PAGE) + 1));
        let sizes = [pages, window_pages, cache::SNAPSHOTS];
        let drafts = drafts && model.layout.has_draft;
        let all =
            Sizes { capacity: Self::capacity(options, window, sizes), batch: options.batch, plans: PLANS, drafts };
        let mut runner = Runner::new(model, all, &options.stream)?;
        for adapter in adapters {
            runner.models.push(model.with_adapter(adapter)?);
        }
        let blocks = Vec::from_iter(own.layers.iter().filter_map(|layer| match layer.mixer()? {
            Block::Attention(own) => own.indexer.map(|indexer| indexer.block_len),
            _ => None,
        }));
        let is_on_gpus = model.devices().iter().all(|device| device.info().kind == DeviceKind::Gpu);
        Ok(Self {
            borrowing: is_on_gpus.then(Borrowing::default),
            runner,
            model: own,
            window,
            blocks,
            sizes,
            options: options.clone(),
            drafted: drafts.then(Drafted::default),
        })
    }

    /// A window that no sequence outgrows is none, and its layers then have the same pages as the others.
    fn capacity(
        options: &ContextOptions,
        window: Option<usize>,
        [pages, window_pages, states]: [usize; 3],
    ) -> Capacity {
        let window_pages = if window.is_some() { window_pages } else { pages };
        Capacity::new(options.cache, [(pages + 1) * PAGE, (window_pages + 1) * PAGE, states])
    }

    /// How many keys a token sees in the layers with a window, if there are any.
    pub fn window(&self) -> Option<usize> {
        self.window
    }

    /// Whether sequences need slots for states.
    pub fn is_recurrent(&self) -> bool {
        cache::is_recurrent(&self.model)
    }

    /// How many pages, pages for windows, and slots for states there are.
    pub fn sizes(&self) -> [usize; 3] {
        self.sizes
    }

    /// Makes the pools larger, and keeps their contents. After an error they are as they were.
    pub fn grow(&mut self, sizes: [usize; 3]) -> Result<()> {
        self.runner.grow(Self::capacity(&self.options, self.window, sizes), u32::MAX as usize)?;
        self.sizes = sizes;
        Ok(())
    }

    /// What each device can spare if steps have up to so many rows of logits. Its costs are those of a unit of each pool.
    pub fn rooms(&mut self, rows: usize) -> Result<Vec<Room>> {
        let (tokens, keys) = (self.options.batch, Keys::Paged { page: PAGE, pages: self.sizes[0] });
        let rows = if rows < tokens { Rows::Listed(rows) } else { Rows::All };
        let pass = if self.drafted.is_some() { Pass::Followed } else { Pass::Plain };
        let mut rooms = self.runner.rooms(Shape {
            tokens,
            rows,
            keys,
            window_keys: None,
            sequences: 1,
            lone: Lone::None,
            pass,
            is_long: false,
        })?;
        for Room { costs, .. } in &mut rooms {
            let [full, windowed] = [costs[0], costs[1]].map(|token| token * PAGE as f32);
            (costs[0], costs[1]) = if self.window.is_some() { (full, windowed) } else { (full + windowed, 0.0) };
        }
        Ok(rooms)
    }

    /// Whether other processes hold some of the layers.
    pub fn has_ranks(&self) -> bool {
        self.runner.upstream.is_some()
    }

    /// The device that has the logits.
    pub fn head(&self) -> &Device {
        self.runner.results.device()
    }

    /// The session that computes.
    pub fn session(&mut self) -> &mut Session {
        &mut self.runner.session
    }

    /// Starts a step of at most a batch of tokens. The tensor will have the segments' rows of logits in order, and
    /// perhaps some more.
    ///
    /// If the draft layer is to follow it, it also gives every token's [`hidden`](Self::hidden) state.
    pub fn start(&mut self, variant: Variant, segments: &[Segment], is_followed: bool) -> Result<Option<Tensor>> {
        self.mark_drafted(segments, false);
        let pass = if is_followed { Pass::Followed } else { Pass::Plain };
        let steps = match *segments {
            // Ranks each work on one piece of a prompt while the next works on the one before.
            [whole @ Segment { past, tokens, rows: 0 | 1, states: [from, to], .. }]
                if self.runner.piece(tokens.len()) < tokens.len() =>
            {
                let (all, piece) = ([past, tokens].concat(), self.runner.piece(tokens.len()));
                let step = |range: std::ops::Range<usize>| {
                    let (rows, from) = (
                        if range.end == tokens.len() { whole.rows } else { 0 },
                        if range.start > 0 { to } else { from },
                    );
                    let (past, tokens) = (&all[..past.len() + range.start], &tokens[range]);
                    self.step(&[Segment { past, tokens, rows, states: [from, to], ..whole }], pass, variant)
                };
                pieces(tokens.len(), piece).map(step).collect()
            }
            _ => vec![self.step(segments, pass, variant)],
        };
        let mut last = None;
        self.runner.run(variant.adapter, &steps, |_, logits| {
            last = Some(logits);
            Ok(())
        })?;
        Ok(last)
    }

    /// Whether [`stage`](Self::stage) works: the host has no part in a step, and an `f32` holds any token.
    pub fn can_stage(&self) -> bool {
        let layout = &self.runner.models[0].layout;
        let is_on_one_device = layout.layers.iter().chain([self.head()]).all(|own| own == self.runner.session.device());
        is_on_one_device && !self.has_ranks() && layout.ngrams.is_none() && layout.result().1 <= 1 << 24
    }

    /// Gets a step ready while the one before runs. Its [`PENDING`](super::PENDING) tokens are those that the work in flight
    /// leaves in `chosen`. Between two calls, the session must be waited for.
    pub fn stage(&mut self, variant: Variant, segments: &[Segment], chosen: &Tensor) -> Result<()> {
        self.mark_drafted(segments, false);
        let step = self.step(segments, Pass::Plain, variant);
        self.runner.stage(variant.adapter, &step, chosen)
    }

    /// Starts that step, as [`start`](Self::start) would.
    pub fn start_staged(&mut self) -> Result<Option<Tensor>> {
        self.runner.launch()
    }

    fn mark_drafted(&mut self, segments: &[Segment], is_held: bool) {
        if let Some(drafted) = &mut self.drafted {
            segments.iter().for_each(|segment| drafted.mark(segment, is_held));
        }
    }

    /// Starts the draft layer, as [`start`](Self::start) does the others. At each position it reads a `hidden` state, and from the segment the token *after*
    /// that position. It gives a hidden state of its own for each row of logits.
    pub fn start_draft(
        &mut self,
        variant: Variant,
        segments: &[Segment],
        mut hidden: Vec<f32>,
    ) -> Result<Option<Tensor>> {
        ensure!(self.drafted.is_some(), "the model's layer for multi-token prediction is not in use");
        let step = self.step(segments, Pass::Draft, variant);
        hidden.resize(step.shape.tokens * self.model.width, 0.0);
        let logits = self.runner.start(variant.adapter, &step, step.shape, &hidden)?;
        self.mark_drafted(segments, true);
        Ok(logits)
    }

    /// Waits for the hidden states that the last step gives, and perhaps some more.
    pub fn hidden(&mut self) -> Result<Vec<f32>> {
        self.runner.normed()
    }

    fn step(&mut self, segments: &[Segment], pass: Pass, Variant { adapter, is_long }: Variant) -> Step {
        let (rows, count) = wanted_rows(segments);
        let tokens = bucket(count, self.borrowing.is_none()).min(self.options.batch);
        let rows = match rows[..] {
            [] => Rows::None,
            [only] if only as usize == tokens - 1 => Rows::Last,
            _ if rows.len() == count => Rows::All,
            _ => Rows::Listed(rows.len().next_power_of_two().max(FEWEST_ROWS).min(tokens - 1)),
        };
        let sequences = match self.is_recurrent() && pass != Pass::Draft {
            true => (segments.len() + usize::from(tokens > count)).next_power_of_two().min(tokens),
            false => 1,
        };
        let lone = self.lone(segments, tokens);
        let shape = Shape { tokens, rows, keys: Keys::Causal, window_keys: None, sequences, lone, pass, is_long };
        let own = self.padded(segments, shape);
        let compiled = self.runner.plans.iter().filter(|plan| plan.key.0 == adapter).map(|plan| plan.key.1);
        let borrowed = self.borrowing.as_mut().and_then(|all| all.choose((adapter, own.shape), segments, compiled));
        borrowed.map_or(own, |shape| self.padded(segments, shape))
    }

    /// The segments as a step of these sizes. Their pages decide how it finds keys.
    fn padded(&self, segments: &[Segment], shape @ Shape { tokens, pass, .. }: Shape) -> Step {
        let (mut rows, count) = wanted_rows(segments);
        let mut step = Step { shape, inputs: Vec::new() };
        if let Rows::Listed(len) = shape.rows {
            rows.resize(len, 0);
            *step.input(ROWS) = rows;
        }
        segments.iter().for_each(|segment| step.push(&self.model, segment.past, segment.tokens));
        (count..tokens).for_each(|_| step.push(&self.model, &[], &[0]));

        // A lone sequence mostly has the first pages in order, and then needs no table.
        let is_in_order = |own: &Segment| own.pages.iter().zip(0..).all(|(&page, place)| page == place);
        if pass == Pass::Draft || !matches!(segments, [only] if count == tokens && is_in_order(only)) {
            step.shape.keys = self.place_keys(&mut step, segments, None);
        }
        if pass == Pass::Draft {
            return step;
        }
        if self.window.is_some() {
            step.shape.window_keys = Some(self.place_keys(&mut step, segments, self.window));
        }
        if self.is_recurrent() {
            place_states(&mut step, segments);
        }
        step
    }

    fn lone(&self, segments: &[Segment], tokens: usize) -> Lone {
        match segments.iter().take_while(|own| own.tokens.len() == 1).count() {
            // Sparse attention has a mask for the whole step.
            count if count < 2 || !self.blocks.is_empty() => Lone::None,
            count if count == segments.len() => Lone::All,
            count => Lone::Among(count.next_power_of_two().max(FEWEST_LONE).min(tokens)),
        }
    }

    /// Adds the ranges, the slots and the page table for the layers with this window, or with none.
    fn place_keys(&self, step: &mut Step, segments: &[Segment], window: Option<usize>) -> Keys {
        let (names, pool) = if window.is_some() { (WINDOW_KEYS, self.sizes[1]) } else { (KEYS, self.sizes[0]) };
        let drafted = self.drafted.as_ref().filter(|_| step.shape.pass == Pass::Draft);
        // Sparse attention chooses blocks of keys, counted from the start of the table.
        let blocks = &self.blocks;
        let (mut ranges, mut slots, mut table) = (Vec::new(), Vec::new(), Vec::new());
        for own in segments {
            let (pages, skipped) = if window.is_some() { (own.window_pages, own.skipped) } else { (own.pages, 0) };
            let positions = own.past.len()..own.past.len() + own.tokens.len();
            let oldest = drafted.map_or(0, |drafted| drafted.first(own));
            let first_key = |at: usize| window.map_or(oldest, |len| (at + 1).saturating_sub(len));
            while blocks.iter().any(|&len| !(table.len() * PAGE).is_multiple_of(len)) {
                table.push(0);
            }
            let (first_page, start) = (first_key(positions.start) / PAGE, table.len() * PAGE);
            table.extend(
                pages[first_page - skipped..positions.end.div_ceil(PAGE) - skipped].iter().map(|&page| page as i32),
            );
            for at in positions {
                ranges.extend([first_key(at), at].map(|key| (start + key - first_page * PAGE) as i32));
                slots.push((pages[at / PAGE - skipped] as usize * PAGE + at % PAGE) as i32);
            }
        }
        let last = ranges[ranges.len() - 1];
        for token in slots.len()..step.shape.tokens {
            ranges.extend([last + 1, last]);
            slots.push((pool * PAGE + token % PAGE) as i32);
        }
        // A table as long as the pool keeps the plans few. But sparse attention scores every key in it.
        let pages = table.len().max(if blocks.is_empty() { pool } else { 0 }).next_power_of_two();
        let mut lone = Vec::new();
        if let Lone::Among(count) = step.shape.lone {
            lone = [0, -1].repeat(count);
            let taken = 2 * segments.iter().take_while(|own| own.tokens.len() == 1).count();
            lone[..taken].swap_with_slice(&mut ranges[..taken]);
        }
        step.inputs.extend(names.into_iter().zip([ranges, slots, table, lone]));
        Keys::Paged { page: PAGE, pages }
    }
}

/// Adds where each sequence's recurrence starts and ends. The padding is one more, and any others are empty.
fn place_states(step: &mut Step, segments: &[Segment]) {
    let mut start = 0;
    for index in 0..step.shape.sequences {
        let (len, states) = segments.get(index).map_or((0, [None; 2]), |own| (own.tokens.len(), own.states));
        let [from, to] = states.map(|slot| slot.map_or(-1, |slot| slot as i32));
        STATES.into_iter().zip([start, from, to]).for_each(|(name, value)| step.input(name).push(value));
        start += len as i32;
    }
}
