//! Reads a model as the Transformers library saves it: `config.json`, safetensors and a tokenizer.

mod config;
mod layout;
mod rope;
mod shards;
mod weights;

use crate::{Model, json::Object, vocabulary};
use config::Config;
use std::path::Path;
use tensorite_base::{Result, ensure};
use tensorite_gguf::Metadata;

/// Fails if a folder's `config.json` is not of a family that can be converted. The weights need not be there yet.
pub fn check_family(folder: &Path) -> Result<()> {
    configuration(folder).map(drop)
}

fn configuration(folder: &Path) -> Result<(Config, Object)> {
    ensure!(folder.join("config.json").exists(), "this folder has no config.json");
    let json = Object::read(folder, "config.json")?;
    Ok((Config::new(&json)?, json))
}

pub(crate) fn read(folder: &Path) -> Result<Model<'static>> {
    let (config, json) = configuration(folder)?;
    // The weights come first: they prove the sizes that the rest allocates by.
    let mut weights = weights::gather(&config, shards::read(folder)?)?;

    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", config.family.architecture);
    metadata.insert("general.type", "model");
    metadata.insert("general.name", folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy().as_ref());
    let mut keys = config.keys();
    weights.extend(rope::describe(&json, &config, &mut keys)?);
    for (key, value) in keys.iter() {
        metadata.insert(format!("{}.{key}", config.family.architecture), value.clone());
    }
    vocabulary::describe(folder, &json, config.vocabulary as usize, &mut metadata)?;
    Ok(Model { metadata, weights })
}
