//! Arithmetic and conversions, as in Python, but with integers of 128 bits.

use crate::value::{Value, is_space};
use crate::{Error, Result, budget::Budget, syntax::Operator};

pub(crate) fn arithmetic<'a>(a: &Value, operator: Operator, b: &Value) -> Result<Value<'a>> {
    use Operator::*;
    let (x, y) = (a.float()?, b.float()?);
    if matches!(operator, Divide | FloorDivide | Remainder) && y == 0.0 || operator == Power && x == 0.0 && y < 0.0 {
        fail!("division by zero");
    }
    if let Some((a, b)) = a.as_int().zip(b.as_int()).filter(|_| operator != Divide && (operator != Power || y >= 0.0)) {
        // Python rounds a quotient down, and Rust toward zero.
        let is_off = || a.checked_rem(b).is_some_and(|rest| rest != 0 && (rest < 0) != (b < 0));
        let result = match operator {
            Add => a.checked_add(b),
            Subtract => a.checked_sub(b),
            Multiply => a.checked_mul(b),
            FloorDivide => a.checked_div(b).map(|quotient| quotient - i128::from(is_off())),
            Remainder => a.checked_rem(b).map(|rest| if is_off() { rest + b } else { rest }),
            _ => b.try_into().ok().and_then(|b| a.checked_pow(b)),
        };
        return result.map(Value::Int).ok_or_else(too_large);
    }
    let rest = || match x % y {
        0.0 => 0f64.copysign(y),
        rest if (rest < 0.0) != (y < 0.0) => rest + y,
        rest => rest,
    };
    Ok(Value::Float(match operator {
        Add => x + y,
        Subtract => x - y,
        Multiply => x * y,
        Divide => x / y,
        FloorDivide => ((x - rest()) / y).round(),
        Remainder => rest(),
        _ => x.powf(y),
    }))
}

fn too_large() -> Error {
    Error::new("an integer has more than the limit of 128 bits".into())
}

/// A number's text without its spaces and the underscores between its digits.
fn bare(budget: &Budget, text: &str) -> Result<Option<String>> {
    budget.spend(text.len())?;
    let text = text.trim_matches(is_space);
    let is_sound = text.split('_').all(|part| !part.is_empty());
    Ok(is_sound.then(|| text.replace('_', "")))
}

/// Python's `float`, if it takes the value.
pub(super) fn to_float(budget: &Budget, value: &Value) -> Result<Option<f64>> {
    match value {
        Value::Undefined(_) => Err(value.is_not("a number")),
        Value::Str(text) => Ok(bare(budget, text)?.and_then(|text| text.parse().ok())),
        _ => Ok(value.as_float()),
    }
}

/// Python's `int`, if it takes the value or its `float`.
pub(super) fn to_int(budget: &Budget, value: &Value, base: i128) -> Result<Option<i128>> {
    let mut exact = value.as_int();
    if let (Value::Str(text), 0 | 2..=36) = (value, base)
        && let Some(text) = bare(budget, text)?.map(|text| text.to_ascii_lowercase())
    {
        let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
        let prefixes = [("0b", 2), ("0o", 8), ("0x", 16)].into_iter().filter(|&(_, own)| base == 0 || base == own);
        let prefixed = prefixes.filter_map(|(prefix, base)| Some((digits.strip_prefix(prefix)?, base))).next();
        let (digits, base) = prefixed.unwrap_or((digits, if base == 0 { 10 } else { base }));
        exact = i128::from_str_radix(&format!("{sign}{digits}"), base as u32).ok();
    }
    if exact.is_some() {
        return Ok(exact);
    }
    match to_float(budget, value)?.filter(|float| float.is_finite()) {
        Some(float) if float.abs() >= i128::MAX as f64 => Err(too_large()),
        float => Ok(float.map(|float| float as i128)),
    }
}

/// The `round` filter. Its common method takes a half to the even neighbour.
pub(super) fn round<'a>(budget: &Budget, value: &Value, digits: i128, method: &str) -> Result<Value<'a>> {
    let (float, digits) = (value.float()?, digits.clamp(-308, 308) as i32);
    let scale = 10f64.powi(digits.abs());
    let scaled =
        |round: fn(f64) -> f64| if digits < 0 { round(float / scale) * scale } else { round(float * scale) / scale };
    Ok(match (method, value.as_int()) {
        ("ceil", _) => Value::Float(scaled(f64::ceil) + 0.0),
        ("floor", _) => Value::Float(scaled(f64::floor) + 0.0),
        ("common", Some(int)) => Value::Int(if digits < 0 { scaled(f64::round_ties_even) as i128 } else { int }),
        ("common", None) if digits < 0 => Value::Float(scaled(f64::round_ties_even)),
        ("common", None) => {
            // Scaling would round twice.
            let text = format!("{float:.*}", digits as usize);
            budget.spend(8 * text.len())?;
            Value::Float(text.parse().unwrap_or(float))
        }
        _ => fail!("the method of `round` is common, ceil or floor"),
    })
}
