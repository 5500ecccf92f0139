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
    /// What WordPiece gives for a word that it cannot spell.
    pub(super) unknown: Option<u32>,
    pub(super) turn_ends: Vec<u32>,
    /// By the names that chat templates use.
    pub(super) named: Vec<(&'static str, u32)>,
}

impl Vocabulary {
    pub(super) fn read(metadata: &Metadata) -> Result<Self> {
        let tokens = Vec::from_iter(metadata.require::<&Strings>("tokenizer.ggml.tokens")?.iter().map(String::from));
        if let Some(id) = tokens.iter().position(|token| token.len() > LONGEST_TOKEN) {
            return Err(Error::unsupported(format!("token {id} is longer than the limit of {LONGEST_TOKEN} bytes")));
        }
        let count = tokens.len();
        let id = |name: &str| -> Result<_> {
            let key = format!("tokenizer.ggml.{name}_token_id");
            let Some(listed) = metadata.optional::<i64>(&key)? else { return Ok(None) };
            // Converters pass on the -1, or the vocabulary's size, that configurations write for "none".
            let id = u32::try_from(listed).ok().filter(|&id| (id as usize) < count);
            if id.is_none() {
                tracing::warn!("{key} is ignored: it is {listed}, and there are {count} tokens");
            }
            Ok(id)
        };
        // SentencePiece's own start and end, which a file need not name, and a chat model may use beside its own.
        let usual = |id: u32, spelling| tokens.get(id as usize).is_some_and(|token| token == spelling).then_some(id);
        let spelt = |spelling| (0..).zip(&tokens).find(|(_, token)| *token == spelling).map(|(id, _)| id);
        let [start, end, unknown] = match metadata.optional("tokenizer.ggml.model")? {
            // Converters of different ages use different keys. llama.cpp misspells the specification's.
            Some("bert") => [
                id("cls")?.or(id("bos")?).or_else(|| spelt("[CLS]")),
                id("seperator")?.or(id("separator")?).or(id("eos")?).or_else(|| spelt("[SEP]")),
                id("unknown")?.or_else(|| spelt("[UNK]")),
            ],
            _ => [id("bos")?.or(usual(1, "<s>")), id("eos")?.or(usual(2, "</s>")), None],
        };
        let named = (0..).zip(&tokens).filter(|(_, token)| TURN_ENDS.contains(&token.as_str())).map(|(id, _)| id);
        let turn_ends = [end, usual(2, "</s>"), id("eot")?, id("eom")?].into_iter().flatten().chain(named).collect();

        let named = [
            ("bos_token", start),
            ("eos_token", end),
            ("unk_token", id("unknown")?.or(usual(0, "<unk>"))),
            ("sep_token", id("seperator")?.or(id("separator")?)),
            ("pad_token", id("padding")?),
            ("cls_token", id("cls")?),
            ("mask_token", id("mask")?),
        ];
        let named = named.into_iter().filter_map(|(name, id)| Some((name, id?))).collect();

        let mut vocabulary = Self { tokens, kinds: Vec::new(), start, end, unknown, turn_ends, named };
        let types = vocabulary.column::<i32>(metadata, "tokenizer.ggml.token_type")?;
        vocabulary.kinds = (0..count).map(|id| vocabulary.kind(id, types.map_or(1, |types| types[id]))).collect();
        Ok(vocabulary)
    }

    fn kind(&self, id: usize, code: i32) -> Kind {
        // Converters often mistype the tokens that fine-tuning added. A user must not be able to write those either.
        let token = self.tokens[id].as_str();
        let has_role = token.len() > 2 && [self.start, self.end].contains(&Some(id as u32));
        let is_marker = [("<|", "|>"), ("<｜", "｜>")].iter().any(|(a, b)| token.starts_with(a) && token.ends_with(b));
        if has_role || TURN_ENDS.contains(&token) || code == 4 && is_marker {
            return Kind::Control;
        }
        match code {
            _ if token.is_empty() => Kind::Unused,
            2 => Kind::Unknown,
            3 => Kind::Control,
            4 => Kind::UserDefined,
            5 => Kind::Unused,
            // Older files give bytes the normal type, or have no types.
            _ if code == 6 || spelt_byte(token).is_some() => Kind::Byte,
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

/// The byte that a token such as `<0x0A>` stands for.
pub(super) fn spelt_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
