//! Gradients of attention. The softmax's weights are computed again, for a chunk of queries at a time.
//!
//! All batches are one axis here, and the heads that share a key head are rows of one matrix.

use super::{products::outer, rules::Call, sum::Sum};
use crate::Value;
use tensorite_base::{Attention, DType, Mask, Result};

/// About how many scores exist at once.
const CHUNK_SCORES: usize = 1 << 19;
/// A chunk has a multiple of this many queries, since fewer would make products too small to be fast.
const CHUNK_QUERIES: usize = 64;

/// Those of the queries, keys and values, and of an additive mask.
pub(super) fn gradients<'g>(params: Attention, call: Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let Call { inputs, output, gradient, .. } = call;
    let (graph, axis) = (output.graph, output.rank() - 3);
    let [batch, tokens, heads] = [output.shape()[..axis].iter().product(), output.len(axis)?, output.len(axis + 1)?];
    let (keys, kv_heads) = (inputs[1].len(axis)?, inputs[1].len(axis + 1)?);
    let by_head = |x: Value<'g>| x.regroup(0..axis, &[batch])?.transpose(1, 2);
    let (places, hidden) = (graph.arange(keys)?, graph.full(&[], f32::NEG_INFINITY)?);
    let last = || inputs[3].cast(DType::F32)?.reshape(&[batch, 1, tokens, 1]);

    // A key that no query sees may hold NaN, which a weight of zero would not remove.
    let is_seen = match params.mask {
        Mask::Causal => (last()?.max(2)? + 0.5)?.greater(places.unsqueeze(1)?)?,
        Mask::Additive => {
            let greatest = inputs[3].max(axis)?.reshape(&[batch, kv_heads, heads / kv_heads, keys])?.max(2)?;
            greatest.greater(hidden)?.transpose(2, 3)?
        }
        _ => graph.full(&[], 1.0)?,
    };
    // What the forward op may round to `f16` is rounded here too, since GPUs multiply that much faster. No gradient is.
    let narrow = if inputs[1..3].iter().all(|x| x.dtype() == DType::F16) { DType::F16 } else { DType::F32 };
    let cleaned = |x: Value<'g>| by_head(x.cast(narrow)?)?.keep(is_seen)?.cast(narrow);
    let (k, v) = (cleaned(inputs[1])?, cleaned(inputs[2])?);
    let means = (gradient * output)?.sum(axis + 2)?;

    let most = (CHUNK_SCORES / (batch * heads * keys) / CHUNK_QUERIES).max(1) * CHUNK_QUERIES;
    let (mut of_k, mut of_v, mut of_q, mut of_mask) = (Sum::default(), Sum::default(), Vec::new(), Vec::new());
    for range in (0..tokens).step_by(most).map(|start| start..tokens.min(start + most)) {
        let chunk = |x: Value<'g>| by_head(x.slice(axis, range.clone())?);
        let grouped = |x: Value<'g>| x.regroup(1..3, &[kv_heads, heads / kv_heads * range.len()]);
        let apart = |x: Value<'g>| x.regroup(1..3, &[heads, range.len()]);
        let q = grouped((chunk(inputs[0])? * params.scale)?)?;
        let (of_output, means) = (grouped(chunk(gradient)?)?, grouped(chunk(means)?)?);
        let bias = match params.mask {
            Mask::Causal => Some(hidden.keep(last()?.slice(2, range.clone())?.less(places)?)?),
            Mask::Additive => Some(chunk(inputs[3])?),
            _ => None,
        };
        let scores = apart(q.linear(k)?)?;
        let weights = grouped(bias.map_or(Ok(scores), |bias| scores + bias)?.softmax()?)?;
        let of_scores = ((of_output.linear(v)? - means)? * weights)?;
        of_v.add(outer(weights.cast(narrow)?, of_output)?)?;
        of_k.add(outer(of_scores, q.cast(narrow)?)?)?;
        of_q.push(apart((of_scores.linear(k.flipped()?)? * params.scale)?)?.transpose(1, 2)?);
        of_mask.push(apart(of_scores)?.transpose(1, 2)?);
    }
    let joined = |chunks: Vec<Value<'g>>| chunks[0].concat(1, &chunks[1..]);
    let total = |sum: Sum<'g>, like: Value<'g>| sum.total(graph, like.shape())?.transpose(1, 2);
    let all = [joined(of_q)?, total(of_k, k)?, total(of_v, v)?, joined(of_mask)?];
    let count = if params.mask == Mask::Additive { 4 } else { 3 };
    all.iter().zip(inputs).take(count).map(|(gradient, input)| gradient.reshape(&input.shape())).collect()
}
