//! What Python, Jinja and Transformers give to a template, and how it takes its arguments.

mod access;
mod filters;
mod format;
mod functions;
mod methods;
mod numbers;
mod operators;
mod predicates;
mod sequences;
mod strings;

pub(crate) use access::{attribute, item, set_attribute, slice};
pub(crate) use filters::filter;
pub(crate) use functions::{dict, function, global};
pub(crate) use methods::method;
pub(crate) use numbers::arithmetic;
pub(crate) use operators::operate;
pub(crate) use predicates::test;

use crate::value::{Dict, Kind, Seq, Value};
use crate::{Result, budget::Budget};

/// The arguments of a call.
pub(crate) struct Args<'a> {
    budget: &'a Budget,
    pub(crate) positional: Seq<'a>,
    pub(crate) named: Dict<'a>,
}

impl<'a> Args<'a> {
    pub(crate) fn new(budget: &'a Budget) -> Result<Self> {
        Ok(Self { budget, positional: Seq::new(budget, Kind::Tuple)?, named: Dict::new(budget)? })
    }

    pub(crate) fn name(&mut self, name: Value<'a>, value: Value<'a>) -> Result<()> {
        let text = name.str()?.clone();
        if !self.named.insert(name, value)? {
            fail!("the argument `{}` is given twice", &*text);
        }
        Ok(())
    }

    /// The values of these parameters. One that is not given is undefined.
    pub(crate) fn bind<const N: usize>(&self, names: [&'static str; N]) -> Result<[Value<'a>; N]> {
        if self.positional.len() > N {
            fail!("expected at most {N} arguments, and found {}", self.positional.len());
        }
        let mut values = names.map(Value::undefined);
        values[..self.positional.len()].clone_from_slice(&self.positional);
        for (name, value) in self.named.iter() {
            let name = &**name.str()?;
            match names.iter().position(|own| *own == name) {
                Some(at) if at >= self.positional.len() => values[at] = value.clone(),
                _ => fail!("unexpected argument `{name}`"),
            }
        }
        Ok(values)
    }

    /// The arguments that follow the first few, for a filter that passes them on.
    fn after(&self, count: usize) -> Result<Self> {
        let mut rest = Self::new(self.budget)?;
        self.positional.iter().skip(count).try_for_each(|value| rest.positional.push(value.clone()))?;
        self.named.iter().cloned().try_for_each(|(name, value)| rest.name(name, value))?;
        Ok(rest)
    }
}

impl Value<'_> {
    /// An optional argument, unless it is left out or `none`.
    fn given(&self) -> Option<&Self> {
        Some(self).filter(|value| !matches!(value, Self::Undefined(_) | Self::None))
    }

    fn or(self, default: Self) -> Self {
        if matches!(self, Self::Undefined(_)) { default } else { self }
    }
}

/// The word, if it is in this list of words with spaces between.
fn among(list: &'static str, word: &str) -> Option<&'static str> {
    list.split(' ').find(|own| *own == word)
}
