//! SentencePiece's `tokenizer.model`: the fields that we need of its protocol buffer, and what they do to a text.

use super::{framing, sequence, settings::Settings, steps};
use crate::json;
use base64::{Engine, prelude::BASE64_STANDARD};
use prost::Message;
use serde_json::{Map, Value, json};
use std::{cmp::Reverse, collections::HashSet, path::Path};
use tensorite_base::{Error, Result};
use tensorite_gguf::Metadata;
use tensorite_text::describe::{Added, merges_by_score};

pub(super) const NAME: &str = "tokenizer.model";

const BPE: i32 = 2;

/// The kinds of piece. `tokenizer.ggml.token_type` has the same numbers.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

#[derive(Message)]
pub(super) struct SentencePiece {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
    #[prost(message, required, tag = "5")]
    denormalizer: Normalizer,
}

#[derive(Clone, Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    algorithm: i32,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(string, optional, tag = "46", default = "<s>")]
    bos_piece: Option<String>,
    #[prost(string, optional, tag = "47", default = "</s>")]
    eos_piece: Option<String>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes, tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    escape_whitespaces: Option<bool>,
}

impl SentencePiece {
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let model = json::read_bytes(folder, NAME)?.map(|bytes| Self::decode(&bytes[..])).transpose();
        model.map_err(|error| Error::malformed(format!("{NAME}: not a SentencePiece model: {error}")))
    }

    /// What it stands for as a `tokenizer.json`.
    pub(super) fn tokenizer(&self, settings: &Settings) -> Result<Value> {
        let unusual = [
            (self.trainer.algorithm != BPE, "a model other than BPE"),
            (self.trainer.treat_whitespace_as_suffix, "treat_whitespace_as_suffix"),
            (!self.normalizer.escape_whitespaces(), "a normalizer without escape_whitespaces"),
            (!self.denormalizer.precompiled_charsmap.is_empty(), "a denormalizer"),
        ];
        if let Some((_, what)) = unusual.iter().find(|row| row.0) {
            return Err(Error::unsupported(format!(
                "{NAME}: {what} cannot be converted; add the model's tokenizer.json"
            )));
        }
        // The settings may rename pieces that were kept free, and add tokens after the last.
        let renamed: HashSet<_> = settings.added.iter().map(|token| token.id).collect();
        let kept = || self.pieces.iter().zip(0u32..).filter(|(_, id)| !renamed.contains(id));
        let of_kind =
            |kind| kept().filter(move |(piece, _)| piece.kind() == kind).map(|(piece, id)| (&*piece.text, id));
        let added = settings.added.iter().map(|token| (&token.content, token.id));
        let mut vocab = Map::new();
        for (text, id) in kept().map(|(piece, id)| (&piece.text, id)).chain(added) {
            vocab.entry(text).or_insert(id.into());
        }
        let normal = self.pieces.iter().filter(|piece| piece.kind() == NORMAL && vocab.contains_key(&piece.text));
        let normal = Vec::from_iter(normal.map(|piece| (&*piece.text, piece.score)));
        let (merges, ranks): (Vec<_>, Vec<_>) =
            merges_by_score(&normal)?.into_iter().map(|it| ([it.0, it.1], it.2)).unzip();
        let control = |(text, id): (&str, _)| Added { id, content: text.into(), special: true, ..Added::default() };

        let has_prefix = settings.file.optional("add_prefix_space")?.unwrap_or(self.normalizer.add_dummy_prefix());
        let prefixes_all = has_prefix && settings.is_legacy()?;
        let symbols = Vec::from_iter(of_kind(USER_DEFINED).map(|piece| piece.0));
        let whole = whole_pieces(symbols.clone());
        let spaces = metaspace(if has_prefix && !prefixes_all { "first" } else { "never" });
        Ok(json!({
            "added_tokens": Vec::from_iter(of_kind(UNKNOWN).chain(of_kind(CONTROL)).map(control)),
            "normalizer": self.normalizer.steps(prefixes_all, &symbols),
            "post_processor": self.post_processor(settings, &vocab)?,
            "decoder": decoder(has_prefix),
            "model": {
                "type": "BPE", "vocab": vocab, "merges": merges, "ranks": ranks, "ignore_merges": whole.is_some(),
                "unk_token": self.pieces.iter().find(|piece| piece.kind() == UNKNOWN).map(|piece| &piece.text),
                "fuse_unk": true, "byte_fallback": of_kind(BYTE).next().is_some(),
            },
            "pre_tokenizer": sequence("pretokenizers", [spaces].into_iter().chain(whole)),
        }))
    }

    fn post_processor(&self, settings: &Settings, vocab: &Map<String, Value>) -> Result<Value> {
        let mark = |role, usual: &str, is_usual| -> Result<_> {
            let token = settings.spelling(role)?.unwrap_or_else(|| usual.into());
            let is_added = settings.file.optional(&format!("add_{role}_token"))?.unwrap_or(is_usual);
            let found = vocab.get_key_value(&token).filter(|_| is_added);
            Ok(found.and_then(|(token, id)| Some((token.as_str(), id.as_u64()? as u32))))
        };
        Ok(framing([mark("bos", self.trainer.bos_piece(), true)?, mark("eos", self.trainer.eos_piece(), false)?]))
    }

    /// Puts in the true scores and kinds, for llama.cpp. From a `tokenizer.json` they can only be inferred.
    pub(super) fn correct_keys(&self, tokens: &[String], metadata: &mut Metadata) -> Result<()> {
        const KEYS: [&str; 2] = ["tokenizer.ggml.scores", "tokenizer.ggml.token_type"];
        let mut scores = metadata.require::<&[f32]>(KEYS[0])?.to_vec();
        let mut kinds = metadata.require::<&[i32]>(KEYS[1])?.to_vec();
        for (id, piece) in self.pieces.iter().enumerate().filter(|(id, piece)| tokens.get(*id) == Some(&piece.text)) {
            scores[id] = piece.score;
            if kinds[id] == NORMAL {
                kinds[id] = piece.kind();
            }
        }
        metadata.insert(KEYS[0], scores);
        metadata.insert(KEYS[1], kinds);
        Ok(())
    }
}

