//! A chat's prompt, with what reads its reply and what holds that to its tools.

use super::{
    Chat, ChatTemplate,
    abilities::Abilities,
    adapt::{Adapter, remove_stand_ins, take_tools},
    layout::Layout,
};
use crate::reply::{Expected, formats::Thought, pattern::Controls, tools::Tools};
use crate::{Grammar, ReplyParser, Tokenizer};
use std::sync::Arc;
use tensorite_base::Result;
use tensorite_jinja::Rendered;

/// All that a chat's next reply needs.
#[derive(Clone)]
#[non_exhaustive]
pub struct Prompt {
    /// What the model reads. Its control tokens all come from the template and the format of calls.
    pub tokens: Vec<u32>,
    /// The same as text, to look at.
    pub text: String,
    /// Holds calls to their tools' schemas and the answer to its grammar, and leaves reasoning free. None if all is free.
    pub grammar: Option<Grammar>,
    /// Turns the reply's tokens into events.
    pub parser: ReplyParser,
}

impl ChatTemplate {
    /// Lays out a chat in the form of OpenAI's requests, and makes up for what the template cannot do with tools.
    ///
    /// The reply's text must match `answer`, if there is one.
    pub fn prompt(&self, tokenizer: &Tokenizer, chat: &Chat, answer: Option<&Grammar>) -> Result<Prompt> {
        let (abilities, mut chat) = (self.abilities.get_or_init(|| Abilities::of(self, tokenizer)), chat.clone());
        let has_calls = chat.has_tools() || chat.messages.iter().any(|message| message.get("tool_calls").is_some());
        let writes_marks = has_calls && !(abilities.writes_calls && abilities.lists_tools);
        if writes_marks {
            chat.messages.iter_mut().chain(chat.variables.values_mut()).for_each(remove_stand_ins);
        }
        let listed = take_tools(&mut chat)?;
        let (thought, calls) = (Thought::of(tokenizer, &self.source), abilities.format);
        // A model that never learnt to stop after a call would add calls where it means to add text.
        let parallel =
            if chat.parallel_tool_calls.is_null() { &abilities.knows_format.into() } else { &chat.parallel_tool_calls };
        let tools = Tools::new(&listed, &chat.tool_choice, parallel)?;
        let controls = Controls::new(tokenizer, thought, calls);
        let expected = Arc::new(Expected { thought, calls, controls, tools, is_held: answer.is_some() });
        let knows_developer = self.source.contains("developer");
        Adapter { abilities, expected: &expected, knows_developer }.adapt(&mut chat, listed)?;

        let layout = Layout::new(self, tokenizer, &chat)?;
        let rendered = layout.render(chat.clone())?;
        let rendered = if writes_marks { with_controls(&rendered, &expected.controls) } else { rendered };
        let tokens = layout.tokens(&rendered)?;
        let parser = ReplyParser::of_turn(tokenizer, &tokens, expected.clone());
        let grammar = expected.grammar(answer, parser.is_reasoning())?;
        Ok(Prompt { tokens, text: rendered.text, grammar, parser })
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
