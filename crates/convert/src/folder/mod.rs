//! Reads a model as the Transformers library saves it: `config.json`, safetensors and a tokenizer.

mod bert;
mod config;
mod layout;
mod rope;
mod sentence;
mod shards;
mod weights;

pub(crate) use shards::file_names as weight_files;

use crate::{Model, json::Object, vocabulary};
use bert::Bert;
use config::Config;
use std::path::Path;
use tensorite_base::{Result, ensure};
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
    "1_Pooling/config.json",
    // Signs that the weights are not the plain model's.
    "adapter_config.json",
    "hadamard_packing.json",
    "hf_quant_config.json",
];

/// Fails if a folder's `config.json` is not of a family that can be converted. The weights need not be there yet.
pub fn check_family(folder: &Path) -> Result<()> {
    configuration(folder).map(drop)
}

enum Kind {
    Decoder(Config),
    Encoder(Bert),
}

fn configuration(folder: &Path) -> Result<(Kind, Object)> {
    ensure!(folder.join("config.json").exists(), "this folder has no config.json");
    let json = Object::read(folder, "config.json")?;
    let kind = match json.require("model_type")? {
        bert::NAME => Kind::Encoder(Bert::new(&json)?),
        _ => Kind::Decoder(Config::new(&json)?),
    };
    Ok((kind, json))
}

pub(crate) fn read(folder: &Path) -> Result<Model<'static>> {
    // The weights come first: they prove the sizes that the rest allocates by.
    match configuration(folder)? {
        (Kind::Decoder(config), json) => {
            let mut weights = weights::gather(&config, shards::read(folder)?)?;
            let mut keys = config.keys();
            weights.extend(rope::describe(&json, &config, &mut keys)?);
            let mut metadata = describe(folder, config.family.architecture, &keys)?;
            vocabulary::describe(folder, &json, config.vocabulary as usize, &mut metadata)?;
            Ok(Model { metadata, weights })
        }
        (Kind::Encoder(bert), _) => {
            let weights = bert.gather(shards::read(folder)?)?;
            let pipeline = sentence::Pipeline::read(folder)?;
            let mut metadata = describe(folder, bert::NAME, &bert.keys(&pipeline))?;
            metadata.insert("tokenizer.ggml.token_type_count", bert.token_types);
            vocabulary::word_piece::describe(folder, bert.vocabulary as usize, pipeline.lowercases, &mut metadata)?;
            Ok(Model { metadata, weights })
        }
    }
}

/// The general keys, and `keys` under the architecture's name.
fn describe(folder: &Path, architecture: &str, keys: &Metadata) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", architecture);
    metadata.insert("general.type", "model");
    metadata.insert("general.name", folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy().as_ref());
    for (key, value) in keys.iter() {
        metadata.insert(format!("{architecture}.{key}"), value.clone());
    }
    Ok(metadata)
}
