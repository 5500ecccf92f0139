//! Finds out what a template does with tools, by laying out small chats. A fine-tuned model's name would not tell.

use super::{Chat, ChatTemplate, layout::Layout};
use crate::Tokenizer;
use crate::reply::{
    formats::{CALLS, Calls, GENERAL},
    pattern::Controls,
    write,
};
use serde_json::{Value, json};

/// What a template does not do is done for it, in the messages.
pub(super) struct Abilities {
    pub(super) format: &'static Calls,
    /// Whether the model was trained on that format, as far as its template shows.
    pub(super) knows_format: bool,
    pub(super) lists_tools: bool,
    pub(super) writes_calls: bool,
    /// Whether it takes a call's arguments only as the text of their JSON.
    pub(super) wants_text: bool,
    pub(super) takes_results: bool,
    pub(super) takes_system: bool,
    /// Whether it also prints one that is not the first message, and in its place. Agents send those.
    pub(super) takes_late_system: bool,
    /// Whether it takes two messages of one role in a row. Many want the user and the assistant to take turns.
    pub(super) takes_repeats: bool,
    pub(super) takes_user_after_result: bool,
}

impl Abilities {
    pub(super) fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let parameters = json!({"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}});
        let function = json!({"name": "probe", "description": "ProbeTool", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        // Empty if the template refuses the chat.
        let shown = |messages: &[&Value], tools: &Value| {
            let text = Chat::from_json(&json!({"messages": messages, "tools": tools}).to_string())
                .and_then(|chat| Layout::new(template, tokenizer, &chat)?.render(chat.clone()));
            text.map_or(String::new(), |rendered| squeezed(&rendered.text))
        };
        let call = |arguments| {
            let function = json!({"name": "probe", "arguments": arguments});
            json!({"id": "probe1234", "type": "function", "function": function})
        };
        let user = json!({"role": "user", "content": "Go"});
        let result = json!({"role": "tool", "tool_call_id": "probe1234", "name": "probe", "content": "ProbeResult"});
        let exchange = |arguments| {
            shown(
                &[&user, &json!({"role": "assistant", "content": "", "tool_calls": [call(arguments)]}), &result],
                &tools,
            )
        };

        let arguments = json!({"key": "value"});
        let written = |format| squeezed(&write::calls(format, &Controls::default(), &[call(arguments.clone())]));
        let printed = [arguments.clone(), arguments.to_string().into()].into_iter().find_map(|arguments| {
            let (wants_text, text) = (arguments.is_string(), exchange(arguments));
            Some((CALLS.iter().find(|format| text.contains(&written(format)))?, wants_text))
        });
        let hinted = CALLS.iter().find(|format| format.hint.is_some_and(|hint| template.source.contains(hint)));
        let own = printed.map(|printed| printed.0).or(hinted);
        let wants_text = printed.is_some_and(|printed| printed.1);
        let arguments = if wants_text { arguments.to_string().into() } else { arguments.clone() };
        let system = json!({"role": "system", "content": "ProbeSystem"});
        let reply = json!({"role": "assistant", "content": "ProbeReply"});
        let late = shown(&[&system, &system, &user, &reply, &user, &system], &Value::Null);
        let calling = json!({"role": "assistant", "content": "", "tool_calls": [call(arguments.clone())]});
        Self {
            format: own.unwrap_or(&GENERAL),
            knows_format: own.is_some(),
            // A template whose format is unknown would ask the model for calls that cannot be read.
            lists_tools: own.is_some() && shown(&[&user], &tools).contains("ProbeTool"),
            writes_calls: printed.is_some(),
            wants_text,
            takes_results: own.is_some() && exchange(arguments).contains("ProbeResult"),
            takes_system: shown(&[&system, &user], &Value::Null).contains("ProbeSystem"),
            takes_late_system: late.split("ProbeReply").map(|part| part.matches("ProbeSystem").count()).eq([2, 1]),
            takes_repeats: !shown(&[&user, &user], &Value::Null).is_empty(),
            takes_user_after_result: !shown(&[&user, &calling, &result, &user], &tools).is_empty(),
        }
    }
}

/// Templates of one format differ in their white space and their quotes.
fn squeezed(text: &str) -> String {
    text.replace(char::is_whitespace, "").replace('\'', "\"")
}
