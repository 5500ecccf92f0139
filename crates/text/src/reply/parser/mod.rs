//! Turns a reply's tokens into events as they come.

mod literal;
mod marks;
mod tagged;

use super::{
    Expected,
    formats::{Arguments, GENERAL, Thought},
    pattern::{Controls, Match, is_space, is_stand_in, without_stand_ins},
    tools::Tools,
};
use crate::{Tokenizer, tokenizer::PausedDecoder};
use literal::Literal;
use marks::{Mark, Part, Scope};
use std::{mem, sync::Arc};
use tagged::Tagged;

/// A prompt opens the reasoning within this many of its last tokens, even if each is one byte.
const OPENING_TOKENS: usize = 16;

/// A piece of a reply. The pieces of one kind, joined, are the same however the reply is cut into tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// What the model says to the user.
    Text(String),
    /// What it thinks.
    Reasoning(String),
    /// The start of a call.
    ToolCall {
        /// How many calls came before it in this reply.
        index: usize,
        /// The tool's name.
        name: String,
    },
    /// More of a call's arguments. Joined, they are a JSON object, unless the reply was cut short.
    Arguments {
        /// The call's index.
        index: usize,
        /// The text to add.
        json: String,
    },
}

/// Parts a reply into text, reasoning and calls, without the marks between them and the line ends around those.
///
/// Each [`Prompt`](crate::Prompt) has one that knows its model's format and its tools.
#[derive(Clone)]
pub struct ReplyParser {
    expected: Arc<Expected>,
    marks: Vec<Mark>,
    decoder: PausedDecoder,
    /// Text that may be the start of a mark.
    unread: String,
    /// White space that a mark may follow.
    space: String,
    part: Part,
    arguments: Option<Reader>,
    /// What came last, but for white space.
    last: Last,
    has_reasoned: bool,
    calls: usize,
    events: Vec<ReplyEvent>,
}

#[derive(Clone)]
enum Reader {
    Literal(Literal),
    /// With the tool's place in the list, if it has one.
    Tagged(Box<Tagged>, Option<usize>),
}

#[derive(Clone, Copy, PartialEq)]
enum Last {
    /// A prompt that the reply continues to the letter.
    Prompt,
    /// A prompt that opens a turn.
    Turn,
    Mark,
    Arguments,
    Text,
}

