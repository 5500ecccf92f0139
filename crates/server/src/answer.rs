//! Gathers a reply's events into blocks. A stream tells each change, and a whole response is made from the result.

use tensorite_engine::{Event, FinishReason, Usage};
use tensorite_text::LogProbabilities;

#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) blocks: Vec<Block>,
    pub(crate) tokens: Vec<(u32, Option<LogProbabilities>)>,
    pub(crate) usage: Usage,
    /// Once it has ended.
    pub(crate) reason: Option<FinishReason>,
    has_begun: bool,
}

pub(crate) struct Block {
    pub(crate) kind: Kind,
    /// Random letters and digits, to which each API adds its prefix.
    pub(crate) id: String,
    /// For a call, its arguments.
    pub(crate) text: String,
}

#[derive(PartialEq)]
pub(crate) enum Kind {
    Text,
    Reasoning,
    Call { index: usize, name: String },
}

/// What has just happened to an answer. The block is always its last.
#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// The prompt has been read, so its usage is known.
    Begun,
    Token,
    Opened(&'a Block),
    Grew(&'a Block, &'a str),
    Closed(&'a Block),
    Finished,
}

impl Answer {
    pub(crate) fn push(&mut self, event: Event, tell: &mut dyn FnMut(&Self, Change<'_>)) {
        if !std::mem::replace(&mut self.has_begun, true) {
            tell(self, Change::Begun);
        }
        match event {
            Event::Token { id, log_probabilities, .. } => {
                self.tokens.push((id, log_probabilities));
                tell(self, Change::Token);
            }
            Event::Text(text) => self.write(Some(Kind::Text), &text, tell),
            Event::Reasoning(text) => self.write(Some(Kind::Reasoning), &text, tell),
            Event::ToolCall { index, name, .. } => self.write(Some(Kind::Call { index, name }), "", tell),
            // Nothing comes between a call and its arguments.
            Event::ToolArguments { text, .. } => self.write(None, &text, tell),
            Event::Finish(finish) => {
                (self.reason, self.usage) = (Some(finish.reason), finish.usage);
                self.blocks.last().inspect(|block| tell(self, Change::Closed(block)));
                tell(self, Change::Finished);
            }
            _ => {}
        }
    }

    fn write(&mut self, kind: Option<Kind>, text: &str, tell: &mut dyn FnMut(&Self, Change<'_>)) {
        if let Some(kind) = kind.filter(|kind| self.blocks.last().is_none_or(|last| last.kind != *kind)) {
            self.blocks.last().inspect(|block| tell(self, Change::Closed(block)));
            self.blocks.push(Block { kind, id: new_id(), text: String::new() });
            self.blocks.last().inspect(|block| tell(self, Change::Opened(block)));
        }
        if let Some(block) = self.blocks.last_mut().filter(|_| !text.is_empty()) {
            block.text += text;
            self.blocks.last().inspect(|block| tell(self, Change::Grew(block, text)));
        }
    }

    /// All the blocks of one kind, as one text.
    pub(crate) fn joined(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    /// Whether a limit ended it, and not the model.
    pub(crate) fn is_cut(&self) -> bool {
        matches!(self.reason, Some(FinishReason::MaxTokens | FinishReason::ContextFull))
    }
}

pub(crate) fn new_id() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(24).collect()
}
