//! Writes Lark for `llguidance`, whose lexer takes the longest match and never goes back.
//!
//! So each gap and each mark is a lexeme of its own, and free text is a lexeme that cannot hold the marks that end it.

use crate::reply::pattern::{Controls, Piece, is_of_name, is_stand_in};
use crate::reply::variants::Budget;
use serde_json::Value;
use std::collections::HashMap;
use tensorite_base::{Result, ensure};

/// The most bytes that a request's tools may become.
const LONGEST: usize = 16 << 20;

/// With no bound, a model that would rather say something else writes white space for ever.
const GAP: &str = "GAP: /[ \\t\\r\\n]{1,16}/\n";
const ANY_GAP: &str = "/[ \\t\\r\\n]*/";

pub(super) const ANY: &str = "/(?s:.*)/";

pub(super) struct Lark<'a> {
    pub(super) controls: &'a Controls,
    pub(super) source: String,
    pub(super) budget: Budget,
    /// The name of each body that has one.
    names: HashMap<String, String>,
    count: usize,
}

/// A way for free text to end.
pub(super) struct Exit<'a> {
    pub(super) marks: &'a [Piece],
    /// What follows the marks. None forbids them.
    pub(super) then: Option<&'a str>,
    pub(super) trigger: Trigger,
}

/// What commits a reply to an exit whose marks are plain text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Trigger {
    First,
    All,
    /// All, where the text starts.
    Leading,
}

impl<'a> Lark<'a> {
    pub(super) fn new(controls: &'a Controls) -> Self {
        Self { controls, source: GAP.into(), budget: Budget::default(), names: HashMap::new(), count: 0 }
    }

    /// A name for a rule that is defined later.
    pub(super) fn reserve(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.source += &format!("{name}: {body}\n");
    }

    pub(super) fn check_size(&self) -> Result<()> {
        ensure!(self.source.len() <= LONGEST, "the grammar of the tools is over the limit of {LONGEST} bytes");
        Ok(())
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        self.named(body.into(), false)
    }

    pub(super) fn lexeme(&mut self, body: &str) -> String {
        self.named(body.into(), true)
    }

    fn named(&mut self, body: String, is_lexeme: bool) -> String {
        let key = format!("{is_lexeme}{body}");
        if !self.names.contains_key(&key) {
            let name = if is_lexeme { self.reserve().to_uppercase() } else { self.reserve() };
            self.define(&name, &body);
            self.names.insert(key.clone(), name);
        }
        self.names[&key].clone()
    }

    /// Exactly this text, with the control tokens that it has stand-ins for.
    pub(super) fn text(&self, text: &str) -> String {
        let mut symbols = Vec::new();
        for run in text.split_inclusive(is_stand_in) {
            let control = run.chars().next_back().and_then(|c| self.controls.find(c));
            let plain = if control.is_some() { run.trim_end_matches(is_stand_in) } else { run };
            symbols.extend((!plain.is_empty()).then(|| quoted(plain)));
            symbols.extend(control.map(|(token, _)| format!("<[{token}]>")));
        }
        symbols.join(" ")
    }

    /// The pieces in a row, with `word` for the name or the key.
    pub(super) fn pieces(&self, pieces: &[Piece], word: &str) -> String {
        let joins_name = |at: usize| {
            at > 0
                && pieces[at - 1] == Piece::Name
                && pieces.get(at + 1).and_then(Piece::first_char).is_some_and(is_of_name)
        };
        let symbol = |(at, piece): (usize, &Piece)| match piece {
            Piece::Gap if joins_name(at) => "GAP".into(),
            Piece::Text(text) => self.text(text),
            Piece::Gap | Piece::Any => "GAP?".into(),
            Piece::Name | Piece::Key => word.into(),
            Piece::Id => "/[a-zA-Z0-9]{9}/".into(),
        };
        Vec::from_iter(pieces.iter().enumerate().map(symbol)).join(" ")
    }

    /// A pattern with no name in it.
    pub(super) fn marks(&self, pattern: &str) -> String {
        let gap = if pattern.starts_with(char::is_whitespace) { "GAP? " } else { "" };
        format!("{gap}{}", self.pieces(&self.controls.pattern(&[pattern]).0, ""))
    }

    /// Text that the lexeme `body` matches, up to one of the exits, or with `may_end` to none.
    pub(super) fn text_until(&mut self, body: &str, exits: &[Exit<'_>], may_end: bool) -> String {
        let (mut body, mut splits) = (body.to_owned(), Vec::new());
        for exit in exits {
            let plain = exit.marks.iter().take_while(|piece| !piece.is_control()).count();
            // A control token commits by itself, and the text before it is free.
            let is_sure = plain < exit.marks.len() && (plain <= 1 || exit.trigger != Trigger::First);
            let length = if exit.trigger == Trigger::First { plain.min(1) } else { plain };
            let length = exit.marks[..length].iter().rposition(|piece| *piece != Piece::Gap).map_or(0, |last| last + 1);
            let trigger = self.pieces(&exit.marks[..length], "");
            if !is_sure {
                let before = if exit.trigger == Trigger::Leading { ANY_GAP } else { ANY };
                body += &format!(" & ~({before} {} {ANY})", trigger.replace("GAP?", ANY_GAP));
            }
            splits.push((trigger, &exit.marks[length..]));
        }
        let body = self.lexeme(&body);
        // A lexeme cannot be empty.
        let some = self.lexeme(&format!("{body} & /(?s:.+)/"));
        let mut options = Vec::from_iter(may_end.then(|| format!("{some}?")));
        for (exit, (trigger, rest)) in exits.iter().zip(splits) {
            let Some(then) = exit.then else { continue };
            let start = match (exit.trigger, trigger.is_empty()) {
                (Trigger::Leading, true) => "GAP?".into(),
                (Trigger::Leading, false) => self.lexeme(&format!("GAP? {trigger}")),
                (_, true) => format!("{some}?"),
                (_, false) => self.lexeme(&format!("{body} {trigger}")),
            };
            options.push(format!("{start} {} {then}", self.pieces(rest, "")));
        }
        self.rule(&options.join(" | "))
    }
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', "\\u007F")
}
