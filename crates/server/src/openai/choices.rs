//! What chat completions and completions share: several choices, and the objects around them.

use crate::answer::{Answer, new_id};
use crate::error::{Refusal, Result};
use crate::generation::Generation;
use crate::state::{App, now};
use crate::{fields::Fields, metrics};
use axum::response::sse;
use serde_json::{Value, json};
use std::{mem, sync::Arc};
use tensorite_engine::{FinishReason, Prompt, Request, Usage};
use tensorite_text::LogProbabilities;

pub(super) const MOST_CHOICES: usize = 128;
/// The most of a position's likeliest tokens that are listed, as in OpenAI's chat completions.
pub(super) const MOST_LIKELIEST: usize = 20;

pub(super) struct Choices {
    app: Arc<App>,
    id: String,
    created: u64,
    /// The `object` of a whole response, and that of a chunk.
    objects: [&'static str; 2],
    pub(super) each: usize,
    streams_usage: bool,
    pub(super) has_log_probabilities: bool,
    /// For each choice, how many tokens its chunks have covered.
    sent: Vec<usize>,
}

impl Choices {
    /// Starts `n` replies to each prompt.
    pub(super) fn start(
        app: &Arc<App>,
        fields: &mut Fields,
        (prompts, request): (Vec<Prompt>, Request),
        (prefix, objects): (&str, [&'static str; 2]),
    ) -> Result<(Generation, Self)> {
        let each = fields.within("n", 1..=MOST_CHOICES / prompts.len())?.unwrap_or(1);
        fields.refuse(&[("best_of", &each.to_string())])?;
        let (count, streams_usage) = (each * prompts.len(), fields.object("stream_options")?.flag("include_usage")?);
        let requests = prompts.into_iter().map(|prompt| {
            let mut own = request.clone();
            own.prompt = prompt;
            own
        });
        let (generation, id) = (Generation::start(app, requests, each)?, format!("{prefix}-{}", new_id()));
        let (app, has_log_probabilities, sent) = (Arc::clone(app), request.log_probabilities.is_some(), vec![0; count]);
        Ok((generation, Self { app, id, created: now(), objects, each, streams_usage, has_log_probabilities, sent }))
    }

    fn around(&self, object: &str, choices: Vec<Value>) -> Value {
        let mut around =
            json!({"id": self.id, "object": object, "created": self.created, "model": self.app.options.name});
        around["choices"] = choices.into();
        around
    }

    pub(super) fn whole(&self, answers: &[Answer], choice: impl Fn(usize, &Answer) -> Value) -> Value {
        let choices = answers.iter().enumerate().map(|(index, answer)| choice(index, answer)).collect();
        self.with_usage(self.around(self.objects[0], choices), answers)
    }

    pub(super) fn chunk(&self, choice: Value) -> sse::Event {
        let mut chunk = self.around(self.objects[1], vec![choice]);
        if self.streams_usage {
            chunk["usage"] = Value::Null;
        }
        sse::Event::default().data(chunk.to_string())
    }

    pub(super) fn end(&self, answers: &[Answer], error: Option<Refusal>, out: &mut Vec<sse::Event>) {
        let usage = || self.with_usage(self.around(self.objects[1], Vec::new()), answers);
        let last = error.map(|error| error.body()).or_else(|| self.streams_usage.then(usage));
        let data = last.map(|last| last.to_string()).into_iter().chain(["[DONE]".into()]);
        out.extend(data.map(|data| sse::Event::default().data(data)));
    }

    fn with_usage(&self, mut response: Value, answers: &[Answer]) -> Value {
        let mut total = Usage::default();
        for (choice, mut usage) in answers.iter().map(|answer| answer.usage).enumerate() {
            // A prompt counts once for all its choices.
            if choice % self.each > 0 {
                (usage.prompt_tokens, usage.cached_tokens) = (0, 0);
            }
            metrics::add(&mut total, usage);
        }
        response["usage"] = json!({
            "prompt_tokens": total.prompt_tokens,
            "completion_tokens": total.reply_tokens,
            "total_tokens": total.prompt_tokens + total.reply_tokens,
            "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": total.reasoning_tokens},
        });
        if let [Answer { usage, .. }] = answers {
            response["timings"] = timings(usage);
        }
        response
    }

    /// The tokens that no chunk of this choice has covered yet.
    pub(super) fn unsent<'a>(&mut self, choice: usize, answer: &'a Answer) -> &'a [(u32, Option<LogProbabilities>)] {
        &answer.tokens[mem::replace(&mut self.sent[choice], answer.tokens.len())..]
    }

    /// A token's bytes, which need not be whole characters.
    pub(super) fn bytes(&self, token: u32) -> Vec<u8> {
        let processor = self.app.generator().ok().and_then(|generator| generator.engine.processor());
        processor
            .map_or_else(|| format!("token_id:{token}").into(), |own| own.tokenizer().bytes(token).unwrap_or_default())
    }
}

/// With llama-server's names. The first token comes with the prompt, so it is not in the reply's speed.
fn timings(usage: &Usage) -> Value {
    let (read, prompt, reply) = (usage.prompt_tokens - usage.cached_tokens, usage.prompt_time, usage.reply_time);
    let speed = |tokens: usize, seconds: f64| if seconds > 0.0 { tokens as f64 / seconds } else { 0.0 };
    json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": read,
        "prompt_ms": prompt.as_secs_f64() * 1e3,
        "prompt_per_second": speed(read, prompt.as_secs_f64()),
        "predicted_n": usage.reply_tokens,
        "predicted_ms": reply.as_secs_f64() * 1e3,
        "predicted_per_second": speed(usage.reply_tokens.saturating_sub(1), reply.as_secs_f64()),
    })
}

pub(super) fn finish_reason(answer: &Answer) -> &'static str {
    match answer.reason {
        _ if answer.is_cut() => "length",
        Some(FinishReason::ToolCalls) => "tool_calls",
        _ => "stop",
    }
}
