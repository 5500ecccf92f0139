//! The tools that a chat offers, and which of them a reply may or must call.

use super::pattern::{LONGEST_WORD, is_of_name};
use crate::grammar::{check_length, schema};
use serde_json::{Value, json};
use std::collections::HashSet;
use tensorite_base::{Error, Result, ensure};

const MOST_TOOLS: usize = 512;

#[derive(Default)]
pub(crate) struct Tools {
    /// Those that may be called.
    pub(super) list: Vec<Tool>,
    pub(super) choice: Choice,
    pub(super) are_parallel: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Choice {
    /// The chat has no tools.
    #[default]
    Absent,
    Never,
    Auto,
    Required,
}

impl Choice {
    /// With the names of the tools that it leaves, unless that is all of them.
    fn read(choice: &Value) -> Result<(Self, Option<Vec<&str>>)> {
        // Chat completions nest what responses have at the top.
        let allowed = choice.get("allowed_tools").unwrap_or(choice);
        let listed = allowed["tools"].as_array().map(|all| all.iter().map(|own| name_of(own).unwrap_or("")).collect());
        match (choice.as_str().or(allowed["mode"].as_str()), name_of(choice)) {
            (_, Some(name)) => Ok((Self::Required, Some(vec![name]))),
            (Some("none"), _) => Ok((Self::Never, None)),
            (Some("required"), _) => Ok((Self::Required, listed)),
            (Some("auto"), _) => Ok((Self::Auto, listed)),
            _ if choice.is_null() => Ok((Self::Auto, None)),
            _ => {
                let known = "\"auto\", \"none\", \"required\", or an object that names functions";
                Err(Error::invalid(format!("\"tool_choice\" must be {known}, not {:.80}", choice.to_string())))
            }
        }
    }
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().or(tool["name"].as_str())
}

pub(super) struct Tool {
    pub(super) name: String,
    /// The checked schema of its arguments.
    pub(super) parameters: Value,
    /// Whether a keyword that cannot be enforced is an error.
    pub(super) is_strict: bool,
}

impl Tools {
    /// From the fields of OpenAI's request: `tools`, each with its `function`, `tool_choice` and `parallel_tool_calls`.
    pub(crate) fn new(tools: &[Value], choice: &Value, parallel: &Value) -> Result<Self> {
        ensure!(tools.len() <= MOST_TOOLS, "the chat has {} tools; the limit is {MOST_TOOLS}", tools.len());
        check_length("list of tools", &String::from_iter(tools.iter().map(Value::to_string)))?;
        let mut list = tools.iter().map(|tool| Tool::new(&tool["function"])).collect::<Result<Vec<_>>>()?;
        let mut names = HashSet::new();
        if let Some(twice) = list.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(Error::invalid(format!("two tools have the name {:?}", twice.name)));
        }
        let (kind, wanted) = Choice::read(choice)?;
        if let Some(name) = wanted.iter().flatten().find(|&&name| list.iter().all(|tool| tool.name != name)) {
            return Err(Error::invalid(format!(
                "\"tool_choice\" asks for a tool, \"{name:.80}\", that \"tools\" lacks"
            )));
        }
        list.retain(|tool| wanted.as_ref().is_none_or(|names| names.contains(&tool.name.as_str())));
        ensure!(kind != Choice::Required || !list.is_empty(), "\"tool_choice\" asks for a tool, and there is none");
        let is_named = name_of(choice).is_some();
        ensure!(parallel.is_boolean(), "\"parallel_tool_calls\" must be true or false");
        let choice = if list.is_empty() { Choice::Absent } else { kind };
        Ok(Self { list, choice, are_parallel: *parallel == true && !is_named })
    }

    pub(super) fn may_be_called(&self) -> bool {
        matches!(self.choice, Choice::Auto | Choice::Required)
    }
}

impl Tool {
    fn new(function: &Value) -> Result<Self> {
        let name = function["name"].as_str().unwrap_or_default();
        ensure!(
            (1..=LONGEST_WORD).contains(&name.len()) && name.chars().all(is_of_name),
            "a tool's name must be 1 to {LONGEST_WORD} letters, digits or any of _-./ and not \"{name:.200}\""
        );
        let is_strict = function["strict"] == true;
        let mut parameters =
            schema::checked(&function["parameters"], is_strict).map_err(|error| in_tool(name, error))?;
        let is_object = parameters.is_object() && parameters.get("type").is_none_or(|kind| kind == "object");
        ensure!(is_object, "the \"parameters\" of the tool {name:?} must have the \"type\" \"object\"");
        parameters["type"] = "object".into();
        // JSON Schema allows more names than it lists, and a small model would invent them.
        let lists_all = ["additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref"]
            .iter()
            .all(|keyword| parameters.get(keyword).is_none());
        let is_listed = |name: &Value| name.as_str().is_some_and(|name| parameters["properties"].get(name).is_some());
        let mut required = parameters["required"].as_array().into_iter().flatten();
        if lists_all && parameters["properties"].is_object() && required.all(is_listed) {
            parameters["additionalProperties"] = json!(false);
        }
        Ok(Self { name: name.into(), parameters, is_strict })
    }
}

pub(super) fn in_tool(name: &str, error: Error) -> Error {
    error.context(format!("the tool {name:?}"))
}
