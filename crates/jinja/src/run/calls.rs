//! Calls macros, and whatever else can be called.

use super::Interpreter;
use crate::builtins::{self, Args};
use crate::value::{Dict, Kind, Role, Scope, Str, Text, Value};
use crate::{Result, syntax::Macro};
use std::rc::Rc;

impl<'a> Interpreter<'a> {
    pub(super) fn call(&self, callee: &Value<'a>, args: Args<'a>) -> Result<Value<'a>> {
        let captured = |run: &dyn Fn(&mut Text<'a>) -> Result<()>| Text::build(self.budget, run).map(Value::Str);
        match callee {
            Value::Macro(definition, scope) => {
                let inner = self.bind(definition, scope, &args)?;
                captured(&|out| self.run(&definition.body, &inner, out).map(drop))
            }
            Value::Cursor(cursor) => match &cursor.role {
                Role::Loop(depth, Some((each, scope))) => {
                    let [items] = args.bind(["iterable"])?;
                    captured(&|out| self.repeat(each, &items, depth + 1, scope, out).map(drop))
                }
                Role::Joiner => Ok(if cursor.round.replace(1) == 0 { Value::own("") } else { cursor.items[0].clone() }),
                _ => fail!("only a loop that is marked `recursive` can be called"),
            },
            Value::Function("namespace") => {
                let namespace = self.keep(&Scope::new(self.budget, None)?);
                for (name, value) in builtins::dict(&args)?.iter() {
                    builtins::set_attribute(&namespace, name.str()?.clone(), value.clone())?;
                }
                Ok(Value::Namespace(namespace))
            }
            Value::Function(name) => builtins::function(name, &args),
            Value::Method(method) => builtins::method(&method.owner, method.name, &args),
            _ => Err(callee.is_not("something to call")),
        }
    }

    /// The scope of a macro's body, with its parameters set.
    fn bind(&self, definition: &'a Macro, outer: &Rc<Scope<'a>>, args: &Args<'a>) -> Result<Rc<Scope<'a>>> {
        let Macro { name, parameters, reads: [reads_varargs, reads_kwargs, reads_caller], .. } = definition;
        let (scope, mut unused) = (self.inside(outer)?, Dict::new(self.budget)?);
        let (leading, extra) = args.positional.split_at(parameters.len().min(args.positional.len()));
        for (at, (parameter, _)) in parameters.iter().enumerate() {
            scope.set(Str::own(parameter), leading.get(at).cloned().unwrap_or(Value::undefined(parameter)))?;
        }
        if *reads_caller {
            scope.set(Str::own("caller"), Value::undefined("caller"))?;
        }
        let open = &parameters[leading.len()..];
        for (key, value) in args.named.iter() {
            let text = key.str()?;
            self.budget.spend(open.len())?;
            if open.iter().any(|(parameter, _)| **parameter == **text) || *reads_caller && &**text == "caller" {
                scope.set(text.clone(), value.clone())?;
            } else if *reads_kwargs {
                unused.insert(key.clone(), value.clone())?;
            } else {
                fail!("the macro `{name}` takes no argument `{}`", &**text);
            }
        }
        for (parameter, default) in open {
            if let (Some(default), None) = (default, args.named.get(&Value::own(parameter))?) {
                scope.set(Str::own(parameter), self.evaluate(default, &scope)?)?;
            }
        }
        if *reads_varargs {
            scope.set(Str::own("varargs"), Value::seq(self.budget, Kind::Tuple, extra.iter().cloned())?)?;
        } else if !extra.is_empty() {
            fail!("the macro `{name}` takes at most {} arguments", parameters.len());
        }
        if *reads_kwargs {
            scope.set(Str::own("kwargs"), Value::Dict(unused.into()))?;
        }
        Ok(scope)
    }
}
