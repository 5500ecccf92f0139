//! Which keys each token sees: all up to its own, or in some layers only a sliding window of them.

use crate::{Config, keys::Keys};
use tensorite::gguf::{FromValue, Value as Entry};
use tensorite::{DType, Mask, Result, Value};

const PATTERN: &str = "attention.sliding_window_pattern";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Window {
    /// The keys that a token sees, with its own.
    len: usize,
    layers: Layers,
}

/// Those that have the window.
#[derive(Clone, Debug, PartialEq)]
enum Layers {
    All,
    AllButEvery(usize),
    Listed(Vec<bool>),
}

impl Window {
    pub(crate) fn read(keys: &Keys<'_>, layers: usize) -> Result<Option<Self>> {
        let Some(len) = keys.unless_zero("attention.sliding_window", Keys::size)? else { return Ok(None) };
        let layers = match keys.value(PATTERN) {
            Some(Entry::Array(flags)) => {
                let flag = |flag| bool::from_value(&flag).or_else(|| Some(u64::from_value(&flag)? != 0));
                let flags = flags.iter().map(flag).collect::<Option<Vec<_>>>().filter(|flags| flags.len() == layers);
                Layers::Listed(flags.ok_or_else(|| keys.fault(PATTERN, format_args!("must have {layers} flags")))?)
            }
            _ => keys.unless_zero(PATTERN, Keys::size)?.map_or(Layers::All, Layers::AllButEvery),
        };
        Ok(Some(Self { len, layers }))
    }

    fn is_in(&self, layer: usize) -> bool {
        match &self.layers {
            Layers::All => true,
            Layers::AllButEvery(period) => !(layer + 1).is_multiple_of(*period),
            Layers::Listed(flags) => flags[layer],
        }
    }
}

/// A mask with its operand.
type Masked<'g> = (Mask, Value<'g>);

/// Attention's masks in one graph.
pub(crate) struct Masks<'g> {
    full: Masked<'g>,
    windowed: Option<(&'g Window, Masked<'g>)>,
}

impl<'g> Masks<'g> {
    /// For tokens at these positions of a cache of `len`.
    pub(crate) fn over_cache(config: &'g Config, positions: Value<'g>, len: usize) -> Result<Self> {
        Self::new(config, len, (Mask::Causal, positions), |earlier| {
            // The first and the last key lie `earlier` and 0 before the token.
            let offsets = positions.graph().arange(2)?.affine(earlier, -earlier)?;
            Ok((Mask::Ranges, positions.cast(DType::F32)?.unsqueeze(1)?.add(offsets)?.cast(DType::I32)?))
        })
    }

    /// For a batch that has only its own keys. `positions` start again with each example. Ranges have no gradient.
    pub(crate) fn over_batch(config: &'g Config, positions: Value<'g>, is_packed: bool) -> Result<Self> {
        let (graph, len) = (positions.graph(), positions.shape()[0]);
        let own = graph.arange(len)?;
        let start = own.sub(positions.cast(DType::F32)?)?;
        let from = |first| Ok((Mask::Additive, between(first, own, config.heads)?));
        let full = match is_packed {
            true => from(start)?,
            // As a constant, it lets the backward pass skip the keys that come later.
            false => (Mask::Causal, graph.indices(&[len], &Vec::from_iter(0..len as i32))?),
        };
        Self::new(config, len, full, |earlier| from(own.affine(1.0, -earlier)?.maximum(start)?))
    }

    /// `windowed` is told how many keys a token sees before its own. It is not needed if all `keys` fit in the window.
    fn new(
        config: &'g Config,
        keys: usize,
        full: Masked<'g>,
        windowed: impl FnOnce(f32) -> Result<Masked<'g>>,
    ) -> Result<Self> {
        let window = config.window.as_ref().filter(|window| window.len < keys);
        let windowed = window.map(|window| windowed((window.len - 1) as f32).map(|mask| (window, mask)));
        Ok(Self { full, windowed: windowed.transpose()? })
    }

    pub(crate) fn of(&self, layer: usize) -> Masked<'g> {
        self.windowed.filter(|(window, _)| window.is_in(layer)).map_or(self.full, |(_, mask)| mask)
    }
}

/// The additive mask under which each token of a batch sees those from its `first` to its `last`.
fn between<'g>(first: Value<'g>, last: Value<'g>, heads: usize) -> Result<Value<'g>> {
    let (graph, tokens) = (first.graph(), first.shape()[0]);
    let key = graph.arange(tokens)?;
    let hidden = key.less(first.reshape(&[tokens, 1, 1])?)?.add(key.greater(last.reshape(&[tokens, 1, 1])?)?)?;
    graph.full(&[], f32::NEG_INFINITY)?.keep(hidden)?.broadcast(&[tokens, heads, tokens])
}
