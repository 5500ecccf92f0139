//! A reply's events as one piece of text for each token, for a loop that only prints.

use super::{ReplyEvent, ReplyParser};
use crate::Tokenizer;

/// What a part of a reply is for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Channel {
    /// What the model says to the user. Only this is the reply's `content` in the chat's next turn.
    Answer,
    /// What it thinks before that.
    Reasoning,
    /// The arguments for the tool of this name, such as `functions.get_weather`.
    Tool(String),
}

/// A [`Decoder`](crate::Decoder) for a reply, which also says what each piece of text is for, and leaves out the headers
/// of channels.
///
/// For a model without channels, all is [`Channel::Answer`].
pub struct ReplyDecoder<'a> {
    tokenizer: &'a Tokenizer,
    parser: ReplyParser,
    tool: String,
}

impl<'a> ReplyDecoder<'a> {
    /// For the tokens that follow this prompt, which may have opened a channel.
    pub fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        Self { tokenizer, parser: ReplyParser::new(tokenizer, prompt), tool: String::new() }
    }

    /// The text that this token completes, which may be none, and its channel.
    pub fn push(&mut self, token: u32) -> (Channel, String) {
        let events = self.parser.push(self.tokenizer, token);
        self.piece(events)
    }

    /// What was held back.
    pub fn finish(mut self) -> (Channel, String) {
        let events = self.parser.finish(self.tokenizer);
        self.piece(events)
    }

    /// Control tokens part the channels, so one token's text is in one of them.
    fn piece(&mut self, events: Vec<ReplyEvent>) -> (Channel, String) {
        let mut piece = (Channel::Answer, String::new());
        for event in events {
            match event {
                ReplyEvent::Text(text) => piece = (Channel::Answer, piece.1 + &text),
                ReplyEvent::Reasoning(text) => piece = (Channel::Reasoning, piece.1 + &text),
                ReplyEvent::Arguments { json, .. } => piece = (Channel::Tool(self.tool.clone()), piece.1 + &json),
                ReplyEvent::ToolCall { name, .. } => self.tool = name,
            }
        }
        piece
    }
}
