//! Binary operators on strings and sequences.

use super::{arithmetic, format, strings::escaped_if};
use crate::value::{Kind, Seq, Text, Value};
use crate::{Result, budget::Budget, syntax::Operator};

pub(crate) fn operate<'a>(budget: &'a Budget, a: &Value<'a>, operator: Operator, b: &Value<'a>) -> Result<Value<'a>> {
    let is_plain = |seq: &Seq| matches!(seq.kind, Kind::List | Kind::Tuple);
    match (a, operator, b) {
        (_, Operator::Concatenate, _) => {
            Text::build(budget, |out| out.print(a).and_then(|()| out.print(b))).map(Value::Str)
        }
        (Value::Str(a), Operator::Add, Value::Str(b)) => {
            let is_markup = a.is_markup || b.is_markup;
            let add =
                |out: &mut Text<'a>| [a, b].iter().try_for_each(|it| out.add(&escaped_if(budget, is_markup, it)?));
            Ok(Value::Str(Text::build(budget, add)?.markup(is_markup)))
        }
        (Value::Seq(a), Operator::Add, Value::Seq(b)) if a.kind == b.kind && is_plain(a) => {
            Value::seq(budget, a.kind, a.iter().chain(b.iter()).cloned())
        }
        (Value::Str(_) | Value::Seq(_), Operator::Add, _) => Err(b.is_not(&format!("another {}", a.type_name()))),
        (Value::Str(text), Operator::Multiply, count) | (count, Operator::Multiply, Value::Str(text)) => {
            Ok(Value::Str(Text::build(budget, |out| out.repeat(text, count.size()?))?.markup(text.is_markup)))
        }
        (Value::Seq(seq), Operator::Multiply, count) | (count, Operator::Multiply, Value::Seq(seq))
            if is_plain(seq) =>
        {
            Value::seq(budget, seq.kind, seq.iter().cycle().take(seq.len().saturating_mul(count.size()?)).cloned())
        }
        (Value::Str(text), Operator::Remainder, _) => format::percent(budget, text, b).map(Value::Str),
        _ => arithmetic(a, operator, b),
    }
}
