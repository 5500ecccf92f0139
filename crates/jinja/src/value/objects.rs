//! The values that change or can be called: scopes, namespaces, cursors and methods.

use super::{Seq, Str, Value, containers::depth_around};
use crate::budget::{Budget, Lease};
use crate::{Result, syntax::For};
use std::cell::{Cell, RefCell};
use std::{iter, rc::Rc};

/// Variables. A namespace is a scope with no parent.
pub(crate) struct Scope<'a> {
    pub(crate) parent: Option<Rc<Scope<'a>>>,
    pub(crate) variables: RefCell<Vec<(Str<'a>, Value<'a>)>>,
    /// Whether the interpreter holds it until the end. It must, once a value refers to it.
    pub(crate) is_kept: Cell<bool>,
    lease: Lease<'a>,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(budget: &'a Budget, parent: Option<&Rc<Self>>) -> Result<Rc<Self>> {
        let lease = Lease::new(budget)?;
        Ok(Rc::new(Self { parent: parent.cloned(), variables: RefCell::default(), is_kept: Cell::new(false), lease }))
    }

    /// This scope and those around it.
    pub(crate) fn outwards(self: &Rc<Self>) -> impl Iterator<Item = &Rc<Self>> {
        iter::successors(Some(self), |scope| scope.parent.as_ref())
    }

    fn position(&self, name: &str) -> Result<Option<usize>> {
        let variables = self.variables.borrow();
        self.lease.budget.copy(variables.len().saturating_mul(name.len() + 16))?;
        Ok(variables.iter().position(|(own, _)| own.len() == name.len() && **own == *name))
    }

    pub(crate) fn get(self: &Rc<Self>, name: &str) -> Result<Option<Value<'a>>> {
        for scope in self.outwards() {
            if let Some(at) = scope.position(name)? {
                return Ok(Some(scope.variables.borrow()[at].1.clone()));
            }
        }
        Ok(None)
    }

    pub(crate) fn set(&self, name: Str<'a>, value: Value<'a>) -> Result<()> {
        match self.position(&name)? {
            Some(at) => self.variables.borrow_mut()[at].1 = value,
            None => {
                self.lease.extend_by::<(Str, Value)>(2)?;
                self.variables.borrow_mut().push((name, value));
            }
        }
        Ok(())
    }
}

/// A place among items.
pub(crate) struct Cursor<'a> {
    pub(crate) role: Role<'a>,
    pub(crate) items: Rc<Seq<'a>>,
    /// How many rounds came before this one.
    pub(crate) round: Cell<usize>,
    /// Which item the round before had.
    pub(crate) previous: Cell<Option<usize>>,
    /// What `loop.changed` last saw, as text: the value itself could hold this cursor.
    pub(crate) seen: RefCell<Option<Str<'a>>>,
    _lease: Lease<'a>,
}

pub(crate) enum Role<'a> {
    /// `loop`, with its depth, and what a recursive loop runs again.
    Loop(usize, Option<(&'a For, Rc<Scope<'a>>)>),
    Cycler,
    Joiner,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(budget: &'a Budget, role: Role<'a>, items: Rc<Seq<'a>>) -> Result<Rc<Self>> {
        let (round, previous, seen) = Default::default();
        Ok(Rc::new(Self { role, items, round, previous, seen, _lease: Lease::new(budget)? }))
    }
}

/// A method with the value that it belongs to.
pub(crate) struct Method<'a> {
    pub(crate) owner: Value<'a>,
    pub(crate) name: &'static str,
    pub(super) depth: usize,
    _lease: Lease<'a>,
}

impl<'a> Method<'a> {
    pub(crate) fn bind(budget: &'a Budget, owner: &Value<'a>, name: &'static str) -> Result<Value<'a>> {
        let (depth, _lease) = (depth_around(owner)?, Lease::new(budget)?);
        Ok(Value::Method(Rc::new(Self { owner: owner.clone(), name, depth, _lease })))
    }
}
