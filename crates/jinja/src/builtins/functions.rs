//! The global functions.

use super::{Args, access::steps_between, among};
use crate::Result;
use crate::value::{Cursor, Dict, Kind, Role, Seq, Text, Value};
use chrono::Local;
use std::fmt::Write;

/// As in Jinja's sandbox.
const LONGEST_RANGE: i128 = 100_000;

/// What a name means that the template has not set.
pub(crate) fn global(name: &str) -> Value<'_> {
    among("range dict namespace cycler joiner raise_exception strftime_now", name)
        .map_or_else(|| Value::undefined(name), Value::Function)
}

pub(crate) fn function<'a>(name: &str, args: &Args<'a>) -> Result<Value<'a>> {
    let budget = args.budget;
    let cursor = |role, items: &[Value<'a>]| {
        Cursor::new(budget, role, Seq::collect(budget, Kind::Tuple, items.iter().cloned().map(Ok))?).map(Value::Cursor)
    };
    match name {
        "range" => range(args),
        "dict" => Ok(Value::Dict(dict(args)?.into())),
        "cycler" if args.positional.is_empty() => fail!("a cycler needs an item"),
        "cycler" => cursor(Role::Cycler, &args.positional),
        "joiner" => cursor(Role::Joiner, &args.bind(["sep"])?.map(|separator| separator.or(Value::own(", ")))),
        "strftime_now" => strftime_now(args),
        _ => fail!("{}", &*args.bind(["message"])?[0].to_str(budget)?),
    }
}

/// Python's `dict`: from another or from pairs, and from named arguments.
pub(crate) fn dict<'a>(args: &Args<'a>) -> Result<Dict<'a>> {
    let (budget, mut dict) = (args.budget, Dict::new(args.budget)?);
    let mut insert = |(key, value): &(Value<'a>, Value<'a>)| dict.insert(key.clone(), value.clone()).map(drop);
    match &args.positional[..] {
        [] => {}
        [Value::Dict(other)] => other.iter().try_for_each(&mut insert)?,
        [pairs] => pairs.items(budget)?.iter().try_for_each(|pair| match &pair.items(budget)?[..] {
            [key, value] => insert(&(key.clone(), value.clone())),
            _ => Err(pair.is_not("a key with its value")),
        })?,
        more => fail!("expected at most 1 argument, and found {}", more.len()),
    }
    args.named.iter().try_for_each(insert).map(|()| dict)
}

fn range<'a>(args: &Args<'a>) -> Result<Value<'a>> {
    let [first, second, step] = args.bind(["start", "stop", "step"])?;
    let [start, stop] = if args.positional.len() < 2 { [Value::Int(0), first] } else { [first, second] };
    let [start, stop, step] = [start.int()?, stop.int()?, step.or(Value::Int(1)).int()?];
    let [Ok(a), Ok(b), Ok(c @ (..=-1 | 1..))] = [start, stop, step].map(i64::try_from) else {
        fail!("a range needs numbers of up to 64 bits, and a step that is not 0")
    };
    let count = steps_between(start, stop, step);
    if count > LONGEST_RANGE {
        fail!("a range has {count} items; the limit is {LONGEST_RANGE}");
    }
    Value::seq(args.budget, Kind::Range([a, b, c]), (0..count).map(|at| Value::Int(start + at * step)))
}

fn strftime_now<'a>(args: &Args<'a>) -> Result<Value<'a>> {
    // Reading the clock and the time zone.
    args.budget.spend(100)?;
    let ([format], now) = (args.bind(["format"])?, Local::now().naive_local());
    let format = format.str()?;
    let written = Text::build(args.budget, |out| {
        let mut rest = &**format;
        while let Some(at) = rest.find('%') {
            out.add(&format.part(&rest[..at]))?;
            let flags = usize::from(rest[at + 1..].starts_with(['-', '_', '0']));
            let (field, after) = rest[at..].split_at(rest[at..].ceil_char_boundary(2 + flags));
            let mut text = String::new();
            match field {
                // Python's time has no zone, and counts microseconds.
                "%z" | "%Z" => {}
                _ if write!(text, "{}", now.format(if field == "%f" { "%6f" } else { field })).is_ok() => {
                    out.number(&text)?;
                }
                _ => out.add(&format.part(field))?,
            }
            rest = after;
        }
        out.add(&format.part(rest))
    });
    written.map(Value::Str)
}
