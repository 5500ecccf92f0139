//! The keys of the tokens that have a role, such as those that start and end a text.

use super::settings::Settings;
use crate::json::Object;
use serde::Deserialize;
use std::{collections::BTreeSet, path::Path};
use tensorite_base::Result;
use tensorite_gguf::Metadata;
use tensorite_text::describe::{Frame, MORE_ENDS, is_encoder};

#[derive(Deserialize)]
#[serde(untagged, expecting = "this should be a token's id, or a list of them")]
enum Ids {
    One(i64),
    Many(Vec<i64>),
}

/// Readers stop at these whatever the keys say.
const ENDS_OF_TEXT: &[&str] = &["<|endoftext|>", "<|end_of_text|>"];

/// The token that the tokenizer's settings give a role.
pub(super) fn named(role: &str, settings: &Settings, tokens: &[String]) -> Result<Option<u32>> {
    Ok(settings.spelling(role)?.and_then(|name| tokens.iter().position(|token| *token == name)).map(|id| id as u32))
}

/// `frame` is what the post-processor puts around a text.
pub(super) fn ids(
    folder: &Path,
    config: &Object,
    settings: &Settings,
    tokens: &[String],
    frame: &Frame,
    is_embedder: bool,
    metadata: &mut Metadata,
) -> Result<()> {
    let generation = Object::read(folder, "generation_config.json")?;
    // The tokenizer's word comes first: a chat model often inherits config.json from its base model.
    let find = |role: &str, framing: &[u32]| -> Result<Vec<u32>> {
        let key = format!("{role}_token_id");
        let listed = match generation.optional(&key)?.map_or_else(|| config.optional(&key), |ids| Ok(Some(ids)))? {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Many(ids)) => ids,
            None => Vec::new(),
        };
        // Configurations write -1, or the vocabulary's size, for "none".
        let listed =
            listed.into_iter().filter_map(|id| u32::try_from(id).ok()).filter(|&id| (id as usize) < tokens.len());
        Ok(named(role, settings, tokens)?.or(framing.last().copied()).into_iter().chain(listed).collect())
    };
    // An encoder's marks are its start and end, whatever else has those names.
    let is_encoder = is_encoder(metadata);
    let (starts, ends) = match is_encoder {
        true => (frame.before.clone(), frame.after.clone()),
        // Qwen3-Embedding pools another token than its `eos_token`, and readers of the keys can add only the first end.
        false if is_embedder => (find("bos", &frame.before)?, [frame.after.clone(), find("eos", &[])?].concat()),
        false => (find("bos", &frame.before)?, find("eos", &frame.after)?),
    };
    let mut insert = |key: &str, id: Option<&u32>| {
        if let Some(&id) = id {
            metadata.insert(format!("tokenizer.ggml.{key}_token_id"), id);
        }
    };
    insert("bos", starts.first());
    insert("eos", ends.first());
    // "seperator" is so spelt in llama.cpp.
    for (role, key) in [("unk", "unknown"), ("sep", "seperator"), ("pad", "padding"), ("cls", "cls"), ("mask", "mask")]
    {
        insert(key, find(role, if is_encoder && role == "sep" { &ends } else { &[] })?.first());
    }
    // GGUF has two more keys for tokens that end a reply: the ends of a message and of a turn.
    let is_more = |id: &&u32| Some(*id) != ends.first() && !ENDS_OF_TEXT.contains(&tokens[**id as usize].as_str());
    let more = BTreeSet::from_iter(ends.iter().filter(is_more));
    ["eom", "eot"].into_iter().zip(&more).for_each(|(key, id)| insert(key, Some(id)));
    if more.len() > 2 {
        metadata.insert(MORE_ENDS, Vec::from_iter(BTreeSet::from_iter(ends.iter().copied())));
    }
    for (role, marks, ids) in [("bos", &frame.before, starts), ("eos", &frame.after, ends)] {
        metadata.insert(format!("tokenizer.ggml.add_{role}_token"), ids.first().is_some_and(|id| marks.contains(id)));
    }
    Ok(())
}
