//! Integers in ops that take only floats. `f32` holds them exactly up to a limit, which each run checks.

use crate::{DType, Error, Result, Value};

pub(super) const LIMIT: usize = 1 << 24;

/// Integers become `f32`, and other values stay as they are.
pub(super) fn float(x: Value<'_>) -> Result<Value<'_>> {
    if x.dtype().is_integer() { x.cast(DType::F32) } else { Ok(x) }
}

/// A zero. Looking it up has the device check that all of `x` is within the limit.
pub(super) fn check(x: Value<'_>) -> Result<Value<'_>> {
    let greatest = x.abs()?.reshape(&[x.shape().elements()])?.max(0)?.relu()?;
    x.graph().full(&[LIMIT], 0.0)?.take(0, greatest.cast(DType::I32)?)?.reshape(&[])
}

/// Like [`float`], but the run fails rather than round.
pub(super) fn exact(x: Value<'_>) -> Result<Value<'_>> {
    if x.dtype().is_integer() { float(x).and_then(|x| x + check(x)) } else { Ok(x) }
}

/// An op of floats that gives integers if all its operands are.
pub(super) fn keeping<'g, const N: usize>(
    operands: [Value<'g>; N],
    op: impl FnOnce([Value<'g>; N]) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let (mut floats, are_integers) = (operands, operands.iter().all(|x| x.dtype().is_integer()));
    for x in &mut floats {
        *x = if are_integers { exact(*x) } else { float(*x) }?;
    }
    let result = op(floats)?;
    if !are_integers {
        return Ok(result);
    }
    let is_wide = operands.iter().any(|x| x.dtype() == DType::I64);
    (result + check(result))?.cast(if is_wide { DType::I64 } else { DType::I32 })
}

/// An op that only moves values, with a result of their own type. Blocks give `f32`.
pub(super) fn moving<'g>(x: Value<'g>, op: impl FnOnce(Value<'g>) -> Result<Value<'g>>) -> Result<Value<'g>> {
    op(exact(x)?)?.cast(if x.dtype().is_quantized() { DType::F32 } else { x.dtype() })
}

/// Says what the failure of a [`check`] means.
pub(super) fn explain(error: Error) -> Error {
    let is_check = error.to_string().contains(&LIMIT.to_string());
    if is_check { error.context("integers are computed in f32, and must stay below 2^24") } else { error }
}
