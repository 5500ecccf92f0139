//! Derivatives of functions of each value, and of each pair. At a kink they are PyTorch's.

use super::{no_gradient, rules::Call};
use crate::Value;
use tensorite_base::{BinaryOp, Op, Result, UnaryOp};

/// Beyond this, GELU's slope is 0 or 1 to the last bit. Clamping keeps its powers finite.
const GELU_REACH: f32 = 16.0;

/// The gradient of `x`, given that of `y = op(x)`.
pub(super) fn unary<'g>(op: UnaryOp, x: Value<'g>, y: Value<'g>, gradient: Value<'g>) -> Result<Value<'g>> {
    match op {
        UnaryOp::Neg => -gradient,
        UnaryOp::Abs => x.sign()? * gradient,
        UnaryOp::Sqrt => over(gradient, (y * 2.0)?),
        UnaryOp::Exp => y * gradient,
        UnaryOp::Expm1 => x.exp()? * gradient,
        UnaryOp::Log => over(gradient, x),
        UnaryOp::Log1p => over(gradient, (x + 1.0)?),
        UnaryOp::Softplus => x.sigmoid()? * gradient,
        UnaryOp::Sin => x.cos()? * gradient,
        UnaryOp::Cos => x.sin()?.neg()? * gradient,
        UnaryOp::Tanh => (1.0 - y.sqr()?)? * gradient,
        UnaryOp::Sigmoid => ((1.0 - y) * y) * gradient,
        UnaryOp::Relu => gradient.keep(y),
        UnaryOp::Affine { scale: 1.0, .. } => Ok(gradient),
        UnaryOp::Affine { scale, .. } => gradient * scale,
        UnaryOp::Clamp { .. } => gradient.keep(x.equal(y)?),
        UnaryOp::Silu => gated(x.sigmoid()?, x)? * gradient,
        UnaryOp::Gelu => {
            // It is x · sigmoid(a x + b x³).
            const A: f32 = 1.595_769_2;
            const B: f32 = A * 0.044_715;
            let x = x.clamp(-GELU_REACH, GELU_REACH)?;
            let gate = (x.sqr()?.affine(B, A)? * x)?.sigmoid()?;
            gated(gate, (x.sqr()?.affine(3.0 * B, A)? * x)?)? * gradient
        }
        UnaryOp::GeluErf => {
            // No op gives Φ, but GELU over x does, once x is moved off zero by too little to show.
            const NUDGE: f32 = 1e-10;
            const DENSITY_AT_ZERO: f32 = 0.398_942_3;
            let x = x.clamp(-GELU_REACH, GELU_REACH)?;
            let x = ((x.abs()?.less(x.graph.full(&[], NUDGE)?)? * (2.0 * NUDGE))? + x)?;
            let below = (x.gelu_erf()? / x)?;
            ((((x.sqr()? * -0.5)?.exp()? * DENSITY_AT_ZERO) * x) + below) * gradient
        }
        _ => Err(no_gradient(Op::Unary(op).name())),
    }
}

/// The slope of `x · gate`, where `gate = sigmoid(u)` and `growth = x · u'`.
fn gated<'g>(gate: Value<'g>, growth: Value<'g>) -> Result<Value<'g>> {
    (((1.0 - gate) * growth)? + 1.0) * gate
}

fn over<'g>(gradient: Value<'g>, divisor: Value<'g>) -> Result<Value<'g>> {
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
