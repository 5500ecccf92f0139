//! Brings a chat from the form of OpenAI's requests to one that a given template can lay out.

use super::{Chat, abilities::Abilities, conversation::REASONING};
use crate::reply::{
    Expected,
    pattern::{is_stand_in, without_stand_ins},
    write,
};
use serde_json::{Value, json};
use std::{collections::HashMap, mem};
use tensorite_base::{Error, Result, ensure};

/// Takes a chat's tools, each with its `function`, and with the fields that templates expect of that.
pub(super) fn take_tools(chat: &mut Chat) -> Result<Vec<Value>> {
    let Some(Value::Array(tools)) = chat.variables.shift_remove("tools") else { return Ok(Vec::new()) };
    let complete = |mut tool: Value| {
        let kind = tool.as_object_mut().and_then(|fields| fields.shift_remove("type")).unwrap_or("function".into());
        ensure!(kind == "function", "a tool has the \"type\" {:.80}; only \"function\" is supported", kind.to_string());
        let mut function = tool.get_mut("function").map(Value::take).unwrap_or(tool);
        ensure!(function.is_object(), "a tool's \"function\" must be an object");
        for (field, usual) in [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))]
        {
            if function[field].is_null() {
                function[field] = usual;
            }
        }
        Ok(json!({"type": "function", "function": function}))
    };
    tools.into_iter().map(complete).collect()
}

pub(super) struct Adapter<'a> {
    pub(super) abilities: &'a Abilities,
    pub(super) expected: &'a Expected,
    pub(super) knows_developer: bool,
}

impl Adapter<'_> {
    pub(super) fn adapt(&self, chat: &mut Chat, tools: Vec<Value>) -> Result<()> {
        // For each call's id, its tool, and the id that the template gets.
        let mut calls = HashMap::new();
        // Whether the last message holds something that was given the user's role.
        let mut follows_recast = false;
        for (index, mut message) in mem::take(&mut chat.messages).into_iter().enumerate() {
            let within = |error: Error| error.context(format!("message {index}"));
            let mut content = text(&message["content"]).map_err(within)?;
            self.adapt_calls(&mut message, &mut content, &mut calls).map_err(within)?;
            if let Some((name, id)) = message["tool_call_id"].as_str().and_then(|id| calls.get(id)).cloned() {
                (message["name"], message["tool_call_id"]) = (name, id);
            }
            let is_recast = self.adapt_role(&mut message, &mut content, &chat.messages);
            let joins = |last: &mut Value| match (last["role"].as_str(), message["role"].as_str()) {
                (Some("user"), Some("user")) => is_recast || follows_recast || !self.abilities.takes_repeats,
                (Some("assistant"), Some("assistant")) => !self.abilities.takes_repeats && last["tool_calls"].is_null(),
                (Some("system" | "developer"), Some("system" | "developer")) => !self.abilities.takes_late_system,
                (Some("tool"), Some("user")) => !self.abilities.takes_user_after_result,
                _ => false,
            };
            if let Some(earlier) = chat.messages.pop_if(joins) {
                content = paragraphs(&text(&earlier["content"])?, &content);
                message = if earlier["role"] == message["role"] { message } else { earlier };
            }
            (message["content"], follows_recast) = (content.into(), is_recast);
            chat.messages.push(message);
        }

        if self.abilities.lists_tools && !tools.is_empty() {
            chat.variables.insert("tools".into(), tools.into());
        } else if !tools.is_empty() {
            if !has_role(chat, 0, "system") {
                chat.messages.insert(0, json!({"role": "system", "content": ""}));
            }
            chat.messages[0]["content"] = paragraphs(&text(&chat.messages[0]["content"])?, &self.offer(&tools)).into();
        }
        if !self.abilities.takes_system && has_role(chat, 0, "system") && has_role(chat, 1, "user") {
            let system = text(&chat.messages.remove(0)["content"])?;
            chat.messages[0]["content"] = paragraphs(&system, &text(&chat.messages[0]["content"])?).into();
        }
        Ok(())
    }

    /// Gives the user whatever the template has no place for after the `earlier` messages, and says whether it did.
    fn adapt_role(&self, message: &mut Value, content: &mut String, earlier: &[Value]) -> bool {
        let instructs = |message: &Value| message["role"] == "system" || message["role"] == "developer";
        if message["role"] == "tool" && !self.abilities.takes_results {
            *content = result(content);
        } else if !instructs(message) {
            return false;
        } else if self.abilities.takes_late_system || earlier.iter().all(instructs) {
            if !self.knows_developer {
                message["role"] = "system".into();
            }
            return false;
        }
        // Later instructions stay where they are: to move them to the start would have the whole chat read again.
        *message = json!({"role": "user"});
        true
    }

    fn adapt_calls(
        &self,
        message: &mut Value,
        content: &mut String,
        known: &mut HashMap<String, (Value, Value)>,
    ) -> Result<()> {
        let mut calls = match message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls")) {
            None => return Ok(()),
            Some(Value::Array(calls)) if calls.is_empty() => return Ok(()),
            Some(Value::Array(calls)) => calls,
            Some(_) => return Err(Error::invalid("\"tool_calls\" must be a list")),
        };
        for call in &mut calls {
            let name = call["function"]["name"].clone();
            ensure!(name.is_string(), "each of \"tool_calls\" must have a \"function\" with a \"name\"");
            let arguments = match call["function"]["arguments"].take() {
                Value::Null => json!({}),
                // A call that a limit cut off comes back in every later request, so it must not end the chat.
                Value::String(text) => serde_json::from_str(&text).unwrap_or(json!({})),
                arguments => arguments,
            };
            ensure!(
                arguments.is_object(),
                "the \"arguments\" of a call of {:.200} are no JSON object",
                name.to_string()
            );
            call["function"]["arguments"] =
                if self.abilities.wants_text { arguments.to_string().into() } else { arguments };
            call["type"] = "function".into();
            let id = call["id"].as_str().unwrap_or_default().to_owned();
            if self.abilities.format.has_short_ids && !(id.len() == 9 && id.bytes().all(|c| c.is_ascii_alphanumeric()))
            {
                call["id"] = format!("call{:05}", known.len() % 100_000).into();
            }
            known.insert(id, (name, call["id"].clone()));
        }
        if !self.abilities.writes_calls {
            calls.iter_mut().for_each(remove_stand_ins);
            *content = paragraphs(content, &self.write(&calls));
            return Ok(());
        }
        // Harmony has one place for the reasoning and the text before a call.
        if self.expected.thought.is_some_and(|thought| thought.has_headers()) && message[REASONING[1]].is_string() {
            message[REASONING[1]] = paragraphs(&text(&message[REASONING[1]])?, &mem::take(content)).into();
        }
        message["tool_calls"] = calls.into();
        Ok(())
    }

    fn write(&self, calls: &[Value]) -> String {
        write::calls(self.expected.calls, &self.expected.controls, calls)
    }

    /// Tells the model of the tools, for a template that does not.
    fn offer(&self, tools: &[Value]) -> String {
        let list = Vec::from_iter(tools.iter().map(|tool| tool["function"].to_string())).join("\n");
        let function = json!({"name": "tool_name", "arguments": {"parameter": "value"}});
        let example = self.write(&[json!({"id": "call00000", "function": function})]);
        format!(
            "You can call tools. Each line here describes one, with the JSON schema of its arguments:\n{list}\n\n\
             To call a tool, end your reply in this form, and wait for the result:\n{example}\n\
             If no tool helps, answer without one."
        )
    }
}

