//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use crate::answer::{Answer, Block, Change, Kind, new_id};
use crate::error::{Refusal, Result};
use crate::fields::{Content, Fields};
use crate::generation::{Format, Generation, respond, typed};
use crate::settings::{Generator, Thinking, hold_to_format};
use crate::{body::Body, history::History};
use axum::Json;
use axum::response::{Response, sse};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::iter::once;
use tensorite_engine::{FinishReason, Prompt, Request};

const UNSUPPORTED: &[(&str, &str)] =
    &[("mcp_servers", "[]"), ("container", "null"), ("compaction", "null"), ("thread", "null")];

/// Claude Code starts its system prompt with such a line. It differs in each request, so no prefix would be used again.
const BILLING: &str = "x-anthropic-billing-header:";

/// What our signatures start with. Thinking that is not shown follows it, so that a later turn has it all the same.
const SIGNED: &str = "tensorite.";

pub(crate) async fn create(body: Body) -> Result<Response> {
    respond(body, |app, fields| {
        if fields.peek("max_tokens").is_null() {
            return Err(fields.error("max_tokens", "is required"));
        }
        let shows_thinking = fields.peek("thinking")["display"] != "omitted";
        let message = Message { id: format!("msg_{}", new_id()), model: app.options.name.clone(), shows_thinking };
        Ok((Generation::start(app, once(read(app.generator()?, fields)?), 1)?, message))
    })
    .await
}

pub(crate) async fn count_tokens(body: Body) -> Result<Json<Value>> {
    body.read(|app, fields| {
        let generator = app.generator()?;
        let tokens = generator.processor()?.encode(&read(generator, fields)?.prompt)?;
        Ok(Json(json!({"input_tokens": tokens.len()})))
    })
    .await
}

fn read(generator: &Generator, mut fields: Fields) -> Result<Request> {
    fields.refuse(UNSUPPORTED)?;
    let mut request = generator.request(&mut fields, &["max_tokens"], "stop_sequences")?;
    let mut output = fields.object("output_config")?;
    hold_to_format(&mut request, &mut output, "format")?;
    hold_to_format(&mut request, &mut fields, "output_format")?;
    let mut asked = fields.object("thinking")?;
    let is_on = match asked.take::<String>("type")?.as_deref() {
        None => generator.thinks.unwrap_or(false),
        Some("disabled") => false,
        Some("enabled" | "adaptive") => true,
        Some(other) => return Err(asked.unknown("type", other, "enabled, adaptive and disabled")),
    };
    let thinking = Thinking { is_on: Some(is_on), ..Thinking::of_effort(&mut output, "effort")? };

    let (mut history, system, messages) = (History::default(), fields.text("system")?, fields.list("messages")?);
    if messages.is_empty() {
        return Err(fields.error("messages", "must have at least one message"));
    }
    let system = system.strip_prefix(BILLING).map_or(&*system, |rest| rest.split_once('\n').unwrap_or_default().1);
    if !system.is_empty() {
        history.say("system", system.into());
    }
    messages.into_iter().try_for_each(|message| read_message(message, &mut history))?;
    let (unfinished, mut chat) = (history.take_unfinished(), history.into_chat());
    read_tools(&mut fields, &mut chat)?;
    let is_plain = chat["tools"].is_null() && request.grammar.is_none() && !is_on;
    request.prompt = generator.chat(chat, thinking, &mut fields)?;

    // The reply goes on from a last message of the assistant's.
    if let Some(message) = unfinished.filter(|message| message["content"] != "" || !message["tool_calls"].is_null()) {
        if !is_plain || !message["tool_calls"].is_null() {
            let problem = "ends with the assistant's, which cannot be continued with tools, thinking or a format";
            return Err(fields.error("messages", problem));
        }
        let processor = generator.processor()?;
        let start = processor.tokenizer().encode(message["content"].as_str().unwrap_or_default())?;
        request.prompt = Prompt::Tokens([processor.encode(&request.prompt)?, start].concat());
    }
    Ok(request)
}

fn read_message(mut message: Fields, history: &mut History) -> Result<()> {
    let role = message.need::<String>("role")?;
    if !["user", "assistant", "system"].contains(&role.as_str()) {
        return Err(message.unknown("role", &role, "user, assistant and system"));
    }
    let blocks = match message.content("content")? {
        Content::Text(text) => {
            history.say(&role, text);
            return Ok(());
        }
        Content::Parts(blocks) => blocks,
    };
    for mut block in blocks {
        match block.need::<String>("type")?.as_str() {
            "text" => history.say(&role, block.need("text")?),
            "document" | "search_result" => history.say(&role, read_source(block)?),
            "thinking" => {
                let (shown, signature) = (block.need::<String>("thinking")?, block.take::<String>("signature")?);
                let hidden = signature.and_then(|own| BASE64_STANDARD.decode(own.strip_prefix(SIGNED)?).ok());
                history.reason(shown + &String::from_utf8_lossy(&hidden.unwrap_or_default()));
            }
            // Only the model that wrote it could read it.
            "redacted_thinking" => {}
            "tool_use" => history.call(block.need("id")?, block.need("name")?, block.need("input")?),
            "tool_result" => {
                let label = if block.flag("is_error")? || block.peek("status") == "failed" { "Error: " } else { "" };
                block.map_parts("content", &["document", "search_result"], read_source)?;
                history.result(block.need("tool_use_id")?, format!("{label}{}", block.text("content")?));
            }
            other => return Err(block.unknown("type", other, "text, thinking, tools and text documents")),
        }
    }
    Ok(())
}