impl Normalizer {
    fn steps(&self, has_prefix: bool, symbols: &[&str]) -> Value {
        let replace = |regex, content| json!({"type": "Replace", "pattern": {"Regex": regex}, "content": content});
        let table = BASE64_STANDARD.encode(&self.precompiled_charsmap);
        let steps = [
            (!table.is_empty(), json!({"type": "Precompiled", "precompiled_charsmap": table, "symbols": symbols})),
            (self.remove_extra_whitespaces(), replace(r"\A +|[ ▁]+\z", "")),
            (self.remove_extra_whitespaces(), replace(" {2,}", " ")),
            (has_prefix, json!({"type": "Prepend", "prepend": " "})),
        ];
        sequence("normalizers", steps.into_iter().filter(|step| step.0).map(|step| step.1))
    }
}

/// A split that keeps pieces whole. Unlike added tokens, they get no new space after them.
fn whole_pieces(mut pieces: Vec<&str>) -> Option<Value> {
    pieces.sort_by_key(|piece| Reverse(piece.len()));
    let escaped = |piece: &&str| piece.chars().map(|c| format!(r"\x{{{:X}}}", u32::from(c))).collect::<String>();
    let regex = Vec::from_iter(pieces.iter().map(escaped)).join("|");
    (!regex.is_empty())
        .then(|| json!({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": false}))
}

/// The step that spells spaces, and puts one before the pieces of a text that `scheme` names.
pub(super) fn metaspace(scheme: &str) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false})
}

/// XLM-RoBERTa's class cuts at white space, so that a text's last space is no token, as in SentencePiece itself. Some
/// of its files lack that step.
pub(super) fn space_words(file: &mut Value, has_prefix: bool) {
    if steps(&mut file["pre_tokenizer"])
        .iter()
        .all(|step| step["type"] == "Metaspace" || step["type"] == "WhitespaceSplit")
    {
        let mut spaces = metaspace(if has_prefix { "always" } else { "never" });
        spaces["split"] = true.into();
        file["decoder"] = spaces.clone();
        file["pre_tokenizer"] = sequence("pretokenizers", [json!({"type": "WhitespaceSplit"}), spaces]);
    }
}

pub(super) fn decoder(has_prefix: bool) -> Value {
    let spaces = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let prefix = has_prefix.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    sequence("decoders", [spaces, json!({"type": "ByteFallback"}), json!({"type": "Fuse"})].into_iter().chain(prefix))
}