/// Written calls bring stand-ins for their control tokens into the messages, so nothing else may hold one.
pub(super) fn remove_stand_ins(value: &mut Value) {
    let text = value.to_string();
    if text.contains(is_stand_in) {
        *value = serde_json::from_str(&without_stand_ins(&text)).unwrap_or_default();
    }
}

fn result(content: &str) -> String {
    format!("<tool_response>\n{content}\n</tool_response>")
}

fn has_role(chat: &Chat, index: usize, role: &str) -> bool {
    chat.messages.get(index).is_some_and(|message| message["role"] == role)
}

fn paragraphs(first: &str, second: &str) -> String {
    if first.is_empty() || second.is_empty() { [first, second].concat() } else { format!("{first}\n\n{second}") }
}

fn text(content: &Value) -> Result<String> {
    content_text("content", content)
}

/// A message's content, which may be absent or a list of parts. An error calls it `name`.
pub fn content_text(name: &str, content: &Value) -> Result<String> {
    let of_part = |(index, part): (usize, &Value)| {
        let text = part["text"].as_str().or(part["refusal"].as_str()).map(String::from);
        text.ok_or_else(|| {
            let kind = part["type"].to_string();
            Error::unsupported(format!(
                "\"{name}[{index}].type\" is {kind:.80} with no \"text\"; only text is supported"
            ))
        })
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => Ok(parts.iter().enumerate().map(of_part).collect::<Result<Vec<_>>>()?.join("\n")),
        _ => Err(Error::invalid(format!("\"{name}\" must be a string or a list of parts"))),
    }
}
