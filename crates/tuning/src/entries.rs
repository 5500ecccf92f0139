//! One JSON object of training data, in any of the forms that data sets have: OpenAI's messages, ShareGPT's
//! conversations, Alpaca's instructions, prompts with completions, and texts.

use serde_json::{Value, json};
use std::collections::VecDeque;
use tensorite::{Error, Result, ensure};
use tensorite_text::Chat;

/// Each role, with the other names that data sets have for it.
const ROLES: [(&str, &[&str]); 5] = [
    ("system", &[]),
    ("developer", &[]),
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "model", CALLER]),
    ("tool", &["function", "observation", "function_response"]),
];

/// In ShareGPT, the speaker of a message that is the JSON of calls.
const CALLER: &str = "function_call";

pub(crate) enum Entry {
    Text(String),
    /// For a model with no template. Only the completion counts.
    Completion {
        prompt: String,
        completion: String,
    },
    /// With whether each of the assistant's messages counts.
    Chat {
        chat: Box<Chat>,
        counts: Vec<bool>,
    },
}

impl Entry {
    pub(crate) fn read(entry: Value, has_template: bool) -> Result<Self> {
        let field = |names: &[&str]| names.iter().map(|&name| &entry[name]).find(|own| !own.is_null());
        if let Some(Value::Array(messages)) = field(&["messages", "conversations", "conversation"]) {
            return chat(&entry, messages, 0);
        }
        let say = |role: &str, content: &str| json!({"role": role, "content": content});
        match (field(&["instruction", "prompt"]), field(&["completion", "output", "response"]), entry["text"].as_str())
        {
            (Some(Value::Array(prompt)), Some(Value::Array(completion)), _) => {
                chat(&entry, &[&prompt[..], completion].concat(), prompt.len())
            }
            (Some(Value::String(asked)), Some(Value::String(answer)), text) if has_template || text.is_none() => {
                let input = field(&["input", "context"]).map_or(Some(""), Value::as_str);
                let input = input.ok_or_else(|| Error::malformed(r#"its "input" is no string"#))?;
                let prompt = Vec::from_iter([asked, input].into_iter().filter(|part| !part.is_empty())).join("\n\n");
                let history: Option<Vec<[String; 2]>> = serde_json::from_value(entry["history"].clone())
                    .map_err(|_| Error::malformed(r#"its "history" is no list of pairs of texts"#))?;
                let mut exchanges = history.unwrap_or_default();
                if !has_template && exchanges.is_empty() && is_empty(&entry["system"]) {
                    // An instruction is a whole paragraph, and a prompt ends where its writer chose.
                    let gap = if entry["instruction"].is_null() { "" } else { "\n\n" };
                    return Ok(Self::Completion { prompt: prompt + gap, completion: answer.clone() });
                }
                exchanges.push([prompt, answer.clone()]);
                let messages =
                    exchanges.iter().flat_map(|[asked, answer]| [say("user", asked), say("assistant", answer)]);
                chat(&entry, &Vec::from_iter(messages), 0)
            }
            (.., Some(text)) => Ok(Self::Text(text.into())),
            _ => Err(Error::malformed(
                r#"it should have "messages", "conversations", "instruction" and "output", "prompt" and "completion", or "text""#,
            )),
        }
    }
}

/// Data sets with typed columns fill in what an entry lacks.
fn is_empty(value: &Value) -> bool {
    value.is_null() || *value == "" || *value == json!([])
}

/// They also keep what has no fixed type as JSON in a string.
fn parsed(value: &Value, what: &str) -> Result<Value> {
    match value {
        _ if is_empty(value) => Ok(Value::Null),
        Value::String(text) => {
            serde_json::from_str(text).map_err(|error| Error::malformed(format!("{what} not JSON: {error}")))
        }
        _ => Ok(value.clone()),
    }
}

/// The replies among the first `given` messages do not count.
fn chat(entry: &Value, messages: &[Value], given: usize) -> Result<Entry> {
    let (mut all, mut counts, mut calls) = (Vec::new(), Vec::new(), Calls::default());
    for (index, own) in messages.iter().enumerate() {
        let read = message(own, &mut calls).and_then(|message| Ok((message, is_weighed(own)?)));
        let (message, is_weighed) = read.map_err(|error| error.context(format_args!("message {}", index + 1)))?;
        counts.extend((message["role"] == "assistant").then_some(is_weighed && index >= given));
        all.push(message);
    }
    ensure!(!counts.is_empty(), r#"no message has the role "assistant", so there is no reply to learn"#);
    ensure!(counts.contains(&true), "none of its replies counts, so there is nothing to learn");
    if entry["system"].as_str().is_some_and(|system| !system.is_empty()) && all[0]["role"] != "system" {
        all.insert(0, json!({"role": "system", "content": entry["system"]}));
    }
    let tools = if is_empty(&entry["tools"]) { &entry["functions"] } else { &entry["tools"] };
    let tools = Some(parsed(tools, r#"its "tools" are"#)?).filter(|tools| !is_empty(tools));
    let mut chat = json!({"messages": all, "tools": tools});
    for key in ["documents", "chat_template_kwargs"] {
        chat[key] = entry[key].clone();
    }
    Ok(Entry::Chat { chat: Chat::from_json(&chat.to_string())?.into(), counts })
}

fn is_weighed(message: &Value) -> Result<bool> {
    let weight = &message["weight"];
    ensure!(weight.is_null() || *weight == 0.0 || *weight == 1.0, r#"its "weight" is neither 0 nor 1"#);
    Ok(*weight != 0.0)
}

/// The message in OpenAI's form, with its content as one string. Its other keys, such as the reasoning, are for the
/// template.
fn message(given: &Value, calls: &mut Calls) -> Result<Value> {
    let (speaker, content) =
        if given["role"].is_null() && given["from"].is_string() { ("from", "value") } else { ("role", "content") };
    let name = given[speaker].as_str().ok_or_else(|| Error::malformed(r#"its "role" is missing, or no string"#))?;
    // Templates take any role, so a misspelt reply would silently not be learnt.
    let Some(&(role, _)) = ROLES.iter().find(|(role, others)| *role == name || others.contains(&name)) else {
        let roles = ROLES.map(|(role, _)| role).join(", ");
        return Err(Error::malformed(format!("its role is {name:?}; the roles are {roles}")));
    };
    let (made, said) = match name {
        CALLER => (&given[content], &Value::Null),
        _ if is_empty(&given["tool_calls"]) => (&given["function_call"], &given[content]),
        _ => (&given["tool_calls"], &given[content]),
    };
    let made = calls.make(parsed(made, "its calls are")?)?;
    ensure!(made.is_empty() || role == "assistant", "it calls tools, which only the assistant does");
    let text = match said {
        Value::String(text) => text.clone(),
        Value::Array(parts) => {
            let text = parts.iter().map(|part| part["text"].as_str()).collect::<Option<String>>();
            text.ok_or_else(|| Error::unsupported(format!(r#"a part of its "{content}" is not text"#)))?
        }
        Value::Null if !made.is_empty() => String::new(),
        Value::Object(_) if role == "tool" => said.to_string(),
        _ => return Err(Error::malformed(format!(r#"its "{content}" is missing, or no string"#))),
    };
    let mut message = given.clone();
    (message["role"], message["content"], message["function_call"]) = (role.into(), text.into(), Value::Null);
    message["tool_calls"] = (!made.is_empty()).then_some(made).into();
    if role == "tool" && is_empty(&message["tool_call_id"]) {
        message["tool_call_id"] = calls.unanswered.pop_front().unwrap_or_default();
    }
    Ok(message)
}

/// Many data sets have no ids, by which templates find the tool of a result. Results then answer calls in their order.
#[derive(Default)]
struct Calls {
    count: usize,
    unanswered: VecDeque<Value>,
}

impl Calls {
    /// One call or a list of them, with or without OpenAI's wrapping.
    fn make(&mut self, given: Value) -> Result<Vec<Value>> {
        let given = match given {
            Value::Null => return Ok(Vec::new()),
            Value::Array(all) => all,
            one => vec![one],
        };
        self.unanswered.clear();
        let complete = |call: &Value| {
            let function = call.get("function").unwrap_or(call);
            ensure!(function["name"].is_string(), r#"a call of a tool has no "name""#);
            let arguments =
                parsed(function.get("arguments").unwrap_or(&function["parameters"]), "a call's arguments are")?;
            self.count += 1;
            let id = if is_empty(&call["id"]) { format!("call{:05}", self.count).into() } else { call["id"].clone() };
            self.unanswered.push_back(id.clone());
            Ok(json!({"id": id, "function": {"name": function["name"], "arguments": arguments}}))
        };
        given.iter().map(complete).collect()
    }
}
