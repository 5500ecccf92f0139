//! BERT's tokenizer: text is normalised and cut into words, and a word into the longest pieces that there are.
//!
//! GGUF spells a piece that starts a word with `▁` before it, where BERT's own files put `##` before the others.

use super::{
    Specials,
    scheme::SPACE,
    vocabulary::{Kind, Vocabulary},
};
use std::collections::HashMap;
use tensorite_base::{Error, Result};
use tensorite_gguf::Metadata;
use unicode_categories::UnicodeCategories;
use unicode_normalization_alignments::UnicodeNormalization;

/// A word of more characters is unknown, as in the original. This also keeps the time linear.
const LONGEST_WORD: usize = 100;

pub(super) struct WordPiece {
    normalizer: Normalizer,
    /// Tokens that fine-tuning added. They are found anywhere in the normalised text, inside words too.
    added: Specials,
    /// The pieces that start a word, and those that continue one.
    pieces: [HashMap<String, u32>; 2],
    /// The bytes of the longest piece.
    longest: usize,
    unknown: u32,
}

impl WordPiece {
    pub(super) fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let (Some(_), Some(_), Some(unknown)) = (vocabulary.start, vocabulary.end, vocabulary.unknown) else {
            return Err(Error::malformed("the WordPiece vocabulary lacks one of [CLS], [SEP] and [UNK]"));
        };
        let lowercase = metadata.optional("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
        let strip_accents = metadata.optional("tokenizer.ggml.normalizer.strip_accents")?.unwrap_or(lowercase);
        let normalizer = Normalizer { lowercase, strip_accents };

        let mut pieces = [HashMap::new(), HashMap::new()];
        for (id, token) in vocabulary.of_kind(Kind::Normal) {
            let start = token.strip_prefix(SPACE).filter(|rest| !rest.is_empty());
            pieces[usize::from(start.is_none())].insert(start.unwrap_or(token).to_owned(), id);
        }
        let added = vocabulary.of_kind(Kind::UserDefined);
        let added = added.map(|(id, token)| (id, normalizer.apply(token.strip_prefix(SPACE).unwrap_or(token))));
        Ok(Self {
            added: Specials::new(added.filter(|(_, token)| !token.is_empty()))?,
            longest: pieces.iter().flat_map(HashMap::keys).map(String::len).max().unwrap_or(0),
            normalizer,
            pieces,
            unknown,
        })
    }

    pub(super) fn encode(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        self.added.encode(&self.normalizer.apply(text), ids, |text, ids| {
            for word in words(text) {
                let before = ids.len();
                if self.spell(word, ids).is_none() {
                    ids.truncate(before);
                    ids.push(self.unknown);
                }
            }
            Ok(())
        })
    }

    /// Appends a word's pieces, and gives `None` if they do not reach its end.
    fn spell(&self, word: &str, ids: &mut Vec<u32>) -> Option<()> {
        if word.chars().nth(LONGEST_WORD).is_some() {
            return None;
        }
        let mut rest = word;
        while !rest.is_empty() {
            let pieces = &self.pieces[usize::from(rest.len() < word.len())];
            let mut ends = (1..=rest.len().min(self.longest)).rev();
            let (end, &id) = ends.find_map(|end| Some((end, pieces.get(rest.get(..end)?)?)))?;
            ids.push(id);
            rest = &rest[end..];
        }
        Some(())
    }
}

struct Normalizer {
    lowercase: bool,
    strip_accents: bool,
}

impl Normalizer {
    fn apply(&self, text: &str) -> String {
        let mut result = String::with_capacity(text.len());
        let mut push = |c: char| if self.lowercase { result.extend(c.to_lowercase()) } else { result.push(c) };
        // Most characters are ASCII, and need not be looked up in the tables.
        let kept = text.chars().filter(|&c| matches!(c, ' '..='~' | '\t' | '\n' | '\r') || !is_invisible(c));
        if self.strip_accents && !text.is_ascii() {
            kept.nfd().map(|(c, _)| c).filter(|c| c.is_ascii() || !c.is_mark_nonspacing()).for_each(&mut push);
        } else {
            kept.for_each(&mut push);
        }
        result
    }
}

fn is_invisible(c: char) -> bool {
    c == char::REPLACEMENT_CHARACTER || c.is_other()
}

/// White space parts words, and each punctuation mark and Chinese character is a word.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.split_whitespace().flat_map(|run| run.split_inclusive(stands_alone));
    let halves = parts.map(|part| part.split_at(part.strip_suffix(stands_alone).unwrap_or(part).len()));
    halves.flat_map(<[_; 2]>::from).filter(|word| !word.is_empty())
}

fn stands_alone(c: char) -> bool {
    match u32::from(c) {
        ..0x80 => c.is_ascii_punctuation(),
        // The blocks of CJK ideographs, with the bounds that Hugging Face's tokenizer gives them.
        0x3400..0x4DC0 | 0x4E00..0xA000 | 0xF900..0xFB00 => true,
        0x20000..0x2A6E0 | 0x2A700..0x2B820 | 0x2B920..0x2CEB0 | 0x2F800..0x2FA20 => true,
        _ => c.is_punctuation(),
    }
}
