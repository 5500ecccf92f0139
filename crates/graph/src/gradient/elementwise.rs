//! Derivatives of functions of each pair. At a kink they are PyTorch's.

use super::{no_gradient, rules::Call};
use crate::Value;
use tensorite_base::{BinaryOp, Op, Result};

pub(crate) fn over<'g>(gradient: Value<'g>, divisor: Value<'g>) -> Result<Value<'g>> {
    past_poles((gradient / divisor)?, gradient)
}

/// Zero where a gradient of zero has met a pole, so that one which was masked or clamped away gives no NaN. Other zeros
/// pass as they are, since a second derivative needs their slope.
fn past_poles<'g>(result: Value<'g>, gradient: Value<'g>) -> Result<Value<'g>> {
    let is_finite = result.abs()?.less(result.graph.full(&[], f32::MAX)?)?;
    result.keep((is_finite + gradient.abs()?)?)
}

pub(super) fn binary<'g>(op: BinaryOp, slot: usize, call: Call<'_, 'g>) -> Result<Value<'g>> {
    let Call { inputs, output, gradient, .. } = call;
    let (own, other) = (inputs[slot], inputs[1 - slot]);
    match (op, slot) {
        (BinaryOp::Add, _) | (BinaryOp::Sub, 0) => Ok(gradient),
        (BinaryOp::Sub, _) => -gradient,
        (BinaryOp::Mul, _) => gradient * other,
        (BinaryOp::Div, 0) => over(gradient, other),
        (BinaryOp::Div, _) => past_poles(((output.neg()? / own) * gradient)?, gradient),
        (BinaryOp::Maximum | BinaryOp::Minimum, _) => {
            (own.equal(other)?.affine(-0.5, 1.0)? * gradient)?.keep(own.equal(output)?)
        }
        (BinaryOp::Keep, _) => gradient.keep(other),
        _ => Err(no_gradient(Op::Binary(op).name())),
    }
}
