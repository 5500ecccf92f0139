//! The tools of `/v1/responses`. To a model they are all functions: those in a namespace have a longer name, and a custom
//! one, which takes a text, has one parameter.

use crate::{error::Result, fields::Fields};
use serde_json::{Value, json};
use std::collections::HashMap;

/// A custom tool's parameter.
pub(super) const INPUT: &str = "input";

/// Each by the name that the model knows.
#[derive(Default)]
pub(super) struct Tools(HashMap<String, Tool>);

struct Tool {
    namespace: Option<String>,
    name: String,
    is_custom: bool,
}

fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |namespace| format!("{namespace}__{name}"))
}

/// The function that an earlier call has named.
pub(super) fn called(item: &mut Fields) -> Result<String> {
    Ok(full_name(item.take::<String>("namespace")?.as_deref(), &item.need::<String>("name")?))
}

impl Tools {
    /// With the functions that stand for them.
    pub(super) fn read(fields: &mut Fields) -> Result<(Self, Vec<Value>)> {
        let (mut tools, mut functions) = (Self::default(), Vec::new());
        for mut tool in fields.list("tools")? {
            if tool.peek("type") != "namespace" {
                functions.push(tools.add(tool, None, None)?);
                continue;
            }
            let (namespace, mut about) = (tool.need::<String>("name")?, tool.take("description")?);
            for member in tool.list("tools")? {
                // A namespace's description may be long, so only its first tool has it.
                functions.push(tools.add(member, Some(&namespace), about.take())?);
            }
        }
        Ok((tools, functions))
    }

    fn add(&mut self, mut tool: Fields, namespace: Option<&str>, about: Option<String>) -> Result<Value> {
        let is_custom = match tool.take::<String>("type")?.as_deref() {
            None | Some("function") => false,
            Some("custom") => true,
            Some(other) => {
                return Err(tool.unknown("type", other, "functions and custom tools, which the client runs"));
            }
        };
        // Some clients keep the form of chat completions.
        let mut tool = if tool.peek("function").is_object() { tool.object("function")? } else { tool };
        let (name, own) = (tool.need::<String>("name")?, tool.take::<String>("description")?);
        let description = Vec::from_iter(about.into_iter().chain(own)).join("\n\n");
        let full = full_name(namespace, &name);
        let mut function = json!({"name": full, "description": description});
        function["parameters"] =
            if is_custom { input(&mut tool)? } else { tool.take("parameters")?.unwrap_or_default() };
        if is_custom || tool.flag("strict")? {
            function["strict"] = true.into();
        }
        self.0.insert(full, Tool { namespace: namespace.map(String::from), name, is_custom });
        Ok(function)
    }

    pub(super) fn is_custom(&self, function: &str) -> bool {
        self.0.get(function).is_some_and(|tool| tool.is_custom)
    }

    pub(super) fn own_name<'a>(&'a self, function: &'a str) -> &'a str {
        self.0.get(function).map_or(function, |tool| &tool.name)
    }

    /// The item for a call of a function.
    pub(super) fn call(&self, function: &str, arguments: &str) -> Value {
        let mut item = if self.is_custom(function) {
            // A call that has just begun, or was cut off, is no JSON.
            let arguments: Value = serde_json::from_str(arguments).unwrap_or_default();
            json!({"type": "custom_tool_call", INPUT: arguments[INPUT].as_str().unwrap_or_default()})
        } else {
            json!({"type": "function_call", "arguments": arguments})
        };
        item["name"] = self.own_name(function).into();
        if let Some(namespace) = self.0.get(function).and_then(|tool| tool.namespace.as_deref()) {
            item["namespace"] = namespace.into();
        }
        item
    }
}

/// The parameters of a custom tool.
fn input(tool: &mut Fields) -> Result<Value> {
    let (mut format, mut text) = (tool.object("format")?, json!({"type": "string"}));
    if format.peek("type") == "grammar" {
        let syntax = format.need::<String>("syntax")?;
        if syntax != "regex" {
            return Err(format.unknown("syntax", &syntax, "regex"));
        }
        text["pattern"] = format!("^(?:{})$", format.need::<String>("definition")?).into();
    }
    Ok(json!({"type": "object", "properties": {INPUT: text}, "required": [INPUT]}))
}
