//! Functions of each pair, and those of each value that are built from others. They take any float type and give `f32`.

use crate::{Value, layout::common_shape};
use tensorite_base::{BinaryOp, Op, Result, UnaryOp};

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($x:ident $(, $parameter:ident: $type:ty)*) = $result:expr;)*) => {
        // Adding an op can fail, so these differ from the operators' methods.
        #[allow(clippy::should_implement_trait)]
        impl Value<'_> {
            $($(#[$doc])*
            #[track_caller]
            pub fn $name(self $(, $parameter: $type)*) -> Result<Self> {
                let $x = self;
                self.op(stringify!($name), || $result)
            })*
        }
    };
}

/// The `f32` just below one half. Adding it and rounding down sends halves up, and nothing less than a half.
const ALMOST_HALF: f32 = 0.5f32.next_down();

functions! {
    /// `x²`
    sqr(x) = x * x;

    /// 1 above zero, and otherwise 0.
    step(x) = x.sign()?.relu();
    /// Rounded up.
    ceil(x) = x.neg()?.floor()?.neg();
    /// Rounded toward zero.
    trunc(x) = x.sign()? * x.abs()?.floor();
    /// Rounded to the nearest integer, and halves away from zero.
    round(x) = x.sign()? * (x.abs()? + ALMOST_HALF)?.floor();

    /// `x` above zero, and `slope · x` below.
    leaky_relu(x, slope: f32) = x.relu()? + x.clamp(f32::NEG_INFINITY, 0.0)? * slope;
    /// `x` above zero, and `eˣ - 1` below.
    elu(x) = x.relu()? + x.clamp(f32::NEG_INFINITY, 0.0)?.expm1();
    /// GELU as `x · sigmoid(1.702 x)`.
    gelu_quick(x) = x * (x * 1.702)?.sigmoid();
    /// `clamp(x / 6 + 1 / 2, 0, 1)`
    hard_sigmoid(x) = x.affine(1.0 / 6.0, 0.5)?.clamp(0.0, 1.0);
    /// `x · hard_sigmoid(x)`
    hard_swish(x) = x * x.hard_sigmoid();

    /// `self + other`. Like all functions of pairs, it broadcasts as NumPy does.
    add(x, other: Self) = x.binary(BinaryOp::Add, other);
    /// `self - other`
    sub(x, other: Self) = x.binary(BinaryOp::Sub, other);
    /// `self · other`, value by value.
    mul(x, other: Self) = x.binary(BinaryOp::Mul, other);
    /// `self / other`
    div(x, other: Self) = x.binary(BinaryOp::Div, other);
    /// The greater of each pair, passing over NaN.
    maximum(x, other: Self) = x.binary(BinaryOp::Maximum, other);
    /// The lesser of each pair, passing over NaN.
    minimum(x, other: Self) = x.binary(BinaryOp::Minimum, other);
    /// 1 where `self < other`, and otherwise 0.
    less(x, other: Self) = x.binary(BinaryOp::Less, other);
    /// 1 where `self > other`, and otherwise 0.
    greater(x, other: Self) = other.less(x);
    /// 1 where `self == other`, and otherwise 0.
    equal(x, other: Self) = x.binary(BinaryOp::Equal, other);
    /// 0 where `condition` is 0. Unlike a product, it also removes infinities and NaN.
    keep(x, condition: Self) = x.binary(BinaryOp::Keep, condition);
    /// `yes` where this is not 0, and otherwise `no`.
    select(x, yes: Self, no: Self) = yes.keep(x)? + no.keep(x.equal(x.graph.full(&[], 0.0)?)?);
}

impl Value<'_> {
    /// A function of each value. Like all arithmetic here, it takes any float type and gives `f32`.
    #[track_caller]
    pub fn unary(self, op: UnaryOp) -> Result<Self> {
        self.compute(Op::Unary(op), [])
    }

    fn binary(self, op: BinaryOp, other: Self) -> Result<Self> {
        let shape = common_shape(self.shape(), other.shape())?;
        self.broadcast(&shape)?.compute(Op::Binary(op), [other.broadcast(&shape)?])
    }
}
