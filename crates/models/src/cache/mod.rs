//! What each layer keeps of a sequence: keys and values, a ring of the latest ones, a latent, or recurrent states.

pub(crate) mod hadamard;
mod ledger;

pub(crate) use ledger::Ledger;

use crate::ContextOptions;
use tensorite::{DType, Result, TensorType, ensure};
use tensorite_families::Architecture;
use tensorite_families::blocks::{Attention, Block};

/// The inputs that say where a batch lies in the layers with a window: each token's first and last key, and in a ring,
/// its slot and the order of the pages.
pub(crate) const RANGES: &str = "window_ranges";
pub(crate) const SLOTS: &str = "window_slots";
pub(crate) const PAGES: &str = "window_pages";
/// Those that name the slots in which recurrent layers start and end.
pub(crate) const STATE_SLOTS: [&str; 2] = ["state_from", "state_to"];

/// How the names of a layer's tensors end, beside those of its keys and values.
pub(crate) const TAIL: &str = "conv";
pub(crate) const MATRICES: &str = "state";
pub(crate) const INDEX_KEYS: &str = "index";
pub(crate) const INDEX_TAIL: &str = "index_conv";
pub(crate) const NGRAM_TAIL: &str = "ngram_conv";

/// A recurrent layer has room for its latest state and three earlier ones.
const SNAPSHOTS: usize = 4;

/// A ring's pages are about as long as its window, within these bounds. Kernels work on tiles of a page's keys.
const SHORTEST_PAGE: usize = 16;
const LONGEST_PAGE: usize = 256;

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
pub(crate) fn tensors(
    model: &Architecture,
    layer: usize,
    options: &ContextOptions,
) -> Result<Vec<(String, TensorType)>> {
    let (dtype, block) = (options.cache, options.cache.block_len());
    let named = |ending, dtype, shape: &[usize]| Ok((name(layer, ending), TensorType::new(dtype, shape)?));
    let rows = |name, shape @ [.., size]: [usize; 3]| {
        ensure!(size.is_multiple_of(block), "a {dtype} cache needs heads of a multiple of {block} values, not {size}");
        named(name, dtype, &shape)
    };
    let tail = |ending, channels, taps: usize| named(ending, DType::F32, &[SNAPSHOTS, channels, taps - 1]);
    let states = |channels, taps, matrices: [usize; 4]| -> Result<_> {
        Ok(vec![tail(TAIL, channels, taps)?, named(MATRICES, DType::F32, &[&[SNAPSHOTS], &matrices[..]].concat())?])
    };
    let mut all = match model.layers[layer].mixer() {
        Some(Block::Attention(own)) if own.cache_of.is_none() => {
            let ring = Window::of(model, options).and_then(|window| window.ring).filter(|_| own.has_window);
            let slots = ring.map_or(options.length, Ring::slots);
            Ok(vec![rows("k", [own.kv_heads, slots, own.key_size])?, rows("v", [own.kv_heads, slots, own.value_size])?])
        }
        Some(Block::Latent(own)) => {
            // The values are the start of each key, so they too must be whole blocks.
            rows("k", [1, options.length, own.rank])?;
            Ok(vec![rows("k", [1, options.length, own.rank + own.rope_size])?])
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
    for branch in &model.layers[layer].branches {
        match (&branch.block, &model.ngrams) {
            (Block::Attention(Attention { indexer: Some(own), .. }), _) => {
                // A rounding here would change which keys a token sees.
                all.push(named(INDEX_KEYS, DType::F32, &[1, options.length, own.size])?);
                all.extend((own.block_len > 1).then(|| tail(INDEX_TAIL, own.size, own.block_len)).transpose()?);
            }
            (Block::NGrams, Some(own)) if own.span() > 1 => all.push(tail(NGRAM_TAIL, model.hidden(), own.span())?),
            _ => {}
        }
    }
    Ok(all)
}
