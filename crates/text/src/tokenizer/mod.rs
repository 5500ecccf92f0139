//! From text to tokens: special tokens are picked out first, and a [`Scheme`] encodes what lies between them.

mod decoder;
mod scheme;
mod split;
mod vocabulary;
mod word_piece;

pub use decoder::Decoder;

use aho_corasick::{AhoCorasick, MatchKind};
use scheme::Scheme;
use std::borrow::Cow;
use tensorite_base::{Error, Result, ensure};
use tensorite_gguf::Metadata;
use vocabulary::{Kind, Vocabulary};

/// A model's vocabulary, byte-level BPE, SentencePiece or WordPiece. Encoding takes about linear time on any text.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    scheme: Scheme,
    control: Specials,
    user_defined: Specials,
    adds_start: bool,
    adds_end: bool,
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
    /// The tokenizer that a GGUF file describes.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let build = match metadata.optional("tokenizer.ggml.model")? {
            Some("gpt2") => Scheme::byte_level,
            Some("llama") => Scheme::sentence_piece,
            Some("bert") => Scheme::word_piece,
            None | Some("none" | "no_vocab") => {
                return Err(Error::unsupported("the model has no vocabulary, so it takes token ids but not text"));
            }
            Some(other) => {
                return Err(Error::unsupported(format!(
                    "the tokenizer {other:?} is not supported; these are: gpt2 (byte-level BPE), llama (SentencePiece), \
                     bert (WordPiece)"
                )));
            }
        };
        let vocabulary = Vocabulary::read(metadata)?;
        let scheme = build(metadata, &vocabulary)?;
        // BERT always has its two marks, and its files' flags do not speak of them.
        let framed = matches!(scheme, Scheme::WordPiece(_));
        Ok(Self {
            control: Specials::new(vocabulary.of_kind(Kind::Control))?,
            user_defined: Specials::new(vocabulary.of_kind(Kind::UserDefined))?,
            adds_start: framed || metadata.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(scheme.adds_start()),
            adds_end: framed || metadata.optional("tokenizer.ggml.add_eos_token")?.unwrap_or(false),
            vocabulary,
            scheme,
        })
    }

    /// How many tokens there are. A model may have more logits than this, as padding.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.tokens.len()
    }

    /// The token that the model expects before any text, if it expects one.
    pub fn start_token(&self) -> Option<u32> {
        self.vocabulary.start.filter(|_| self.adds_start)
    }

    /// Whether generation stops at this token.
    pub fn ends_turn(&self, token: u32) -> bool {
        self.vocabulary.turn_ends.contains(&token)
    }

    /// The tokens of plain text. No control token is added, and none is read: `<|im_end|>` stays ten characters.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        self.encode_plain(text, &mut ids)?;
        Ok(ids)
    }

    /// Plain text between the start and end tokens that the model expects, such as BERT's `[CLS]` and `[SEP]`. The end
    /// of the text is cut so that there are at most `limit` tokens in all.
    pub fn encode_sequence(&self, text: &str, limit: usize) -> Result<Sequence> {
        let (mut tokens, end) = (Vec::from_iter(self.start_token()), self.vocabulary.end.filter(|_| self.adds_end));
        let marks = tokens.len() + end.iter().len();
        ensure!(limit > marks, "a limit of {limit} tokens leaves no room for text beside the {marks} that mark it");
        self.encode_plain(text, &mut tokens)?;
        let dropped = (tokens.len() + end.iter().len()).saturating_sub(limit);
        Ok(Sequence { tokens: [&tokens[..tokens.len() - dropped], end.as_slice()].concat(), dropped })
    }

    /// The tokens of a whole prompt from a trusted author. Control tokens are read, and the start token comes once,
    /// whether the text has it, the model expects it, or both.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_prompt_with(text, |plain| plain.into())
    }

    /// The text of tokens, without control tokens. SentencePiece's leading space is kept.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut decoder = self.decoder();
        tokens.iter().map(|&token| decoder.push(token)).collect::<String>() + &decoder.finish()
    }

    /// A decoder for tokens that come one at a time.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(self)
    }

    /// As [`encode_prompt`](Self::encode_prompt), with a last word on the text between control tokens.
    pub(crate) fn encode_prompt_with(&self, text: &str, restore: impl Fn(&str) -> Cow<str>) -> Result<Vec<u32>> {
        let mut ids = Vec::from_iter(self.start_token());
        self.control.encode(text, &mut ids, |plain, ids| self.encode_plain(&restore(plain), ids))?;
        let starts = ids.iter().take_while(|&&id| Some(id) == self.vocabulary.start).count();
        ids.drain(..starts.saturating_sub(1));
        Ok(ids)
    }

    fn encode_plain(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        self.user_defined.encode(text, ids, |text, ids| self.scheme.encode(text, ids))
    }

    pub(crate) fn control_tokens(&self) -> impl Iterator<Item = &str> {
        self.vocabulary.of_kind(Kind::Control).map(|(_, token)| token)
    }

    /// The tokens that templates know by name, such as `eos_token`, with their spellings.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        self.vocabulary.named.iter().map(|&(name, id)| (name, &self.vocabulary.tokens[id as usize][..]))
    }
}

/// Tokens that are found by their spelling, not made by merges.
struct Specials {
    finder: AhoCorasick,
    ids: Vec<u32>,
}

impl Specials {
    fn new(tokens: impl Iterator<Item = (u32, impl AsRef<[u8]>)>) -> Result<Self> {
        let (ids, tokens): (_, Vec<_>) = tokens.unzip();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(tokens);
        Ok(Self { finder: finder.map_err(|error| Error::unsupported(format!("special tokens: {error}")))?, ids })
    }

    fn encode(
        &self,
        text: &str,
        ids: &mut Vec<u32>,
        between: impl Fn(&str, &mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        let mut done = 0;
        for found in self.finder.find_iter(text) {
            between(&text[done..found.start()], ids)?;
            ids.push(self.ids[found.pattern()]);
            done = found.end();
        }
        between(&text[done..], ids)
    }
}
