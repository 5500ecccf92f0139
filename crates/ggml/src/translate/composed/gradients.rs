//! The ops of ggml's backward passes. The first source is the gradient of the result, unless said otherwise.

use super::{ROW, Sources, lengths};
use tensorite_base::{DType, Result};
use tensorite_graph::Value;

/// `bᵀ · a`, of the sources `a` and `b`.
pub(super) fn outer_product<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [a, b] = s.first()?;
    b.transpose(2, 3)?.linear(a.cast(DType::F32)?.transpose(2, 3)?)
}

pub(super) fn repeat<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, tile) = (s.get(0)?, s.node.output.shape);
    let split: Vec<_> = lengths(x).iter().zip(tile.iter()).flat_map(|(len, &part)| [len / part, part]).collect();
    (0..split.len()).step_by(2).filter(|&axis| split[axis] > 1).try_fold(x.reshape(&split)?, Value::sum)
}

/// A product with a matrix of ones that says which row each id named.
pub(super) fn get_rows<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [x, ids] = s.first()?;
    let rows = s.graph.arange(s.node.output.shape[2])?.unsqueeze(1)?;
    rows.equal(ids.cast(DType::F32)?)?.matmul(x.cast(DType::F32)?)
}

pub(super) fn silu<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [gradient, x] = s.first()?;
    let gate = x.sigmoid()?;
    (((x * (1.0 - gate))? + 1.0) * gate) * gradient
}

pub(super) fn sigmoid<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (gradient, y) = (s.get(0)?, s.get(1)?.sigmoid()?);
    ((1.0 - y) * y) * gradient
}

pub(super) fn rms_norm<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [gradient, x] = s.first()?;
    let square = (x.sqr()?.mean(ROW)? + s.node.float(0))?;
    (gradient - x * ((x * gradient)?.mean(ROW) / square))? / square.sqrt()
}

pub(super) fn softmax<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    // ALiBi's slopes, which scale only the mask.
    s.node.ignore(1);
    let [gradient, y] = s.first()?;
    ((gradient - (gradient * y)?.sum(ROW)) * y)? * s.node.float(0)
}

fn rows(x: Value) -> f32 {
    lengths(x)[..ROW].iter().product::<usize>() as f32
}

/// The mean over rows of the cross entropy of logits, given the true distribution.
pub(super) fn loss<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [logits, truth] = s.first()?;
    (logits.log_softmax() * truth)?.reshape(&[logits.shape().elements()])?.sum(0)? * -rows(logits).recip()
}

pub(super) fn loss_gradient<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [gradient, logits, truth] = s.first()?;
    ((logits.softmax() - truth) * gradient)? * rows(logits).recip()
}
