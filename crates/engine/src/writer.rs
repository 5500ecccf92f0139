//! Turns a reply's tokens into events of text.

use crate::Event;
use tensorite_text::{Channel, ReplyDecoder, StopStrings, Tokenizer};

pub(crate) struct Writer<'t> {
    decoder: Option<ReplyDecoder<'t>>,
    stop: StopStrings,
    /// A reply that begins a turn loses the space that SentencePiece puts before its first word.
    begins_turn: bool,
    calls: usize,
    is_in_call: bool,
}

impl<'t> Writer<'t> {
    pub(crate) fn new(tokenizer: &'t Tokenizer, prompt: &[u32], stop: StopStrings, begins_turn: bool) -> Self {
        Self { decoder: Some(ReplyDecoder::new(tokenizer, prompt)), stop, begins_turn, calls: 0, is_in_call: false }
    }

    pub(crate) fn push(&mut self, token: u32, events: &mut Vec<Event>) {
        let Some((channel, piece)) = self.decoder.as_mut().map(|decoder| decoder.push(token)) else { return };
        let is_first = std::mem::take(&mut self.begins_turn);
        self.write(channel, piece.strip_prefix(' ').filter(|_| is_first).unwrap_or(&piece), events);
    }

    /// Adds what was held back.
    pub(crate) fn finish(&mut self, events: &mut Vec<Event>) {
        if let Some((channel, rest)) =
            self.decoder.take().filter(|_| self.stop.found().is_none()).map(ReplyDecoder::finish)
        {
            self.write(channel, &rest, events);
        }
        if self.stop.found().is_none() {
            let rest = std::mem::take(&mut self.stop).finish();
            events.extend((!rest.is_empty()).then_some(Event::Text(rest)));
        }
    }

    fn write(&mut self, channel: Channel, text: &str, events: &mut Vec<Event>) {
        let was_in_call = std::mem::replace(&mut self.is_in_call, matches!(channel, Channel::Tool(_)));
        match channel {
            Channel::Answer => {
                events.extend(Some(self.stop.push(text)).filter(|text| !text.is_empty()).map(Event::Text))
            }
            Channel::Tool(name) => {
                events.extend((!was_in_call).then_some(Event::ToolCall { index: self.calls, name }));
                self.calls += usize::from(!was_in_call);
                events.extend(
                    (!text.is_empty()).then(|| Event::ToolArguments { index: self.calls - 1, text: text.into() }),
                );
            }
            _ => events.extend((!text.is_empty()).then(|| Event::Reasoning(text.into()))),
        }
    }

    pub(crate) fn stopped_at(&self) -> Option<&str> {
        self.stop.found()
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.calls > 0
    }
}
