//! A folder that holds a decoder. Its family says what the keys and the tensors are.

use super::{bert, describe, plain, sampling, shards, weights};
use crate::{Model, json::Object, vocabulary};
use std::{collections::BTreeMap, path::Path};
use tensorite_base::Result;
use tensorite_families::{Family, Folder};

pub(super) fn family(config: &Object) -> Result<&'static Family> {
    Family::of_config(config)?.ok_or_else(|| {
        let known: Vec<_> = Family::all().flat_map(|family| family.model_types).copied().chain(bert::NAMES).collect();
        config.unsupported("model_type", &format!("the families are {}", known.join(", ")))
    })
}

/// All that the small files say, and the weights if they are wanted.
pub(super) fn read(
    path: &Path,
    family: &'static Family,
    config: &Object,
    with_weights: bool,
) -> Result<Model<'static>> {
    // What is wrong with the configuration is said first, since it may be why the weights cannot be read.
    plain::check_config(&Folder::read(family, config, &|_| None)?.json, false)?;
    let stored = if with_weights { weights::unwrapped(shards::read(path)?) } else { BTreeMap::new() };
    let shape_of = |name: &str| Some(stored.get(name)?.shape.clone());
    let folder = Folder::read(family, config, &shape_of)?;

    let (mut metadata, size) =
        (describe(path, folder.family.architecture, &folder.keys)?, folder.keys.require("vocab_size")?);
    let model = folder.describe()?;
    let weights = if with_weights { weights::gather(&folder, &model, &stored)? } else { Vec::new() };
    vocabulary::describe(path, &folder.json, size, false, &mut metadata)?;
    sampling::describe(path, &folder.json, folder.keys.require("context_length")?, &mut metadata)?;
    Ok(Model { metadata, weights })
}