/// A document or a search result, under its title.
fn read_source(mut block: Fields) -> Result<String> {
    block.object("citations")?.refuse(&[("enabled", "false")])?;
    let mut lines = Vec::from_iter([block.take::<String>("title")?, block.take("context")?].into_iter().flatten());
    if block.peek("source").is_string() {
        lines.extend([block.need("source")?, block.text("content")?]);
    } else {
        let mut source = block.object("source")?;
        lines.push(match source.need::<String>("type")?.as_str() {
            "text" => source.need("data")?,
            "content" => source.text("content")?,
            other => return Err(source.unknown("type", other, "text and content")),
        });
    }
    Ok(lines.join("\n"))
}

fn read_tools(fields: &mut Fields, chat: &mut Value) -> Result<()> {
    let read_tool = |mut tool: Fields| {
        if let Some(kind) = tool.take::<String>("type")?.filter(|kind| kind != "custom") {
            return Err(tool.unknown("type", &kind, "tools that the client runs, with an \"input_schema\""));
        }
        let examples = tool.take::<Vec<Value>>("input_examples")?.into_iter().flatten();
        let about = tool.take("description")?.into_iter().chain(examples.map(|input| format!("Example: {input}")));
        let mut function =
            json!({"name": tool.need::<String>("name")?, "description": Vec::from_iter(about).join("\n")});
        function["parameters"] = tool.need("input_schema")?;
        if tool.flag("strict")? {
            function["strict"] = true.into();
        }
        Ok(function)
    };
    let tools = fields.list("tools")?.into_iter().map(read_tool).collect::<Result<Vec<_>>>()?;
    chat["tools"] = (!tools.is_empty()).then_some(tools).into();
    let mut choice = fields.object("tool_choice")?;
    chat["parallel_tool_calls"] = choice.take::<bool>("disable_parallel_tool_use")?.map(|is_off| !is_off).into();
    chat["tool_choice"] = match choice.take::<String>("type")?.as_deref() {
        None | Some("auto") => "auto".into(),
        Some("none") => "none".into(),
        Some("any") => "required".into(),
        Some("tool") => json!({"name": choice.need::<String>("name")?}),
        Some(other) => return Err(choice.unknown("type", other, "auto, any, tool and none")),
    };
    Ok(())
}

struct Message {
    id: String,
    model: String,
    shows_thinking: bool,
}

fn content(block: &Block, shows_thinking: bool) -> Value {
    match &block.kind {
        Kind::Text => json!({"type": "text", "text": block.text}),
        Kind::Reasoning => {
            let (shown, hidden) = if shows_thinking { (&*block.text, "") } else { ("", &*block.text) };
            let signature =
                if block.text.is_empty() { String::new() } else { SIGNED.to_owned() + &BASE64_STANDARD.encode(hidden) };
            json!({"type": "thinking", "thinking": shown, "signature": signature})
        }
        Kind::Call { name, .. } => {
            // The arguments of a call that has just begun, or was cut off, are no JSON.
            let input = serde_json::from_str(&block.text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
        }
    }
}

fn usage(answer: &Answer) -> Value {
    json!({
        "input_tokens": answer.usage.prompt_tokens - answer.usage.cached_tokens,
        "cache_read_input_tokens": answer.usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": if answer.reason.is_some() { answer.usage.reply_tokens } else { 0 },
    })
}

/// The `stop_reason` and the `stop_sequence`.
fn stop(answer: &Answer) -> (Option<&str>, Option<&str>) {
    match &answer.reason {
        None => (None, None),
        Some(FinishReason::Stop(text)) => (Some("stop_sequence"), Some(text)),
        Some(FinishReason::ToolCalls) => (Some("tool_use"), None),
        Some(FinishReason::MaxTokens) => (Some("max_tokens"), None),
        Some(FinishReason::ContextFull) => (Some("model_context_window_exceeded"), None),
        Some(_) => (Some("end_turn"), None),
    }
}

impl Format for Message {
    fn whole(&self, answers: &[Answer]) -> Value {
        let (answer, (reason, sequence)) = (&answers[0], stop(&answers[0]));
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "content": Value::from_iter(answer.blocks.iter().map(|block| content(block, self.shows_thinking))),
            "stop_reason": reason, "stop_sequence": sequence, "usage": usage(answer),
        })
    }

    fn change(&mut self, _: usize, answer: &Answer, change: Change<'_>, out: &mut Vec<sse::Event>) {
        let index = answer.blocks.len().saturating_sub(1);
        if let Change::Closed(block @ Block { kind: Kind::Reasoning, .. }) = change {
            let delta =
                json!({"type": "signature_delta", "signature": content(block, self.shows_thinking)["signature"]});
            out.push(typed(&json!({"type": "content_block_delta", "index": index, "delta": delta})));
        }
        out.push(typed(&match change {
            Change::Begun => json!({"type": "message_start", "message": self.whole(std::slice::from_ref(answer))}),
            Change::Token => return,
            Change::Opened(block) => {
                let block = content(block, self.shows_thinking);
                json!({"type": "content_block_start", "index": index, "content_block": block})
            }
            Change::Grew(block, text) => {
                let delta = match block.kind {
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Reasoning if !self.shows_thinking => return,
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Change::Closed(_) => json!({"type": "content_block_stop", "index": index}),
            Change::Finished => {
                let (reason, sequence) = stop(answer);
                let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
                json!({"type": "message_delta", "delta": delta, "usage": usage(answer)})
            }
        }));
    }

    fn end(&mut self, _: &[Answer], error: Option<Refusal>, out: &mut Vec<sse::Event>) {
        out.push(typed(&error.map_or(json!({"type": "message_stop"}), |error| error.body())));
    }
}
