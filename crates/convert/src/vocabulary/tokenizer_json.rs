//! `tokenizer.json`, the file of Hugging Face's Tokenizers library.

use super::{Added, Scheme, Token, Vocabulary, kind, pre_tokenizer};
use crate::json;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use std::{collections::BTreeMap, collections::HashMap, path::Path};
use tensorite_base::{Error, Result};

const NAME: &str = "tokenizer.json";

#[derive(Deserialize)]
pub(super) struct TokenizerJson<M = Bpe> {
    #[serde(default)]
    added_tokens: Vec<Numbered>,
    #[serde(default)]
    pub(super) normalizer: Value,
    #[serde(default)]
    pub(super) pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    pub(super) model: M,
}

#[derive(Deserialize)]
struct Numbered {
    id: u32,
    #[serde(flatten)]
    token: Added,
}

/// What every kind of model has.
#[derive(Deserialize)]
struct AnyModel {
    r#type: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Bpe {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge should be a string or a pair of strings")]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    fn halves(&self) -> Result<(&str, &str)> {
        match self {
            Self::Pair(left, right) => Ok((left, right)),
            Self::Joined(both) => {
                both.split_once(' ').ok_or_else(|| Error::malformed(format!("the merge {both:?} is not two tokens")))
            }
        }
    }
}

impl<M> TokenizerJson<M> {
    /// The file, if there is one. Its model must be of the type `wanted`.
    pub(super) fn read(folder: &Path, wanted: &str) -> Result<Option<Self>>
    where
        M: DeserializeOwned,
    {
        let Some(bytes) = json::read_bytes(folder, NAME)? else { return Ok(None) };
        match json::parse::<TokenizerJson<AnyModel>>(NAME, &bytes)?.model.r#type {
            Some(other) if other != wanted => Err(Error::unsupported(format!(
                "{NAME}: only {wanted} can be converted for this family, and this is {other:?}"
            ))),
            _ => json::parse(NAME, &bytes).map(Some),
        }
    }

    pub(super) fn added_tokens(&self) -> impl Iterator<Item = (u32, Added)> {
        self.added_tokens.iter().map(|added| (added.id, added.token.clone()))
    }
}

impl TokenizerJson {
    pub(super) fn is_sentencepiece(&self) -> bool {
        self.model.byte_fallback && steps(&self.pre_tokenizer).iter().all(|step| step["type"] != "ByteLevel")
    }

    /// Whether a SentencePiece vocabulary puts a space before the text. Older files say so in the normalizer.
    pub(super) fn space_prefix(&self) -> bool {
        [&self.normalizer, &self.pre_tokenizer].into_iter().flat_map(steps).any(|step| {
            step["type"] == "Prepend"
                || (step["type"] == "Metaspace"
                    && step["prepend_scheme"] != "never"
                    && step["add_prefix_space"] != false)
        })
    }

    /// Whether a special token is put before a text, and whether one is put after it.
    pub(super) fn adds_start_and_end(&self) -> [bool; 2] {
        let template = steps(&self.post_processor).into_iter().find_map(|step| step["single"].as_array());
        let template = template.map_or(&[][..], Vec::as_slice);
        [template.first(), template.last()].map(|item| item.is_some_and(|item| item["SpecialToken"].is_object()))
    }

    pub(super) fn vocabulary(&self) -> Result<Vocabulary> {
        let Bpe { vocab, merges, unk_token, ignore_merges, .. } = &self.model;
        let sentencepiece = self.is_sentencepiece();
        let mut tokens = BTreeMap::new();
        for (text, &id) in vocab {
            let kind = match text.as_bytes() {
                _ if !sentencepiece => kind::NORMAL,
                _ if Some(text) == unk_token.as_ref() => kind::UNKNOWN,
                [b'<', b'0', b'x', a, b, b'>'] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit() => kind::BYTE,
                _ => kind::NORMAL,
            };
            if tokens.insert(id, Token { text: text.clone(), kind, score: -(merges.len() as f32) }).is_some() {
                return Err(Error::malformed(format!("two tokens have the id {id}")));
            }
        }
        if !sentencepiece {
            let pre_tokenizer =
                pre_tokenizer::name(&steps(&self.normalizer), &steps(&self.pre_tokenizer), *ignore_merges)?;
            let merges = merges.iter().map(|merge| merge.halves().map(|(left, right)| format!("{left} {right}")));
            let scheme = Scheme::ByteLevel { pre_tokenizer, merges: merges.collect::<Result<_>>()? };
            return Ok(Vocabulary { tokens, scheme });
        }
        // SentencePiece first merges the pair that makes the token of highest score, so a token's score is minus the
        // rank of the first merge that makes it.
        for (rank, merge) in merges.iter().enumerate().rev() {
            let (left, right) = merge.halves()?;
            if let Some(token) = vocab.get(&format!("{left}{right}")).and_then(|id| tokens.get_mut(id)) {
                token.score = -(rank as f32);
            }
        }
        Ok(Vocabulary { tokens, scheme: Scheme::SentencePiece { space_prefix: self.space_prefix() } })
    }
}

/// The steps of a stage, with sequences flattened.
fn steps(stage: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].into_iter().find_map(|key| stage[key].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None => Some(stage).filter(|stage| !stage.is_null()).into_iter().collect(),
    }
}