impl ReplyParser {
    /// For the reply to a prompt that came from no chat. Only what control tokens mark is told apart, as for gpt-oss.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
        let thought = Thought::of(tokenizer, "");
        let controls = thought.map_or_else(Controls::default, |_| Controls::new(tokenizer, thought, &GENERAL));
        let expected = Expected { thought, calls: &GENERAL, controls, tools: Tools::default(), is_held: false };
        Self { last: Last::Prompt, ..Self::of_turn(tokenizer, prompt, Arc::new(expected)) }
    }

    pub(crate) fn of_turn(tokenizer: &Tokenizer, prompt: &[u32], expected: Arc<Expected>) -> Self {
        let mut parser = Self {
            marks: expected.thought_marks(),
            expected,
            decoder: tokenizer.decoder().pause(),
            unread: String::new(),
            space: String::new(),
            part: Part::Text,
            arguments: None,
            last: Last::Turn,
            has_reasoned: false,
            calls: 0,
            events: Vec::new(),
        };
        parser.follow_prompt(tokenizer, prompt);
        parser.marks.splice(..0, parser.expected.call_marks());
        parser.space.clear();
        Self { last: if parser.expected.is_held { Last::Prompt } else { Last::Turn }, ..parser }
    }

    /// Finds out whether the prompt has opened the reasoning. A user can write a mark that is text, but not at the end.
    fn follow_prompt(&mut self, tokenizer: &Tokenizer, prompt: &[u32]) {
        let Some(thought) = self.expected.thought else { return };
        if self.marks[0].pattern.starts_with_control() {
            let close = tokenizer.control_token(thought.close);
            let tail = prompt.rsplit(|&token| Some(token) == close || tokenizer.ends_turn(token)).next();
            tail.into_iter().flatten().for_each(|&token| drop(self.push(tokenizer, token)));
        } else {
            let last = &prompt[prompt.len().saturating_sub(OPENING_TOKENS)..];
            let plain = last.rsplit(|&token| tokenizer.bytes(token).is_none()).next().unwrap_or_default();
            if tokenizer.decode(plain).trim_end().ends_with(thought.open) {
                self.part = Part::Reasoning;
            }
        }
        self.has_reasoned = self.is_reasoning();
    }

    /// The events that this token completes, which may be none.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Vec<ReplyEvent> {
        let stand_in = self.expected.controls.stand_in(token);
        let text = match stand_in {
            Some(_) => self.decoder.finish(tokenizer),
            None => self.decoder.push(tokenizer, token),
        };
        self.read(&text, stand_in, false)
    }

    /// Ends the reply, and gives what was held back.
    pub fn finish(&mut self, tokenizer: &Tokenizer) -> Vec<ReplyEvent> {
        let text = self.decoder.finish(tokenizer);
        self.read(&text, None, true)
    }

    /// How many calls have begun.
    pub fn calls(&self) -> usize {
        self.calls
    }

    /// Whether the reply's reasoning is open.
    pub fn is_reasoning(&self) -> bool {
        self.part == Part::Reasoning
    }

    fn read(&mut self, text: &str, stand_in: Option<char>, is_last: bool) -> Vec<ReplyEvent> {
        let mut unread = mem::take(&mut self.unread) + &without_stand_ins(text);
        unread.extend(stand_in);
        let mut rest = &unread[..];
        while let Some(after) = self.step(rest, is_last) {
            rest = after;
        }
        if !is_last {
            self.unread = rest.into();
        } else if matches!(self.last, Last::Text | Last::Prompt) {
            self.say("");
        }
        mem::take(&mut self.events)
    }

    /// Reads a mark, a character or some arguments. None if more text must come first.
    fn step<'a>(&mut self, text: &'a str, is_last: bool) -> Option<&'a str> {
        let c = text.chars().next()?;
        if let Some(reader) = &mut self.arguments {
            let mut json = String::new();
            let (rest, is_done) = match reader {
                Reader::Literal(literal) => (literal.read(text, &mut json), literal.is_done),
                Reader::Tagged(tagged, tool) => {
                    let tool = tool.map(|tool| &self.expected.tools.list[tool]);
                    (tagged.read(text, tool, &mut json), tagged.is_done)
                }
            };
            self.emit(&json);
            if is_done {
                (self.arguments, self.part, self.last) = (None, Part::Text, Last::Arguments);
            }
            return (is_done || rest.len() < text.len()).then_some(rest);
        }
        let (mut is_open, mut is_cut) = (self.last != Last::Text && self.last != Last::Prompt, false);
        for mark in self.marks.iter().filter(|mark| self.is_in(mark.scope)) {
            is_open = true;
            match mark.pattern.find(text) {
                Match::Yes { word, rest } => {
                    self.open(mark.opens, word);
                    return Some(rest);
                }
                Match::Maybe if !is_last => return None,
                found => is_cut |= found == Match::Maybe,
            }
        }
        match c {
            // The reply ends within the marks that close a call.
            _ if is_cut && self.last == Last::Arguments => return None,
            _ if is_stand_in(c) => {}
            _ if is_space(c) && is_open => self.space.push(c),
            _ => self.say(&text[..c.len_utf8()]),
        }
        Some(&text[c.len_utf8()..])
    }

    fn is_in(&self, scope: Scope) -> bool {
        match scope {
            Scope::Anywhere => true,
            Scope::Start => self.last != Last::Text,
            Scope::InReasoning => self.is_reasoning(),
            Scope::StartOrReasoning => self.last != Last::Text || self.is_reasoning(),
            Scope::AfterReasoning => self.has_reasoned && !self.is_reasoning(),
            Scope::AfterArguments => self.last == Last::Arguments,
        }
    }

    fn open(&mut self, part: Part, name: &str) {
        (self.part, self.last) = (part, Last::Mark);
        self.has_reasoned |= self.is_reasoning();
        self.space.clear();
        if matches!(part, Part::Call | Part::LooseCall) {
            self.events.push(ReplyEvent::ToolCall { index: self.calls, name: name.into() });
            self.calls += 1;
        }
        let (expected, controls) = (&self.expected, &self.expected.controls);
        self.arguments = (part == Part::Call).then(|| match expected.calls.arguments {
            Arguments::Json | Arguments::Python => Reader::Literal(Literal::default()),
            Arguments::Bare(mark) => Reader::Literal(Literal::new(Some(controls.hide(mark)))),
            Arguments::Tagged { string, other, is_framed } => {
                let tool = expected.tools.list.iter().position(|tool| tool.name == name);
                Reader::Tagged(Tagged::new([string, other], is_framed, controls).into(), tool)
            }
        });
    }

    /// Gives out the white space that was held back, and then this.
    fn say(&mut self, text: &str) {
        let space = mem::take(&mut self.space);
        let kept = match mem::replace(&mut self.last, Last::Text) {
            Last::Prompt | Last::Text => &space,
            // SentencePiece puts a space before a turn's first word.
            Last::Turn => space.strip_prefix(' ').unwrap_or(&space).trim_start_matches(['\r', '\n']),
            Last::Mark | Last::Arguments => space.trim_start_matches(['\r', '\n']),
        };
        self.emit(kept);
        self.emit(text);
    }

    fn emit(&mut self, text: &str) {
        use ReplyEvent::{Arguments, Reasoning, Text};
        match (self.part, self.events.last_mut()) {
            _ if text.is_empty() => {}
            (Part::Text, Some(Text(own)))
            | (Part::Reasoning, Some(Reasoning(own)))
            | (Part::Call | Part::LooseCall, Some(Arguments { json: own, .. })) => *own += text,
            (Part::Text, _) => self.events.push(Text(text.into())),
            (Part::Reasoning, _) => self.events.push(Reasoning(text.into())),
            (Part::Call | Part::LooseCall, _) => {
                self.events.push(Arguments { index: self.calls - 1, json: text.into() })
            }
        }
    }
}
