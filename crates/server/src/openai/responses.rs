//! `/v1/responses`. Nothing is stored, so each request brings the whole conversation.

use super::tools::{INPUT, Tools, called};
use crate::answer::{Answer, Block, Change, Kind, new_id};
use crate::error::{Refusal, Result};
use crate::fields::{Content, Fields};
use crate::generation::{Format, Generation, respond, typed};
use crate::settings::{Thinking, hold_to_format};
use crate::state::{App, now};
use crate::{body::Body, history::History};
use axum::response::{Response, sse};
use serde_json::{Value, json};
use std::{iter::once, sync::Arc};

const UNSUPPORTED: &[(&str, &str)] = &[
    ("previous_response_id", "null"),
    ("conversation", "null"),
    ("prompt", "null"),
    ("moderation", "null"),
    ("background", "false"),
    ("top_logprobs", "0"),
];

pub(crate) async fn create(body: Body) -> Result<Response> {
    respond(body, start).await
}

fn start(app: &Arc<App>, mut fields: Fields) -> Result<(Generation, Output)> {
    let (generator, response) = (app.generator()?, describe(app, &fields));
    fields.refuse(UNSUPPORTED)?;
    if fields.take::<Vec<String>>("include")?.iter().flatten().any(|name| name.ends_with("logprobs")) {
        return Err(fields.error("include", "asks for log-probabilities, which only /v1/chat/completions gives"));
    }
    let (mut request, mut text) =
        (generator.request(&mut fields, &["max_output_tokens"], "stop")?, fields.object("text")?);
    text.refuse(&[("verbosity", r#""medium""#)])?;
    hold_to_format(&mut request, &mut text, "format")?;

    let mut history = History::default();
    fields.take("instructions")?.into_iter().for_each(|text| history.say("system", text));
    match fields.content("input")? {
        Content::Text(text) => history.say("user", text),
        Content::Parts(items) if items.is_empty() => return Err(fields.error("input", "is required")),
        Content::Parts(items) => items.into_iter().try_for_each(|item| read_item(item, &mut history))?,
    }
    let mut chat = history.into_chat();
    for name in ["tool_choice", "parallel_tool_calls"] {
        chat[name] = fields.take(name)?.unwrap_or_default();
    }
    let (tools, functions) = Tools::read(&mut fields)?;
    chat["tools"] = (!functions.is_empty()).then_some(functions).into();
    let mut reasoning = fields.object("reasoning")?;
    reasoning.refuse(&[("mode", r#""standard""#)])?;
    let thinking = Thinking::of_effort(&mut reasoning, "effort")?;
    request.prompt = generator.chat(chat, thinking, &mut fields)?;
    Ok((Generation::start(app, once(request), 1)?, Output { response, tools, sequence: 0 }))
}

fn read_item(mut item: Fields, history: &mut History) -> Result<()> {
    match item.take::<String>("type")?.as_deref() {
        None | Some("message") => match item.need::<String>("role")?.as_str() {
            role @ ("system" | "developer" | "user" | "assistant") => history.say(role, item.text("content")?),
            other => return Err(item.unknown("role", other, "system, developer, user and assistant")),
        },
        Some("reasoning") => {
            let (content, summary) = (item.text("content")?, item.text("summary")?);
            history.reason(if content.is_empty() { summary } else { content });
        }
        Some("function_call") => history.call(item.need("call_id")?, called(&mut item)?, item.need("arguments")?),
        Some("custom_tool_call") => {
            history.call(item.need("call_id")?, called(&mut item)?, json!({INPUT: item.need::<String>("input")?}));
        }
        Some("function_call_output" | "custom_tool_call_output") => {
            history.result(item.need("call_id")?, item.text("output")?);
        }
        Some(other) => return Err(item.unknown("type", other, "messages, reasoning, and calls with their outputs")),
    }
    Ok(())
}

/// A response that has not begun. It repeats the request's settings.
fn describe(app: &App, fields: &Fields) -> Value {
    let mut response = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "reasoning": null,
        "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "top_p": null,
    });
    for (name, value) in response.as_object_mut().into_iter().flatten().filter(|own| !fields.peek(own.0).is_null()) {
        value.clone_from(fields.peek(name));
    }
    let own = json!({
        "id": format!("resp_{}", new_id()), "object": "response", "created_at": now(), "model": app.options.name,
        "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
        "previous_response_id": null, "store": false, "truncation": "disabled",
    });
    merged(own, response)
}

fn merged(mut first: Value, second: Value) -> Value {
    if let (Some(first), Value::Object(second)) = (first.as_object_mut(), second) {
        first.extend(second);
    }
    first
}

struct Output {
    response: Value,
    tools: Tools,
    /// The number of the next event.
    sequence: usize,
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Text => "msg",
        Kind::Reasoning => "rs",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}", block.id)
}

fn part(block: &Block) -> Option<Value> {
    match block.kind {
        Kind::Text => Some(json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": []})),
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": block.text})),
        Kind::Call { .. } => None,
    }
}

fn status(is_cut: bool) -> &'static str {
    if is_cut { "incomplete" } else { "completed" }
}

impl Output {
    fn item(&self, block: &Block, status: &str) -> Value {
        let content = Vec::from_iter(part(block).filter(|_| status != "in_progress"));
        let own = match &block.kind {
            Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Kind::Call { name, .. } => {
                merged(self.tools.call(name, &block.text), json!({"call_id": format!("call_{}", block.id)}))
            }
        };
        merged(json!({"id": item_id(block), "status": status}), own)
    }

    fn send(&mut self, kind: &str, fields: Value, out: &mut Vec<sse::Event>) {
        out.push(typed(&merged(json!({"type": format!("response.{kind}"), "sequence_number": self.sequence}), fields)));
        self.sequence += 1;
    }

    fn change_block(&mut self, answer: &Answer, block: &Block, change: Change<'_>, out: &mut Vec<sse::Event>) {
        let index = answer.blocks.len() - 1;
        let place = json!({"item_id": item_id(block), "output_index": index});
        let within = merged(place.clone(), json!({"content_index": 0}));
        let item = |status| json!({"output_index": index, "item": self.item(block, status)});
        let (name, at, field) = match &block.kind {
            Kind::Text => ("output_text", merged(within.clone(), json!({"logprobs": []})), "text"),
            Kind::Reasoning => ("reasoning_text", within.clone(), "text"),
            Kind::Call { name, .. } if self.tools.is_custom(name) => ("custom_tool_call_input", place, INPUT),
            Kind::Call { name, .. } => {
                ("function_call_arguments", merged(place, json!({"name": self.tools.own_name(name)})), "arguments")
            }
        };
        let with_part = || part(block).map(|part| merged(within, json!({"part": part})));
        let (delta, done) = (format!("{name}.delta"), format!("{name}.done"));
        match change {
            Change::Opened(_) => {
                self.send("output_item.added", item("in_progress"), out);
                with_part().into_iter().for_each(|fields| self.send("content_part.added", fields, out));
            }
            // The model writes a custom tool's input inside JSON, so it is sent once that is whole.
            Change::Grew(..) if field == INPUT => {}
            Change::Grew(_, text) => self.send(&delta, merged(at, json!({"delta": text})), out),
            _ => {
                let item = item(status(answer.is_cut()));
                let text = item["item"][field].as_str().unwrap_or(&block.text);
                if field == INPUT {
                    self.send(&delta, merged(at.clone(), json!({"delta": text})), out);
                }
                self.send(&done, merged(at, json!({field: text})), out);
                with_part().into_iter().for_each(|fields| self.send("content_part.done", fields, out));
                self.send("output_item.done", item, out);
            }
        }
    }

    fn begin(&mut self, out: &mut Vec<sse::Event>) {
        for kind in ["created", "in_progress"] {
            self.send(kind, json!({"response": self.response}), out);
        }
    }
}

impl Format for Output {
    fn whole(&self, answers: &[Answer]) -> Value {
        let (answer @ Answer { blocks, usage, .. }, count) = (&answers[0], answers[0].blocks.len());
        let items =
            blocks.iter().zip(1..).map(|(block, nth)| self.item(block, status(answer.is_cut() && nth == count)));
        let outcome = json!({
            "status": status(answer.is_cut()),
            "incomplete_details": answer.is_cut().then(|| json!({"reason": "max_output_tokens"})),
            "output": Value::from_iter(items),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.reply_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.reply_tokens,
            },
        });
        merged(self.response.clone(), outcome)
    }

    fn change(&mut self, _: usize, answer: &Answer, change: Change<'_>, out: &mut Vec<sse::Event>) {
        match change {
            Change::Begun => self.begin(out),
            Change::Opened(block) | Change::Grew(block, _) | Change::Closed(block) => {
                self.change_block(answer, block, change, out);
            }
            Change::Token | Change::Finished => {}
        }
    }

    fn end(&mut self, answers: &[Answer], error: Option<Refusal>, out: &mut Vec<sse::Event>) {
        if self.sequence == 0 {
            self.begin(out);
        }
        let (mut response, mut kind) = (self.whole(answers), status(answers[0].is_cut()));
        if let Some(error) = error {
            kind = "failed";
            response =
                merged(response, json!({"status": kind, "error": {"code": "server_error", "message": error.message}}));
        }
        self.send(kind, json!({"response": response}), out);
    }
}
