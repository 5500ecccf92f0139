//! A folder that holds a decoder. Its family says what the keys and the tensors are.

use super::{bert, describe, fp8::Fp8, plain, sampling, sentence::Pipeline, shards, weights};
use crate::{Model, json::Object, vocabulary};
use std::{collections::BTreeMap, path::Path};
use tensorite_base::Result;
use tensorite_families::{Family, Folder, OUTPUT, keys::HEADLESS};

pub(super) fn family(config: &Object) -> Result<&'static Family> {
    Family::of_config(config)?.ok_or_else(|| {
        let known: Vec<_> = Family::all().flat_map(|family| family.model_types).copied().chain(bert::NAMES).collect();
        config.unsupported("model_type", &format!("the families are {}", known.join(", ")))
    })
}

/// Whether it was saved from the class that has no head, such as `LlamaModel`.
pub(super) fn is_bare(json: &Object) -> Result<bool> {
    let bare = format!("{}model", json.require::<&str>("model_type")?.replace('_', ""));
    let classes = json.optional::<Vec<&str>>("architectures")?.unwrap_or_default();
    Ok(classes.iter().any(|class| class.eq_ignore_ascii_case(&bare)))
}

/// All that the small files say, and the weights if they are wanted.
pub(super) fn read(
    path: &Path,
    family: &'static Family,
    config: &Object,
    with_weights: bool,
) -> Result<Model<'static>> {
    // What is wrong with the configuration is said first, since it may be why the weights cannot be read.
    let json = Folder::read(family, config, &|_| None)?.json;
    plain::check_config(&json, false)?;
    let (fp8, pipeline) = (Fp8::of(&json)?, Pipeline::of_decoder(path, &json)?);
    if fp8.is_none() {
        plain::check_unquantized(&json)?;
    }
    let is_untied = json.optional("tie_word_embeddings")? == Some(false);
    let needs_head = is_untied && pipeline.is_none();
    if needs_head && is_bare(&json)? {
        return Err(json.unsupported("architectures", "it was saved without its lm_head, so it predicts no tokens"));
    }

    let mut stored = if with_weights { weights::unwrapped(shards::read(path)?) } else { BTreeMap::new() };
    if let Some(fp8) = fp8 {
        stored = fp8.apply(stored)?;
    }
    let shape_of = |name: &str| Some(stored.get(name)?.shape.clone());
    let mut folder = Folder::read(family, config, &shape_of)?;
    weights::take_buffers(&mut folder, &stored)?;
    let model = folder.describe()?;
    let weights = if with_weights { weights::gather(&folder, &model, &stored, needs_head)? } else { Vec::new() };

    let mut keys = folder.keys.clone();
    if let Some(pipeline) = &pipeline {
        pipeline.describe(keys.require("context_length")?, keys.require("embedding_length")?, &mut keys);
    }
    if with_weights && is_untied && weights.iter().all(|weight| weight.name != format!("{OUTPUT}.weight")) {
        keys.insert(HEADLESS, true);
    }
    let mut metadata = describe(path, folder.family.architecture, &keys)?;
    let embedder = pipeline.map(|pipeline| pipeline.embedder);
    vocabulary::describe(path, &folder.json, keys.require("vocab_size")?, embedder, &mut metadata)?;
    sampling::describe(path, &folder.json, folder.keys.require("context_length")?, &mut metadata)?;
    Ok(Model { metadata, weights })
}
