//! Gradients of attention. The softmax's weights are computed again, for a chunk of queries at a time.
//!
//! All batches are one axis here, and the heads that share a key head are rows of one matrix.

use super::{known, products::outer, rules::Call, sum::Sum};
use crate::Value;
use tensorite_base::{Attention, DType, Mask, Result};

/// About how many scores exist at once.
const CHUNK_SCORES: usize = 1 << 19;
/// A chunk has a multiple of this many queries, since fewer would make products too small to be fast.
const CHUNK_QUERIES: usize = 64;
/// It skips keys from a multiple of this many on, so that products are whole tiles.
const CHUNK_KEYS: usize = 64;

/// Those of the queries, keys and values, and of an additive mask.
pub(super) fn gradients<'g>(params: Attention, call: Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let is_known = matches!(params.mask, Mask::None | Mask::Causal | Mask::Additive);
    if !is_known || params != Attention::new(params.scale, params.mask) {
        return Err(super::no_gradient(format_args!("{params:?}")));
    }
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
    let (positions, mut reach) = ((params.mask == Mask::Causal).then(|| known::integers(inputs[3])).flatten(), 0);
    for range in (0..tokens).step_by(most).map(|start| start..tokens.min(start + most)) {
        // Only the keys up to the last that a query sees. The reach never shrinks, so the sums need only grow.
        let seen = positions.as_ref().map_or(keys, |all| {
            let latest = all.chunks(tokens).flat_map(|batch| &batch[range.clone()]).fold(0, |most, &it| it.max(most));
            (latest as usize + 1).next_multiple_of(CHUNK_KEYS).min(keys)
        });
        reach = seen.max(reach);
        of_k.lengthen(2, reach)?;
        of_v.lengthen(2, reach)?;
        let (k, v, places) = (k.slice(2, ..reach)?, v.slice(2, ..reach)?, places.slice(0, ..reach)?);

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
        if params.mask == Mask::Additive {
            of_mask.push(apart(of_scores)?.transpose(1, 2)?);
        }
    }
    let joined = |chunks: Vec<Value<'g>>| chunks[0].concat(1, &chunks[1..]);
    let total = |mut sum: Sum<'g>, like: Value<'g>| {
        sum.lengthen(2, keys)?;
        sum.total(graph, like.shape())?.transpose(1, 2)
    };
    let mut all = vec![joined(of_q)?, total(of_k, k)?, total(of_v, v)?];
    all.extend((!of_mask.is_empty()).then(|| joined(of_mask)).transpose()?);
    all.iter().zip(inputs).map(|(gradient, input)| gradient.reshape(&input.shape())).collect()
}
