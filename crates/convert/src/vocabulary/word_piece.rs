//! BERT's vocabulary, from `tokenizer.json` or from the plain list in `vocab.txt`.

use super::{Token, added_tokens, in_order, kind, special, tokenizer_json::TokenizerJson};
use crate::json::{self, Object};
use serde::Deserialize;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use tensorite_base::{Error, Result};
use tensorite_gguf::{Metadata, Strings};

const LIST: &str = "vocab.txt";
const CONTINUES: &str = "##";

/// Each special token's role in Transformers, its usual spelling, and its key in GGUF, where "seperator" is so spelt.
const ROLES: [(&str, &str, &str); 5] = [
    ("cls", "[CLS]", "bos"),
    ("sep", "[SEP]", "seperator"),
    ("unk", "[UNK]", "unknown"),
    ("pad", "[PAD]", "padding"),
    ("mask", "[MASK]", "mask"),
];

#[derive(Deserialize)]
struct WordPiece {
    vocab: HashMap<String, u32>,
    continuing_subword_prefix: Option<String>,
    max_input_chars_per_word: Option<u32>,
}

/// Adds the keys for a model whose embedding has `size` rows. `lowercases` says that text is put in lower case before
/// the tokenizer sees it.
pub(crate) fn describe(folder: &Path, size: usize, lowercases: bool, metadata: &mut Metadata) -> Result<()> {
    let settings = Object::read(folder, "tokenizer_config.json")?;
    let json = TokenizerJson::<WordPiece>::read(folder, "WordPiece")?;
    check(&settings, json.as_ref())?;
    let Some(pieces) = pieces(folder, json.as_ref())? else {
        metadata.insert("tokenizer.ggml.model", "no_vocab");
        return Ok(());
    };
    let pieces = pieces.into_iter().map(|(id, text)| (id, Token { text, kind: kind::NORMAL, score: 0.0 }));
    let mut tokens = in_order(pieces.collect(), added_tokens(folder, json.as_ref(), &settings)?, size)?;

    let names = Object::read(folder, "special_tokens_map.json")?;
    for (role, usual, key) in ROLES {
        let spelling = special::spelling(&settings, role)?.or(special::spelling(&names, role)?);
        let spelling = spelling.as_deref().unwrap_or(usual);
        match tokens.iter().position(|token| token.text == spelling) {
            Some(id) => {
                tokens[id].kind = kind::CONTROL;
                metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id as u32);
            }
            None if matches!(role, "pad" | "mask") => {}
            None => return Err(Error::malformed(format!("the vocabulary lacks its {role}_token {spelling:.80?}"))),
        }
    }

    // As in Transformers, the settings overrule tokenizer.json.
    let flag = |key| json.as_ref().and_then(|json| json.normalizer[key].as_bool());
    let uncased = settings.optional("do_lower_case")?.or(flag("lowercase")).unwrap_or(true);
    let strip_accents = settings.optional("strip_accents")?.or(flag("strip_accents")).unwrap_or(uncased);
    metadata.insert("tokenizer.ggml.model", "bert");
    metadata.insert("tokenizer.ggml.normalizer.lowercase", uncased || lowercases);
    metadata.insert("tokenizer.ggml.normalizer.strip_accents", strip_accents);
    metadata.insert("tokenizer.ggml.tokens", tokens.iter().map(respelt).collect::<Strings>());
    metadata.insert("tokenizer.ggml.token_type", tokens.iter().map(|token| token.kind).collect::<Vec<_>>());
    Ok(())
}

/// GGUF has no keys for these variants, and ignoring one would change the ids.
fn check(settings: &Object, json: Option<&TokenizerJson<WordPiece>>) -> Result<()> {
    let advice = "only BERT's own way to find words is known";
    for key in ["do_basic_tokenize", "tokenize_chinese_chars"] {
        if settings.optional(key)? == Some(false) {
            return Err(settings.unsupported(key, advice));
        }
    }
    if settings.optional("tokenizer_class")? == Some("BertJapaneseTokenizer") {
        return Err(settings.unsupported("tokenizer_class", advice));
    }
    let Some(TokenizerJson { normalizer, pre_tokenizer, model, .. }) = json else { return Ok(()) };
    let cleans = ["clean_text", "handle_chinese_chars"].iter().all(|key| normalizer[key] != false);
    let usual = [
        ("normalizer", normalizer["type"] == "BertNormalizer" && cleans),
        ("pre_tokenizer", pre_tokenizer["type"] == "BertPreTokenizer"),
        ("continuing_subword_prefix", model.continuing_subword_prefix.as_ref().is_none_or(|mark| mark == CONTINUES)),
        ("max_input_chars_per_word", model.max_input_chars_per_word.is_none_or(|most| most == 100)),
    ];
    usual.iter().find(|(_, is_usual)| !is_usual).map_or(Ok(()), |(key, _)| {
        Err(Error::unsupported(format!("tokenizer.json: its {key} is not BERT's, which is the only one known")))
    })
}

fn pieces(folder: &Path, json: Option<&TokenizerJson<WordPiece>>) -> Result<Option<BTreeMap<u32, String>>> {
    if let Some(json) = json {
        let mut pieces = BTreeMap::new();
        for (text, &id) in &json.model.vocab {
            if pieces.insert(id, text.clone()).is_some() {
                return Err(Error::malformed(format!("tokenizer.json: two tokens have the id {id}")));
            }
        }
        return Ok(Some(pieces));
    }
    let Some(bytes) = json::read_bytes(folder, LIST)? else { return Ok(None) };
    let text = String::from_utf8(bytes).map_err(|error| Error::malformed(format!("{LIST}: {error}")))?;
    // A piece that is listed twice has its last id.
    let ids: HashMap<_, _> =
        text.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']).lines().zip(0..).collect();
    Ok(Some(ids.into_iter().map(|(piece, id)| (id, piece.to_owned())).collect()))
}

/// GGUF marks the pieces that start a word, not those that continue one.
fn respelt(token: &Token) -> String {
    match (token.kind, token.text.strip_prefix(CONTINUES)) {
        (kind::CONTROL | kind::UNUSED, _) => token.text.clone(),
        (kind::NORMAL, Some(rest)) if !rest.is_empty() => rest.to_owned(),
        _ => format!("\u{2581}{}", token.text),
    }
}
