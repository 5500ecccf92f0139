//! The list of tokens, and what kind each is.

use super::model::Ids;
use foldhash::HashMap;
use tensorite_base::{Error, Result};

/// The longest token, in bytes. Finding SentencePiece's merges takes time in the square of this.
const LONGEST_TOKEN: usize = 2048;

/// What a token is, with its number in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Normal = 1,
    /// Stands for a character that has no token.
    Unknown = 2,
    /// Marks structure, such as the end of a turn. Plain text never yields it.
    Control = 3,
    /// Text that is always one token, such as `<think>`.
    UserDefined = 4,
    Unused = 5,
    /// One byte, spelt like `<0x0A>`.
    Byte = 6,
}

pub(super) struct Vocabulary {
    pub(super) tokens: Vec<String>,
    pub(super) kinds: Vec<Kind>,
    /// The few tokens that a decoder gets in another spelling.
    pub(super) respelt: HashMap<u32, String>,
}

impl Vocabulary {
    pub(super) fn new(tokens: Vec<String>, kinds: Vec<Kind>) -> Result<Self> {
        check_lengths(tokens.iter().map(String::as_str))?;
        Ok(Self { tokens, kinds, respelt: HashMap::default() })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &str, Kind)> {
        self.tokens.iter().zip(&self.kinds).zip(0..).map(|((token, &kind), id)| (id, token.as_str(), kind))
    }

    pub(super) fn of_kind(&self, kind: Kind) -> impl Iterator<Item = (u32, &str)> {
        self.iter().filter(move |token| token.2 == kind).map(|(id, token, _)| (id, token))
    }

    /// The tokens that plain text may be made of.
    pub(super) fn mergeable(&self) -> Ids<'_> {
        let mut ids = Ids::default();
        ids.reserve(self.tokens.len());
        for kind in [Kind::UserDefined, Kind::Byte, Kind::Normal] {
            ids.extend(self.of_kind(kind).map(|(id, token)| (token, id)));
        }
        ids
    }

    /// What a decoder gets for a token, if anything.
    pub(super) fn printed(&self, id: u32) -> Option<&str> {
        let is_printed = !matches!(self.kinds.get(id as usize)?, Kind::Control | Kind::Unused);
        is_printed.then(|| self.respelt.get(&id).unwrap_or(&self.tokens[id as usize]).as_str())
    }
}

pub(super) fn check_lengths<'a>(mut tokens: impl Iterator<Item = &'a str>) -> Result<()> {
    tokens.find(|token| token.len() > LONGEST_TOKEN).map_or(Ok(()), |token| {
        let start = &token[..token.floor_char_boundary(40)];
        Err(Error::unsupported(format!("the token that starts {start:?} is over the limit of {LONGEST_TOKEN} bytes")))
    })
}
