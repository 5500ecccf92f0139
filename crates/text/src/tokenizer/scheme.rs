//! The ways to turn plain text into tokens. The two kinds of BPE merge neighbours, best pair first, and differ in how
//! text is spelt before that and in where the ranking of pairs comes from. [`WordPiece`] has no merges.

use super::{
    split::{Pattern, PreTokenizer, split},
    vocabulary::{Kind, Vocabulary, spelt_byte},
    word_piece::WordPiece,
};
use std::borrow::Cow;
use tensorite_base::{Error, Result};
use tensorite_gguf::{Metadata, Strings};
use tokenizers::{
    Model, NormalizedString,
    models::bpe::{BPE, Merges, Vocab},
};

/// SentencePiece's stand-in for a space.
pub(super) const SPACE: &str = "\u{2581}";

pub(super) enum Scheme {
    /// GPT-2's: text is cut into words, and each byte is spelt as a printable character. The file lists the merges.
    ByteLevel { model: BPE, pre: &'static PreTokenizer, patterns: Vec<Pattern> },
    /// Llama 2's: a text is one word, and a character that has no token falls back to its bytes. Tokens have scores.
    SentencePiece { model: BPE, space_prefix: bool },
    /// BERT's.
    WordPiece(WordPiece),
}

impl Scheme {
    pub(super) fn byte_level(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let pre = match metadata.optional("tokenizer.ggml.pre")? {
            None | Some("") => PreTokenizer::named(likely_pre_tokenizer(metadata, vocabulary))?,
            Some(name) => PreTokenizer::named(name)?,
        };
        let ids = vocabulary.mergeable();
        let mut merges = Merges::new();
        for merge in metadata.require::<&Strings>("tokenizer.ggml.merges")?.iter() {
            let (left, right) = merge
                .split_once(' ')
                .ok_or_else(|| Error::malformed(format!("the merge {merge:.80?} is not two tokens and a space")))?;
            // A merge that leads outside the vocabulary, or to a control token, must never apply.
            if [left, right, &[left, right].concat()].iter().all(|token| ids.contains_key(*token)) {
                merges.push((left.to_owned(), right.to_owned()));
            }
        }
        let model = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(pre.whole_words).cache_capacity(0);
        Ok(Self::ByteLevel { model: model.build().map_err(malformed)?, pre, patterns: pre.compile() })
    }

    pub(super) fn sentence_piece(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let scores = vocabulary.column::<f32>(metadata, "tokenizer.ggml.scores")?;
        let ids = vocabulary.mergeable();
        // Any two tokens that spell a third may merge, and the third's score ranks them.
        let mut pairs = Vec::new();
        for (id, token) in vocabulary.of_kind(Kind::Normal) {
            let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            let halves = halves.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
            pairs.extend(halves.map(|(left, right)| (scores.map_or(0.0, |scores| scores[id as usize]), left, right)));
        }
        // Among equal scores, as runs of spaces have, the leftmost pair wins: the one whose left half has grown most.
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.len().cmp(&a.1.len())));
        let merges = pairs.into_iter().map(|(_, left, right)| (left.to_owned(), right.to_owned())).collect();
        Ok(Self::SentencePiece {
            model: with_fallback(ids, merges, vocabulary)?,
            space_prefix: metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
        })
    }

    pub(super) fn word_piece(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        WordPiece::new(metadata, vocabulary).map(Self::WordPiece)
    }

    /// Whether prompts begin with the start token, where the file does not say.
    pub(super) fn adds_start(&self) -> bool {
        match self {
            Self::ByteLevel { pre, .. } => pre.adds_start,
            Self::SentencePiece { .. } | Self::WordPiece(_) => true,
        }
    }

    /// Appends the tokens of a text that lies between special tokens.
    pub(super) fn encode(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let mut merge = |model: &BPE, word: &str| {
            ids.extend(model.tokenize(word).map_err(malformed)?.iter().map(|token| token.id));
            Ok(())
        };
        match self {
            _ if text.is_empty() => Ok(()),
            Self::ByteLevel { model, pre, patterns } => {
                let text = if pre.composes && !text.is_ascii() { composed(text) } else { text.into() };
                split(patterns, &text, &mut |word| merge(model, &word.bytes().map(printable).collect::<String>()))
            }
            Self::SentencePiece { model, space_prefix } => {
                merge(model, &[if *space_prefix { SPACE } else { "" }, &text.replace(' ', SPACE)].concat())
            }
            Self::WordPiece(pieces) => pieces.encode(text, ids),
        }
    }

    /// Appends the bytes that a token stands for, which need not be whole characters.
    pub(super) fn spell(&self, token: &str, kind: Kind, bytes: &mut Vec<u8>) {
        match (self, kind) {
            (_, Kind::Control | Kind::Unused) => {}
            (_, Kind::Unknown) => bytes.extend("\u{FFFD}".bytes()),
            (_, Kind::Byte) => bytes.extend(spelt_byte(token)),
            (Self::SentencePiece { .. } | Self::WordPiece(_), _) => bytes.extend(token.replace(SPACE, " ").bytes()),
            (Self::ByteLevel { .. }, Kind::UserDefined) => bytes.extend(token.bytes()),
            (Self::ByteLevel { .. }, Kind::Normal) => match token.chars().map(byte_of).collect::<Option<Vec<_>>>() {
                Some(spelt) => bytes.extend(spelt),
                None => bytes.extend(token.bytes()),
            },
        }
    }
}

/// Files from before May 2024 name no pre-tokenizer. Most are of Qwen 1.5 or Llama 3, whose own are known.
fn likely_pre_tokenizer(metadata: &Metadata, vocabulary: &Vocabulary) -> &'static str {
    let name = match metadata.require("general.architecture") {
        Ok("qwen2") => "qwen2",
        _ if vocabulary.start.is_some_and(|id| vocabulary.tokens[id as usize] == "<|begin_of_text|>") => "llama-bpe",
        _ => "default",
    };
    tracing::warn!("the file names no pre-tokenizer, so {name:?} is assumed; a newer conversion may answer better");
    name
}

/// A model that spells a character with no token as bytes, or failing that as the unknown token.
fn with_fallback(mut ids: Vocab, merges: Merges, vocabulary: &Vocabulary) -> Result<BPE> {
    let mut model = BPE::builder().byte_fallback(true).cache_capacity(0);
    if let Some((id, unknown)) = vocabulary.of_kind(Kind::Unknown).next() {
        ids.insert(unknown.to_owned(), id);
        model = model.unk_token(unknown.to_owned());
    }
    model.vocab_and_merges(ids, merges).build().map_err(malformed)
}

fn malformed(error: tokenizers::Error) -> Error {
    Error::malformed(format!("the vocabulary is inconsistent: {error}"))
}

fn composed(text: &str) -> Cow<'_, str> {
    NormalizedString::from(text).nfc().get().to_owned().into()
}

/// GPT-2's spelling of a byte: itself if it is visible in Latin-1, and otherwise the next character from U+0100 on.
fn printable(byte: u8) -> char {
    let shift = match byte {
        0..=0x20 => 0x100,
        0x7F..=0xA0 => 0x121 - 0x7F,
        0xAD => 0x143 - 0xAD,
        _ => 0,
    };
    char::from_u32(u32::from(byte) + shift).expect("all below U+0144 are characters")
}

fn byte_of(letter: char) -> Option<u8> {
    (0..=u8::MAX).find(|&byte| printable(byte) == letter)
}
