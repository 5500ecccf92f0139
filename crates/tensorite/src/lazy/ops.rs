//! The ops of [`Value`] that need no more than its name, its operands, and a rule for integers.

use super::Lazy;
use super::integers::{check, exact, float, keeping, moving};
use crate::{Attention, DType, Result, Rope, Value, Window};

/// A row is a method, its other arrays, and after a semicolon its other parameters.
macro_rules! forward {
    ($rule:ident: $($name:ident($($other:ident),* $(; $($parameter:ident: $type:ty),+)?))+) => {
        impl Lazy {
            $(#[doc = concat!("[`Value::", stringify!($name), "`].")]
            #[track_caller]
            pub fn $name(&self $(, $other: &Self)* $($(, $parameter: $type)+)?) -> Result<Self> {
                self.apply(stringify!($name), [$($other),*], |x, [$($other),*]| {
                    $rule([x $(, $other)*], |[x $(, $other)*]| x.$name($($other,)* $($($parameter),+)?))
                })
            })+
        }
    };
}

macro_rules! rule {
    ($(#[$doc:meta])* $name:ident, $convert:expr) => {
        $(#[$doc])*
        fn $name<'g, const N: usize>(
            mut operands: [Value<'g>; N],
            op: impl FnOnce([Value<'g>; N]) -> Result<Value<'g>>,
        ) -> Result<Value<'g>> {
            for operand in &mut operands {
                *operand = $convert(*operand)?;
            }
            op(operands)
        }
    };
}

rule!(floats, float);
rule!(
    /// Rounding would make different integers equal.
    compared,
    exact
);
rule!(as_given, Ok::<_, crate::Error>);

forward! { floats:
    sqrt() exp() expm1() log() log1p() sin() cos() tanh() sigmoid() relu() silu() gelu() gelu_erf() gelu_quick() softplus()
    elu() hard_sigmoid() hard_swish() leaky_relu(; slope: f32) div(other) matmul(other) linear(weights)
    rms_norm(; eps: f32) layer_norm(; eps: f32) l2_norm(; eps: f32) group_norm(; groups: usize, eps: f32)
    conv(weights; window: &Window) conv_transpose(weights; window: &Window)
    max_pool(; kernel: &[usize], window: &Window) avg_pool(; kernel: &[usize], window: &Window)
}

forward! { keeping:
    neg() abs() sign() sqr() floor() ceil() trunc() tril(; diagonal: isize) triu(; diagonal: isize)
    add(other) sub(other) mul(other) maximum(other) minimum(other)
}

forward! { compared: less(other) greater(other) equal(other) }

forward! { as_given:
    detach() expert_matmul(experts, ids) cross_entropy(targets) linear_cross_entropy(weights, targets)
}

impl Lazy {
    /// The values converted to another type. A quantized type gets the search of [`Array::cast`](crate::Array::cast),
    /// at once and on the host.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        match dtype {
            _ if dtype == self.dtype() => Ok(self.clone()),
            _ if dtype.is_quantized() => Ok(self.evaluator().array(self.to_constant("quantizing")?.cast(dtype)?)),
            _ => self.apply("cast", [], |x, []| x.cast(dtype)),
        }
    }

    /// Rounded to the nearest integer, and halves to the even one.
    #[track_caller]
    pub fn round(&self) -> Result<Self> {
        self.apply("round", [], |x, []| {
            keeping([x], |[x]| {
                let is_half = (x - x.trunc())?.abs()?.equal(x.graph().full(&[], 0.5)?)?;
                is_half.select(((x * 0.5)?.round()? * 2.0)?, x.round()?)
            })
        })
    }

    /// 1 where `self <= other`, and otherwise 0.
    #[track_caller]
    pub fn less_equal(&self, other: &Self) -> Result<Self> {
        self.apply("less_equal", [other], |x, [other]| compared([x, other], |[a, b]| a.less(b)? + a.equal(b)))
    }

    /// `yes` where this is not 0, and otherwise `no`.
    #[track_caller]
    pub fn select(&self, yes: &Self, no: &Self) -> Result<Self> {
        self.apply("select", [yes, no], |x, others| keeping(others, |[yes, no]| float(x)?.select(yes, no)))
    }

    /// The values to a power. A small whole one is a product, so it takes negative values and keeps integers.
    #[track_caller]
    pub fn powf(&self, power: f32) -> Result<Self> {
        fn product(x: Value<'_>, power: u32) -> Result<Value<'_>> {
            match power {
                0 => x.graph().full(&x.shape(), 1.0),
                1 => x.cast(DType::F32),
                _ if power.is_multiple_of(2) => product(x.sqr()?, power / 2),
                _ => x * product(x, power - 1),
            }
        }
        match power {
            0.5 => self.sqrt(),
            _ if power.fract() != 0.0 || power.abs() > 64.0 => self.pow(&self.evaluator().scalar(power)?),
            0.0.. => self.apply("pow", [], |x, []| keeping([x], |[x]| product(x, power as u32))),
            _ => self.apply("pow", [], |x, []| 1.0 / product(float(x)?, -power as u32)?),
        }
    }

    /// Each value to its own power, in `f32`.
    #[track_caller]
    pub fn pow(&self, powers: &Self) -> Result<Self> {
        self.apply("pow", [powers], |x, [powers]| {
            let (x, powers, number) = (float(x)?, float(powers)?, |value| x.graph().full(&[], value));
            let parity = (powers - (powers * 0.5)?.floor()? * 2.0)?;
            let odd = parity.equal(number(1.0)?)?.select(number(-1.0)?, number(f32::NAN)?)?;
            let sign = x.less(number(0.0)?)?.select(parity.select(odd, number(1.0)?)?, number(1.0)?)?;
            // Anything to the power of 0 is 1.
            let is_known = (x.equal(number(0.0)?)? * powers.equal(number(0.0)?))?;
            (is_known.select(number(1.0)?, x.abs()?)?.log()? * powers)?.exp()? * sign
        })
    }

    /// The quotient, rounded down.
    #[track_caller]
    pub fn floor_div(&self, other: &Self) -> Result<Self> {
        self.apply("floor_div", [other], |x, [other]| {
            keeping([x, other], |[a, b]| {
                let quotient = (a / b)?.floor()?;
                if !(x.dtype().is_integer() && other.dtype().is_integer()) {
                    return Ok(quotient);
                }
                // A GPU's division may be off in its last bits, which the remainder shows.
                let product = (quotient * b)?;
                let rest = (((a - product)? + check(product))? * b.sign())?;
                (quotient + (1.0 - rest.less(b.abs()?)?))? - rest.less(x.graph().full(&[], 0.0)?)
            })
        })
    }

    /// What [`floor_div`](Self::floor_div) leaves, which has the sign of `other`.
    #[track_caller]
    pub fn remainder(&self, other: &Self) -> Result<Self> {
        self.sub(&self.floor_div(other)?.mul(other)?)
    }

    /// [`Value::with_rows`]. If nothing else holds this array when the result is computed, no copy is made.
    #[track_caller]
    pub fn with_rows(&self, rows: &Self, ids: &Self) -> Result<Self> {
        self.apply("with_rows", [rows, ids], |x, [rows, ids]| with_rows(x, rows, ids))
    }

    /// [`Value::attention`].
    #[track_caller]
    pub fn attention(&self, attention: Attention, keys: &Self, values: &Self, mask: Option<&Self>) -> Result<Self> {
        self.apply_to("attention", [keys, values].into_iter().chain(mask), |x, others| {
            x.attention(attention, others[0], others[1], others.get(2).copied())
        })
    }

    /// [`Value::rope`].
    #[track_caller]
    pub fn rope(&self, rope: Rope, positions: &Self, factors: Option<&Self>) -> Result<Self> {
        self.apply_to("rope", [positions].into_iter().chain(factors), |x, others| {
            x.rope(rope, others[0], others.get(1).copied())
        })
    }
}

pub(super) fn with_rows<'g>(table: Value<'g>, rows: Value<'g>, ids: Value<'g>) -> Result<Value<'g>> {
    match table.dtype().is_integer() {
        true => moving(table, |floats| floats.with_rows(exact(rows.cast(table.dtype())?)?, ids)),
        false => table.with_rows(float(rows)?, ids),
    }
}
