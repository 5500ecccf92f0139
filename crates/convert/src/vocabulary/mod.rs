//! Turns a folder's tokenizer into GGUF's `tokenizer.*` keys.
//!
//! GGUF has two kinds of vocabulary for decoders. `gpt2` is byte-level BPE with a list of merges and a named
//! pre-tokenizer. `llama` is SentencePiece's BPE, where a score for each token takes the place of the merges.
//! Encoders have `bert`, which is WordPiece.

mod pre_tokenizer;
mod sentencepiece;
mod special;
mod templates;
mod tokenizer_json;
pub(crate) mod word_piece;

use crate::json::{self, Object};
use serde::Deserialize;
use std::{collections::BTreeMap, path::Path};
use tensorite_base::{Error, Result};
use tensorite_gguf::{Metadata, Strings};
use tokenizer_json::TokenizerJson;

/// The numbers of `tokenizer.ggml.token_type`, which are also SentencePiece's.
mod kind {
    pub(super) const NORMAL: i32 = 1;
    pub(super) const UNKNOWN: i32 = 2;
    pub(super) const CONTROL: i32 = 3;
    pub(super) const USER_DEFINED: i32 = 4;
    pub(super) const UNUSED: i32 = 5;
    pub(super) const BYTE: i32 = 6;
}

struct Token {
    text: String,
    kind: i32,
    score: f32,
}

struct Vocabulary {
    tokens: BTreeMap<u32, Token>,
    scheme: Scheme,
}

enum Scheme {
    ByteLevel { pre_tokenizer: &'static str, merges: Strings },
    SentencePiece { space_prefix: bool },
}

/// A token that is matched whole, before the text is split.
#[derive(Clone, Deserialize)]
struct Added {
    content: String,
    #[serde(default)]
    special: bool,
}

/// Adds the keys for a model whose embedding has `size` rows.
pub(crate) fn describe(folder: &Path, config: &Object, size: usize, metadata: &mut Metadata) -> Result<()> {
    let settings = Object::read(folder, "tokenizer_config.json")?;
    let json: Option<TokenizerJson> = TokenizerJson::read(folder, "BPE")?;
    let Some(vocabulary) = read(folder, json.as_ref(), &settings)? else {
        metadata.insert("tokenizer.ggml.model", "no_vocab");
        return Ok(());
    };
    let tokens = in_order(vocabulary.tokens, added_tokens(folder, json.as_ref(), &settings)?, size)?;
    let adds_start = matches!(vocabulary.scheme, Scheme::SentencePiece { .. });
    match vocabulary.scheme {
        Scheme::ByteLevel { pre_tokenizer, merges } => {
            metadata.insert("tokenizer.ggml.model", "gpt2");
            metadata.insert("tokenizer.ggml.pre", pre_tokenizer);
            metadata.insert("tokenizer.ggml.merges", merges);
        }
        Scheme::SentencePiece { space_prefix } => {
            metadata.insert("tokenizer.ggml.model", "llama");
            metadata.insert("tokenizer.ggml.pre", "default");
            metadata.insert("tokenizer.ggml.add_space_prefix", space_prefix);
            metadata.insert("tokenizer.ggml.scores", tokens.iter().map(|token| token.score).collect::<Vec<_>>());
        }
    }
    metadata.insert("tokenizer.ggml.tokens", tokens.iter().map(|token| &token.text).collect::<Strings>());
    metadata.insert("tokenizer.ggml.token_type", tokens.iter().map(|token| token.kind).collect::<Vec<_>>());

    let [adds_start, adds_end] = json.map_or([adds_start, false], |json| json.adds_start_and_end());
    for (key, default) in [("add_bos_token", adds_start), ("add_eos_token", adds_end)] {
        metadata.insert(format!("tokenizer.ggml.{key}"), settings.optional(key)?.unwrap_or(default));
    }
    special::ids(folder, config, &settings, &tokens, metadata)?;
    templates::write(folder, &settings, metadata)
}

/// A token for each of the embedding's `size` rows.
fn in_order(mut tokens: BTreeMap<u32, Token>, added: BTreeMap<u32, Added>, size: usize) -> Result<Vec<Token>> {
    // Some models list a padding token that they have no embedding for, and never see.
    for (id, added) in added.into_iter().filter(|&(id, _)| (id as usize) < size) {
        add(&mut tokens, id, added);
    }
    if let Some((id, _)) = tokens.range(size as u32..).next_back() {
        return Err(Error::malformed(format!(
            "the tokenizer has a token {id}, and config.json's vocab_size is {size}"
        )));
    }
    // Embeddings are often padded to a round number of rows.
    let filler = |id| Token { text: format!("[PAD{id}]"), kind: kind::UNUSED, score: -1000.0 };
    Ok((0..size as u32).map(|id| tokens.remove(&id).unwrap_or_else(|| filler(id))).collect())
}

fn read(folder: &Path, json: Option<&TokenizerJson>, settings: &Object) -> Result<Option<Vocabulary>> {
    // SentencePiece's own file has the true scores; from `tokenizer.json` they can only be inferred.
    if json.is_none_or(TokenizerJson::is_sentencepiece)
        && let Some(bytes) = json::read_bytes(folder, "tokenizer.model")?
    {
        let space_prefix = json.map(TokenizerJson::space_prefix).or(settings.optional("add_prefix_space")?);
        return sentencepiece::read(&bytes, space_prefix).map(Some).map_err(|error| error.context("tokenizer.model"));
    }
    if let Some(json) = json {
        return json.vocabulary().map(Some).map_err(|error| error.context("tokenizer.json"));
    }
    match ["vocab.json", "tekken.json"].into_iter().find(|name| folder.join(name).exists()) {
        Some(name) => {
            Err(Error::unsupported(format!("{name} cannot be converted alone; add the model's tokenizer.json")))
        }
        None => Ok(None),
    }
}

/// From the three places that list them; later ones overrule earlier ones.
fn added_tokens<M>(folder: &Path, json: Option<&TokenizerJson<M>>, settings: &Object) -> Result<BTreeMap<u32, Added>> {
    let mut all = BTreeMap::new();
    if let Some(bytes) = json::read_bytes(folder, "added_tokens.json")? {
        let ids: BTreeMap<String, u32> = json::parse("added_tokens.json", &bytes)?;
        all.extend(ids.into_iter().map(|(content, id)| (id, Added { content, special: false })));
    }
    all.extend(json.into_iter().flat_map(TokenizerJson::added_tokens));
    all.extend(settings.optional::<BTreeMap<u32, Added>>("added_tokens_decoder")?.unwrap_or_default());
    Ok(all)
}

fn add(tokens: &mut BTreeMap<u32, Token>, id: u32, Added { content, special }: Added) {
    // Some models do not mark all of their markers as special. Users' text must not be able to spell those either.
    let is_marker = [("<|", "|>"), ("<｜", "｜>")].iter().any(|(a, b)| content.starts_with(a) && content.ends_with(b));
    let kind = match tokens.get(&id) {
        Some(old) if old.text == content && matches!(old.kind, kind::UNKNOWN | kind::CONTROL | kind::BYTE) => {
            return;
        }
        _ if special || is_marker => kind::CONTROL,
        _ => kind::USER_DEFINED,
    };
    tokens.insert(id, Token { text: content, kind, score: 0.0 });
}
