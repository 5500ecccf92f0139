//! Evaluates expressions.

use super::Interpreter;
use crate::Result;
use crate::builtins::{self, Args};
use crate::syntax::{Arguments, Expr, Operator, Passing, Step};
use crate::value::{Dict, Kind, Scope, Seq, Str, Value};
use std::rc::Rc;

impl<'a> Interpreter<'a> {
    pub(super) fn evaluate(&self, expr: &'a Expr, scope: &Rc<Scope<'a>>) -> Result<Value<'a>> {
        let (budget, evaluate) = (self.budget, |expr| self.evaluate(expr, scope));
        budget.nested(|| match expr {
            Expr::None => Ok(Value::None),
            Expr::Bool(bool) => Ok(Value::Bool(*bool)),
            Expr::Int(int) => Ok(Value::Int(*int)),
            Expr::Float(float) => Ok(Value::Float(*float)),
            Expr::Str(text) => Ok(Value::own(text)),
            Expr::Name(name) => Ok(scope.get(name)?.unwrap_or_else(|| builtins::global(name))),
            Expr::List(items) => Seq::collect(budget, Kind::List, items.iter().map(evaluate)).map(Value::Seq),
            Expr::Tuple(items) => Seq::collect(budget, Kind::Tuple, items.iter().map(evaluate)).map(Value::Seq),
            Expr::Dict(entries) => {
                let mut dict = Dict::new(budget)?;
                for (key, value) in entries {
                    dict.insert(evaluate(key)?, evaluate(value)?)?;
                }
                Ok(Value::Dict(dict.into()))
            }
            Expr::Choice(choice) => {
                let (yes, condition, no) = &**choice;
                let chosen = if evaluate(condition)?.is_true() { Some(yes) } else { no.as_ref() };
                chosen.map_or(Ok(Value::undefined("")), evaluate)
            }
            Expr::Compare(first, others) => {
                let mut left = evaluate(first)?;
                for (comparison, right) in others {
                    let right = evaluate(right)?;
                    if !left.compare(budget, *comparison, &right)? {
                        return Ok(Value::Bool(false));
                    }
                    left = right;
                }
                Ok(Value::Bool(true))
            }
            Expr::Chain(first, steps) => self.apply(evaluate(first)?, steps, scope),
        })
    }

    pub(super) fn apply(&self, mut value: Value<'a>, steps: &'a [Step], scope: &Rc<Scope<'a>>) -> Result<Value<'a>> {
        let (budget, evaluate) = (self.budget, |expr| self.evaluate(expr, scope));
        for step in steps {
            budget.spend(1)?;
            value = match step {
                Step::Not => Value::Bool(!value.is_true()),
                Step::Minus => builtins::arithmetic(&Value::Int(-1), Operator::Multiply, &value)?,
                Step::Plus => builtins::arithmetic(&Value::Int(1), Operator::Multiply, &value)?,
                Step::And(other) if value.is_true() => evaluate(other)?,
                Step::Or(other) if !value.is_true() => evaluate(other)?,
                Step::And(_) | Step::Or(_) => value,
                Step::Binary(operator, other) => builtins::operate(budget, &value, *operator, &evaluate(other)?)?,
                Step::Attribute(name) => builtins::attribute(budget, &value, Str::own(name))?,
                Step::Index(index) => builtins::item(budget, &value, &evaluate(index)?)?,
                Step::Slice(bounds) => {
                    let [start, stop, step] = &**bounds;
                    builtins::slice(budget, &value, [evaluate(start)?, evaluate(stop)?, evaluate(step)?])?
                }
                Step::Call(arguments) => self.call(&value, self.arguments(arguments, scope)?)?,
                Step::Filter(name, arguments) => builtins::filter(name, &value, &self.arguments(arguments, scope)?)?,
                Step::Test(name, arguments) => {
                    Value::Bool(builtins::test(name, &value, &self.arguments(arguments, scope)?)?)
                }
            };
        }
        Ok(value)
    }

    pub(super) fn arguments(&self, arguments: &'a Arguments, scope: &Rc<Scope<'a>>) -> Result<Args<'a>> {
        let mut args = Args::new(self.budget)?;
        for (passing, expr) in arguments {
            match (passing, self.evaluate(expr, scope)?) {
                (Passing::Position, value) => args.positional.push(value)?,
                (Passing::Name(name), value) => args.name(Value::own(name), value)?,
                (Passing::Positions, list) => {
                    list.items(self.budget)?.iter().try_for_each(|item| args.positional.push(item.clone()))?;
                }
                (Passing::Names, Value::Dict(dict)) => {
                    dict.iter().cloned().try_for_each(|(name, value)| args.name(name, value))?;
                }
                (Passing::Names, other) => return Err(other.is_not("a dict")),
            }
        }
        Ok(args)
    }
}
