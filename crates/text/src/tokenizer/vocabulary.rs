//! The list of tokens in a GGUF file, checked.

use tensorite_base::{Error, Result};
use tensorite_gguf::{FromValue, Metadata, Strings};
use tokenizers::models::bpe::Vocab;

/// The longest token, in bytes. Finding SentencePiece's merges takes time in the square of this.
const LONGEST_TOKEN: usize = 2048;

/// Tokens that end a turn, whether or not the metadata says so. Many files name only the end of a document.
const TURN_ENDS: [&str; 8] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
];

/// What a token is, from `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Normal,
    /// Stands for a character that has no token.
    Unknown,
    /// Marks structure, such as the end of a turn. Plain text never yields it.
    Control,
    /// Text that is always one token, such as `<think>`.
    UserDefined,
    Unused,
    /// One byte, spelt like `<0x0A>`.
    Byte,
}

pub(super) struct Vocabulary {
    pub(super) tokens: Vec<String>,
    pub(super) kinds: Vec<Kind>,
    pub(super) start: Option<u32>,
    pub(super) end: Option<u32>,
    pub(super) turn_ends: Vec<u32>,
}

impl Vocabulary {
    pub(super) fn read(metadata: &Metadata) -> Result<Self> {
        let tokens = Vec::from_iter(metadata.require::<&Strings>("tokenizer.ggml.tokens")?.iter().map(String::from));
        if let Some(id) = tokens.iter().position(|token| token.len() > LONGEST_TOKEN) {
            return Err(Error::unsupported(format!("token {id} is longer than the limit of {LONGEST_TOKEN} bytes")));
        }
        let count = tokens.len();
        let id = |name: &str| {
            let key = format!("tokenizer.ggml.{name}_token_id");
            match metadata.optional::<u32>(&key)? {
                Some(id) if id as usize >= count => {
                    Err(Error::malformed(format!("{key} is {id}, but there are only {count} tokens")))
                }
                id => Ok(id),
            }
        };
        let (start, end) = (id("bos")?, id("eos")?);
        let named = (0..).zip(&tokens).filter(|(_, token)| TURN_ENDS.contains(&token.as_str())).map(|(id, _)| id);
        let turn_ends = [end, id("eot")?, id("eom")?].into_iter().flatten().chain(named).collect();

        let mut vocabulary = Self { tokens, kinds: Vec::new(), start, end, turn_ends };
        let types = vocabulary.column::<i32>(metadata, "tokenizer.ggml.token_type")?;
        vocabulary.kinds = (0..count).map(|id| vocabulary.kind(id, types.map_or(1, |types| types[id]))).collect();
        Ok(vocabulary)
    }

    fn kind(&self, id: usize, code: i32) -> Kind {
        // Converters often mistype the tokens that fine-tuning added. A user must not be able to write those either.
        let token = self.tokens[id].as_str();
        let has_role = token.len() > 2 && [self.start, self.end].contains(&Some(id as u32));
        if has_role || TURN_ENDS.contains(&token) || code == 4 && token.starts_with("<|") && token.ends_with("|>") {
            return Kind::Control;
        }
        match code {
            _ if token.is_empty() => Kind::Unused,
            2 => Kind::Unknown,
            3 => Kind::Control,
            4 => Kind::UserDefined,
            5 => Kind::Unused,
            6 => Kind::Byte,
            _ => Kind::Normal,
        }
    }

    /// An array of the metadata with one entry for each token.
    pub(super) fn column<'a, T>(&self, metadata: &'a Metadata, key: &str) -> Result<Option<&'a [T]>>
    where
        &'a [T]: FromValue<'a>,
    {
        match metadata.optional::<&[T]>(key)? {
            Some(column) if column.len() != self.tokens.len() => {
                Err(Error::malformed(format!("{key} has {} entries for {} tokens", column.len(), self.tokens.len())))
            }
            column => Ok(column),
        }
    }

    pub(super) fn of_kind(&self, kind: Kind) -> impl Iterator<Item = (u32, &str)> {
        (0..).zip(&self.tokens).filter(move |(id, _)| self.kinds[*id as usize] == kind).map(|(id, t)| (id, t.as_str()))
    }

    /// The tokens that plain text may be made of.
    pub(super) fn mergeable(&self) -> Vocab {
        let mut ids = Vocab::with_capacity(self.tokens.len());
        for kind in [Kind::UserDefined, Kind::Byte, Kind::Normal] {
            ids.extend(self.of_kind(kind).map(|(id, token)| (token.to_owned(), id)));
        }
        ids
    }
}
