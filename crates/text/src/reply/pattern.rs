//! The patterns in which formats are described.
//!
//! White space stands for any short run of it, or none. `$name`, `$key` and `$id` stand for those words, and `$any` for
//! a little text up to the next mark. A mark may be a control token for one model and plain text for another. So that
//! both are strings, and text is never taken for a token, each control token becomes one of Unicode's noncharacters.

use super::formats::{Calls, Thought};
use crate::Tokenizer;
use std::{cmp::Reverse, ops::RangeInclusive};

const STAND_INS: RangeInclusive<char> = '\u{FDD0}'..='\u{FDEF}';

/// The most white space in a gap. It is more than a grammar allows in a row, even where several of its gaps meet.
const WIDEST_GAP: usize = 128;

/// The most bytes in a name, a key or an id.
pub(super) const LONGEST_WORD: usize = 128;

pub(crate) fn is_stand_in(c: char) -> bool {
    STAND_INS.contains(&c)
}

/// Text from a model or a user, in which nothing can pass for a control token.
pub(crate) fn without_stand_ins(text: &str) -> String {
    text.replace(is_stand_in, "\u{FFFD}")
}

pub(super) fn is_space(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\r' | '\n')
}

pub(super) fn is_of_name(c: char) -> bool {
    c.is_alphanumeric() || "_-./".contains(c)
}

/// The control tokens that a format spells.
#[derive(Clone, Default)]
pub(crate) struct Controls(Vec<(char, u32, String)>);

impl Controls {
    pub(crate) fn new(tokenizer: &Tokenizer, thought: Option<&Thought>, calls: &Calls) -> Self {
        let all = Vec::from_iter(thought.into_iter().flat_map(Thought::patterns).chain(calls.patterns())).join("\0");
        let is_mark = |spelling: &&str| spelling.len() > 2 && !spelling.contains(['$', ' ']) && all.contains(spelling);
        let mut spellings = Vec::from_iter(tokenizer.control_tokens().filter(is_mark));
        spellings.sort_by_key(|spelling| Reverse(spelling.len()));
        let entry = |(c, spelling): (char, &str)| Some((c, tokenizer.control_token(spelling)?, spelling.into()));
        Self(STAND_INS.zip(spellings).filter_map(entry).collect())
    }

    /// A part of a format, with stand-ins for its control tokens.
    pub(super) fn hide(&self, text: &str) -> String {
        self.0.iter().fold(text.into(), |text, (c, _, spelling)| text.replace(spelling, &c.to_string()))
    }

    pub(super) fn stand_in(&self, token: u32) -> Option<char> {
        self.0.iter().find(|control| control.1 == token).map(|control| control.0)
    }

    /// The token and the spelling that a character stands for.
    pub(crate) fn find(&self, stand_in: char) -> Option<(u32, &str)> {
        self.0.iter().find(|control| control.0 == stand_in).map(|control| (control.1, &*control.2))
    }

    /// The pattern of these parts in a row. It starts at its first mark.
    pub(super) fn pattern(&self, parts: &[&str]) -> Pattern {
        let (source, mut pieces) = (self.hide(&parts.concat()), Vec::new());
        let mut rest = source.trim_start();
        while let Some(c) = rest.chars().next() {
            let slots = [("$name", Piece::Name), ("$key", Piece::Key), ("$id", Piece::Id), ("$any", Piece::Any)];
            let (length, piece) = match slots.into_iter().find(|slot| rest.starts_with(slot.0)) {
                Some((slot, piece)) => (slot.len(), piece),
                None if is_space(c) => (rest.len() - rest.trim_start().len(), Piece::Gap),
                None if is_stand_in(c) => (c.len_utf8(), Piece::Text(c.into())),
                None => {
                    let length = rest.find(|c| c == '$' || is_space(c) || is_stand_in(c)).unwrap_or(rest.len());
                    (length, Piece::Text(rest[..length].into()))
                }
            };
            pieces.push(piece);
            rest = &rest[length..];
        }
        Pattern(pieces)
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum Piece {
    /// Plain text, or one stand-in.
    Text(String),
    Gap,
    Name,
    Key,
    Id,
    Any,
}

impl Piece {
    pub(super) fn is_control(&self) -> bool {
        matches!(self, Self::Text(text) if text.starts_with(is_stand_in))
    }

    pub(super) fn first_char(&self) -> Option<char> {
        if let Self::Text(text) = self { text.chars().next() } else { None }
    }
}

#[derive(Clone)]
pub(super) struct Pattern(pub(super) Vec<Piece>);

/// Whether a text starts with a pattern.
#[derive(PartialEq)]
pub(super) enum Match<'a> {
    No,
    /// More text will tell.
    Maybe,
    Yes {
        /// The name or the key.
        word: &'a str,
        rest: &'a str,
    },
}

impl Pattern {
    pub(super) fn starts_with_control(&self) -> bool {
        self.0.first().is_some_and(Piece::is_control)
    }

    pub(super) fn find<'a>(&self, text: &'a str) -> Match<'a> {
        let (mut word, mut rest) = ("", text);
        for (at, piece) in self.0.iter().enumerate() {
            let next = self.0.get(at + 1).and_then(Piece::first_char);
            let (belongs, lengths): (&dyn Fn(char) -> bool, _) = match piece {
                Piece::Text(own) => match rest.strip_prefix(own) {
                    Some(after) => {
                        rest = after;
                        continue;
                    }
                    None if own.starts_with(rest) => return Match::Maybe,
                    None => return Match::No,
                },
                Piece::Gap => (&is_space, 0..=WIDEST_GAP),
                Piece::Name | Piece::Id => (&is_of_name, 1..=LONGEST_WORD),
                Piece::Key => (&|c| Some(c) != next, 1..=LONGEST_WORD),
                Piece::Any => (&|c| Some(c) != next, 0..=LONGEST_WORD),
            };
            let end = rest.char_indices().find(|&(length, c)| !belongs(c) || length > *lengths.end());
            let Some((length, _)) = end else { return Match::Maybe };
            if !lengths.contains(&length) {
                return Match::No;
            }
            if matches!(piece, Piece::Name | Piece::Key) {
                word = &rest[..length];
            }
            rest = &rest[length..];
        }
        Match::Yes { word, rest }
    }
}
