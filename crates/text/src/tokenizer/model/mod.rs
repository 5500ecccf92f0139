//! The ways to spell one word in tokens.

mod bpe;
mod unigram;
mod word_piece;

pub use bpe::merges_by_score;
pub(super) use bpe::{Bpe, BpeOptions, Scratch};
pub(super) use unigram::Unigram;
pub(super) use word_piece::WordPiece;

use foldhash::HashMap;
use tensorite_base::{Error, Result};

/// The tokens that plain text may be made of.
pub(super) type Ids<'a> = HashMap<&'a str, u32>;

#[derive(PartialEq)]
pub(super) enum Model {
    Bpe(Bpe),
    WordPiece(WordPiece),
    Unigram(Unigram),
    WordLevel { words: HashMap<String, u32>, unknown: Option<u32> },
}

impl Model {
    pub(super) fn encode(&self, word: &str, scratch: &mut Scratch, ids: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::Bpe(model) => model.encode(word, scratch, ids),
            Self::WordPiece(model) => model.encode(word, ids),
            Self::Unigram(model) => model.encode(word, ids)?,
            Self::WordLevel { words, unknown } => {
                ids.push(words.get(word).or(unknown.as_ref()).copied().ok_or_else(|| no_token(word))?);
            }
        }
        Ok(())
    }
}

pub(super) fn owned(ids: &Ids) -> HashMap<String, u32> {
    ids.iter().map(|(&token, &id)| (token.to_owned(), id)).collect()
}

fn no_token(text: &str) -> Error {
    Error::unsupported(format!("the vocabulary has no token for {text:.80?}, and no unknown token"))
}

/// The tokens such as `<0x0A>`, which spell what has no token of its own.
#[derive(Default, PartialEq)]
struct Fallback(HashMap<u8, u32>);

impl Fallback {
    fn new(ids: &Ids, is_used: bool) -> Self {
        let bytes = (0..=u8::MAX).filter(|_| is_used);
        Self(bytes.filter_map(|byte| Some((byte, *ids.get(format!("<0x{byte:02X}>").as_str())?))).collect())
    }

    fn spell(&self, text: &str) -> Option<impl Iterator<Item = u32>> {
        text.bytes().all(|byte| self.0.contains_key(&byte)).then(|| text.bytes().map(|byte| self.0[&byte]))
    }
}
