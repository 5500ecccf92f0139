//! The table of functions of one value, and of two.
//!
//! A row is a function's tag, its name, its variant and its definition. The codec, the GPUs' stage codes, the reference
//! back end and the tests of every crate take their lists from here. Tags are never reused.

use crate::codec::{Field, tagged};
use std::f64::consts::{PI, SQRT_2};

macro_rules! functions {
    (
        $(#[$doc:meta])* $type:ident($($operand:ident),+);
        $(
            $(#[$variant_doc:meta])*
            $tag:literal $name:literal $variant:ident
            $({ $($(#[$parameter_doc:meta])* $parameter:ident = $example:literal,)+ })? => $definition:expr;
        )+
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$variant_doc])* $variant $({ $($(#[$parameter_doc])* $parameter: f32,)+ })?,)+
        }

        impl $type {
            /// Every function, with examples of any parameters.
            pub const ALL: &[Self] = &[$(Self::$variant $({ $($parameter: $example),+ })?),+];

            /// Its number in a program's bytes.
            pub const fn tag(self) -> usize {
                match self {
                    $(Self::$variant { .. } => $tag,)+
                }
            }

            /// The name in messages, profiles and `check --op`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $name,)+
                }
            }

            /// Its definition, which kernels approximate.
            #[inline]
            pub fn exact(self, $($operand: f64),+) -> f64 {
                match self {
                    $(Self::$variant $({ $($parameter),+ })? => $definition,)+
                }
            }
        }

        tagged!($type { $($tag $($($parameter)+)? => (Self::$variant $({ $($parameter),+ })?),)+ });
    };
}

functions! {
    /// A function of one value.
    UnaryOp(x);

    /// `-x`
    0 "neg" Neg => -x;
    /// `|x|`
    1 "abs" Abs => x.abs();
    /// `√x`
    2 "sqrt" Sqrt => x.sqrt();
    /// `eˣ`
    3 "exp" Exp => x.exp();
    /// `ln x`
    4 "log" Log => x.ln();
    /// `tanh x`
    5 "tanh" Tanh => x.tanh();
    /// `1 / (1 + e⁻ˣ)`
    6 "sigmoid" Sigmoid => 1.0 / (1.0 + (-x).exp());
    /// `max(x, 0)`
    7 "relu" Relu => x.max(0.0);
    /// `x · sigmoid(x)`
    8 "silu" Silu => x / (1.0 + (-x).exp());
    /// GELU in its tanh form.
    9 "gelu" Gelu => 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    /// `x · scale + bias`
    10 "affine" Affine {
        /// The factor.
        scale = -1.7,
        /// The addend.
        bias = 0.3,
    } => x * f64::from(scale) + f64::from(bias);
    /// `min(max(x, min), max)`
    11 "clamp" Clamp {
        /// The least result.
        min = -0.4,
        /// The greatest result.
        max = 1.1,
    } => x.max(min.into()).min(max.into());
    /// `x · Φ(x)`: GELU in its exact form.
    12 "gelu_erf" GeluErf => 0.5 * x * libm::erfc(-x / SQRT_2);
    /// `sin x`. The angle is only as good as an `f32`, so the error grows with `|x|`.
    13 "sin" Sin => x.sin();
    /// `cos x`, likewise.
    14 "cos" Cos => x.cos();
    /// The greatest integer that is not above `x`.
    15 "floor" Floor => x.floor();
    /// 1 above zero, -1 below it, and otherwise 0.
    16 "sign" Sign => f64::from(x > 0.0) - f64::from(x < 0.0);
    /// `eˣ - 1`, accurate near zero.
    17 "expm1" Expm1 => x.exp_m1();
    /// `ln(1 + x)`, accurate near zero.
    18 "log1p" Log1p => x.ln_1p();
    /// `ln(1 + eˣ)`, which does not overflow.
    19 "softplus" Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p();
}

functions! {
    /// A function of two values.
    #[derive(Eq)]
    BinaryOp(a, b);

    /// `a + b`
    0 "add" Add => a + b;
    /// `a - b`
    1 "sub" Sub => a - b;
    /// `a · b`
    2 "mul" Mul => a * b;
    /// `a / b`
    3 "div" Div => a / b;
    /// The greater, passing over NaN.
    4 "maximum" Maximum => a.max(b);
    /// The lesser, passing over NaN.
    5 "minimum" Minimum => a.min(b);
    /// 1 if `a < b`, and otherwise 0.
    6 "less" Less => f64::from(a < b);
    /// 1 if `a == b`, and otherwise 0.
    7 "equal" Equal => f64::from(a == b);
    /// 0 if `b` is 0, and otherwise `a`. Unlike a product, it also removes infinities and NaN.
    8 "keep" Keep => if b == 0.0 { 0.0 } else { a };
}
