//! The tokens that start and end a text.

use super::Token;
use crate::json::Object;
use serde::Deserialize;
use std::path::Path;
use tensorite_base::Result;
use tensorite_gguf::Metadata;

#[derive(Deserialize)]
#[serde(untagged, expecting = "a token should be a string, or an object with a content")]
enum Spelling {
    Plain(String),
    Described { content: String },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "this should be a token's id, or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

/// Readers stop at these whatever the keys say.
const ENDS_OF_TEXT: &[&str] = &["<|endoftext|>", "<|end_of_text|>"];

/// How a file spells the token of a role such as `bos`.
pub(super) fn spelling(file: &Object, role: &str) -> Result<Option<String>> {
    let token = file.optional(&format!("{role}_token"))?;
    Ok(token.map(|(Spelling::Plain(content) | Spelling::Described { content })| content))
}

pub(super) fn ids(
    folder: &Path,
    config: &Object,
    settings: &Object,
    tokens: &[Token],
    metadata: &mut Metadata,
) -> Result<()> {
    let names = Object::read(folder, "special_tokens_map.json")?;
    let generation = Object::read(folder, "generation_config.json")?;
    for (role, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        // The tokenizer's word comes first: a chat model often inherits config.json from its base model.
        let mut ids = Vec::new();
        for file in [settings, &names] {
            if let Some(content) = spelling(file, role)? {
                ids.extend(tokens.iter().position(|token| token.text == content));
            }
        }
        for file in [&generation, config] {
            let listed = match file.optional(&format!("{role}_token_id"))? {
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Many(ids)) => ids,
                None => continue,
            };
            // Configurations write -1, or the vocabulary's size, for "none".
            ids.extend(listed.into_iter().filter_map(|id| usize::try_from(id).ok()).filter(|&id| id < tokens.len()));
            break;
        }
        let Some(&first) = ids.first() else { continue };
        metadata.insert(format!("tokenizer.ggml.{key}_token_id"), first as u32);

        // GGUF has two more keys for tokens that end a reply: the ends of a message and of a turn.
        if role == "eos" {
            ids.retain(|&id| id != first && !ENDS_OF_TEXT.contains(&tokens[id].text.as_str()));
            ids.sort_unstable();
            ids.dedup();
            for (key, id) in ["eom", "eot"].into_iter().zip(ids) {
                metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id as u32);
            }
        }
    }
    Ok(())
}
