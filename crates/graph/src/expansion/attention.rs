//! Attention from gathers, products and a softmax.

use crate::{Padding, Value};
use tensorite_base::{Attention, AttentionInputs, DType, Mask, Result};

/// About how many scores exist at once.
const CHUNK_SCORES: usize = 1 << 24;

/// The same attention on copies of the listed pages.
pub(crate) fn without_pages<'g>(mut op: Attention, inputs: &[Value<'g>]) -> Result<(Attention, Vec<Value<'g>>)> {
    let Some(&pages) = op.inputs(inputs)?.pages else { return Ok((op, inputs.to_vec())) };
    let (axis, mut inputs) = (pages.rank() - 1, inputs[..inputs.len() - 1].to_vec());
    for cache in &mut inputs[1..3] {
        let listed = cache.regroup(axis..axis + 1, &[cache.len(axis)? / op.page_len, op.page_len])?.get_rows(pages)?;
        let listed = listed.regroup(axis..axis + 2, &[pages.len(axis)? * op.page_len])?;
        *cache = if cache.dtype().is_float() { listed.cast(cache.dtype())? } else { listed };
    }
    op.page_len = 0;
    Ok((op, inputs))
}

/// Attention with no pages, a chunk of queries at a time. All batches are one axis, and the heads that share a key head
/// are rows of one matrix.
pub(super) fn from_scores<'g>(op: Attention, inputs: &[Value<'g>]) -> Result<Value<'g>> {
    let AttentionInputs { queries: &q, keys: &k, values: &v, mask, sinks, .. } = op.inputs(inputs)?;
    let (graph, axis) = (q.graph, q.rank() - 3);
    let [batch, tokens, heads] = [q.shape()[..axis].iter().product(), q.len(axis)?, q.len(axis + 1)?];
    let (keys, kv_heads) = (k.len(axis)?, k.len(axis + 1)?);
    let most = (CHUNK_SCORES / (batch * heads * keys).max(1)).max(1);
    let chunks = || (0..tokens).step_by(most).map(|start| start..tokens.min(start + most));
    let by_head = |x: Value<'g>| x.regroup(0..axis, &[batch])?.transpose(1, 2);
    let places = graph.arange(keys)?;

    // For a chunk, a flag for each key that a query sees, and what is added to the scores.
    let sight = |mask: Value<'g>, range| -> Result<_> {
        let mask = mask.slice(axis, range)?;
        if op.mask == Mask::Additive {
            let bias = by_head(mask)?;
            return Ok((bias.affine(0.5, f32::MAX)?.clamp(0.0, 1.0)?, bias));
        }
        let ends =
            mask.cast(DType::F32)?.reshape(&[batch, 1, mask.len(axis)?, 1 + usize::from(op.mask == Mask::Ranges)])?;
        let mut room = (ends.slice(3, ends.len(3)? - 1..)? - places)?.affine(1.0, 1.0)?.is_positive()?;
        if op.mask == Mask::Ranges {
            room = (room * (places - ends.slice(3, ..1)?)?.affine(1.0, 1.0)?.is_positive())?;
        }
        Ok((room, room.log()?))
    };

    // A key that no query sees may hold NaN, which a weight of zero would not remove. A row of zeros stands in for it.
    let (mut k, mut v) = (by_head(k)?, by_head(v)?);
    if let Some(&mask) = mask {
        let viewers = chunks().try_fold(graph.full(&[], 0.0)?, |sum, range| sum + sight(mask, range)?.0.sum(2))?;
        let viewers =
            viewers.broadcast(&[batch, heads, 1, keys])?.reshape(&[batch, kv_heads, heads / kv_heads, keys])?;
        let rows = (viewers.sum(2)?.squeeze(2)?.is_positive()? * (places + 1.0))?;
        let cleaned = |x: Value<'g>| x.cast(DType::F32)?.pad(2, 1, 0, Padding::ZEROS)?.rows_at(rows);
        (k, v) = (cleaned(k)?, cleaned(v)?);
    }
    let (k, v) = (k.cast(DType::F32)?, v.cast(DType::F32)?.transpose(2, 3)?);

    let attend = |range: std::ops::Range<usize>| {
        let grouped = |x: Value<'g>| x.regroup(1..3, &[kv_heads, heads / kv_heads * range.len()]);
        let apart = |x: Value<'g>| x.regroup(1..3, &[heads, range.len()]);
        let mut scores = apart(grouped((by_head(q.slice(axis, range.clone())?)? * op.scale)?)?.linear(k)?)?;
        if op.soft_cap > 0.0 {
            scores = ((scores * op.soft_cap.recip())?.tanh()? * op.soft_cap)?;
        }
        if let Some(&mask) = mask {
            scores = (scores + sight(mask, range.clone())?.1)?;
        }
        let weights = scores.softmax_with_sinks(sinks.copied())?.slice(3, ..keys)?;
        apart(grouped(weights)?.linear(v)?)?.transpose(1, 2)
    };
    let results = chunks().map(attend).collect::<Result<Vec<_>>>()?;
    results[0].concat(1, &results[1..])?.regroup(0..1, &q.shape()[..axis])
}

impl Value<'_> {
    /// The weights of scores `[batch, heads, t, s]`, and after each row's, that of its head's sink.
    pub(crate) fn softmax_with_sinks(self, sinks: Option<Self>) -> Result<Self> {
        let Some(sinks) = sinks else { return self.softmax() };
        let column = sinks.reshape(&[self.len(1)?, 1, 1])?.broadcast(&[&self.shape()[..3], &[1]].concat())?;
        self.concat(3, &[column])?.softmax()
    }
}
