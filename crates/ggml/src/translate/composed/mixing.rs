//! Hyper-connections, which widen the residual into several streams (Xie et al., "mHC", 2025).

use super::{ROW, Sources, lengths};
use tensorite_base::{Result, ensure};
use tensorite_graph::Value;

/// Models take 20 rounds.
const MAX_ROUNDS: usize = 1000;

/// For each token, how much of each stream goes to each other: a matrix whose rows and columns sum to about 1.
pub(super) fn weights<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let ([mixes, scales, base], eps, rounds) = (s.first()?, s.node.float(0), s.node.size(1)?);
    ensure!(rounds <= MAX_ROUNDS, "there are {rounds} rounds, and the limit is {MAX_ROUNDS}");
    let skipped = 2 * s.node.output.shape[ROW];
    let logits = (mixes.slice(ROW, skipped..)? * scales.slice(ROW, 2..3))? + base.slice(ROW, skipped..);
    let normed = |x: Value<'g>, axis| x / (x.sum(axis)? + eps);
    let first = normed((logits?.reshape(&s.node.output.shape)?.softmax()? + eps)?, 2)?;
    (1..rounds).try_fold(first, |x, _| normed(normed(x, ROW)?, 2))
}

/// The streams in a weighted sum. A gate has a weight for each value.
pub(super) fn merge<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [x, weights] = s.first()?;
    let [_, tokens, streams, _] = lengths(x);
    let weights = if s.node.integer(1) != 0 { weights.sigmoid() } else { weights.reshape(&[tokens, streams, 1]) };
    (x * weights)?.sum(2)? * s.node.float(0)
}

/// A layer's result, spread over the streams, and added to a mix of them.
pub(super) fn spread<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [x, residual, shares] = s.first()?;
    let [_, tokens, streams, width] = lengths(residual);
    let mixed = s.optional(3)?.map_or(Ok(residual), |weights| weights.transpose(2, 3)?.matmul(residual));
    (x.reshape(&[tokens, 1, width])? * shares.reshape(&[tokens, streams, 1]))? + mixed
}
