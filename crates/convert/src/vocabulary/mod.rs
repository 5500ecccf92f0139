//! Turns a folder's tokenizer into GGUF's `tokenizer.*` keys.
//!
//! Whichever files describe it, they first become one `tokenizer.json`. The text crate writes the keys that come nearest
//! to that, and stores the file itself too if they fall short of it.

mod added;
mod sentencepiece;
mod settings;
mod special;
mod templates;
mod word_piece;

use crate::json::{self, Object};
use sentencepiece::SentencePiece;
use serde_json::{Value, json};
use settings::Settings;
use std::path::Path;
use tensorite_base::{Error, Result};
use tensorite_gguf::Metadata;
use tensorite_text::describe::{keep_original, write_keys};

const JSON: &str = "tokenizer.json";

/// A model that was saved to give vectors or scores.
#[derive(Clone, Copy)]
pub(crate) struct Embedder {
    /// Whether text is put in lower case before the tokenizer sees it.
    pub(crate) lowercases: bool,
}

/// Adds the keys for a model whose embedding has `size` rows.
pub(crate) fn describe(
    folder: &Path,
    config: &Object,
    size: usize,
    embedder: Option<Embedder>,
    metadata: &mut Metadata,
) -> Result<()> {
    let settings = Settings::read(folder, config)?;
    let Some((name, text)) = source(folder, &settings)? else {
        metadata.insert("tokenizer.ggml.model", "no_vocab");
        return Ok(());
    };
    let mut text = amended(name, text, &settings, size, embedder.is_some_and(|it| it.lowercases))?;
    let (tokens, mut frame) = write_keys(&text, size, metadata).map_err(|error| error.context(name))?;
    // E5-Mistral pools its end token, which only this flag adds. Transformers 5 ignores it, and gives other vectors
    // than the model was trained for.
    if embedder.is_some()
        && frame.after.is_empty()
        && settings.file.is_on("add_eos_token")
        && let Some(end) = special::named("eos", &settings, &tokens)?
    {
        let mut file: Value = json::parse(name, text.as_bytes())?;
        let marks = [frame.before.first(), Some(&end)].map(|id| id.map(|&id| (tokens[id as usize].as_str(), id)));
        file["post_processor"] = framing(marks);
        (text, frame.after) = (file.to_string(), vec![end]);
    }
    // Beside a tokenizer.json, Transformers does not read this file, so it need not be sound.
    if metadata.require::<&str>("tokenizer.ggml.model")? == "llama"
        && let Ok(Some(model)) = SentencePiece::read(folder)
    {
        model.correct_keys(&tokens, metadata)?;
    }
    special::ids(folder, config, &settings, &tokens, &frame, embedder.is_some(), metadata)?;
    templates::write(folder, &settings, metadata)?;
    keep_original(text, metadata).map_err(|error| error.context(name))
}

/// The file that has the vocabulary, and what it says as a `tokenizer.json`.
fn source(folder: &Path, settings: &Settings) -> Result<Option<(&'static str, String)>> {
    if let Some(text) = json::read_text(folder, JSON)? {
        return Ok(Some((JSON, text)));
    }
    if let Some(model) = SentencePiece::read(folder)? {
        return Ok(Some((sentencepiece::NAME, model.tokenizer(settings)?.to_string())));
    }
    if let Some(list) = json::read_text(folder, word_piece::NAME)? {
        return Ok(Some((word_piece::NAME, word_piece::tokenizer(&list, settings)?.to_string())));
    }
    match ["vocab.json", "tekken.json", "sentencepiece.bpe.model"].into_iter().find(|name| folder.join(name).exists()) {
        Some(name) => Err(Error::unsupported(format!("{name} cannot be converted alone; add the model's {JSON}"))),
        None => Ok(None),
    }
}

/// With what the other files add or overrule. If that is nothing, the text stays as its author wrote it.
fn amended(name: &str, text: String, settings: &Settings, size: usize, lowercases: bool) -> Result<String> {
    let mut file: Value = json::parse(name, text.as_bytes())?;
    let Some(model) = file.get_mut("model").map(Value::take).filter(Value::is_object) else {
        return Err(Error::malformed(format!("{name} has no model")));
    };
    let before = file.clone();
    let ids = added::complete(&mut file, &model, settings, size)?;
    settings.overrule(&mut file, name == JSON, &|token| ids.get(token).copied())?;
    if lowercases {
        word_piece::lowercase(&mut file["normalizer"]);
    }
    if file == before {
        return Ok(text);
    }
    file["model"] = model;
    Ok(file.to_string())
}

/// The steps of a stage, with sequences flattened.
fn steps(stage: &mut Value) -> Vec<&mut Value> {
    match ["normalizers", "pretokenizers", "processors"].into_iter().find(|key| stage[key].is_array()) {
        Some(key) => stage[key].as_array_mut().into_iter().flatten().flat_map(steps).collect(),
        None => Vec::from_iter(Some(stage).filter(|stage| !stage.is_null())),
    }
}

fn sequence(key: &str, steps: impl IntoIterator<Item = Value>) -> Value {
    json!({"type": "Sequence", key: Value::from_iter(steps)})
}

/// A post-processor that puts a token before a text, and one after it.
fn framing(marks: [Option<(&str, u32)>; 2]) -> Value {
    let [before, after] = marks.map(|mark| mark.map(|(token, _)| json!({"SpecialToken": {"id": token, "type_id": 0}})));
    let [first, second] = ["A", "B"].map(|text| Some(json!({"Sequence": {"id": text, "type_id": 0}})));
    let single = Vec::from_iter([before, first, after.clone()].into_iter().flatten());
    let pair = Value::from_iter(single.iter().cloned().chain(second).chain(after));
    let tokens =
        marks.into_iter().flatten().map(|(token, id)| (token, json!({"id": token, "ids": [id], "tokens": [token]})));
    json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": Value::from_iter(tokens)})
}
