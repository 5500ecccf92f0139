//! Jinja's tests, which follow `is`.

use super::{Args, among, filters, operate, strings};
use crate::syntax::{Comparison, Operator};
use crate::{Result, value::Value};

const NAMES: &str = "boolean callable defined divisibleby escaped even false filter float integer iterable lower mapping \
    none number odd sameas sequence string test true undefined upper";

pub(crate) fn test<'a>(name: &str, value: &Value<'a>, args: &Args<'a>) -> Result<bool> {
    let budget = args.budget;
    let leaves =
        |divisor: &_, rest| operate(budget, value, Operator::Remainder, divisor)?.equals(budget, &Value::Int(rest));
    if let Some(comparison) = Comparison::named(name) {
        return value.compare(budget, comparison, &args.bind(["other"])?[0]);
    }
    match name {
        "divisibleby" => return leaves(&args.bind(["num"])?[0], 0),
        "sameas" => return Ok(value.is(&args.bind(["other"])?[0])),
        _ => args.bind([])?,
    };
    Ok(match name {
        "defined" => !matches!(value, Value::Undefined(_)),
        "undefined" => matches!(value, Value::Undefined(_)),
        "none" => matches!(value, Value::None),
        "boolean" => matches!(value, Value::Bool(_)),
        "true" => matches!(value, Value::Bool(true)),
        "false" => matches!(value, Value::Bool(false)),
        "integer" => matches!(value, Value::Int(_)),
        "float" => matches!(value, Value::Float(_)),
        "number" => value.as_float().is_some(),
        "string" => matches!(value, Value::Str(_)),
        "mapping" => matches!(value, Value::Dict(_)),
        "escaped" => matches!(value, Value::Str(text) if text.is_markup),
        "sequence" => match value {
            Value::Seq(seq) => seq.is_indexed(),
            _ => matches!(value, Value::Undefined(_) | Value::Str(_) | Value::Dict(_)),
        },
        "iterable" => {
            matches!(value, Value::Undefined(_) | Value::Str(_) | Value::Seq(_) | Value::Dict(_) | Value::Cursor(_))
        }
        "callable" => matches!(value.type_name(), "Undefined" | "LoopContext" | "Macro" | "function"),
        "odd" => leaves(&Value::Int(2), 1)?,
        "even" => leaves(&Value::Int(2), 0)?,
        "lower" => strings::method(&value.to_str(budget)?, "islower", args)?.is_true(),
        "upper" => strings::method(&value.to_str(budget)?, "isupper", args)?.is_true(),
        "filter" => value.str().is_ok_and(|name| among(filters::NAMES, name).is_some()),
        "test" => value.str().is_ok_and(|name| among(NAMES, name).is_some() || Comparison::named(name).is_some()),
        _ => fail!("there is no test `{name}`"),
    })
}
