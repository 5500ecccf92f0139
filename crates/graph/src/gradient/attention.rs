//! Gradients of attention. The softmax's weights are computed again, for a chunk of queries at a time.
//!
//! All batches are one axis here, and the heads that share a key head are rows of one matrix.

use super::{indexing, known, no_gradient, products::outer, rules::Call, sum::Sum};
use crate::{Value, expansion::without_pages, layout::spliced};
use std::ops::Range;
use tensorite_base::{Attention, AttentionInputs, DType, Mask, Result};

/// About how many scores exist at once.
const CHUNK_SCORES: usize = 1 << 19;
/// A chunk has a multiple of this many queries, since fewer would make products too small to be fast.
const CHUNK_QUERIES: usize = 64;
/// It skips keys from a multiple of this many on, so that products are whole tiles.
const CHUNK_KEYS: usize = 64;

/// For each input that has one, its gradient.
pub(super) fn gradients<'g>(params: Attention, call: Call<'_, 'g>) -> Result<Vec<Option<Value<'g>>>> {
    let Some(&pages) = params.inputs(call.inputs)?.pages else { return unpaged(params, call) };
    let (plain, inputs) = without_pages(params, call.inputs)?;
    let (mut all, axis, len) = (unpaged(plain, Call { inputs: &inputs, ..call })?, pages.rank() - 1, params.page_len);
    for (gradient, cache) in all.iter_mut().zip(call.inputs).skip(1).take(2) {
        let Some(listed) = gradient else { continue };
        let table = spliced(cache.shape(), axis..axis + 1, &[cache.len(axis)? / len, len])?;
        let by_page = listed.regroup(axis..axis + 1, &[pages.len(axis)?, len])?;
        *listed = indexing::table(table, pages, by_page)?.reshape(&cache.shape())?;
    }
    all.push(None);
    Ok(all)
}

fn unpaged<'g>(params: Attention, call: Call<'_, 'g>) -> Result<Vec<Option<Value<'g>>>> {
    // Nothing that a later release adds to the op may be passed over.
    let mut known = Attention::new(params.scale, params.mask);
    (known.soft_cap, known.has_sinks) = (params.soft_cap, params.has_sinks);
    if params != known || !matches!(params.mask, Mask::None | Mask::Causal | Mask::Ranges | Mask::Additive) {
        return Err(no_gradient(format_args!("{params:?}")));
    }
    let Call { inputs, output, gradient, .. } = call;
    let AttentionInputs { mask, sinks, .. } = params.inputs(inputs)?;
    let (graph, axis) = (output.graph, output.rank() - 3);
    let [batch, tokens, heads] = [output.shape()[..axis].iter().product(), output.len(axis)?, output.len(axis + 1)?];
    let (keys, kv_heads) = (inputs[1].len(axis)?, inputs[1].len(axis + 1)?);
    let by_head = |x: Value<'g>| x.regroup(0..axis, &[batch])?.transpose(1, 2);
    let (places, hidden) = (graph.arange(keys)?, graph.full(&[], f32::NEG_INFINITY)?);
    let ends = if params.mask == Mask::Ranges { 2 } else { 1 };
    let end = |which: usize| inputs[3].cast(DType::F32)?.reshape(&[batch, 1, tokens, ends])?.slice(3, which..=which);
    let last = || end(ends - 1);
    let is_outside = |range: Range<usize>, places: Value<'g>| {
        let is_later = last()?.slice(2, range.clone())?.less(places)?;
        if ends == 1 { Ok(is_later) } else { is_later + end(0)?.slice(2, range)?.greater(places) }
    };

    // A key that no query sees may hold NaN, which a weight of zero would not remove.
    let is_seen = match params.mask {
        Mask::Causal => (last()?.max(2)? + 0.5)?.greater(places.unsqueeze(1)?)?,
        Mask::Ranges => (1.0 - is_outside(0..tokens, places)?.min(2)?)?.relu()?.transpose(2, 3)?,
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

    let most = (graph.piece(CHUNK_SCORES) / (batch * heads * keys) / CHUNK_QUERIES).max(1) * CHUNK_QUERIES;
    let (mut of_k, mut of_v, mut of_q, mut of_mask) = (Sum::default(), Sum::default(), Vec::new(), Vec::new());
    let positions = mask.filter(|mask| mask.dtype().is_integer()).and_then(|&mask| known::integers(mask));
    let positions = positions.map(|all| Vec::from_iter(all.into_iter().skip(ends - 1).step_by(ends)));
    let (mut of_sinks, mut reach) = (Sum::default(), 0);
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
            Mask::Causal | Mask::Ranges => Some(hidden.keep(is_outside(range.clone(), places)?)?),
            Mask::Additive => Some(chunk(inputs[3])?),
            _ => None,
        };
        let scores = apart(q.linear(k)?)?;
        let squashed = (params.soft_cap > 0.0).then(|| (scores * params.soft_cap.recip())?.tanh()).transpose()?;
        let scores = squashed.map_or(Ok(scores), |squashed| squashed * params.soft_cap)?;
        let weights = bias.map_or(Ok(scores), |bias| scores + bias)?.softmax_with_sinks(sinks.copied())?;
        if sinks.is_some() {
            // A sink's value is zeros.
            of_sinks.add((weights.slice(3, reach..)? * apart(means)?)?.sum(2)?.sum(0)?.neg()?)?;
        }
        let weights = grouped(weights.slice(3, ..reach)?)?;
        let mut of_scores = ((of_output.linear(v)? - means)? * weights)?;
        if params.mask == Mask::Additive {
            of_mask.push(apart(of_scores)?.transpose(1, 2)?);
        }
        if let Some(squashed) = squashed {
            of_scores = (of_scores * grouped((1.0 - squashed.sqr()?)?)?)?;
        }
        of_v.add(outer(weights.cast(narrow)?, of_output)?)?;
        of_k.add(outer(of_scores, q.cast(narrow)?)?)?;
        of_q.push(apart((of_scores.linear(k.flipped()?)? * params.scale)?)?.transpose(1, 2)?);
    }
    let joined = |chunks: Vec<Value<'g>>| chunks[0].concat(1, &chunks[1..]);
    let total = |mut sum: Sum<'g>, like: Value<'g>| {
        sum.lengthen(2, keys)?;
        sum.total(graph, like.shape())?.transpose(1, 2)
    };
    let mut all = Vec::from([joined(of_q)?, total(of_k, k)?, total(of_v, v)?].map(Some));
    all.extend(mask.map(|_| (!of_mask.is_empty()).then(|| joined(of_mask)).transpose()).transpose()?);
    all.extend(sinks.map(|sinks| of_sinks.total(graph, sinks.shape()).map(Some)).transpose()?);
    all.iter()
        .zip(inputs)
        .map(|(gradient, input)| gradient.map(|own| own.reshape(&input.shape())).transpose())
        .collect()
}
