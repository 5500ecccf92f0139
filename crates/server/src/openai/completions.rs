//! `/v1/completions`, which continues texts or tokens.

use super::choices::{Choices, MOST_CHOICES, MOST_LIKELIEST, finish_reason};
use crate::answer::{Answer, Change, Kind};
use crate::error::{Refusal, Result};
use crate::fields::{Fields, Input};
use crate::generation::{Format, Generation, respond};
use crate::{body::Body, settings::hold_to_format, state::App};
use axum::response::{Response, sse};
use serde_json::{Value, json};
use std::sync::Arc;
use tensorite_engine::Prompt;
use tensorite_text::LogProbabilities;

/// As in OpenAI's API.
const USUAL_LIMIT: usize = 16;

pub(crate) async fn create(body: Body) -> Result<Response> {
    respond(body, start).await
}

fn start(app: &Arc<App>, mut fields: Fields) -> Result<(Generation, Completion)> {
    let generator = app.generator()?;
    fields.refuse(&[("suffix", r#""""#), ("prompt_logprobs", "null")])?;
    let limits = ["max_tokens", "max_completion_tokens", "n_predict"];
    let has_limit = limits.iter().any(|name| !fields.peek(name).is_null());
    let mut request = generator.request(&mut fields, &limits, "stop")?;
    request.max_tokens = if has_limit { request.max_tokens } else { Some(USUAL_LIMIT) };
    hold_to_format(&mut request, &mut fields, "response_format")?;
    request.log_probabilities = fields.within("logprobs", 0..=MOST_LIKELIEST)?;
    let echoes = fields.flag("echo")?;
    if echoes && request.log_probabilities.is_some() {
        return Err(fields.error("echo", "is not supported with \"logprobs\": a prompt's tokens get none"));
    }
    let (mut prompts, mut echoed) = (Vec::new(), Vec::new());
    for input in Input::list(&mut fields, "prompt", MOST_CHOICES)? {
        echoed.push(match &input {
            _ if !echoes => String::new(),
            Input::Text(text) => text.clone(),
            Input::Tokens(tokens) => generator.processor()?.tokenizer().decode(tokens),
        });
        prompts.push(match input {
            Input::Text(text) => generator.processor().map(|_| Prompt::Text(text))?,
            Input::Tokens(tokens) => Prompt::Tokens(tokens),
        });
    }
    let has_ids = fields.flag("return_token_ids")? || generator.engine.processor().is_none();
    let (generation, choices) = Choices::start(app, &mut fields, (prompts, request), ("cmpl", ["text_completion"; 2]))?;
    let offsets = vec![0; echoed.len() * choices.each];
    Ok((generation, Completion { choices, echoed, has_ids, offsets }))
}

struct Completion {
    choices: Choices,
    /// What comes before the text, for each prompt.
    echoed: Vec<String>,
    has_ids: bool,
    /// For each choice, the characters of the tokens that were streamed.
    offsets: Vec<usize>,
}

impl Completion {
    /// A choice with these tokens, the first of which is at `offset`, and the offset after them.
    fn choice(
        &self,
        (index, answer): (usize, &Answer),
        text: &str,
        tokens: &[(u32, Option<LogProbabilities>)],
        mut offset: usize,
    ) -> (Value, usize) {
        let reason = answer.reason.as_ref().map(|_| finish_reason(answer));
        let mut choice = json!({"index": index, "text": text, "logprobs": null, "finish_reason": reason});
        if self.has_ids {
            choice["token_ids"] = tokens.iter().map(|token| token.0).collect();
        }
        if self.choices.has_log_probabilities {
            let name = |token| String::from_utf8_lossy(&self.choices.bytes(token)).into_owned();
            let (mut names, mut values, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
            for (token, own) in tokens.iter().filter_map(|(token, own)| Some((*token, own.as_ref()?))) {
                // Pieces of characters share a name, and the likeliest of them must come last to keep it.
                tops.push(Value::from_iter(own.top.iter().rev().map(|&(token, value)| (name(token), value))));
                names.push(name(token));
                values.push(own.chosen);
                offsets.push(offset);
                offset += self.choices.bytes(token).iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
            }
            choice["logprobs"] =
                json!({"tokens": names, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets});
        }
        (choice, offset)
    }

    fn echo(&self, choice: usize) -> &str {
        &self.echoed[choice / self.choices.each]
    }
}

impl Format for Completion {
    fn whole(&self, answers: &[Answer]) -> Value {
        self.choices.whole(answers, |index, answer| {
            let text = format!("{}{}", self.echo(index), answer.joined(&Kind::Text));
            let (mut choice, _) = self.choice((index, answer), &text, &answer.tokens, 0);
            let reasoning = answer.joined(&Kind::Reasoning);
            if !reasoning.is_empty() {
                choice["reasoning_content"] = reasoning.into();
            }
            choice
        })
    }

    fn change(&mut self, index: usize, answer: &Answer, change: Change<'_>, out: &mut Vec<sse::Event>) {
        let (text, reasoning) = match change {
            Change::Begun if !self.echo(index).is_empty() => (self.echo(index).to_owned(), None),
            Change::Grew(block, text) if block.kind == Kind::Reasoning => (String::new(), Some(text)),
            Change::Grew(_, text) => (text.to_owned(), None),
            Change::Token if self.has_ids => (String::new(), None),
            Change::Finished => (String::new(), None),
            _ => return,
        };
        let tokens = self.choices.unsent(index, answer);
        let (mut choice, offset) = self.choice((index, answer), &text, tokens, self.offsets[index]);
        self.offsets[index] = offset;
        reasoning.inspect(|&reasoning| choice["reasoning_content"] = reasoning.into());
        out.push(self.choices.chunk(choice));
    }

    fn end(&mut self, answers: &[Answer], error: Option<Refusal>, out: &mut Vec<sse::Event>) {
        self.choices.end(answers, error, out);
    }
}
