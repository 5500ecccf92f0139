//! Python's values, and their conversions.

mod compare;
mod containers;
mod json;
mod objects;
mod print;
mod text;

pub(crate) use compare::sorted;
pub(crate) use containers::{Dict, Kind, Seq};
pub(crate) use json::JsonStyle;
pub(crate) use objects::{Cursor, Method, Role, Scope};
pub(crate) use print::{is_printable, with_exponent};
pub(crate) use text::{Str, Text, is_space};

use crate::{Error, Result, budget::Budget, syntax::Macro};
use std::rc::Rc;

#[derive(Clone)]
pub(crate) enum Value<'a> {
    /// With the name that was looked for.
    Undefined(Str<'a>),
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(Str<'a>),
    Seq(Rc<Seq<'a>>),
    Dict(Rc<Dict<'a>>),
    Namespace(Rc<Scope<'a>>),
    Cursor(Rc<Cursor<'a>>),
    Macro(&'a Macro, Rc<Scope<'a>>),
    Method(Rc<Method<'a>>),
    Function(&'static str),
}

impl<'a> Value<'a> {
    pub(crate) fn undefined(name: &'a str) -> Self {
        Self::Undefined(Str::own(name))
    }

    pub(crate) fn own(text: &'a str) -> Self {
        Self::Str(Str::own(text))
    }

    pub(crate) fn count(count: usize) -> Self {
        Self::Int(count as i128)
    }

    pub(crate) fn seq(budget: &'a Budget, kind: Kind, items: impl IntoIterator<Item = Self>) -> Result<Self> {
        Seq::collect(budget, kind, items.into_iter().map(Ok)).map(Self::Seq)
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Undefined(_) => "Undefined",
            Self::None => "NoneType",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::Str(_) => "str",
            Self::Seq(seq) => match seq.kind {
                Kind::List => "list",
                Kind::Tuple | Kind::Group => "tuple",
                Kind::Range(_) => "range",
                Kind::View(name) => name,
                Kind::Generator => "generator",
            },
            Self::Dict(_) => "dict",
            Self::Namespace(_) => "Namespace",
            Self::Cursor(_) => "LoopContext",
            Self::Macro(..) => "Macro",
            Self::Method(_) | Self::Function(_) => "function",
        }
    }

    /// The error for a value that is not what was needed.
    pub(crate) fn is_not(&self, needed: &str) -> Error {
        Error::new(match self {
            Self::Undefined(name) if !name.is_empty() => format!("`{}` is undefined", &**name),
            _ => format!("expected {needed}, and found {}", self.type_name()),
        })
    }

    pub(crate) fn is_true(&self) -> bool {
        match self {
            Self::Undefined(_) | Self::None => false,
            Self::Bool(bool) => *bool,
            Self::Int(int) => *int != 0,
            Self::Float(float) => *float != 0.0,
            Self::Str(text) => !text.is_empty(),
            Self::Seq(seq) => seq.kind == Kind::Generator || !seq.is_empty(),
            Self::Dict(dict) => dict.len() > 0,
            _ => true,
        }
    }

    pub(crate) fn as_int(&self) -> Option<i128> {
        match *self {
            Self::Bool(bool) => Some(bool.into()),
            Self::Int(int) => Some(int),
            _ => None,
        }
    }

    pub(crate) fn as_float(&self) -> Option<f64> {
        if let Self::Float(float) = *self { Some(float) } else { self.as_int().map(|int| int as f64) }
    }

    pub(crate) fn int(&self) -> Result<i128> {
        self.as_int().ok_or_else(|| self.is_not("an integer"))
    }

    pub(crate) fn float(&self) -> Result<f64> {
        self.as_float().ok_or_else(|| self.is_not("a number"))
    }

    /// A width or a count, for which a negative number means 0.
    pub(crate) fn size(&self) -> Result<usize> {
        Ok(self.int()?.max(0).try_into().unwrap_or(usize::MAX))
    }

    pub(crate) fn str(&self) -> Result<&Str<'a>> {
        if let Self::Str(text) = self { Ok(text) } else { Err(self.is_not("a string")) }
    }

    /// Python's `str`.
    pub(crate) fn to_str(&self, budget: &'a Budget) -> Result<Str<'a>> {
        if let Self::Str(text) = self { Ok(text.clone()) } else { Text::build(budget, |text| text.print(self)) }
    }

    /// Python's `len`.
    pub(crate) fn length(&self, budget: &Budget) -> Result<usize> {
        Ok(match self {
            Self::Undefined(_) => 0,
            Self::Str(text) => budget.copy(text.len()).map(|()| text.chars().count())?,
            Self::Seq(seq) if seq.kind != Kind::Generator => seq.len(),
            Self::Dict(dict) => dict.len(),
            Self::Cursor(cursor) => cursor.items.len(),
            _ => return Err(self.is_not("something with a length")),
        })
    }

    /// What a loop over the value gives. Looking at each item once is paid for.
    pub(crate) fn items(&self, budget: &'a Budget) -> Result<Rc<Seq<'a>>> {
        match self {
            Self::Undefined(_) => Seq::collect(budget, Kind::List, []),
            Self::Str(text) => Seq::collect(budget, Kind::List, text.characters().map(|c| Ok(Self::Str(c)))),
            Self::Seq(seq) if seq.kind == Kind::Generator => {
                Seq::collect(budget, Kind::List, seq[seq.taken.replace(seq.len())..].iter().cloned().map(Ok))
            }
            Self::Seq(seq) => budget.spend(seq.len() / 4).map(|()| seq.clone()),
            Self::Dict(dict) => Seq::collect(budget, Kind::List, dict.iter().map(|(key, _)| Ok(key.clone()))),
            _ => Err(self.is_not("something to loop over")),
        }
    }
}
