//! Turns a reply's tokens into events of text, up to a stop string.

use crate::Event;
use tensorite_text::{ReplyEvent, ReplyParser, StopStrings, Tokenizer};

pub(crate) struct Writer {
    pub(crate) parser: ReplyParser,
    pub(crate) stop: StopStrings,
}

impl Writer {
    pub(crate) fn push(&mut self, tokenizer: &Tokenizer, token: u32, events: &mut Vec<Event>) {
        let pieces = self.parser.push(tokenizer, token);
        self.write(pieces, events);
    }

    /// Adds what was held back.
    pub(crate) fn finish(&mut self, tokenizer: &Tokenizer, events: &mut Vec<Event>) {
        let pieces = self.parser.finish(tokenizer);
        self.write(pieces, events);
        events.extend(text(self.stop.finish()));
    }

    fn write(&mut self, pieces: Vec<ReplyEvent>, events: &mut Vec<Event>) {
        for piece in pieces {
            events.extend(match piece {
                _ if self.stop.found().is_some() => None,
                ReplyEvent::Text(piece) => text(self.stop.push(&piece)),
                ReplyEvent::Reasoning(piece) => Some(Event::Reasoning(piece)),
                ReplyEvent::ToolCall { index, name } => Some(Event::ToolCall { index, name }),
                ReplyEvent::Arguments { index, json } => Some(Event::ToolArguments { index, text: json }),
                _ => None,
            });
        }
    }
}

fn text(piece: String) -> Option<Event> {
    (!piece.is_empty()).then_some(Event::Text(piece))
}
