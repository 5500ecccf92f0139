//! The ops of ggml's backward passes. The first source is the gradient of the result, unless said otherwise.

use super::{ROW, Sources, lengths};
use tensorite_base::{DType, Error, Result};
use tensorite_graph::Value;

/// `bᵀ · a`, of the sources `a` and `b`.
pub(super) fn outer_product<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [a, b] = s.first()?;
    b.transpose(2, 3)?.linear(a.cast(DType::F32)?.transpose(2, 3)?)
}

/// The gradient of `x`, given that of `op(x)`.
fn through<'g>(gradient: Value<'g>, x: Value<'g>, op: impl Fn(Value<'g>) -> Result<Value<'g>>) -> Result<Value<'g>> {
    op(x)?.gradients_from(gradient, &[x])?[0].ok_or_else(|| Error::unsupported(format!("{} has no gradient", x.ty())))
}

pub(super) fn repeat<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, tile) = (s.get(0)?, s.node.output.shape);
    let split: Vec<_> = lengths(x).iter().zip(tile.iter()).flat_map(|(len, &part)| [len / part, part]).collect();
    (0..split.len()).step_by(2).filter(|&axis| split[axis] > 1).try_fold(x.reshape(&split)?, Value::sum)
}

pub(super) fn get_rows<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [gradient, ids] = s.first()?;
    let ids = ids.reshape(&lengths(gradient)[..ROW])?;
    through(gradient, s.graph.full(&s.node.output.shape, 0.0)?, |table| table.get_rows(ids))
}

pub(super) fn silu<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    through(s.get(0)?, s.get(1)?, Value::silu)
}

pub(super) fn sigmoid<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    through(s.get(0)?, s.get(1)?, Value::sigmoid)
}

pub(super) fn rms_norm<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    through(s.get(0)?, s.get(1)?, |x| x.rms_norm(s.node.float(0)))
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
