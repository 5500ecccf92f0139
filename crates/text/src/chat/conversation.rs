//! What a template lays out: messages, and the tools and settings that come with them.

use serde_json::{Map, Value, json};
use tensorite_base::{Error, Result, ensure};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another role that the template knows.
    pub role: String,
    /// What is said. It is always plain text, even if it spells a control token.
    pub content: String,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions that come before the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// A conversation that may have more than roles and contents: tools, calls of them, reasoning, and settings.
///
/// Every string in it is plain text, even if it spells a control token.
#[derive(Clone, Debug)]
pub struct Chat {
    pub(super) messages: Vec<Value>,
    /// What else the template can read.
    pub(super) variables: Map<String, Value>,
    pub(super) opens_turn: bool,
    pub(super) tool_choice: Value,
    pub(super) parallel_tool_calls: Value,
}

impl Chat {
    /// Reads an object with `messages`, in the form that Transformers takes. It may also have `tools`, `documents`,
    /// `add_generation_prompt` (true by default), and more variables in `chat_template_kwargs`.
    ///
    /// OpenAI's `tool_choice` and `parallel_tool_calls` are kept for [`ChatTemplate::prompt`](super::ChatTemplate::prompt).
    pub fn from_json(json: &str) -> Result<Self> {
        let mut object: Map<String, Value> = serde_json::from_str(json)
            .map_err(|error| Error::malformed(format!("the chat is no JSON object: {error}")))?;
        let messages: Option<Vec<Map<_, _>>> = take(&mut object, "messages")?;
        let mut chat = Self {
            messages: Vec::from_iter(messages.into_iter().flatten().map(as_templates_expect)),
            variables: take(&mut object, "chat_template_kwargs")?.unwrap_or_default(),
            opens_turn: take(&mut object, "add_generation_prompt")?.unwrap_or(true),
            tool_choice: object.remove("tool_choice").unwrap_or_default(),
            parallel_tool_calls: object.remove("parallel_tool_calls").unwrap_or_default(),
        };
        ensure!(!chat.messages.is_empty(), "the chat has no messages");
        for key in ["tools", "documents"] {
            let list: Option<Vec<Map<_, _>>> = take(&mut object, key)?;
            chat.variables.extend(list.map(|list| (key.into(), list.into())));
        }
        Ok(chat)
    }

    /// Asks the model to reason before it answers, or not to, by the variables that templates have for that.
    ///
    /// Some models always reason. gpt-oss then does so briefly, unless the chat sets `reasoning_effort`.
    pub fn set_thinking(&mut self, thinks: bool) {
        self.variables.extend(["enable_thinking", "thinking"].map(|name| (name.into(), thinks.into())));
        if !thinks {
            self.variables.entry("reasoning_effort").or_insert("low".into());
        }
    }

    pub(super) fn new(messages: Vec<Value>, variables: Map<String, Value>, opens_turn: bool) -> Self {
        Self { messages, variables, opens_turn, tool_choice: Value::Null, parallel_tool_calls: Value::Null }
    }

    /// Whether it offers any, or has calls of any.
    pub(super) fn involves_tools(&self) -> bool {
        self.has_tools() || self.messages.iter().any(|message| message.get("tool_calls").is_some())
    }

    pub(super) fn has_tools(&self) -> bool {
        self.variables.get("tools").is_some_and(|tools| !tools.is_null())
    }
}

impl From<&[Message]> for Chat {
    fn from(messages: &[Message]) -> Self {
        let messages = messages.iter().map(|turn| json!({"role": turn.role, "content": turn.content})).collect();
        Self::new(messages, Map::new(), true)
    }
}

fn take<T: serde::de::DeserializeOwned>(object: &mut Map<String, Value>, key: &str) -> Result<Option<T>> {
    serde_json::from_value(object.remove(key).unwrap_or_default())
        .map_err(|error| Error::malformed(format!("the chat's {key:?}: {error}")))
}

/// The names that reasoning goes by. Templates read the first two.
pub(super) const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Transformers drops what is null, and gives reasoning both of the names that templates read.
fn as_templates_expect(mut message: Map<String, Value>) -> Value {
    message.retain(|_, value| !value.is_null());
    let Some(reasoning) = REASONING.iter().find_map(|&name| message.get(name)).cloned() else { return message.into() };
    let entry = |name: &str| (name.to_owned(), reasoning.clone());
    Value::from_iter([entry(REASONING[1])].into_iter().chain(message).chain([entry(REASONING[0])]))
}
