//! The parts of attention that are not our one op: ALiBi, chosen rows, a softmax of its own, and an indexer.

use super::{ROW, Sources, lengths, repeated};
use crate::translate::attention::{MAX_BIAS, ROWS, SCALE};
use tensorite_base::{DType, Result};
use tensorite_graph::Value;

/// A mask, which may have spare rows, for scores `[batch, heads, t, s]`. ALiBi gives each head a slope for it
/// (Press et al., "Train Short, Test Long", 2021).
pub(in crate::translate) fn bias<'g>(s: &Sources<'g>, mask: Value<'g>, shape: &[usize]) -> Result<Value<'g>> {
    let (max_bias, heads) = (s.node.float(MAX_BIAS), shape[1]);
    let mask = repeated(mask.slice(2, ..shape[2])?, shape)?;
    if max_bias <= 0.0 {
        return Ok(mask);
    }
    // The heads past a power of two take the slopes between those of the others.
    let even = 1 << heads.ilog2();
    let step = |head: usize| if head < even { head as f32 + 1.0 } else { (head - even) as f32 + 0.5 };
    let slopes: Vec<_> = (0..heads).map(|head| (-max_bias * step(head) / even as f32).exp2()).collect();
    mask * s.graph.constant(&[heads, 1, 1], &slopes)
}

/// Scores `[batch, heads, t, s]`, with each head's sink as one more in every row.
fn with_sinks<'g>(scores: Value<'g>, sinks: Value<'g>) -> Result<Value<'g>> {
    let [batch, heads, tokens, _] = lengths(scores);
    scores.concat(ROW, &[sinks.reshape(&[heads, 1, 1])?.broadcast(&[batch, heads, tokens, 1])?])
}

pub(super) fn softmax<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, scale) = (s.get(0)?, s.node.float(SCALE));
    let scaled = if scale == 1.0 { x } else { (x * scale)? };
    // ALiBi needs a mask.
    s.node.ignore(MAX_BIAS);
    let scores = s.optional(1)?.map_or(Ok(scaled), |mask| scaled + bias(s, mask, &x.shape()))?;
    match s.optional(2)? {
        Some(sinks) => with_sinks(scores, sinks)?.softmax()?.slice(ROW, ..x.shape()[ROW]),
        None => scores.softmax(),
    }
}

/// Keys or values `[heads, batch, s, d]`, where each of the batch names its own rows of one table, with -1 for padding.
pub(in crate::translate) fn chosen_rows<'g>(s: &Sources<'g>, source: usize) -> Result<Value<'g>> {
    let rows = s.get(ROWS)?;
    let rows = rows.reshape(&lengths(rows)[2..])?.cast(DType::F32)?.relu()?.cast(DType::I32)?;
    s.get(source)?.squeeze(0)?.take(1, rows)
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
