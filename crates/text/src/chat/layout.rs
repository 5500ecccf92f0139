//! Runs a template on one chat, or on parts of it.

use super::{Chat, ChatTemplate, failed, mask::Mask};
use crate::{Tokenizer, reply::pattern::Controls};
use serde_json::Value;
use std::cell::Cell;
use std::collections::{BTreeSet, HashSet};
use tensorite_base::{Error, Result};
use tensorite_jinja::{Limits, Rendered, Template, Variables};

/// All runs on the parts of a chat may take this many times the steps that one run on the whole may.
const RUNS: usize = 16;

/// Encoding a byte takes about as long as this many steps.
const STEPS_OF_BYTE: usize = 4;

pub(super) struct Layout<'a> {
    template: &'a Template,
    pub(super) tokenizer: &'a Tokenizer,
    /// The first characters of control tokens.
    openers: BTreeSet<char>,
    roles: HashSet<&'a str>,
    steps_left: Cell<usize>,
    /// Those whose stand-ins the messages hold.
    controls: Option<&'a Controls>,
}

impl<'a> Layout<'a> {
    pub(super) fn new(template: &'a ChatTemplate, tokenizer: &'a Tokenizer, chat: &'a Chat) -> Result<Self> {
        let template = match &template.with_tools {
            Some(parsed) if chat.has_tools() => parsed.as_ref().map_err(failed)?,
            _ => &template.usual,
        };
        let steps = Limits::of(chat.messages.iter().chain(chat.variables.values())).steps;
        Ok(Self {
            template,
            tokenizer,
            openers: tokenizer.control_tokens().filter_map(|token| token.chars().next()).collect(),
            roles: chat.messages.iter().filter_map(|message| message["role"].as_str()).collect(),
            steps_left: Cell::new(steps.saturating_mul(RUNS)),
            controls: None,
        })
    }

    pub(super) fn spelling(self, controls: Option<&'a Controls>) -> Self {
        Self { controls, ..self }
    }

    pub(super) fn render(&self, Chat { messages, variables: mut input, opens_turn, .. }: Chat) -> Result<Rendered> {
        input.insert("messages".into(), messages.into());
        input.insert("add_generation_prompt".into(), opens_turn.into());
        // Templates test these with `is not none`, which an undefined name would pass.
        for name in ["tools", "documents"] {
            input.entry(name).or_insert(Value::Null);
        }
        let own = Vec::from_iter(self.tokenizer.named_tokens());
        let rendered = self.template.render(Variables { own: &own, input: &input }).map_err(|error| failed(&error))?;
        let Some(left) = self.steps_left.get().checked_sub(rendered.steps + STEPS_OF_BYTE * rendered.text.len()) else {
            return Err(Error::unsupported(format!(
                "laying out each reply takes the chat template more than the limit of {RUNS} times a prompt's steps; \
                 split the chat"
            )));
        };
        self.steps_left.set(left);
        Ok(self.controls.map(|controls| with_controls(&rendered, controls)).unwrap_or(rendered))
    }

    pub(super) fn encode(&self, chat: Chat) -> Result<Vec<u32>> {
        self.tokens(&self.render(chat)?)
    }

    pub(super) fn tokens(&self, prompt: &Rendered) -> Result<Vec<u32>> {
        let mask = Mask::new(&self.openers, &prompt.text)?;
        self.tokenizer.encode_prompt_with(&mask.hide(prompt, &self.roles), |plain| mask.restore(plain).into())
    }
}

/// Spells out the control tokens of the calls that were written into messages, as if the template had.
fn with_controls(rendered: &Rendered, controls: &Controls) -> Rendered {
    let (mut text, mut from_input) = (String::new(), Vec::new());
    for (at, c) in rendered.text.char_indices() {
        let control = controls.find(c);
        text += control.map_or(&rendered.text[at..at + c.len_utf8()], |control| control.1);
        from_input.resize(text.len(), control.is_none() && rendered.from_input[at]);
    }
    Rendered { text, from_input, steps: rendered.steps }
}
