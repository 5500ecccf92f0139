//! Reads a model as the Transformers library saves it: `config.json`, safetensors and a tokenizer.

mod bert;
mod decoder;
mod fp8;
mod layout;
mod plain;
mod sampling;
mod sentence;
mod shards;
mod weights;

pub(crate) use shards::file_names as weight_files;
pub use shards::named_weights;

use crate::{Model, Weight, json::Object, vocabulary};
use bert::Bert;
use sentence::Pipeline;
use std::path::Path;
use tensorite_base::{Result, ensure};
use tensorite_families::Family;
use tensorite_gguf::Metadata;

/// What conversion reads or refuses beside the weights. Only the first must exist. A name that ends in `/` is a folder,
/// and stands for the files in it.
pub const SIDE_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    // The tokenizer, and the chat templates.
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/",
    // Sentence Transformers' pipeline.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "embedding_config.json",
    // Signs that the weights are not the plain model's.
    "adapter_config.json",
    "hadamard_packing.json",
    "hf_quant_config.json",
];

/// The further small files that a folder's [`SIDE_FILES`] name. What is damaged names none, and fails when it is read.
pub fn named_files(folder: &Path) -> Vec<String> {
    let Ok(json) = Object::read(folder, "config.json") else { return Vec::new() };
    shards::own_index(&json).into_iter().chain(sentence::pooling_files(folder)).collect()
}

/// Fails if a folder that holds only what Transformers fetches might convert to another model than the whole would.
pub fn check_unlisted(folder: &Path) -> Result<()> {
    let (name, json) = (sentence::MODULES, Object::read(folder, "config.json")?);
    // A decoder that was saved without its head was saved to give vectors.
    let is_known = folder.join(name).exists() || !(is_encoder(&json) || decoder::is_bare(&json)?);
    ensure!(is_known, "{name} has not been downloaded, and may say how the model pools; run once with the hub");
    Ok(())
}

fn is_encoder(json: &Object) -> bool {
    json.require::<&str>("model_type").is_ok_and(|name| bert::NAMES.contains(&name))
}

/// Fails for all that would stop a folder's conversion and shows in its small files. The weights need not be there.
/// Gives the metadata, as far as those files tell it.
pub fn check_family(folder: &Path) -> Result<Metadata> {
    let (kind, json) = configuration(folder)?;
    model(folder, &kind, &json, Vec::new()).map(|model| model.metadata)
}

enum Kind {
    Decoder(&'static Family),
    Encoder(Bert),
}

fn configuration(folder: &Path) -> Result<(Kind, Object)> {
    plain::check_files(folder)?;
    ensure!(folder.join("config.json").exists(), "this folder has no config.json");
    let json = Object::read(folder, "config.json")?;
    if !is_encoder(&json) {
        return Ok((Kind::Decoder(decoder::family(&json)?), json));
    }
    let bert = Bert::new(&json)?;
    plain::check_config(&json, bert.is_reranker)?;
    plain::check_unquantized(&json)?;
    let kind = Kind::Encoder(bert);
    Ok((kind, json))
}

pub(crate) fn read(folder: &Path) -> Result<Model<'static>> {
    let (mut kind, json) = configuration(folder)?;
    let weights = match &mut kind {
        Kind::Decoder(family) => return decoder::read(folder, family, &json, true),
        Kind::Encoder(bert) => bert.gather(shards::read(folder)?, &Pipeline::read(folder, &json, bert.is_reranker)?)?,
    };
    model(folder, &kind, &json, weights)
}

/// These weights, with all that the small files say.
fn model(folder: &Path, kind: &Kind, json: &Object, weights: Vec<Weight<'static>>) -> Result<Model<'static>> {
    match kind {
        Kind::Decoder(family) => decoder::read(folder, family, json, false),
        Kind::Encoder(bert) => {
            let pipeline = Pipeline::read(folder, json, bert.is_reranker)?;
            let mut metadata = describe(folder, bert.architecture(), &bert.keys(&pipeline))?;
            metadata.insert("tokenizer.ggml.token_type_count", bert.token_types(&pipeline));
            vocabulary::describe(folder, json, bert.vocabulary as usize, Some(pipeline.embedder), &mut metadata)?;
            bert.check_padding(json, &metadata)?;
            Ok(Model { metadata, weights })
        }
    }
}

/// The general keys, and `keys` under the architecture's name.
fn describe(folder: &Path, architecture: &str, keys: &Metadata) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", architecture);
    metadata.insert("general.type", "model");
    metadata.insert("general.name", name(&folder.canonicalize()?).as_str());
    for (key, value) in keys.iter() {
        metadata.insert(format!("{architecture}.{key}"), value.clone());
    }
    Ok(metadata)
}

/// The folder's name. In the hub's cache that is a commit, so the repository's serves: `models--OWNER--NAME/snapshots/*`.
fn name(folder: &Path) -> String {
    let mut names = folder.iter().rev().map(|name| name.to_string_lossy());
    let own = names.next().unwrap_or_default();
    let repository = names.next().filter(|name| name == "snapshots").and(names.next()).unwrap_or_default();
    repository.strip_prefix("models--").and_then(|id| id.rsplit("--").next()).unwrap_or(&own).into()
}
