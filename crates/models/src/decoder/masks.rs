//! Which keys each token sees: all up to its own, or in some layers only a sliding window of them.

use crate::runner::step::{KEYS, Keys, Lone, Shape, WINDOW_KEYS};
use tensorite::{Attention, DType, Mask, Result, Value};

/// How the layers of one kind find their keys.
#[derive(Clone, Copy)]
pub(super) struct Reach<'g> {
    pub(super) mask: Mask,
    pub(super) operand: Value<'g>,
    /// Where in a cache the batch's own keys go.
    pub(super) slots: Value<'g>,
    /// The length of a page and the pages in order, if that cache is paged.
    pub(super) pages: Option<(usize, Value<'g>)>,
    /// The ranges of the first tokens, which each attend as a batch of their own; and whether there are no others.
    lone: Option<(Value<'g>, bool)>,
}

impl<'g> Reach<'g> {
    fn new(mask: Mask, operand: Value<'g>, slots: Value<'g>) -> Self {
        Self { mask, operand, slots, pages: None, lone: None }
    }

    /// Attention with this reach, or with `sparse` as an additive mask in its place.
    pub(super) fn attend(
        self,
        mut op: Attention,
        [queries, keys, values]: [Value<'g>; 3],
        sinks: Option<Value<'g>>,
        sparse: Option<Value<'g>>,
    ) -> Result<Value<'g>> {
        (op.mask, op.page_len) = (sparse.map_or(self.mask, |_| Mask::Additive), self.pages.map_or(0, |(len, _)| len));
        let pages = self.pages.map(|(_, pages)| pages);
        let together = || queries.attention_with(op, keys, values, sparse.or(Some(self.operand)), sinks, pages);
        let Some((ranges, are_all)) = self.lone else { return together() };

        // A kernel's tile of queries visits all the keys that any of them sees, so these get a tile each.
        let count = ranges.shape()[0];
        let shared = |all: Value<'g>| all.broadcast(&[&[count], &all.shape()[..]].concat());
        let (own, pages) = (queries.slice(0, ..count)?.unsqueeze(1)?, pages.map(shared).transpose()?);
        let lone = own.attention_with(op, shared(keys)?, shared(values)?, Some(ranges.unsqueeze(1)?), sinks, pages);
        let lone = lone?.squeeze(1)?;
        if are_all {
            return Ok(lone);
        }
        // A query with no keys gives zeros.
        let together = together()?;
        (together.slice(0, ..count)? + lone)?.concat(0, &[together.slice(0, count..)?])
    }

    /// `[tokens, places]`: 1 where a token does not see the key at a place, which is given in `f32`.
    pub(super) fn is_outside(self, places: Value<'g>) -> Result<Value<'g>> {
        let bounds = self.operand.cast(DType::F32)?;
        match self.mask {
            Mask::Ranges => places.less(bounds.slice(1, ..1)?)? + places.greater(bounds.slice(1, 1..)?),
            _ => places.greater(bounds.unsqueeze(1)?),
        }
    }
}

/// Attention's masks in one graph.
#[derive(Clone, Copy)]
pub(super) struct Masks<'g> {
    pub(super) full: Reach<'g>,
    pub(super) windowed: Reach<'g>,
}

impl<'g> Masks<'g> {
    /// For tokens at these positions of a cache.
    pub(super) fn over_cache(positions: Value<'g>, shape: &Shape) -> Result<Self> {
        let input = |name, shape: &[usize]| positions.graph().input(name, DType::I32, shape);
        let reach = |keys, [ranges, slots, table, lone]: [&'static str; 4]| -> Result<_> {
            let mut reach = Reach::new(Mask::Causal, positions, positions);
            if keys != Keys::Causal {
                (reach.mask, reach.operand) = (Mask::Ranges, input(ranges, &[shape.tokens, 2])?);
            }
            if let Keys::Paged { page, pages } = keys {
                (reach.slots, reach.pages) = (input(slots, &[shape.tokens])?, Some((page, input(table, &[pages])?)));
            }
            reach.lone = match shape.lone {
                Lone::None => None,
                Lone::All => Some((reach.operand, true)),
                Lone::Among(count) => Some((input(lone, &[count, 2])?, false)),
            };
            Ok(reach)
        };
        let full = reach(shape.keys, KEYS)?;
        Ok(Self { full, windowed: shape.window_keys.map_or(Ok(full), |keys| reach(keys, WINDOW_KEYS))? })
    }

    /// For a batch that has only its own keys. `positions` start again with each example.
    pub(super) fn over_batch(positions: Value<'g>, window: Option<usize>, is_packed: bool) -> Result<Self> {
        let (graph, len) = (positions.graph(), positions.shape()[0]);
        let own = graph.arange(len)?;
        let start = own.sub(positions.cast(DType::F32)?)?;
        let reach = |mask, operand| Reach::new(mask, operand, positions);
        let from = |first: Value<'g>| -> Result<_> {
            Ok(reach(Mask::Ranges, first.unsqueeze(1)?.concat(1, &[own.unsqueeze(1)?])?.cast(DType::I32)?))
        };
        let full = match is_packed {
            true => from(start)?,
            // As a constant, it lets the backward pass skip the keys that come later.
            false => reach(Mask::Causal, graph.indices(&[len], &Vec::from_iter(0..len as i32))?),
        };
        let windowed = match window.filter(|&window| window < len) {
            Some(window) => from((own - (window - 1) as f32)?.maximum(start)?)?,
            None => full,
        };
        Ok(Self { full, windowed })
    }

    /// For the last token, which is lone only if all are.
    pub(super) fn map(self, rows: impl Fn(Value<'g>) -> Result<Value<'g>>) -> Result<Self> {
        let each = |reach: Reach<'g>| rows(reach.operand).map(|operand| Reach { operand, lone: None, ..reach });
        Ok(Self { full: each(self.full)?, windowed: each(self.windowed)? })
    }
}
