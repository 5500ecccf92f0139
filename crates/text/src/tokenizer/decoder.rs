//! From tokens back to text, as they arrive.

use super::{
    Tokenizer,
    letters::{printed_bytes, spelt_byte},
    pattern::Pattern,
    step::{Budget, Piece, replace},
};
use std::{borrow::Cow, mem};

/// What WordPiece's decoder tidies, in this order.
const TIDIED: [(&str, &str); 11] = [
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" do not", " don't"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
];

/// One of the steps that a token's spelling goes through. They are those of `tokenizer.json`.
#[derive(PartialEq)]
pub(super) enum Decoding {
    /// Tokens spell bytes as GPT-2 does, and become one.
    ByteLevel,
    /// A run of tokens such as `<0x0A>` becomes one.
    ByteFallback,
    /// All tokens become one.
    Fuse,
    /// A space comes between tokens.
    Spaced,
    Replace(Pattern, String),
    /// Each token loses up to `count` of a character at its start.
    Strip {
        letter: char,
        count: usize,
    },
    /// A character stands for a space, and for nothing in the first token if `prefixed`.
    Metaspace {
        letter: char,
        prefixed: bool,
    },
    /// A token without the prefix starts a word.
    WordPiece {
        prefix: String,
        tidies: bool,
    },
    /// A suffix stands for a space, and for nothing in the last token.
    Suffix(String),
}

impl Decoding {
    /// Whether later steps get its tokens a part at a time.
    pub(super) fn joins(&self) -> bool {
        matches!(self, Self::ByteLevel | Self::ByteFallback | Self::Fuse)
    }

    /// How many times as long it can make a token, at most.
    pub(super) fn growth(&self) -> usize {
        match self {
            Self::Replace(pattern, content) => content.len().max(1) + usize::from(!pattern.is_one_character()),
            Self::Suffix(suffix) if suffix.is_empty() => 2,
            _ => 1,
        }
    }

    /// Whether it can work on a part of a token.
    pub(super) fn takes_parts(&self) -> bool {
        match self {
            Self::Replace(pattern, _) => pattern.is_one_character(),
            _ => matches!(self, Self::Fuse | Self::Strip { .. } | Self::Metaspace { .. }),
        }
    }
}

/// What a step remembers.
#[derive(Clone, Default)]
struct State {
    /// How many tokens have reached it.
    tokens: usize,
    /// The bytes of a character that has not ended.
    bytes: Vec<u8>,
    /// Whether the last token was a byte.
    in_bytes: bool,
    /// How many characters this token may still lose.
    strips: usize,
    /// A token that may be the last.
    held: Option<String>,
}

/// Turns tokens into text one at a time, and holds back a character until its last byte has come.
///
/// Control tokens, and ids beyond the vocabulary, have no text. Bytes that are not UTF-8 become U+FFFD.
pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    states: Vec<State>,
    text: String,
}

impl<'a> Decoder<'a> {
    /// With `continues`, the first token is not taken for the first of a text.
    pub(super) fn new(tokenizer: &'a Tokenizer, continues: bool) -> Self {
        let steps = &tokenizer.decodings;
        let fused = |at| steps[..at].iter().any(|step| matches!(step, Decoding::ByteLevel | Decoding::Fuse));
        // After a step that fuses, the text before is a part of the same token.
        let state = |at| State { tokens: if fused(at) { 1 } else { 2 } * usize::from(continues), ..State::default() };
        Self { tokenizer, states: (0..steps.len()).map(state).collect(), text: String::new() }
    }

    /// The text that this token completes, which may be none.
    pub fn push(&mut self, token: u32) -> String {
        if let Some(text) = self.tokenizer.vocabulary.printed(token) {
            self.feed(0, text, true);
        }
        mem::take(&mut self.text)
    }

    /// What was held back, such as U+FFFD for a character that never ended.
    pub fn finish(mut self) -> String {
        for (at, step) in self.tokenizer.decodings.iter().enumerate() {
            if let (Decoding::Suffix(suffix), Some(last)) = (step, self.states[at].held.take()) {
                self.feed(at + 1, &last.replace(suffix, ""), true);
            }
            self.end_bytes(at);
        }
        self.text
    }

    pub(crate) fn pause(self) -> PausedDecoder {
        PausedDecoder(self.states)
    }

    pub(super) fn all(mut self, tokens: &[u32]) -> String {
        let vocabulary = &self.tokenizer.vocabulary;
        tokens.iter().filter_map(|&token| vocabulary.printed(token)).for_each(|text| self.feed(0, text, true));
        self.finish()
    }

