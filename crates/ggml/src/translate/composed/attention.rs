//! Attention with ALiBi, sinks, a soft cap or chosen rows. Each of the first three becomes part of the mask.

use super::{ROW, Sources, lengths, repeated};
use crate::{graph::Tensor, translate::ops::is_read_by_attention};
use tensorite_base::{Attention, DType, Mask, Result};
use tensorite_graph::Value;

// Parameters, and then sources.
const SCALE: usize = 0;
const MAX_BIAS: usize = 1;
const SOFT_CAP: usize = 2;
const SINKS: usize = 4;
const ROWS: usize = 5;

/// Whether a FLASH_ATTN_EXT is our attention as it is.
pub(super) fn is_plain(tensor: &Tensor) -> bool {
    let Tensor { params, sources, .. } = tensor;
    params[MAX_BIAS] == 0 && params[SOFT_CAP] == 0 && sources[SINKS].is_none() && sources[ROWS].is_none()
}

/// A mask, which may have spare rows, for scores `[batch, heads, t, s]`. ALiBi gives each head a slope for it
/// (Press et al., "Train Short, Test Long", 2021).
fn bias<'g>(s: &Sources<'g>, source: usize, shape: [usize; 4]) -> Result<Option<Value<'g>>> {
    let (max_bias, heads) = (s.node.float(MAX_BIAS), shape[1]);
    let Some(mask) = s.optional(source)? else { return Ok(None) };
    let mask = repeated(mask.slice(2, ..shape[2])?, &shape)?;
    if max_bias <= 0.0 {
        return Ok(Some(mask));
    }
    // The heads past a power of two take the slopes between those of the others.
    let even = 1 << heads.ilog2();
    let step = |head: usize| if head < even { head as f32 + 1.0 } else { (head - even) as f32 + 0.5 };
    let slopes: Vec<_> = (0..heads).map(|head| (-max_bias * step(head) / even as f32).exp2()).collect();
    (mask * s.graph.constant(&[heads, 1, 1], &slopes)).map(Some)
}

/// Scores `[batch, heads, t, s]`, with each head's sink as one more in every row.
fn with_sinks<'g>(scores: Value<'g>, sinks: Value<'g>) -> Result<Value<'g>> {
    let [batch, heads, tokens, _] = lengths(scores);
    scores.concat(ROW, &[sinks.reshape(&[heads, 1, 1])?.broadcast(&[batch, heads, tokens, 1])?])
}

pub(super) fn softmax<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, scale) = (s.get(0)?, s.node.float(SCALE));
    let scaled = if scale == 1.0 { x } else { (x * scale)? };
    let scores = bias(s, 1, lengths(x))?.map_or(Ok(scaled), |bias| scaled + bias)?;
    match s.optional(2)? {
        Some(sinks) => with_sinks(scores, sinks)?.softmax()?.slice(ROW, ..x.shape()[ROW]),
        None => scores.softmax(),
    }
}

pub(super) fn biased<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    // The least precision of the sums, and a hint of how many keys the mask leaves.
    s.node.ignore(3);
    s.node.ignore(4);
    let (queries, mut keys, mut values) = (s.get(0)?, cache(s, 1)?, cache(s, 2)?);
    let [batch, heads, tokens, _] = lengths(queries);
    let shape = [batch, heads, tokens, keys.shape()[2]];
    let (mut scale, cap, mut mask) = (s.node.float(SCALE), s.node.float(SOFT_CAP), bias(s, 3, shape)?);
    if cap != 0.0 {
        // The capped scores arrive as the mask, and a scale of 0 takes the kernel's own away.
        let scores = ((queries.linear(keys)? * (scale / cap))?.tanh()? * cap)?;
        // A masked key may hold NaN.
        let masked = |mask: Value<'g>| scores.keep(mask.greater(s.graph.full(&[], f32::NEG_INFINITY)?)?)? + mask;
        (scale, mask) = (0.0, Some(mask.map_or(Ok(scores), masked)?));
    }
    if let Some(sinks) = s.optional(SINKS)? {
        // A sink is a key and a value of zeros, whose score is all in the mask.
        mask = Some(with_sinks(mask.map_or_else(|| s.graph.full(&shape, 0.0), Ok)?, sinks)?);
        (keys, values) = (with_zero_row(keys)?, with_zero_row(values)?);
    }
    let attention = Attention::new(scale, if mask.is_some() { Mask::Additive } else { Mask::None });
    let mask = mask.map(|mask| mask.transpose(1, 2)).transpose()?;
    queries.transpose(1, 2)?.attention(attention, keys.transpose(1, 2)?, values.transpose(1, 2)?, mask)
}

/// Keys or values `[batch, heads, s, d]`. Each of the batch may name its own rows of one table, with -1 for padding.
fn cache<'g>(s: &Sources<'g>, source: usize) -> Result<Value<'g>> {
    let mut cache = s.get(source)?;
    if let Some(rows) = s.optional(ROWS)? {
        let rows = rows.reshape(&lengths(rows)[2..])?.cast(DType::F32)?.relu()?.cast(DType::I32)?;
        cache = cache.squeeze(0)?.take(1, rows)?.transpose(0, 1)?;
    }
    if is_read_by_attention(cache.dtype()) { Ok(cache) } else { cache.cast(DType::F16) }
}

fn with_zero_row(cache: Value<'_>) -> Result<Value<'_>> {
    let [batch, heads, _, width] = lengths(cache);
    cache.concat(2, &[cache.graph().full(&[batch, heads, 1, width], 0.0)?.cast(cache.dtype())?])
}

/// Each key's score for each token: the positive part of its product with each head's query, in a weighted sum.
pub(super) fn indexer<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [queries, keys, weights, mask] = s.first()?;
    let [batch, tokens, heads, width] = lengths(queries);
    let products = queries.reshape(&[batch, tokens * heads, width])?.linear(keys.squeeze(2)?.cast(DType::F32)?)?;
    let products = products.reshape(&[batch, tokens, heads, keys.shape()[1]])?.relu()?;
    let scores = (products * weights.reshape(&[batch, tokens, heads, 1]))?.sum(2)?.transpose(1, 2)?;
    scores + repeated(mask, &scores.shape())
}
