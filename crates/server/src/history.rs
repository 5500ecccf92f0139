//! Gathers the items or blocks of a conversation into the messages of chat completions, which templates read.

use serde_json::{Value, json};

#[derive(Default)]
pub(crate) struct History(Vec<Value>);

impl History {
    /// The last message if it has this role, since many templates want roles to take turns, or else a new one.
    fn turn(&mut self, role: &str) -> &mut Value {
        if self.0.last().is_none_or(|last| last["role"] != role) {
            self.0.push(json!({"role": role, "content": ""}));
        }
        self.0.last_mut().expect("there is one now")
    }

    pub(crate) fn say(&mut self, role: &str, text: String) {
        // Templates have one place for the instructions that open a chat.
        let opens = role == "developer" && self.0.iter().all(|message| message["role"] == "system");
        append(&mut self.turn(if opens { "system" } else { role })["content"], text);
    }

    pub(crate) fn reason(&mut self, text: String) {
        if !text.is_empty() {
            append(&mut self.turn("assistant")["reasoning_content"], text);
        }
    }

    pub(crate) fn call(&mut self, id: String, name: String, arguments: Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.turn("assistant")["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub(crate) fn result(&mut self, id: String, text: String) {
        self.0.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }

    /// Takes the last message, if that is the assistant's.
    pub(crate) fn take_unfinished(&mut self) -> Option<Value> {
        self.0.pop_if(|last| last["role"] == "assistant")
    }

    pub(crate) fn into_chat(self) -> Value {
        Value::from_iter([("messages", self.0)])
    }
}

fn append(field: &mut Value, text: String) {
    match field {
        Value::String(_) if text.is_empty() => {}
        Value::String(earlier) if !earlier.is_empty() => earlier.extend(["\n\n", &text]),
        _ => *field = text.into(),
    }
}
