//! The filters that go through items.

use super::{Args, access, operate, strings, test};
use crate::syntax::{Comparison, Operator};
use crate::value::{Dict, Kind, Seq, Value, sorted};
use crate::{Result, budget::Budget};
use std::{iter, rc::Rc};

pub(super) fn filter<'a>(name: &str, value: &Value<'a>, args: &Args<'a>) -> Result<Value<'a>> {
    let budget = args.budget;
    let or_undefined = |item: Option<&Value<'a>>| Ok(item.cloned().unwrap_or(Value::undefined("")));
    match (name, value) {
        ("items", Value::Dict(dict)) => return dict.pairs(Kind::Generator).map(Value::Seq),
        ("dictsort", Value::Dict(dict)) => return sort_pairs(dict, args),
        ("items", Value::Undefined(_)) => return Value::seq(budget, Kind::Generator, []),
        ("items" | "dictsort", _) => return Err(value.is_not("a dict")),
        ("reverse", Value::Str(_)) => return access::slice(budget, value, [Value::None, Value::None, Value::Int(-1)]),
        ("first", Value::Seq(seq)) if seq.kind == Kind::Generator => {
            return or_undefined(seq.get(seq.taken.replace(seq.len().min(seq.taken.get() + 1))));
        }
        ("first", Value::Seq(seq)) => return or_undefined(seq.first()),
        ("last", Value::Seq(seq)) if seq.kind != Kind::Generator => return or_undefined(seq.last()),
        ("map" | "select" | "reject" | "selectattr" | "rejectattr", _) if !value.is_true() => {
            return Value::seq(budget, Kind::Generator, []);
        }
        _ => {}
    }
    let items = value.items(budget)?;
    match name {
        "list" => Value::seq(budget, Kind::List, items.iter().cloned()),
        "first" => or_undefined(items.first()),
        "last" => or_undefined(items.last()),
        "random" => or_undefined(fastrand::choice(items.iter())),
        "reverse" => {
            let kind = if value.type_name() == "generator" { Kind::List } else { Kind::Generator };
            Value::seq(budget, kind, items.iter().rev().cloned())
        }
        "join" => {
            let [between, path] = args.bind(["d", "attribute"])?;
            let parts = items.iter().map(|item| follow(budget, item, &path, &Value::None)?.to_str(budget));
            strings::join(budget, &between.to_str(budget)?, parts).map(Value::Str)
        }
        "sum" => {
            let [path, start] = args.bind(["attribute", "start"])?;
            let add = |sum, item| operate(budget, &sum, Operator::Add, &follow(budget, item, &path, &Value::None)?);
            items.iter().try_fold(start.or(Value::Int(0)), add)
        }
        "min" | "max" => {
            let [has_case, path] = args.bind(["case_sensitive", "attribute"])?;
            let (keys, mut best) = (keys(budget, &items, &path, &Value::None, &has_case)?, 0);
            let beats = if name == "min" { Comparison::Less } else { Comparison::Greater };
            for at in 1..keys.len() {
                best = if keys[at].compare(budget, beats, &keys[best])? { at } else { best };
            }
            or_undefined(items.get(best))
        }
        "unique" => {
            let ([has_case, path], mut seen) = (args.bind(["case_sensitive", "attribute"])?, Dict::new(budget)?);
            let keys = keys(budget, &items, &path, &Value::None, &has_case)?;
            keep(budget, &items, |at| seen.insert(keys[at].clone(), Value::None))
        }
        "sort" => sort(&items, args),
        "groupby" => group(&items, args),
        "map" => map(&items, args),
        "batch" | "slice" => divide(&items, name == "batch", args),
        _ => select(&items, name, args),
    }
}

/// What a path such as `function.name` leads to. Without one, that is the item itself.
fn follow<'a>(budget: &'a Budget, item: &Value<'a>, path: &Value<'a>, default: &Value<'a>) -> Result<Value<'a>> {
    let step = |value: Value<'a>, key: Value<'a>| {
        let found = access::item(budget, &value, &key)?;
        Ok(if default.given().is_some() { found.or(default.clone()) } else { found })
    };
    match path.given() {
        None => Ok(item.clone()),
        Some(Value::Str(path)) => {
            budget.spend(path.len())?;
            let mut keys =
                path.split('.').map(|key| key.parse().map_or_else(|_| Value::Str(path.part(key)), Value::count));
            keys.try_fold(item.clone(), step)
        }
        Some(key) => step(item.clone(), key.clone()),
    }
}

/// What each item is compared by.
fn keys<'a>(
    budget: &'a Budget,
    items: &[Value<'a>],
    path: &Value<'a>,
    default: &Value<'a>,
    has_case: &Value,
) -> Result<Rc<Seq<'a>>> {
    let key = |item| match follow(budget, item, path, default)? {
        Value::Str(text) if !has_case.is_true() => strings::recase(budget, &text, "lower").map(Value::Str),
        key => Ok(key),
    };
    Seq::collect(budget, Kind::List, items.iter().map(key))
}

fn keep<'a>(
    budget: &'a Budget,
    items: &[Value<'a>],
    mut stays: impl FnMut(usize) -> Result<bool>,
) -> Result<Value<'a>> {
    let kept = (0..items.len()).filter_map(|at| stays(at).map(|stays| stays.then(|| items[at].clone())).transpose());
    Seq::collect(budget, Kind::Generator, kept).map(Value::Seq)
}

