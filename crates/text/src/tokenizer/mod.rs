//! A model's tokenizer. GGUF's [`keys`] or a [`json`] file describe it, and both become one [`Pipeline`].

mod added;
mod charsmap;
mod decoder;
mod json;
mod keys;
mod letters;
mod model;
mod pair;
mod pattern;
mod pipeline;
mod pre_tokenizers;
mod roles;
mod step;
mod vocabulary;

pub use decoder::Decoder;
pub(crate) use decoder::PausedDecoder;
pub use pair::Pair;
pub(crate) use roles::THOUGHT_MARKS;

/// What conversion needs to describe a tokenizer in a GGUF file.
pub mod describe {
    pub use super::{
        added::{Added, number_added},
        keys::{is_encoder, keep_original, write_keys},
        model::merges_by_score,
        pipeline::Frame,
        roles::{MORE_ENDS, TEMPLATE_TOKENS},
    };
}

use added::Part;
use decoder::Decoding;
use pair::PairFrame;
use pipeline::{Frame, Pipeline};
use roles::Roles;
use std::borrow::Cow;
use step::Piece;
use tensorite_base::{Result, ensure};
use tensorite_gguf::Metadata;
use vocabulary::Vocabulary;

/// Turns text into a model's tokens and back: BPE, SentencePiece, WordPiece or Unigram.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    roles: Roles,
    pipeline: Pipeline,
    frame: Frame,
    pair_frame: Result<PairFrame>,
    decodings: Vec<Decoding>,
}

/// A text as an encoder reads it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sequence {
    /// The text's tokens, between those that the model expects around them.
    pub tokens: Vec<u32>,
    /// How many tokens were cut from the end of the text.
    pub dropped: usize,
}

impl Tokenizer {
    /// The tokenizer that a GGUF file describes. If the file holds the model's `tokenizer.json`, that one.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        keys::read(metadata)
    }

    /// The tokenizer that the contents of a `tokenizer.json` describe. It gives the ids of Hugging Face's Tokenizers
    /// library, without the file's padding and truncation. A step that it lacks is an error.
    pub fn from_json(contents: impl AsRef<[u8]>) -> Result<Self> {
        json::File::parse(&tensorite_files::decode_text(contents.as_ref())?)?.tokenizer(&Metadata::new())
    }

    /// How many tokens there are. A model may have more logits than this, as padding.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.tokens.len()
    }

    /// The token that the model expects before any text, if it expects one.
    pub fn start_token(&self) -> Option<u32> {
        self.frame.before.first().copied()
    }

    /// Whether generation stops at this token.
    pub fn ends_turn(&self, token: u32) -> bool {
        self.roles.turn_ends.contains(&token)
    }

    /// The tokens of plain text. No control token is added, and none is read: `<|im_end|>` stays ten characters.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.pipeline.encode(Piece::whole(text), false, &mut ids)?;
        Ok(ids)
    }

    /// Plain text between the start and end tokens that the model expects, such as BERT's `[CLS]` and `[SEP]`. The end
    /// of the text is cut so that there are at most `limit` tokens in all.
    pub fn encode_sequence(&self, text: &str, limit: usize) -> Result<Sequence> {
        let Frame { before, after } = &self.frame;
        let marks = before.len() + after.len();
        ensure!(limit > marks, "a limit of {limit} tokens leaves no room for text beside the {marks} that mark it");
        let ids = self.encode(text)?;
        let kept = ids.len().min(limit - marks);
        Ok(Sequence { tokens: [before, &ids[..kept], after].concat(), dropped: ids.len() - kept })
    }

    /// The tokens of a whole prompt from a trusted author. Control tokens are read, and the start token comes once,
    /// whether the text has it, the model expects it, or both.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.pipeline.encode(Piece::whole(text), true, &mut ids)?;
        Ok(self.started(ids))
    }

    /// The text of tokens, without control tokens.
    ///
    /// A `tokenizer.json` may drop the space that it put before the text. GGUF's keys alone keep it.
    pub fn decode(&self, tokens: &[u32]) -> String {
        Decoder::new(self, false).all(tokens)
    }

    /// A decoder for tokens that come one at a time and continue a text, so the first keeps its space.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(self, true)
    }

    /// As [`encode_prompt`](Self::encode_prompt), with a last word on the text between control tokens. Those are found
    /// before any normalizer runs, which could make one out of a user's text.
    pub(crate) fn encode_prompt_with(&self, text: &str, restore: impl Fn(&str) -> Cow<str>) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.pipeline.controls.cut(Piece::whole(text), true, |part| match part {
            Part::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Part::Text(Piece { text, head }) => {
                let text = restore(text);
                self.pipeline.encode(Piece { head: text.ceil_char_boundary(head.min(1)), text: &text }, false, &mut ids)
            }
        })?;
        Ok(self.started(ids))
    }

    fn started(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if !ids.starts_with(&self.frame.before) {
            ids.splice(..0, self.frame.before.iter().copied());
        }
        let start = self.start_token().or(self.roles.start).filter(|&id| self.vocabulary.printed(id).is_none());
        let starts = ids.iter().take_while(|&&id| Some(id) == start).count();
        ids.drain(..starts.saturating_sub(1));
        ids
    }

    /// What a token of the vocabulary is called.
    pub(crate) fn spelling(&self, token: u32) -> &str {
        &self.vocabulary.tokens[token as usize]
    }

    pub(crate) fn control_tokens(&self) -> impl Iterator<Item = &str> {
        self.pipeline.controls.tokens.iter().map(|token| token.content.as_str())
    }

    /// The id of the control token that is spelt so.
    pub(crate) fn control_token(&self, spelling: &str) -> Option<u32> {
        self.pipeline.controls.tokens.iter().find(|token| token.content == spelling).map(|token| token.id)
    }

    /// The tokens that templates know by name, such as `eos_token`, with their spellings.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        self.roles.named.iter().filter_map(|(name, spelling)| Some((name.as_str(), spelling.as_deref()?)))
    }
}