    fn end_bytes(&mut self, at: usize) {
        let bytes = mem::take(&mut self.states[at].bytes);
        if !bytes.is_empty() {
            self.feed(at + 1, &String::from_utf8_lossy(&bytes), false);
        }
    }

    /// Gives a step a token, or with `starts` false, more of the last one.
    fn feed(&mut self, at: usize, text: &str, starts: bool) {
        let Some(step) = self.tokenizer.decodings.get(at) else { return self.text.push_str(text) };
        let state = &mut self.states[at];
        state.tokens += usize::from(starts);
        let is_first = state.tokens == 1;
        let (text, starts): (Cow<str>, _) = match step {
            Decoding::ByteLevel => {
                state.bytes.extend(printed_bytes(text).unwrap_or_else(|| text.into()));
                (whole_characters(&mut state.bytes).into(), is_first)
            }
            Decoding::ByteFallback => match spelt_byte(text) {
                Some(byte) => {
                    state.bytes.push(byte);
                    (whole_characters(&mut state.bytes).into(), !mem::replace(&mut state.in_bytes, true))
                }
                None => {
                    state.in_bytes = false;
                    self.end_bytes(at);
                    (text.into(), true)
                }
            },
            Decoding::Fuse => (text.into(), starts && is_first),
            Decoding::Spaced => (if is_first { text.into() } else { format!(" {text}").into() }, true),
            Decoding::Replace(pattern, content) => {
                // Loading has bounded the growth, and refused patterns that can fail.
                let replaced = replace(Piece::whole(text), pattern, content, &Budget::new(text.len()));
                (replaced.map_or(text.into(), |replaced| replaced.1.into()), starts)
            }
            Decoding::Strip { letter, count } => {
                state.strips = if starts { *count } else { state.strips };
                let stripped = text.chars().take(state.strips).take_while(|c| c == letter).count();
                let rest = &text[stripped * letter.len_utf8()..];
                state.strips = if rest.is_empty() { state.strips - stripped } else { 0 };
                (rest.into(), starts)
            }
            Decoding::Metaspace { letter, prefixed } => {
                (text.replace(*letter, if is_first && *prefixed { "" } else { " " }).into(), starts)
            }
            Decoding::WordPiece { prefix, tidies } => {
                let spaced = || text.strip_prefix(prefix).map_or_else(|| format!(" {text}"), str::to_owned);
                let text = if is_first { text.to_owned() } else { spaced() };
                let tidied = TIDIED.iter().filter(|_| *tidies);
                (tidied.fold(text, |text, (from, to)| text.replace(from, to)).into(), true)
            }
            Decoding::Suffix(suffix) => match state.held.replace(text.to_owned()) {
                Some(earlier) => (earlier.replace(suffix, " ").into(), true),
                None => return,
            },
        };
        self.feed(at + 1, &text, starts);
    }
}

/// A [`Decoder`] that does not borrow its tokenizer between tokens.
#[derive(Clone)]
pub(crate) struct PausedDecoder(Vec<State>);

impl PausedDecoder {
    pub(crate) fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> String {
        let mut decoder = Decoder { tokenizer, states: mem::take(&mut self.0), text: String::new() };
        let text = decoder.push(token);
        *self = decoder.pause();
        text
    }

    /// What was held back. The decoder then starts anew.
    pub(crate) fn finish(&mut self, tokenizer: &Tokenizer) -> String {
        Decoder { tokenizer, states: mem::replace(self, tokenizer.decoder().pause()).0, text: String::new() }.finish()
    }
}

impl Tokenizer {
    /// What a token adds to a text, which may be a part of a character. A control token has no bytes.
    pub fn bytes(&self, token: u32) -> Option<Vec<u8>> {
        let text = self.vocabulary.printed(token)?;
        let own = self.decodings.iter().find_map(|step| match step {
            Decoding::ByteLevel => printed_bytes(text),
            Decoding::ByteFallback => spelt_byte(text).map(|byte| vec![byte]),
            _ => None,
        });
        Some(own.unwrap_or_else(|| self.decoder().all(&[token]).into()))
    }
}

/// Takes the text of all bytes but those of a last character that may yet end.
fn whole_characters(bytes: &mut Vec<u8>) -> String {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let ready = bytes.len() - if may_continue { tail.len() } else { 0 };
    String::from_utf8_lossy(bytes.drain(..ready).as_slice()).into_owned()
}
