//! Runs statements.

mod calls;
mod expressions;

use crate::syntax::{Action, For, Statement, Target};
use crate::value::{Cursor, Kind, Role, Scope, Seq, Str, Text, Value};
use crate::{Rendered, Result, Variables, budget::Budget, builtins};
use std::{cell::RefCell, rc::Rc};

pub(crate) fn render<'a>(body: &'a [Statement], variables: Variables<'a>, budget: &'a Budget) -> Result<Rendered> {
    let (scope, mut out) = (Scope::new(budget, None)?, Text::new(budget)?);
    for &(name, text) in variables.own {
        scope.set(Str::own(name), Value::own(text))?;
    }
    for (name, json) in variables.input {
        scope.set(Str::own(name), Value::from_json(budget, json)?)?;
    }
    Interpreter { budget, kept: RefCell::default() }.run(body, &scope, &mut out)?;
    Ok(out.into_output())
}

struct Interpreter<'a> {
    budget: &'a Budget,
    /// The scopes that values refer to. They may form cycles, and chains of any length.
    kept: RefCell<Vec<Rc<Scope<'a>>>>,
}

impl Drop for Interpreter<'_> {
    /// All are emptied while all are held, so that no cycle leaks and no scope's drop recurses into another's values.
    fn drop(&mut self) {
        self.kept.get_mut().iter().for_each(|scope| drop(scope.variables.take()));
    }
}

#[derive(PartialEq)]
enum Flow {
    Next,
    Break,
    Continue,
}

impl<'a> Interpreter<'a> {
    /// The scope, for a value to refer to.
    fn keep(&self, scope: &Rc<Scope<'a>>) -> Rc<Scope<'a>> {
        self.kept.borrow_mut().extend(scope.outwards().take_while(|scope| !scope.is_kept.replace(true)).cloned());
        scope.clone()
    }

    fn inside(&self, scope: &Rc<Scope<'a>>) -> Result<Rc<Scope<'a>>> {
        Scope::new(self.budget, Some(scope))
    }

    fn run(&self, body: &'a [Statement], scope: &Rc<Scope<'a>>, out: &mut Text<'a>) -> Result<Flow> {
        for Statement { line, action } in body {
            let flow = self.budget.nested(|| self.act(action, scope, out)).map_err(|error| error.at(*line))?;
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    fn act(&self, action: &'a Action, scope: &Rc<Scope<'a>>, out: &mut Text<'a>) -> Result<Flow> {
        match action {
            Action::Text(text) => out.put(text)?,
            Action::Print(value) => out.print(&self.evaluate(value, scope)?)?,
            Action::If(branches, otherwise) => {
                for (line, condition, body) in branches {
                    if self.evaluate(condition, scope).map_err(|error| error.at(*line))?.is_true() {
                        return self.run(body, scope, out);
                    }
                }
                return self.run(otherwise, scope, out);
            }
            Action::For(each) => return self.repeat(each, &self.evaluate(&each.items, scope)?, 0, scope, out),
            Action::Break => return Ok(Flow::Break),
            Action::Continue => return Ok(Flow::Continue),
            Action::Set(target, value) => self.assign(target, self.evaluate(value, scope)?, scope)?,
            Action::Capture(target, filters, body) => {
                let (inner, mut text) = (self.inside(scope)?, Text::new(self.budget)?);
                let flow = self.run(body, &inner, &mut text)?;
                if flow != Flow::Next {
                    return Ok(flow);
                }
                let value = self.apply(Value::Str(text.finish()), filters, &inner)?;
                match target {
                    Some(target) => self.assign(target, value, scope)?,
                    None => out.print(&value)?,
                }
            }
            Action::With(settings, body) => {
                let inner = self.inside(scope)?;
                for (target, value) in settings {
                    self.assign(target, self.evaluate(value, scope)?, &inner)?;
                }
                return self.run(body, &inner, out);
            }
            Action::Macro(definition) => {
                scope.set(Str::own(&definition.name), Value::Macro(definition, self.keep(scope)))?;
            }
            Action::Call(callee, arguments, caller) => {
                let (callee, mut arguments) = (self.evaluate(callee, scope)?, self.arguments(arguments, scope)?);
                arguments.name(Value::own("caller"), Value::Macro(caller, self.keep(scope)))?;
                out.print(&self.call(&callee, arguments)?)?;
            }
        }
        Ok(Flow::Next)
    }

    fn assign(&self, target: &'a Target, value: Value<'a>, scope: &Rc<Scope<'a>>) -> Result<()> {
        match target {
            Target::Name(name) => scope.set(Str::own(name), value),
            Target::Attribute(owner, name) => match scope.get(owner)? {
                Some(Value::Namespace(namespace)) => builtins::set_attribute(&namespace, Str::own(name), value),
                _ => fail!("`{owner}` is no namespace, so its attributes cannot be set"),
            },
            Target::Tuple(targets) => {
                let items = value.items(self.budget)?;
                if items.len() != targets.len() {
                    fail!("expected {} values to unpack, and found {}", targets.len(), items.len());
                }
                targets.iter().zip(items.iter()).try_for_each(|(target, item)| self.assign(target, item.clone(), scope))
            }
        }
    }

    fn repeat(
        &self,
        each: &'a For,
        items: &Value<'a>,
        depth: usize,
        scope: &Rc<Scope<'a>>,
        out: &mut Text<'a>,
    ) -> Result<Flow> {
        // The scope of an item's round, if the item meets the condition.
        let enter = |item: &Value<'a>, condition: Option<&'a _>| -> Result<_> {
            let inner = self.inside(scope)?;
            self.assign(&each.target, item.clone(), &inner)?;
            let is_met = condition.map_or(Ok(true), |it| self.evaluate(it, &inner).map(|value| value.is_true()))?;
            Ok(is_met.then_some(inner))
        };
        let (mut items, mut condition) = (items.items(self.budget)?, each.condition.as_ref());
        if let Some(condition) = condition.take_if(|_| each.looks_ahead) {
            let met = |item| enter(item, Some(condition)).map(|inner| inner.map(|_| item.clone())).transpose();
            items = Seq::collect(self.budget, Kind::List, items.iter().filter_map(met))?;
        }
        let role = Role::Loop(depth, each.is_recursive.then(|| (each, self.keep(scope))));
        let (cursor, mut has_finished_a_round) = (Cursor::new(self.budget, role, items)?, false);
        for (at, item) in cursor.items.iter().enumerate() {
            let Some(inner) = enter(item, condition)? else { continue };
            inner.set(Str::own("loop"), Value::Cursor(cursor.clone()))?;
            match self.run(&each.body, &inner, out)? {
                Flow::Break => break,
                flow => has_finished_a_round |= flow == Flow::Next,
            }
            cursor.round.update(|round| round + 1);
            cursor.previous.set(Some(at));
        }
        if has_finished_a_round { Ok(Flow::Next) } else { self.run(&each.otherwise, &self.inside(scope)?, out) }
    }
}
