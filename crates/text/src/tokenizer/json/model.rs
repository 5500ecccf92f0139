//! The `model` of a `tokenizer.json`. It is nearly all of the file, so its strings are borrowed where they can be.

use crate::tokenizer::model::{Bpe, BpeOptions, Ids, Model, Unigram, WordPiece, owned};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use std::{borrow::Cow, fmt};
use tensorite_base::{Error, Result};

/// The longest prefix or suffix of a piece, in bytes. It is written anew for each letter.
const LONGEST_AFFIX: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::tokenizer) enum ModelKind {
    Bpe,
    WordPiece,
    Unigram,
    WordLevel,
}

#[derive(Deserialize)]
pub(in crate::tokenizer) struct Description<'a> {
    r#type: Option<String>,
    #[serde(borrow)]
    pub(in crate::tokenizer) vocab: Vocab<'a>,
    #[serde(borrow)]
    merges: Option<Vec<Merge<'a>>>,
    /// Our addition, which the library ignores: each merge's rank, since SentencePiece's may be equal.
    ranks: Option<Vec<u32>>,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    #[serde(default)]
    pub(in crate::tokenizer) ignore_merges: bool,
}

impl Description<'_> {
    /// Older files name no type.
    pub(in crate::tokenizer) fn kind(&self) -> Result<ModelKind> {
        Ok(match self.r#type.as_deref() {
            Some("BPE") => ModelKind::Bpe,
            Some("WordPiece") => ModelKind::WordPiece,
            Some("Unigram") => ModelKind::Unigram,
            Some("WordLevel") => ModelKind::WordLevel,
            Some(other) => return Err(Error::unsupported(format!("the model {other:.80?} is not supported"))),
            None if self.merges.is_some() => ModelKind::Bpe,
            None if self.max_input_chars_per_word.is_some() => ModelKind::WordPiece,
            None if !self.vocab.scores.is_empty() => ModelKind::Unigram,
            None => ModelKind::WordLevel,
        })
    }

    pub(super) fn ids(&self) -> Ids<'_> {
        self.vocab.pieces.iter().map(|(token, id)| (&*token.0, *id)).collect()
    }

    pub(in crate::tokenizer) fn unknown(&self) -> Option<u32> {
        let is_unknown = |token: &str, id| self.unk_token.as_deref() == Some(token) || self.unk_id == Some(id);
        self.vocab.pieces.iter().rev().find(|(token, id)| is_unknown(&token.0, *id)).map(|piece| piece.1)
    }

    /// What stands before a WordPiece that continues a word.
    pub(in crate::tokenizer) fn prefix(&self) -> &str {
        self.continuing_subword_prefix.as_deref().unwrap_or("##")
    }

    pub(in crate::tokenizer) fn merges(&self) -> Result<Vec<(&str, &str, u32)>> {
        let rank = |at: usize| self.ranks.as_ref().and_then(|ranks| ranks.get(at).copied()).unwrap_or(at as u32);
        let merges = self.merges.iter().flatten().enumerate().map(|(at, merge)| match merge {
            Merge::Joined(both) => halves(both, rank(at)),
            Merge::Pair(left, right) => Ok((&*left.0, &*right.0, rank(at))),
        });
        merges.collect()
    }

    /// `ids` are the tokens that it may give.
    pub(super) fn build(&self, ids: &Ids) -> Result<Model> {
        let (unknown, byte_fallback) = (self.unknown(), self.byte_fallback == Some(true));
        let affixes =
            [&self.continuing_subword_prefix, &self.end_of_word_suffix].map(|it| it.clone().unwrap_or_default());
        if affixes.iter().any(|affix| affix.len() > LONGEST_AFFIX) {
            return Err(Error::unsupported(format!("the model's prefix or suffix has over {LONGEST_AFFIX} bytes")));
        }
        Ok(match self.kind()? {
            ModelKind::Bpe if self.dropout.is_some_and(|share| share != 0.0) => {
                return Err(Error::unsupported("the model's dropout makes its ids random; set it to null"));
            }
            ModelKind::Bpe if self.merges.is_none() => return Err(Error::malformed("the model has no merges")),
            ModelKind::Bpe => {
                let fuses_unknown = self.fuse_unk == Some(true) && unknown.is_some();
                let whole_words = self.ignore_merges;
                let options = BpeOptions { whole_words, affixes, byte_fallback, unknown, fuses_unknown };
                Model::Bpe(Bpe::new(ids, self.merges()?.into_iter(), options))
            }
            ModelKind::WordPiece => {
                let unknown = unknown.ok_or_else(|| Error::malformed("the vocabulary lacks the model's unk_token"))?;
                let later = ids.iter().filter_map(|(token, &id)| Some((token.strip_prefix(self.prefix())?.into(), id)));
                let longest_word = self.max_input_chars_per_word.unwrap_or(WordPiece::LONGEST_WORD);
                Model::WordPiece(WordPiece::new([owned(ids), later.collect()], longest_word, unknown))
            }
            ModelKind::Unigram if self.vocab.scores.len() < self.vocab.pieces.len() => {
                return Err(Error::malformed("a Unigram model's vocab should be a list of tokens with scores"));
            }
            ModelKind::Unigram => Model::Unigram(Unigram::new(ids, self.vocab.scores.clone(), unknown, byte_fallback)),
            ModelKind::WordLevel => Model::WordLevel { words: owned(ids), unknown },
        })
    }
}

/// The two tokens of a merge that is written with a space between them, and its rank.
pub(in crate::tokenizer) fn halves(merge: &str, rank: u32) -> Result<(&str, &str, u32)> {
    let wrong = || Error::malformed(format!("the merge {merge:.80?} is not two tokens and a space"));
    merge.split_once(' ').map(|(left, right)| (left, right, rank)).ok_or_else(wrong)
}

#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);

/// An object of tokens and their ids, or a list of tokens and their scores.
#[derive(Default)]
pub(in crate::tokenizer) struct Vocab<'a> {
    pub(super) pieces: Vec<(Text<'a>, u32)>,
    pub(in crate::tokenizer) scores: Vec<f64>,
}

impl<'de: 'a, 'a> Deserialize<'de> for Vocab<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de: 'a, 'a> Visitor<'de> for Vocab<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("tokens with their ids or scores")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(piece) = map.next_entry()? {
            self.pieces.push(piece);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some((token, score)) = list.next_element()? {
            self.pieces.push((token, self.scores.len() as u32));
            self.scores.push(score);
        }
        Ok(self)
    }
}

enum Merge<'a> {
    Joined(Cow<'a, str>),
    Pair(Text<'a>, Text<'a>),
}

impl<'de: 'a, 'a> Deserialize<'de> for Merge<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a merge: a string, or a pair of strings")
    }

    fn visit_borrowed_str<E>(self, both: &'de str) -> Result<Self::Value, E> {
        Ok(Merge::Joined(both.into()))
    }

    fn visit_str<E>(self, both: &str) -> Result<Self::Value, E> {
        Ok(Merge::Joined(both.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> Result<Self::Value, A::Error> {
        Deserialize::deserialize(de::value::SeqAccessDeserializer::new(pair))
            .map(|(left, right)| Merge::Pair(left, right))
    }
}
