//! Gathers the added tokens from the four files that list them.

use super::settings::Settings;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::{HashMap, HashSet};
use tensorite_base::{Error, Result};
use tensorite_text::describe::{Added, number_added};

/// Completes the list of a `tokenizer.json` as Transformers does. Gives each added token's id.
pub(super) fn complete(
    file: &mut Value,
    model: &Value,
    settings: &Settings,
    size: usize,
) -> Result<HashMap<String, u32>> {
    let own = Option::<Vec<Added>>::deserialize(&file["added_tokens"]);
    let own = own.map_err(|error| Error::malformed(format!("tokenizer.json: added_tokens is wrong: {error}")))?;
    let own = own.unwrap_or_default();
    let mut known: HashSet<_> = own.iter().map(|token| token.content.clone()).collect();
    let listed = settings.added.iter().filter(|token| known.insert(token.content.clone()) || settings.is_complete);
    let mut all = Vec::from_iter(own.iter().chain(listed).cloned());
    all.extend(settings.special_tokens()?.into_iter().filter(|token| known.insert(token.content.clone())));

    // What is wrong in the model is named when the text crate reads it.
    let pieces: HashMap<&str, u32> = match &model["vocab"] {
        Value::Object(ids) => ids.iter().map(|(token, id)| (&**token, id.as_u64().unwrap_or(0) as u32)).collect(),
        Value::Array(list) => list.iter().map(|piece| piece[0].as_str().unwrap_or_default()).zip(0..).collect(),
        _ => HashMap::new(),
    };
    let mut all = number_added(all, pieces.len(), |token| pieces.get(token).copied());
    // A user's text must not be able to start or end a turn.
    let marks = [settings.spelling("bos")?, settings.spelling("eos")?];
    for token in all.iter_mut().filter(|token| marks.iter().flatten().any(|mark| *mark == token.content)) {
        token.special = true;
    }
    let ids: HashMap<_, _> = all.iter().map(|token| (token.content.clone(), token.id)).collect();
    for Added { id: stated, content, .. } in settings.added.iter().filter(|token| (token.id as usize) < size) {
        if let Some(id) = ids.get(content).filter(|&id| id != stated) {
            let name = if settings.is_complete { "tokenizer_config.json" } else { "added_tokens.json" };
            let problem = format!("{name} gives {content:.80?} the id {stated}, and the tokenizer gives it {id}");
            return Err(Error::malformed(format!("{problem}; make the files agree")));
        }
    }
    // Some models list a padding token that they have no embedding for, and never see.
    all.retain(|token| (token.id as usize) < size);
    if all != own {
        file["added_tokens"] = json!(all);
    }
    Ok(all.into_iter().map(|token| (token.content, token.id)).collect())
}
