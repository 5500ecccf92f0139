//! The mask of sparse attention: an indexer scores blocks of tokens, and each query sees only its best.
//!
//! A block's key comes from the mean of its tokens'. Every token stores the key of a block that would end with it, so
//! these rows have the slots of attention's keys. The mean is a convolution, whose tail is a recurrent state.

use super::{Past, Scope, feed_forward::pick};
use crate::cache::{INDEX_KEYS, INDEX_TAIL};
use tensorite::{DType, Padding, Result, Value};
use tensorite_families::blocks::Indexer;

impl<'g> Scope<'_, 'g> {
    /// `[tokens, slots]`, with `-inf` for each key that a token does not see. `None` if there are too few to drop any.
    pub(super) fn sparse_mask(&self, x: Value<'g>, block: &Indexer, rope: Option<usize>) -> Result<Option<Value<'g>>> {
        let (decoder, keys, len) = (self.decoder, self.block_keys(x, block, rope)?, block.block_len);
        let (graph, tokens, slots) = (decoder.graph, x.shape()[0], keys.shape()[0]);
        if slots / len <= block.chosen {
            return Ok(None);
        }
        let queries = self.linear(x, "indexer.q_proj")?.reshape(&[tokens, block.heads, block.size])?;
        let queries = self.rope(self.norm(queries, "indexer.q_norm")?, rope)?;
        let (places, reach) = (graph.arange(slots)?, decoder.masks.full);
        let is_outside = reach.is_outside(places)?;

        let is_dropped = if matches!(decoder.past, Past::Batch { is_packed: true, .. }) {
            // Each example counts its blocks from its own start, so any token may end one.
            let positions = self.positions()?;
            let ends =
                positions.affine(1.0 / len as f32, 0.5 / len as f32)?.floor()?.affine(len as f32, len as f32 - 1.0)?;
            let is_whole = ((1.0 - is_outside)? * positions.equal(ends))?;
            let by_end = dropped(queries, keys, is_whole, block.chosen)?.pad(1, 0, len, Padding::ZEROS)?;
            by_end.take(1, ((ends - positions)? + places)?.cast(DType::I32)?)?
        } else {
            let at_ends = |all: Value<'g>| all.slice(0, len - 1..)?.step_by(0, len);
            let is_whole = (1.0 - reach.is_outside(at_ends(places)?)?)?;
            let by_block = dropped(queries, at_ends(keys)?, is_whole, block.chosen)?.pad(1, 0, 1, Padding::ZEROS)?;
            let count = slots / len + 1;
            by_block
                .unsqueeze(2)?
                .broadcast(&[tokens, count, len])?
                .reshape(&[tokens, count * len])?
                .slice(1, ..slots)?
        };
        graph.full(&[], f32::NEG_INFINITY)?.keep((is_dropped + is_outside)?)?.cast(DType::F16)?.detach().map(Some)
    }

    /// `[slots, size]` as masks count them, with this batch's. A key turns by the position of its block's first token.
    fn block_keys(&self, x: Value<'g>, block: &Indexer, rope: Option<usize>) -> Result<Value<'g>> {
        let (decoder, len) = (self.decoder, block.block_len);
        let shares = decoder.graph.constant(&[block.size, len], &vec![(len as f32).recip(); block.size * len])?;
        let means = self.convolve(self.linear(x, "indexer.k_proj")?, shares, INDEX_TAIL)?;
        let starts = (self.positions()? - (len - 1) as f32)?.relu()?.cast(DType::I32)?;
        let keys = self.rope_at(self.norm(means, "indexer.k_norm")?.unsqueeze(1)?, rope, starts)?;
        let Some(cache) = self.cached(INDEX_KEYS)? else { return keys.squeeze(1) };
        let by_slot = cache.permute(&[1, 0, 2])?;
        by_slot.set_rows(keys, decoder.masks.full.slots)?;
        let keys = by_slot.read()?.squeeze(1)?;
        let Some((page, table)) = decoder.masks.full.pages else { return Ok(keys) };
        let by_page = keys.reshape(&[keys.shape()[0] / page, page, block.size])?;
        by_page.get_rows(table)?.reshape(&[table.shape()[0] * page, block.size])
    }
}

/// `[tokens, blocks]`: 1 where a token sees all of a block, and it is not among the `chosen` best of those. Of blocks
/// with equal scores, the earlier is the better.
fn dropped<'g>(queries: Value<'g>, keys: Value<'g>, is_whole: Value<'g>, chosen: usize) -> Result<Value<'g>> {
    // No score is negative, so the other blocks come last. Their keys may be anything.
    let scores = queries.linear(keys)?.relu()?.sum(1)?.squeeze(1)?;
    let merits = (scores.keep(is_whole)? + (is_whole - 1.0))?;
    let last = merits.top_k(chosen)?.slice(1, chosen - 1..)?;
    let (bar, is_later) = (pick(merits, last)?, keys.graph().arange(keys.shape()[0])?.greater(last.cast(DType::F32)?)?);
    ((merits.equal(bar)? * is_later)? + merits.less(bar))? * is_whole
}
