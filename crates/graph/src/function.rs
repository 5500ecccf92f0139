//! The functions of each value that back ends implement: each one's method, its gradient, and any expansion.

use crate::Value;
use crate::gradient::{no_gradient, over};
use tensorite_base::{Op, Result, UnaryOp};

/// A row is a method, its function, and the gradient of `x` given that of `y`. At a kink, gradients are PyTorch's.
macro_rules! functions {
    (
        |$x:ident, $y:ident, $gradient:ident|
        $($(#[$doc:meta])* $name:ident: $variant:ident $({ $($parameter:ident),+ })? => $rule:expr;)+
    ) => {
        // Adding an op can fail, so these differ from the operators' methods.
        #[allow(clippy::should_implement_trait)]
        impl Value<'_> {
            $($(#[$doc])*
            #[track_caller]
            pub fn $name(self $($(, $parameter: f32)+)?) -> Result<Self> {
                self.unary(UnaryOp::$variant $({ $($parameter),+ })?)
            })+
        }

        #[allow(unused_variables, reason = "a gradient need not depend on every parameter")]
        pub(crate) fn gradient<'g>(op: UnaryOp, $x: Value<'g>, $y: Value<'g>, $gradient: Value<'g>) -> Result<Value<'g>> {
            match op {
                $(UnaryOp::$variant $({ $($parameter),+ })? => $rule,)+
                _ => Err(no_gradient(Op::Unary(op).name())),
            }
        }
    };
}

functions! {
    |x, y, gradient|

    /// `-x`
    neg: Neg => -gradient;
    /// `|x|`
    abs: Abs => x.sign()? * gradient;
    /// `√x`
    sqrt: Sqrt => over(gradient, (y * 2.0)?);
    /// `eˣ`
    exp: Exp => y * gradient;
    /// `eˣ - 1`, accurate near zero.
    expm1: Expm1 => x.exp()? * gradient;
    /// `ln x`
    log: Log => over(gradient, x);
    /// `ln(1 + x)`, accurate near zero.
    log1p: Log1p => over(gradient, (x + 1.0)?);
    /// `sin x`
    sin: Sin => x.cos()? * gradient;
    /// `cos x`
    cos: Cos => x.sin()?.neg()? * gradient;
    /// `x · scale + bias`
    affine: Affine { scale, bias } => if scale == 1.0 { Ok(gradient) } else { gradient * scale };
    /// `min(max(x, min), max)`
    clamp: Clamp { min, max } => gradient.keep(x.equal(y)?);
    /// 1 above zero, -1 below it, and otherwise 0.
    sign: Sign => x.graph.full(&x.shape(), 0.0);
    /// Rounded down.
    floor: Floor => x.graph.full(&x.shape(), 0.0);
    /// `tanh x`
    tanh: Tanh => (1.0 - y.sqr()?)? * gradient;
    /// `1 / (1 + e⁻ˣ)`
    sigmoid: Sigmoid => ((1.0 - y) * y) * gradient;
    /// `max(x, 0)`
    relu: Relu => gradient.keep(y);
    /// `x · sigmoid(x)`. A gated activation is a product, such as `gate.silu()? * up`, and runs as one step.
    silu: Silu => gated(x.sigmoid()?, x)? * gradient;
    /// GELU in its tanh form.
    gelu: Gelu => gelu_slope(x)? * gradient;
    /// GELU in its exact form, which is PyTorch's default.
    gelu_erf: GeluErf => gelu_erf_slope(x)? * gradient;
    /// `ln(1 + eˣ)`, with no overflow.
    softplus: Softplus => x.sigmoid()? * gradient;
}

/// The function from simpler ones, for a device that lacks it.
pub(crate) fn expansion(op: UnaryOp) -> Option<fn(Value<'_>) -> Result<Value<'_>>> {
    match op {
        UnaryOp::Softplus => Some(softplus),
        _ => None,
    }
}

/// `max(x, 0) + ln(1 + u)` with `u = e^-|x|`. Few devices have `log1p`, and a plain logarithm would lose a small `u`.
/// So this sums the series of `2 atanh z` for `z = u / (2 + u)`, which is at most a third.
fn softplus(x: Value<'_>) -> Result<Value<'_>> {
    let u = x.abs()?.neg()?.exp()?;
    let z = (u / (u + 2.0)?)?;
    let square = z.sqr()?;
    let highest = square.affine(2.0 / 13.0, 2.0 / 11.0)?;
    let sum = [9.0, 7.0, 5.0, 3.0, 1.0f32].iter().try_fold(highest, |sum, power| (sum * square)? + 2.0 / power)?;
    (sum * z)? + x.relu()
}

/// Beyond this, GELU's slope is 0 or 1 to the last bit. Clamping keeps its powers finite.
const GELU_REACH: f32 = 16.0;

fn gelu_slope(x: Value<'_>) -> Result<Value<'_>> {
    // It is x · sigmoid(a x + b x³).
    const A: f32 = 1.595_769_2;
    const B: f32 = A * 0.044_715;
    let x = x.clamp(-GELU_REACH, GELU_REACH)?;
    let gate = (x.sqr()?.affine(B, A)? * x)?.sigmoid()?;
    gated(gate, (x.sqr()?.affine(3.0 * B, A)? * x)?)
}

fn gelu_erf_slope(x: Value<'_>) -> Result<Value<'_>> {
    // No op gives Φ, but GELU over x does, once x is moved off zero by too little to show.
    const NUDGE: f32 = 1e-10;
    const DENSITY_AT_ZERO: f32 = 0.398_942_3;
    let x = x.clamp(-GELU_REACH, GELU_REACH)?;
    let x = ((x.abs()?.less(x.graph.full(&[], NUDGE)?)? * (2.0 * NUDGE))? + x)?;
    let below = (x.gelu_erf()? / x)?;
    (((x.sqr()? * -0.5)?.exp()? * DENSITY_AT_ZERO) * x) + below
}

/// The slope of `x · gate`, where `gate = sigmoid(u)` and `growth = x · u'`.
fn gated<'g>(gate: Value<'g>, growth: Value<'g>) -> Result<Value<'g>> {
    (((1.0 - gate) * growth)? + 1.0) * gate
}
