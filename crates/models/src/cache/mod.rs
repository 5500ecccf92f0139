//! What each layer keeps of a sequence: keys and values, a ring of the latest ones, a latent, or recurrent states.

pub(crate) mod hadamard;
mod ledger;

pub(crate) use ledger::Ledger;

use crate::runner::step::{Keys, Shape};
use crate::{ContextOptions, Logits};
use std::fmt;
use tensorite::{DType, Result, TensorType, ensure};
use tensorite_families::Architecture;
use tensorite_families::blocks::{Attention, Block};

/// How the names of a layer's tensors end, beside those of its keys and values.
pub(crate) const TAIL: &str = "conv";
pub(crate) const MATRICES: &str = "state";
pub(crate) const INDEX_KEYS: &str = "index";
pub(crate) const INDEX_TAIL: &str = "index_conv";
pub(crate) const NGRAM_TAIL: &str = "ngram_conv";

/// A recurrent layer has room for its latest state and three earlier ones.
pub(crate) const SNAPSHOTS: usize = 4;

/// A ring's pages are about as long as its window, within these bounds. Kernels work on tiles of a page's keys.
const SHORTEST_PAGE: usize = 16;
const LONGEST_PAGE: usize = 256;

/// The sizes of a cache's tensors.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub(crate) dtype: DType,
    /// The keys of a layer without a window, and of one with it.
    pub(crate) slots: usize,
    window_slots: usize,
    /// The states of a recurrent layer.
    states: usize,
}

impl Capacity {
    pub(crate) fn new(dtype: DType, [slots, window_slots, states]: [usize; 3]) -> Self {
        Self { dtype, slots, window_slots, states }
    }

    /// That of a context.
    pub(crate) fn of(model: &Architecture, options: &ContextOptions) -> Self {
        let ring = Window::of(model, options).and_then(|window| window.ring);
        Self::new(options.cache, [options.length, ring.map_or(options.length, Ring::slots), SNAPSHOTS])
    }

    pub(crate) fn sizes(self) -> [usize; 3] {
        [self.slots, self.window_slots, self.states]
    }

    pub(crate) fn at_least(self, other: Self) -> Self {
        Self::new(self.dtype, [0, 1, 2].map(|at| self.sizes()[at].max(other.sizes()[at])))
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a cache of {} tokens", self.slots)
    }
}

/// That of a context's step.
pub(crate) fn shape(window: Option<Window>, tokens: usize, logits: Logits) -> Shape {
    let keys = |window: Window| window.ring.map_or(Keys::Ranges, |Ring { page, pages }| Keys::Paged { page, pages });
    Shape::in_order(tokens, logits, window.map(keys))
}

/// A window that is shorter than the context.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    len: usize,
    /// `None` if the whole context takes no more room.
    pub(crate) ring: Option<Ring>,
}

/// Position `p` lies in slot `p % (pages · page)`.
#[derive(Clone, Copy)]
pub(crate) struct Ring {
    pub(crate) page: usize,
    pub(crate) pages: usize,
}

impl Window {
    pub(crate) fn of(model: &Architecture, options: &ContextOptions) -> Option<Self> {
        let len = model.window.filter(|&len| len < options.length)?;
        // It holds all that a batch sees, wherever in a page that starts.
        let page = len.next_power_of_two().clamp(SHORTEST_PAGE, LONGEST_PAGE);
        let pages = (len - 1).saturating_add(options.batch).div_ceil(page) + 1;
        Some(Self { len, ring: (pages.saturating_mul(page) < options.length).then_some(Ring { page, pages }) })
    }
}

impl Ring {
    fn slots(self) -> usize {
        self.page * self.pages
    }
}

pub(crate) fn is_recurrent(model: &Architecture) -> bool {
    model.layers.iter().any(|layer| layer.mixer().is_some_and(Block::is_recurrent))
}

pub(crate) fn name(layer: usize, ending: &str) -> String {
    format!("blk.{layer}.cache_{ending}")
}

/// The names and types of what a layer keeps. Attention's are `[heads, slots, size]`, so that it streams each head.
pub(crate) fn tensors(model: &Architecture, layer: usize, capacity: &Capacity) -> Result<Vec<(String, TensorType)>> {
    let (&Capacity { dtype, slots, window_slots, states: count }, block) = (capacity, capacity.dtype.block_len());
    let named = |ending, dtype, shape: &[usize]| Ok((name(layer, ending), TensorType::new(dtype, shape)?));
    let rows = |name, shape @ [.., size]: [usize; 3]| {
        ensure!(size.is_multiple_of(block), "a {dtype} cache needs heads of a multiple of {block} values, not {size}");
        named(name, dtype, &shape)
    };
    let tail = |ending, channels, taps: usize| named(ending, DType::F32, &[count, channels, taps - 1]);
    let states = |channels, taps, matrices: [usize; 4]| -> Result<_> {
        Ok(vec![tail(TAIL, channels, taps)?, named(MATRICES, DType::F32, &[&[count], &matrices[..]].concat())?])
    };
    let mut all = match model.layer(layer).mixer() {
        Some(Block::Attention(own)) if own.cache_of.is_none() => {
            let slots = if own.has_window { window_slots } else { slots };
            Ok(vec![rows("k", [own.kv_heads, slots, own.key_size])?, rows("v", [own.kv_heads, slots, own.value_size])?])
        }
        Some(Block::Latent(own)) => {
            // The values are the start of each key, so they too must be whole blocks.
            rows("k", [1, slots, own.rank])?;
            Ok(vec![rows("k", [1, slots, own.rank + own.rope_size])?])
        }
        Some(Block::DeltaNet(own)) => {
            states(own.channels(), own.taps, [own.heads()[0], own.heads()[1], own.value_size, own.key_size])
        }
        Some(Block::Mamba(own)) => {
            states(own.channels(), own.taps, [own.groups, own.ratio, own.head_size, own.state_size])
        }
        Some(Block::ShortConvolution(own)) => Ok(vec![tail(TAIL, model.width, own.taps)?]),
        _ => Ok(Vec::new()),
    }?;
    for branch in &model.layer(layer).branches {
        match (&branch.block, &model.ngrams) {
            (Block::Attention(Attention { indexer: Some(own), .. }), _) => {
                // A rounding here would change which keys a token sees.
                all.push(named(INDEX_KEYS, DType::F32, &[1, slots, own.size])?);
                all.extend((own.block_len > 1).then(|| tail(INDEX_TAIL, own.size, own.block_len)).transpose()?);
            }
            (Block::NGrams, Some(own)) if own.span() > 1 => all.push(tail(NGRAM_TAIL, model.hidden(), own.span())?),
            _ => {}
        }
    }
    Ok(all)
}
