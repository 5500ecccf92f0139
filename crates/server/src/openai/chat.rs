//! `/v1/chat/completions`.

use super::choices::{Choices, MOST_LIKELIEST, finish_reason};
use crate::answer::{Answer, Block, Change, Kind};
use crate::error::{Refusal, Result};
use crate::generation::{Format, Generation, respond};
use crate::settings::{Thinking, hold_to_format};
use crate::{body::Body, fields::Fields, state::App};
use axum::response::{Response, sse};
use serde_json::{Value, json};
use std::sync::Arc;
use tensorite_text::LogProbabilities;

const UNSUPPORTED: &[(&str, &str)] = &[
    ("audio", "null"),
    ("modalities", r#"["text"]"#),
    ("moderation", "null"),
    ("functions", "[]"),
    ("function_call", r#""none""#),
    ("web_search_options", "null"),
    ("verbosity", r#""medium""#),
    ("echo", "false"),
];

pub(crate) async fn create(body: Body) -> Result<Response> {
    respond(body, start).await
}

fn start(app: &Arc<App>, mut fields: Fields) -> Result<(Generation, Completion)> {
    let generator = app.generator()?;
    fields.refuse(UNSUPPORTED)?;
    let mut request = generator.request(&mut fields, &["max_completion_tokens", "max_tokens", "n_predict"], "stop")?;
    hold_to_format(&mut request, &mut fields, "response_format")?;
    request.log_probabilities = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MOST_LIKELIEST)?) {
        (true, top) => Some(top.unwrap_or(0)),
        (false, Some(1..)) => return Err(fields.error("top_logprobs", "needs \"logprobs\": true")),
        (false, _) => None,
    };
    let messages = fields.list("messages")?.into_iter().map(message).collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Err(fields.error("messages", "must have at least one message"));
    }
    let mut chat = json!({"messages": messages});
    for name in ["tools", "tool_choice", "parallel_tool_calls", "documents", "add_generation_prompt"] {
        chat[name] = fields.take(name)?.unwrap_or_default();
    }
    let prompt = generator.chat(chat, Thinking::of_effort(&mut fields, "reasoning_effort")?, &mut fields)?;
    let names = ("chatcmpl", ["chat.completion", "chat.completion.chunk"]);
    let (generation, choices) = Choices::start(app, &mut fields, (vec![prompt], request), names)?;
    Ok((generation, Completion(choices)))
}

fn message(mut fields: Fields) -> Result<Value> {
    const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
    fields.refuse(&[("audio", "null"), ("function_call", "null")])?;
    let (role, content) = (fields.need::<String>("role")?, fields.text("content")?);
    if !ROLES.contains(&role.as_str()) {
        return Err(fields.unknown("role", &role, &ROLES.join(", ")));
    }
    let mut message = fields.into_value();
    (message["role"], message["content"]) = (role.into(), content.into());
    Ok(message)
}

struct Completion(Choices);

impl Completion {
    fn log_probabilities(&self, tokens: &[(u32, Option<LogProbabilities>)]) -> Value {
        let entry = |&(token, value): &(u32, f32)| {
            let bytes = self.0.bytes(token);
            json!({"token": String::from_utf8_lossy(&bytes), "logprob": value, "bytes": bytes})
        };
        let entries = tokens.iter().filter_map(|(token, own)| {
            let (mut chosen, top) = own.as_ref().map(|own| (entry(&(*token, own.chosen)), &own.top))?;
            chosen["top_logprobs"] = top.iter().map(entry).collect();
            Some(chosen)
        });
        self.0.has_log_probabilities.then(|| json!({"content": Value::from_iter(entries), "refusal": null})).into()
    }
}

fn call(block: &Block) -> Option<Value> {
    let Kind::Call { name, .. } = &block.kind else { return None };
    let function = json!({"name": name, "arguments": block.text});
    Some(json!({"id": format!("call_{}", block.id), "type": "function", "function": function}))
}

impl Format for Completion {
    fn whole(&self, answers: &[Answer]) -> Value {
        self.0.whole(answers, |index, answer| {
            let (text, reasoning) = (answer.joined(&Kind::Text), answer.joined(&Kind::Reasoning));
            let calls = Vec::from_iter(answer.blocks.iter().filter_map(call));
            let content = (calls.is_empty() || !text.is_empty()).then_some(text);
            let mut message = json!({"role": "assistant", "content": content, "refusal": null});
            if !reasoning.is_empty() {
                message["reasoning_content"] = reasoning.into();
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            let logprobs = self.log_probabilities(&answer.tokens);
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason(answer)})
        })
    }

    fn change(&mut self, choice: usize, answer: &Answer, change: Change<'_>, out: &mut Vec<sse::Event>) {
        let delta = match change {
            Change::Begun => json!({"role": "assistant", "content": ""}),
            Change::Opened(block @ Block { kind: Kind::Call { index, .. }, .. }) => {
                let mut call = call(block).unwrap_or_default();
                call["index"] = (*index).into();
                json!({"tool_calls": [call]})
            }
            Change::Grew(block, text) => match block.kind {
                Kind::Text => json!({"content": text}),
                Kind::Reasoning => json!({"reasoning_content": text}),
                Kind::Call { index, .. } => json!({"tool_calls": [{"index": index, "function": {"arguments": text}}]}),
            },
            Change::Finished => json!({}),
            _ => return,
        };
        let (tokens, reason) = (self.0.unsent(choice, answer), answer.reason.as_ref().map(|_| finish_reason(answer)));
        let logprobs = self.log_probabilities(tokens);
        out.push(self.0.chunk(json!({"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": reason})));
    }

    fn end(&mut self, answers: &[Answer], error: Option<Refusal>, out: &mut Vec<sse::Event>) {
        self.0.end(answers, error, out);
    }
}
