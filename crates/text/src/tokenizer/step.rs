//! The steps that normalizers and pre-tokenizers are made of. Each rewrites a piece of text, or cuts it up.

use super::{
    letters::{Spelling, is_punctuation},
    pattern::Pattern,
};
use serde::Deserialize;
use std::{borrow::Cow, cell::Cell, ops::Range};
use tensorite_base::{Error, Result};

/// A part of a text.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub(super) text: &'a str,
    /// How many of its bytes come from the whole text's first character. [`When::First`] asks whether any do.
    pub(super) head: usize,
}

impl<'a> Piece<'a> {
    pub(super) fn whole(text: &'a str) -> Self {
        Self { text, head: text.ceil_char_boundary(1) }
    }

    pub(super) fn slice(self, range: Range<usize>) -> Self {
        Self { head: self.head.saturating_sub(range.start).min(range.len()), text: &self.text[range] }
    }
}

#[derive(PartialEq)]
pub(super) enum Step {
    Respell(Spelling),
    Replace(Pattern, String),
    Prepend(String, When),
    Strip {
        left: bool,
        right: bool,
    },
    /// `invert` swaps the matches and the gaps.
    Split {
        pattern: Pattern,
        matches: Matches,
        invert: bool,
    },
}

/// Which pieces get a prefix.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum When {
    Always,
    /// Those that lack it.
    Missing,
    /// The first of a text, if it lacks it.
    First,
}

/// What a split does with its matches.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
pub(super) enum Matches {
    #[default]
    Isolated,
    Removed,
    Contiguous,
    MergedWithPrevious,
    MergedWithNext,
}

/// The bytes that steps may still write. A tokenizer comes with a model, and each of its steps could double a text.
pub(super) struct Budget(Cell<usize>);

impl Budget {
    const GROWTH: usize = 128;

    pub(super) fn new(bytes: usize) -> Self {
        Self(Cell::new(bytes.saturating_mul(Self::GROWTH).saturating_add(1 << 20)))
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        let over = || Error::unsupported(format!("the tokenizer's steps write over {} times the text", Self::GROWTH));
        self.0.get().checked_sub(bytes).map(|left| self.0.set(left)).ok_or_else(over)
    }
}

impl Step {
    pub(super) fn split(pattern: Pattern, matches: Matches) -> Self {
        Self::Split { pattern, matches, invert: false }
    }

    pub(super) fn at_spaces() -> Self {
        Self::split(Pattern::class("white space", char::is_whitespace), Matches::Removed)
    }

    pub(super) fn at_punctuation(matches: Matches) -> Self {
        Self::split(Pattern::class("punctuation", is_punctuation), matches)
    }

    /// BERT's normalizer.
    pub(super) fn bert(cleans: bool, spaces_ideographs: bool, strips_accents: bool, lowercases: bool) -> Vec<Self> {
        let steps = [
            (cleans, Spelling::Clean),
            (spaces_ideographs, Spelling::SpacedIdeographs),
            (strips_accents, Spelling::Nfd),
            (strips_accents, Spelling::NoAccents),
            (lowercases, Spelling::Lowercase),
        ];
        steps.into_iter().filter(|step| step.0).map(|step| Self::Respell(step.1)).collect()
    }
}

/// Hands over the pieces that the steps make of one, in order. None is empty.
pub(super) fn run(
    steps: &[Step],
    piece: Piece,
    budget: &Budget,
    each: &mut dyn FnMut(Piece) -> Result<()>,
) -> Result<()> {
    let (mut text, mut head) = (Cow::Borrowed(piece.text), piece.head);
    for (at, step) in steps.iter().enumerate() {
        if text.is_empty() {
            break;
        }
        let piece = Piece { text: &text, head };
        let rewritten = match step {
            Step::Split { pattern, matches, invert } => {
                return split(piece, pattern, *matches, *invert, |part| run(&steps[at + 1..], part, budget, each));
            }
            Step::Respell(spelling) => {
                let Some(respelt) = spelling.apply(&text)? else { continue };
                budget.spend(respelt.len())?;
                let head = spelling.apply(&text[..head])?.map_or(head, |start| start.len());
                (respelt.ceil_char_boundary(head), respelt)
            }
            Step::Replace(pattern, content) => replace(piece, pattern, content, budget)?,
            Step::Prepend(prefix, when) => {
                if *when != When::Always && text.starts_with(prefix) || *when == When::First && head == 0 {
                    continue;
                }
                budget.spend(prefix.len())?;
                (if head > 0 { head + prefix.len() } else { 0 }, [prefix, piece.text].concat())
            }
            Step::Strip { left, right } => {
                let end = if *right { text.trim_end().len() } else { text.len() };
                let kept = piece.slice(if *left { end - text[..end].trim_start().len() } else { 0 }..end);
                (kept.head, kept.text.to_owned())
            }
        };
        (head, text) = (rewritten.0, rewritten.1.into());
    }
    if text.is_empty() { Ok(()) } else { each(Piece { text: &text, head }) }
}

/// The new head and the new text. A replacement counts as coming from the last character that it replaces.
pub(super) fn replace(piece: Piece, pattern: &Pattern, content: &str, budget: &Budget) -> Result<(usize, String)> {
    let (mut head, mut text) = (0, String::with_capacity(piece.text.len()));
    pattern.cut(piece.text, |range, is_match| {
        let part = match is_match {
            true => Piece { text: content, head: if range.end.max(1) <= piece.head { content.len() } else { 0 } },
            false => piece.slice(range),
        };
        head += part.head;
        budget.spend(part.text.len()).map(|()| text += part.text)
    })?;
    Ok((head, text))
}

fn split(
    piece: Piece,
    pattern: &Pattern,
    matches: Matches,
    invert: bool,
    mut each: impl FnMut(Piece) -> Result<()>,
) -> Result<()> {
    // Where the open piece starts, and whether its last part is a match.
    let (mut start, mut was_match) = (0, false);
    let mut close = |range: Range<usize>, was_match| match range.is_empty() || was_match && matches == Matches::Removed
    {
        true => Ok(()),
        false => each(piece.slice(range)),
    };
    pattern.cut(piece.text, |range, is_match| {
        let is_match = is_match != invert;
        let joins = match matches {
            Matches::Isolated | Matches::Removed => false,
            Matches::Contiguous => is_match == was_match,
            Matches::MergedWithPrevious => is_match && !was_match,
            Matches::MergedWithNext => was_match && !is_match,
        };
        if !joins {
            close(start..range.start, was_match)?;
            start = range.start;
        }
        was_match = is_match;
        Ok(())
    })?;
    close(start..piece.text.len(), was_match)
}
