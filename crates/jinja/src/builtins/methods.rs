//! Which methods a value has, and those of dicts, sequences and cursors.

use super::{Args, among, strings};
use crate::Result;
use crate::value::{Cursor, Dict, Kind, Role, Text, Value};

/// The method's name, if the value has it. None changes a list or a dict: the sandbox of Transformers forbids that.
pub(super) fn named(value: &Value, name: &str) -> Option<&'static str> {
    match value {
        Value::Str(_) => among(strings::METHODS, name),
        Value::Dict(_) | Value::Function("dict") => {
            ["get", "items", "keys", "values", "copy", "fromkeys"].into_iter().find(|own| *own == name)
        }
        Value::Seq(seq) if seq.is_indexed() => among("count index copy", name),
        Value::Cursor(cursor) => match cursor.role {
            Role::Loop(..) => ["cycle", "changed"].into_iter().find(|own| *own == name),
            Role::Cycler => among("next reset", name),
            Role::Joiner => None,
        },
        _ => None,
    }
}

pub(crate) fn method<'a>(owner: &Value<'a>, name: &str, args: &Args<'a>) -> Result<Value<'a>> {
    let budget = args.budget;
    match (owner, name) {
        (Value::Str(text), _) => strings::method(text, name, args),
        (Value::Cursor(cursor), _) => cursor_method(cursor, name, args),
        (_, "copy") => args.bind([]).map(|[]| owner.clone()),
        (_, "fromkeys") => {
            let ([keys, value], mut dict) = (args.bind(["iterable", "value"])?, Dict::new(budget)?);
            for key in keys.items(budget)?.iter() {
                dict.insert(key.clone(), value.clone().or(Value::None))?;
            }
            Ok(Value::Dict(dict.into()))
        }
        (Value::Dict(dict), "get") => {
            let [key, default] = args.bind(["key", "default"])?;
            let default = if args.positional.len() < 2 { default.or(Value::None) } else { default };
            Ok(dict.get(&key)?.cloned().unwrap_or(default))
        }
        (Value::Dict(dict), "items") => dict.pairs(Kind::View("dict_items")).map(Value::Seq),
        (Value::Dict(dict), "keys") => Value::seq(budget, Kind::View("dict_keys"), dict.iter().map(|it| it.0.clone())),
        (Value::Dict(dict), _) => Value::seq(budget, Kind::View("dict_values"), dict.iter().map(|it| it.1.clone())),
        (Value::Seq(seq), "count") => {
            let [wanted] = args.bind(["value"])?;
            let count = seq.iter().map(|item| item.equals(budget, &wanted).map(usize::from)).sum::<Result<_>>();
            count.map(Value::count)
        }
        (Value::Seq(seq), _) => match args.bind(["value"])?[0].position_in(budget, seq)? {
            Some(at) => Ok(Value::count(at)),
            None => fail!("the value is not in the {}", owner.type_name()),
        },
        _ => Err(owner.is_not("a dict")),
    }
}

fn cursor_method<'a>(cursor: &Cursor<'a>, name: &str, args: &Args<'a>) -> Result<Value<'a>> {
    let (round, given) = (cursor.round.get(), &args.positional);
    Ok(match name {
        "cycle" if given.is_empty() => fail!("`loop.cycle` needs an item"),
        "cycle" => given[round % given.len()].clone(),
        "changed" => {
            let now = Text::build(args.budget, |out| given.iter().try_for_each(|it| out.repr(it).and(out.put(","))))?;
            Value::Bool(cursor.seen.replace(Some(now.clone())).is_none_or(|before| *before != *now))
        }
        "next" => cursor.items[cursor.round.replace((round + 1) % cursor.items.len())].clone(),
        _ => {
            cursor.round.set(0);
            Value::None
        }
    })
}
