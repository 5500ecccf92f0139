//! Equality, order and sorting.

use super::{Kind, Value};
use crate::{Result, budget::Budget, syntax::Comparison};
use std::{cmp::Ordering, ptr, rc::Rc};

impl<'a> Value<'a> {
    pub(crate) fn compare(&self, budget: &'a Budget, comparison: Comparison, other: &Self) -> Result<bool> {
        let order = |holds: fn(Ordering) -> bool| Ok(self.order(budget, other)?.is_some_and(holds));
        match comparison {
            Comparison::Equal => self.equals(budget, other),
            Comparison::Unequal => Ok(!self.equals(budget, other)?),
            Comparison::Less => order(Ordering::is_lt),
            Comparison::LessOrEqual => order(Ordering::is_le),
            Comparison::Greater => order(Ordering::is_gt),
            Comparison::GreaterOrEqual => order(Ordering::is_ge),
            Comparison::In => other.contains(budget, self),
            Comparison::NotIn => Ok(!other.contains(budget, self)?),
        }
    }

    pub(crate) fn equals(&self, budget: &'a Budget, other: &Self) -> Result<bool> {
        budget.spend(1)?;
        Ok(match (self, other) {
            (Self::Str(a), Self::Str(b)) => a.len() == b.len() && budget.copy(a.len()).map(|()| **a == **b)?,
            (Self::Seq(a), Self::Seq(b)) if a.kind != Kind::Generator && self.type_name() == other.type_name() => {
                a.len() == b.len() && first_difference(budget, a, b)?.is_none()
            }
            (Self::Dict(a), Self::Dict(b)) if a.len() == b.len() && !Rc::ptr_eq(a, b) => {
                for (key, value) in a.iter() {
                    if !b.get(key)?.map_or(Ok(false), |other| value.equals(budget, other))? {
                        return Ok(false);
                    }
                }
                true
            }
            (Self::Undefined(_), Self::Undefined(_)) => true,
            _ => self.order_of_numbers(other).map_or_else(|| self.is(other), |order| order == Some(Ordering::Equal)),
        })
    }

    /// Python's `is`.
    pub(crate) fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Str(a), Self::Str(b)) => ptr::eq(&**a, &**b),
            (Self::Seq(a), Self::Seq(b)) => Rc::ptr_eq(a, b),
            (Self::Dict(a), Self::Dict(b)) => Rc::ptr_eq(a, b),
            (Self::Namespace(a), Self::Namespace(b)) => Rc::ptr_eq(a, b),
            (Self::Cursor(a), Self::Cursor(b)) => Rc::ptr_eq(a, b),
            (Self::Macro(a, _), Self::Macro(b, _)) => ptr::eq(*a, *b),
            (Self::Function(a), Self::Function(b)) => a == b,
            _ => false,
        }
    }

    fn order_of_numbers(&self, other: &Self) -> Option<Option<Ordering>> {
        Some(match self.as_int().zip(other.as_int()) {
            Some((a, b)) => Some(a.cmp(&b)),
            None => self.as_float()?.partial_cmp(&other.as_float()?),
        })
    }

    /// There is none between NaN and a number.
    fn order(&self, budget: &'a Budget, other: &Self) -> Result<Option<Ordering>> {
        budget.spend(1)?;
        match (self, other) {
            (Self::Str(a), Self::Str(b)) => budget.copy(a.len().min(b.len())).map(|()| Some(str::cmp(a, b))),
            (Self::Seq(a), Self::Seq(b)) if a.is_indexed() && self.type_name() == other.type_name() => {
                match first_difference(budget, a, b)? {
                    Some(at) => a[at].order(budget, &b[at]),
                    None => Ok(Some(a.len().cmp(&b.len()))),
                }
            }
            (Self::Undefined(_), _) => Err(self.is_not("something to compare")),
            _ => self.order_of_numbers(other).ok_or_else(|| other.is_not(&format!("another {}", self.type_name()))),
        }
    }

    fn contains(&self, budget: &'a Budget, item: &Self) -> Result<bool> {
        match self {
            Self::Str(text) => {
                let part = item.str()?;
                budget.scan(text.len()).map(|()| part.len() <= text.len() && text.contains(&**part))
            }
            Self::Dict(dict) => Ok(dict.get(item)?.is_some()),
            _ => {
                let items = self.items(budget)?;
                let Some(at) = item.position_in(budget, &items)? else { return Ok(false) };
                // A generator goes on after the item that was found.
                if let Self::Seq(seq) = self {
                    seq.taken.set(seq.len() - items.len() + at + 1);
                }
                Ok(true)
            }
        }
    }

    pub(crate) fn position_in(&self, budget: &'a Budget, items: &[Self]) -> Result<Option<usize>> {
        for (at, item) in items.iter().enumerate() {
            if self.equals(budget, item)? {
                return Ok(Some(at));
            }
        }
        Ok(None)
    }
}

fn first_difference<'a>(budget: &'a Budget, a: &[Value<'a>], b: &[Value<'a>]) -> Result<Option<usize>> {
    for (at, (a, b)) in a.iter().zip(b).enumerate() {
        if !a.equals(budget, b)? {
            return Ok(Some(at));
        }
    }
    Ok(None)
}

/// The indices of the keys, in a stable order. The standard sorts cannot fail, and may panic if a key is NaN.
pub(crate) fn sorted<'a>(budget: &'a Budget, keys: &[Value<'a>], is_reversed: bool) -> Result<Vec<usize>> {
    let comes_first = if is_reversed { Comparison::Greater } else { Comparison::Less };
    let (mut order, mut run) = (Vec::from_iter(0..keys.len()), 1);
    while run < keys.len() {
        let mut merged = Vec::with_capacity(keys.len());
        for pair in order.chunks(2 * run) {
            let (mut left, mut right) = pair.split_at(run.min(pair.len()));
            while let ([a, ..], [b, ..]) = (left, right) {
                let side = if keys[*b].compare(budget, comes_first, &keys[*a])? { &mut right } else { &mut left };
                merged.extend(side.split_off_first());
            }
            merged.extend(left.iter().chain(right));
        }
        (order, run) = (merged, 2 * run);
    }
    Ok(order)
}
