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

/// A chat in a form that its template can lay out.
pub(super) struct Adapted {
    pub(super) chat: Chat,
    pub(super) expected: Arc<Expected>,
    /// Whether its messages hold stand-ins for control tokens.
    pub(super) writes_marks: bool,
}

impl ChatTemplate {
    /// Lays out a chat in the form of OpenAI's requests, and makes up for what the template cannot do with tools.
    ///
    /// The reply's text must match `answer`, if there is one.
    pub fn prompt(&self, tokenizer: &Tokenizer, chat: &Chat, answer: Option<&Grammar>) -> Result<Prompt> {
        let Adapted { chat, expected, writes_marks } = self.adapt(tokenizer, chat.clone(), answer.is_some())?;
        let layout = Layout::new(self, tokenizer, &chat)?.spelling(writes_marks.then_some(&expected.controls));
        let rendered = layout.render(chat.clone())?;
        let tokens = layout.tokens(&rendered)?;
        let parser = ReplyParser::of_turn(tokenizer, &tokens, expected.clone());
        let grammar = expected.grammar(answer, parser.is_reasoning())?;
        Ok(Prompt { tokens, text: rendered.text, grammar, parser })
    }

    pub(super) fn adapt(&self, tokenizer: &Tokenizer, mut chat: Chat, is_held: bool) -> Result<Adapted> {
        let abilities = self.abilities.get_or_init(|| Abilities::of(self, tokenizer));
        let writes_marks = chat.involves_tools() && !(abilities.writes_calls && abilities.lists_tools);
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
        let expected = Arc::new(Expected { thought, calls, controls, tools, is_held });
        let knows_developer = self.source.contains("developer");
        Adapter { abilities, expected: &expected, knows_developer }.adapt(&mut chat, listed)?;
        Ok(Adapted { chat, expected, writes_marks })
    }
}
