//! Added tokens: those that are found by their spelling, before a text is cut into words.

use super::step::Piece;
use aho_corasick::{AhoCorasick, MatchKind};
use regex_syntax::is_word_character;
use serde::{Deserialize, Serialize};
use tensorite_base::{Error, Result};

/// An added token, as `tokenizer.json` and `tokenizer_config.json` describe it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Added {
    /// Its id.
    #[serde(default)]
    pub id: u32,
    /// Its spelling.
    pub content: String,
    /// It is not found inside a word.
    #[serde(default)]
    pub single_word: bool,
    /// It swallows the white space before it.
    #[serde(default)]
    pub lstrip: bool,
    /// It swallows the white space after it.
    #[serde(default)]
    pub rstrip: bool,
    /// It is normalized, and looked for in the normalized text.
    #[serde(default)]
    pub normalized: bool,
    /// It is a control token.
    #[serde(default)]
    pub special: bool,
}

/// Gives added tokens the ids that the Tokenizers library does, whatever ids they state: a token of the model keeps its
/// own, and the others follow the model's `count` tokens in order. Of two that are spelt alike, the later counts.
pub fn number_added(added: Vec<Added>, count: usize, id_of: impl Fn(&str) -> Option<u32>) -> Vec<Added> {
    let (mut numbered, mut places, mut next) = (Vec::<Added>::new(), foldhash::HashMap::default(), count as u32..);
    for token in added.into_iter().filter(|token| !token.content.is_empty()) {
        let at = *places.entry(token.content.clone()).or_insert(numbered.len());
        match numbered.get_mut(at) {
            Some(earlier) => *earlier = Added { id: earlier.id, ..token },
            None => numbered.extend(id_of(&token.content).or_else(|| next.next()).map(|id| Added { id, ..token })),
        }
    }
    numbered
}

pub(super) enum Part<'a> {
    Token(u32),
    Text(Piece<'a>),
}

pub(super) struct Finder {
    automaton: AhoCorasick,
    pub(super) tokens: Vec<Added>,
}

impl PartialEq for Finder {
    fn eq(&self, other: &Self) -> bool {
        self.tokens == other.tokens
    }
}

impl Finder {
    pub(super) fn new(tokens: impl IntoIterator<Item = Added>) -> Result<Self> {
        let mut tokens: Vec<_> = tokens.into_iter().filter(|token| !token.content.is_empty()).collect();
        tokens.sort_by_key(|token| token.id);
        let spellings = tokens.iter().map(|token| &token.content);
        let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        Ok(Self { automaton: automaton.map_err(|error| Error::unsupported(format!("added tokens: {error}")))?, tokens })
    }

    /// Hands over the tokens and the texts between them. Control tokens stay text unless `reads_controls`.
    pub(super) fn cut(
        &self,
        piece: Piece,
        reads_controls: bool,
        mut each: impl FnMut(Part) -> Result<()>,
    ) -> Result<()> {
        let (text, mut done) = (piece.text, 0);
        for found in (!self.tokens.is_empty()).then(|| self.automaton.find_iter(text)).into_iter().flatten() {
            let (token, start, end) = (&self.tokens[found.pattern()], found.start(), found.end());
            let in_word = || text[..start].ends_with(is_word_character) || text[end..].starts_with(is_word_character);
            if token.special && !reads_controls || token.single_word && in_word() {
                continue;
            }
            // A token of white space may lie in what the one before it swallowed.
            if token.lstrip && end <= done {
                continue;
            }
            let before = &text[done.min(start)..start];
            let before = if token.lstrip { before.trim_end() } else { before };
            each(Part::Text(piece.slice(done..done + before.len())))?;
            each(Part::Token(token.id))?;
            done = if token.rstrip { text.len() - text[end.max(done)..].trim_start().len() } else { end };
        }
        each(Part::Text(piece.slice(done..text.len())))
    }
}
