//! Attributes, items and slices.

use super::methods;
use crate::value::{Cursor, Kind, Method, Role, Scope, Str, Text, Value};
use crate::{Result, budget::Budget};

/// `value.name`: an attribute, or else an item.
pub(crate) fn attribute<'a>(budget: &'a Budget, value: &Value<'a>, name: Str<'a>) -> Result<Value<'a>> {
    let found = match own_attribute(budget, value, &name)? {
        None => own_item(budget, value, &Value::Str(name.clone()))?,
        found => found,
    };
    Ok(found.unwrap_or(Value::Undefined(name)))
}

/// `value[key]`: an item, or else an attribute.
pub(crate) fn item<'a>(budget: &'a Budget, value: &Value<'a>, key: &Value<'a>) -> Result<Value<'a>> {
    Ok(match (own_item(budget, value, key)?, key) {
        (Some(found), _) => found,
        (None, Value::Str(name)) => own_attribute(budget, value, name)?.unwrap_or(Value::Undefined(name.clone())),
        (None, _) => Value::undefined(""),
    })
}

pub(crate) fn set_attribute<'a>(namespace: &Scope<'a>, name: Str<'a>, value: Value<'a>) -> Result<()> {
    if name.starts_with('_') {
        fail!("the name of a namespace's attribute cannot start with an underscore, as `{}` does", &*name);
    }
    namespace.set(name, value)
}

pub(super) fn own_attribute<'a>(budget: &'a Budget, value: &Value<'a>, name: &Str<'a>) -> Result<Option<Value<'a>>> {
    if let Some(name) = methods::named(value, name) {
        return Method::bind(budget, value, name).map(Some);
    }
    Ok(match (value, &**name) {
        (Value::Undefined(_), _) => return Err(value.is_not("something with attributes")),
        (Value::Namespace(scope), _) => scope.get(name)?,
        (Value::Cursor(cursor), _) => cursor_attribute(cursor, name),
        (Value::Seq(group), "grouper") if group.kind == Kind::Group => group.first().cloned(),
        (Value::Seq(group), "list") if group.kind == Kind::Group => group.last().cloned(),
        (Value::Macro(definition, _), "name") => Some(Value::own(&definition.name)),
        // The sandbox hides the methods that change a dict, and they hide its items.
        (Value::Dict(_), "clear" | "pop" | "popitem" | "setdefault" | "update") => Some(Value::Undefined(name.clone())),
        _ => None,
    })
}

fn cursor_attribute<'a>(cursor: &Cursor<'a>, name: &str) -> Option<Value<'a>> {
    let (round, len) = (cursor.round.get(), cursor.items.len());
    let depth = match cursor.role {
        Role::Loop(depth, _) => depth,
        Role::Cycler if name == "current" => return cursor.items.get(round).cloned(),
        _ => return None,
    };
    Some(match name {
        "index" => Value::count(round + 1),
        "index0" => Value::count(round),
        "revindex" => Value::count(len - round),
        "revindex0" => Value::count(len.saturating_sub(round + 1)),
        "first" => Value::Bool(round == 0),
        "last" => Value::Bool(round + 1 >= len),
        "length" => Value::count(len),
        "depth" => Value::count(depth + 1),
        "depth0" => Value::count(depth),
        "previtem" => cursor.items[cursor.previous.get()?].clone(),
        "nextitem" => cursor.items.get(round + 1)?.clone(),
        _ => return None,
    })
}

fn own_item<'a>(budget: &'a Budget, value: &Value<'a>, key: &Value<'a>) -> Result<Option<Value<'a>>> {
    let place = |len: usize| {
        let index = key.as_int()?;
        usize::try_from(if index < 0 { index + len as i128 } else { index }).ok().filter(|&at| at < len)
    };
    Ok(match value {
        Value::Undefined(_) => return Err(value.is_not("something with items")),
        Value::Dict(_) if matches!(key.type_name(), "list" | "dict") => None,
        Value::Dict(dict) => dict.get(key)?.cloned(),
        Value::Seq(seq) if seq.is_indexed() => place(seq.len()).map(|at| seq[at].clone()),
        Value::Str(text) if key.as_int().is_some() => {
            place(value.length(budget)?).map(|at| characters(budget, text, at, 1)).transpose()?.map(Value::Str)
        }
        _ => None,
    })
}

/// Up to `count` characters, after the first `start`.
pub(super) fn characters<'a>(budget: &Budget, text: &Str<'a>, start: usize, count: usize) -> Result<Str<'a>> {
    fn skip(text: &str, count: usize) -> &str {
        let mut chars = text.chars();
        count.checked_sub(1).and_then(|last| chars.nth(last));
        chars.as_str()
    }
    let rest = skip(text, start);
    let after = skip(rest, count).len();
    budget.scan((text.len() - after) / 8)?;
    Ok(text.part(&rest[..rest.len() - after]))
}

/// `value[start:stop:step]`.
pub(crate) fn slice<'a>(budget: &'a Budget, value: &Value<'a>, bounds: [Value<'a>; 3]) -> Result<Value<'a>> {
    let len = match value {
        Value::Str(_) => value.length(budget)?,
        Value::Seq(seq) if seq.is_indexed() => seq.len(),
        _ => return Err(value.is_not("a string or a list to slice")),
    } as i128;
    let [start, stop, step] = bounds.map(|bound| (!matches!(bound, Value::None)).then(|| bound.int()).transpose());
    let step = step?.unwrap_or(1).clamp(-len - 1, len + 1);
    if step == 0 {
        fail!("the step of a slice cannot be 0");
    }
    let (least, most) = if step > 0 { (0, len) } else { (-1, len - 1) };
    let clamp = |index: i128| if index < 0 { index + len } else { index }.clamp(least, most);
    let (first, last) = if step > 0 { (least, most) } else { (most, least) };
    let (start, stop) = (start?.map_or(first, clamp), stop?.map_or(last, clamp));
    let count = steps_between(start, stop, step);
    let places = (0..count).map(|at| (start + at * step) as usize);
    match value {
        Value::Str(text) if step == 1 => characters(budget, text, start as usize, count as usize).map(Value::Str),
        Value::Str(text) => {
            let all = value.items(budget)?;
            let picked = Text::build(budget, |out| places.into_iter().try_for_each(|at| out.print(&all[at])))?;
            Ok(Value::Str(picked.markup(text.is_markup)))
        }
        Value::Seq(seq) => {
            let kind = match seq.kind {
                Kind::Range([first, _, stride]) => {
                    let bounds = [(first, start), (first, stop), (0, step)];
                    Kind::Range(bounds.map(|(from, at)| from.saturating_add(stride.saturating_mul(at as i64))))
                }
                Kind::Group => Kind::Tuple,
                kind => kind,
            };
            Value::seq(budget, kind, places.map(|at| seq[at].clone()))
        }
        _ => unreachable!("it has a length"),
    }
}

/// The length of a range.
pub(super) fn steps_between(start: i128, stop: i128, step: i128) -> i128 {
    ((stop - start + step - step.signum()) / step).max(0)
}
