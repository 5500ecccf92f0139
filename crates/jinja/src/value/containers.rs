//! Sequences and dicts. They never change once they are values, so they know their depth and form no cycle.

use super::{Str, Text, Value};
use crate::Result;
use crate::budget::{Budget, Lease};
use indexmap::IndexMap;
use std::hash::{Hash, Hasher};
use std::{cell::Cell, ops::Deref, rc::Rc};

/// How deep values may nest. JSON parsers stop at 128.
const DEEPEST_VALUE: usize = 200;

/// The depth of something that holds this value.
pub(crate) fn depth_around(value: &Value) -> Result<usize> {
    let inner = match value {
        Value::Seq(seq) => seq.depth,
        Value::Dict(dict) => dict.depth,
        Value::Method(method) => method.depth,
        Value::Cursor(cursor) => cursor.items.depth + 1,
        _ => 0,
    };
    if inner >= DEEPEST_VALUE {
        fail!("a value nests deeper than the limit of {DEEPEST_VALUE} levels");
    }
    Ok(inner + 1)
}

/// Which of Python's types a sequence has.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    List,
    Tuple,
    /// A tuple from `groupby`, whose two items have names.
    Group,
    /// With its start, stop and step.
    Range([i64; 3]),
    /// A dict's keys, values or items, with the type's name.
    View(&'static str),
    /// It is always true, has no length, and gives each item once.
    Generator,
}

pub(crate) struct Seq<'a> {
    pub(crate) kind: Kind,
    /// How many items a generator has given.
    pub(crate) taken: Cell<usize>,
    items: Vec<Value<'a>>,
    depth: usize,
    lease: Lease<'a>,
}

impl<'a> Seq<'a> {
    pub(crate) fn new(budget: &'a Budget, kind: Kind) -> Result<Self> {
        Ok(Self { kind, taken: Cell::new(0), items: Vec::new(), depth: 1, lease: Lease::new(budget)? })
    }

    pub(crate) fn push(&mut self, item: Value<'a>) -> Result<()> {
        self.lease.budget.spend(1)?;
        self.lease.extend_by::<Value>(1)?;
        self.depth = self.depth.max(depth_around(&item)?);
        self.items.push(item);
        Ok(())
    }

    pub(crate) fn collect(
        budget: &'a Budget,
        kind: Kind,
        items: impl IntoIterator<Item = Result<Value<'a>>>,
    ) -> Result<Rc<Self>> {
        let mut seq = Self::new(budget, kind)?;
        items.into_iter().try_for_each(|item| seq.push(item?)).map(|()| seq.into())
    }

    pub(crate) fn is_indexed(&self) -> bool {
        !matches!(self.kind, Kind::View(_) | Kind::Generator)
    }
}

impl<'a> Deref for Seq<'a> {
    type Target = [Value<'a>];

    fn deref(&self) -> &Self::Target {
        &self.items
    }
}

pub(crate) struct Dict<'a> {
    entries: IndexMap<Key<'a>, (Value<'a>, Value<'a>)>,
    depth: usize,
    lease: Lease<'a>,
}

impl<'a> Dict<'a> {
    pub(crate) fn new(budget: &'a Budget) -> Result<Self> {
        Ok(Self { entries: IndexMap::new(), depth: 1, lease: Lease::new(budget)? })
    }

    /// Returns whether the key is new.
    pub(crate) fn insert(&mut self, key: Value<'a>, value: Value<'a>) -> Result<bool> {
        self.lease.extend_by::<(Key, Value, Value, [usize; 2])>(1)?;
        self.depth = self.depth.max(depth_around(&key)?).max(depth_around(&value)?);
        let (before, hashed) = (self.len(), Key::new(self.lease.budget, &key)?);
        self.entries.entry(hashed).or_insert((key, Value::None)).1 = value;
        Ok(self.len() > before)
    }

    pub(crate) fn get(&self, key: &Value<'a>) -> Result<Option<&Value<'a>>> {
        Ok(self.entries.get(&Key::new(self.lease.budget, key)?).map(|(_, value)| value))
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Value<'a>, Value<'a>)> {
        self.entries.values()
    }

    /// Keys with their values, as tuples.
    pub(crate) fn pairs(&self, kind: Kind) -> Result<Rc<Seq<'a>>> {
        let budget = self.lease.budget;
        Seq::collect(
            budget,
            kind,
            self.iter().cloned().map(|(key, value)| Value::seq(budget, Kind::Tuple, [key, value])),
        )
    }
}

/// A string, or another hashable value spelt out so that equal values have one spelling.
struct Key<'a> {
    is_string: bool,
    text: Str<'a>,
}

impl<'a> Key<'a> {
    fn new(budget: &'a Budget, value: &Value<'a>) -> Result<Self> {
        let key = match value {
            Value::Str(text) => Self { is_string: true, text: text.clone() },
            _ => Self { is_string: false, text: Text::build(budget, |text| spell(text, value))? },
        };
        budget.scan(key.text.len() / 4).map(|()| key)
    }
}

fn spell<'a>(text: &mut Text<'a>, value: &Value<'a>) -> Result<()> {
    match value {
        Value::Seq(seq) if matches!(seq.kind, Kind::Tuple | Kind::Group | Kind::Range(_)) => {
            text.put("(")?;
            seq.iter().try_for_each(|item| spell(text, item))?;
        }
        Value::Seq(_) | Value::Dict(_) => fail!("a {} cannot be a key", value.type_name()),
        &Value::Bool(bool) => text.repr(&Value::Int(bool.into()))?,
        &Value::Float(float) if float == (float as i128) as f64 => text.repr(&Value::Int(float as i128))?,
        _ => text.repr(value)?,
    }
    text.put(")")
}

impl PartialEq for Key<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.is_string == other.is_string && *self.text == *other.text
    }
}

impl Eq for Key<'_> {}

impl Hash for Key<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        str::hash(&self.text, state);
    }
}
