//! Parts a reply into reasoning, answer and calls of tools, for models that mark those with control tokens.
//!
//! A reply in Harmony, the format of gpt-oss, is several messages, each with a header:
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>
//! ```
//!
//! Gemma 4 has one channel, whose header is its first line: `<|channel>thought\nEasy.<channel|>4`.

use crate::{Decoder, Tokenizer, tokenizer::THOUGHT_MARKS};
use std::mem;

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

#[derive(Clone, Copy)]
enum Mark {
    /// Starts a header, or its next field.
    Field,
    /// Starts a header that ends with its line.
    Line,
    /// Ends a header.
    Body,
    /// Ends a message.
    End,
}

const HARMONY: [(&str, Mark); 4] =
    [("<|start|>", Mark::Field), ("<|channel|>", Mark::Field), ("<|message|>", Mark::Body), ("<|end|>", Mark::End)];
/// It names the format of a call's arguments.
const CONSTRAIN: (&str, Mark) = ("<|constrain|>", Mark::Field);
const GEMMA4: [(&str, Mark); 2] = [(THOUGHT_MARKS[0], Mark::Line), (THOUGHT_MARKS[1], Mark::End)];

enum State {
    Header { text: String, is_line: bool },
    Body(Channel),
}

/// A [`Decoder`] for a reply, which also says what each piece of text is for, and leaves out the headers of channels.
///
/// For a model without channels, all is [`Channel::Answer`].
pub struct ReplyDecoder<'a> {
    tokenizer: &'a Tokenizer,
    decoder: Decoder<'a>,
    marks: Vec<(u32, Mark)>,
    state: State,
}

impl<'a> ReplyDecoder<'a> {
    /// For the tokens that follow this prompt, which may have opened a channel.
    pub fn new(tokenizer: &'a Tokenizer, prompt: &[u32]) -> Self {
        let find = |&(spelling, mark): &(&str, Mark)| Some((tokenizer.control_token(spelling)?, mark));
        let format = |marks: &[(&str, Mark)]| marks.iter().map(find).collect::<Option<Vec<_>>>();
        let harmony = format(&HARMONY).map(|marks| marks.into_iter().chain(find(&CONSTRAIN)).collect());
        let marks = harmony.or_else(|| format(&GEMMA4)).unwrap_or_default();
        let mut reply = Self { tokenizer, decoder: tokenizer.decoder(), marks, state: State::Body(Channel::Answer) };
        if !reply.marks.is_empty() {
            prompt.iter().for_each(|&token| drop(reply.push(token)));
        }
        reply
    }

    /// The text that this token completes, which may be none, and its channel.
    pub fn push(&mut self, token: u32) -> (Channel, String) {
        let own = self.marks.iter().find(|mark| mark.0 == token).map(|mark| mark.1);
        let Some(mark) = own.or(self.tokenizer.ends_turn(token).then_some(Mark::End)) else {
            let text = self.decoder.push(token);
            return self.read(text);
        };
        let held = mem::replace(&mut self.decoder, self.tokenizer.decoder()).finish();
        let piece = self.read(held);
        self.state = match (mark, mem::replace(&mut self.state, State::Body(Channel::Answer))) {
            (Mark::Field, State::Header { text, is_line }) => State::Header { text: text + " ", is_line },
            (Mark::Field | Mark::Line, _) => State::Header { text: String::new(), is_line: matches!(mark, Mark::Line) },
            (Mark::Body, State::Header { text, .. }) => State::Body(channel(&text)),
            (Mark::Body, body) => body,
            (Mark::End, state) => return unfinished(state).unwrap_or(piece),
        };
        piece
    }

    /// What was held back. A header that never ended counts as reasoning, so that no text is lost.
    pub fn finish(mut self) -> (Channel, String) {
        let held = mem::replace(&mut self.decoder, self.tokenizer.decoder()).finish();
        let piece = self.read(held);
        unfinished(self.state).unwrap_or(piece)
    }

    fn read(&mut self, piece: String) -> (Channel, String) {
        match &mut self.state {
            State::Body(channel) => (channel.clone(), piece),
            State::Header { text, is_line } => match piece.split_once('\n').filter(|_| *is_line) {
                Some((_, body)) => {
                    self.state = State::Body(Channel::Reasoning);
                    (Channel::Reasoning, body.into())
                }
                None => {
                    *text += &piece;
                    (Channel::Reasoning, String::new())
                }
            },
        }
    }
}

fn unfinished(state: State) -> Option<(Channel, String)> {
    if let State::Header { text, .. } = state { Some((Channel::Reasoning, text)) } else { None }
}

/// Harmony's `commentary` is for the user too, unless it has a recipient.
fn channel(header: &str) -> Channel {
    let mut words = header.split_whitespace();
    match words.clone().find_map(|word| word.strip_prefix("to=")) {
        Some(tool) => Channel::Tool(tool.into()),
        None if words.any(|word| word == "analysis") => Channel::Reasoning,
        None => Channel::Answer,
    }
}