fn in_order<'a>(budget: &'a Budget, items: &[Value<'a>], keys: &[Value<'a>], is_reversed: &Value) -> Result<Value<'a>> {
    Value::seq(budget, Kind::List, sorted(budget, keys, is_reversed.is_true())?.into_iter().map(|at| items[at].clone()))
}

fn sort<'a>(items: &[Value<'a>], args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, [is_reversed, has_case, paths]) =
        (args.budget, args.bind(["reverse", "case_sensitive", "attribute"])?);
    let paths = match &paths {
        Value::Str(text) => {
            budget.scan(text.len())?;
            Seq::collect(budget, Kind::List, text.split(',').map(|path| Ok(Value::Str(text.part(path)))))?
        }
        _ => Seq::collect(budget, Kind::List, [Ok(paths)])?,
    };
    let columns = paths.iter().map(|path| keys(budget, items, path, &Value::None, &has_case));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let rows = (0..items.len()).map(|at| Value::seq(budget, Kind::List, columns.iter().map(|keys| keys[at].clone())));
    in_order(budget, items, &Seq::collect(budget, Kind::List, rows)?, &is_reversed)
}

fn sort_pairs<'a>(dict: &Dict<'a>, args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, [has_case, by, is_reversed]) = (args.budget, args.bind(["case_sensitive", "by", "reverse"])?);
    let side = match &**by.or(Value::own("key")).str()? {
        "key" => Value::Int(0),
        "value" => Value::Int(1),
        _ => fail!("`dictsort` sorts by key or by value"),
    };
    let pairs = dict.pairs(Kind::List)?;
    in_order(budget, &pairs, &keys(budget, &pairs, &side, &Value::None, &has_case)?, &is_reversed)
}

fn group<'a>(items: &[Value<'a>], args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, [path, default, has_case]) = (args.budget, args.bind(["attribute", "default", "case_sensitive"])?);
    let keys = keys(budget, items, &path, &default, &has_case)?;
    let (order, mut groups, mut start) = (sorted(budget, &keys, false)?, Seq::new(budget, Kind::List)?, 0);
    for end in 1..=order.len() {
        if end == order.len() || !keys[order[end]].equals(budget, &keys[order[start]])? {
            let members = Value::seq(budget, Kind::List, order[start..end].iter().map(|&at| items[at].clone()))?;
            let shared = follow(budget, &items[order[start]], &path, &default)?;
            groups.push(Value::seq(budget, Kind::Group, [shared, members])?)?;
            start = end;
        }
    }
    Ok(Value::Seq(groups.into()))
}

fn map<'a>(items: &[Value<'a>], args: &Args<'a>) -> Result<Value<'a>> {
    let budget = args.budget;
    let mapped = match args.positional.first() {
        Some(name) => {
            let (name, passed) = (name.str()?, args.after(1)?);
            // The filter may be `map` again.
            let apply = |item| budget.nested(|| super::filter(name, item, &passed));
            Seq::collect(budget, Kind::Generator, items.iter().map(apply))
        }
        None => {
            let [path, default] = args.bind(["attribute", "default"])?;
            Seq::collect(budget, Kind::Generator, items.iter().map(|item| follow(budget, item, &path, &default)))
        }
    };
    mapped.map(Value::Seq)
}

/// `select` and `reject`, by the items or by an attribute of theirs.
fn select<'a>(items: &[Value<'a>], name: &str, args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, paths) = (args.budget, usize::from(name.ends_with("attr")));
    let Some((path, rest)) = args.positional.split_at_checked(paths) else { fail!("`{name}` needs an attribute") };
    let (predicate, passed) = (rest.first().map(Value::str).transpose()?, args.after(paths + 1)?);
    keep(budget, items, |at| {
        budget.spend(2)?;
        let value = follow(budget, &items[at], path.first().unwrap_or(&Value::None), &Value::None)?;
        Ok(predicate.map_or(Ok(value.is_true()), |name| test(name, &value, &passed))? == name.starts_with("select"))
    })
}

/// `batch` makes lists of a given length, and `slice` a given number of them.
fn divide<'a>(items: &[Value<'a>], is_batch: bool, args: &Args<'a>) -> Result<Value<'a>> {
    let (budget, [count, fill]) =
        (args.budget, args.bind([if is_batch { "linecount" } else { "slices" }, "fill_with"])?);
    let count @ 1.. = count.size()? else { fail!("items cannot be divided by 0") };
    let list = |part: &[Value<'a>], len: usize| {
        let fills = fill.given().into_iter().flat_map(|fill| iter::repeat_n(fill, len - part.len()));
        Value::seq(budget, Kind::List, part.iter().chain(fills).cloned())
    };
    let (least, longer) = (items.len() / count, items.len() % count);
    let start = |at: usize| at * least + at.min(longer);
    let lists = match is_batch {
        true => Seq::collect(budget, Kind::Generator, items.chunks(count).map(|part| list(part, count))),
        false => Seq::collect(
            budget,
            Kind::Generator,
            (0..count).map(|at| list(&items[start(at)..start(at + 1)], least + 1)),
        ),
    };
    lists.map(Value::Seq)
}
