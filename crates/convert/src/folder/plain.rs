//! Refuses a folder that holds a variant of its family's model, which would convert and then give wrong results.

use crate::json::Object;
use std::path::Path;
use tensorite_base::{Error, Result};

const UNQUANTIZED: &str = "convert the weights that it was made from";

/// Parts of the names of Transformers' classes whose result is neither a token's logits nor an embedding.
const OTHER_HEADS: [&str; 6] = ["Classification", "QuestionAnswering", "MultipleChoice", "Reward", "ForScore", "Eagle"];

pub(super) fn check_files(folder: &Path) -> Result<()> {
    for (name, problem) in [
        ("adapter_config.json", "the folder has a PEFT adapter: merge it, or convert it apart and give it to --lora"),
        ("hadamard_packing.json", "a Hadamard rotation is folded into the weights: convert the plain ones"),
    ] {
        if folder.join(name).symlink_metadata().is_ok() {
            return Err(Error::unsupported(format!("{name}: {problem}")));
        }
    }
    let quantization = Object::read(folder, "hf_quant_config.json")?.object("quantization")?;
    quantization.map_or(Ok(()), |it| it.refuse(&[("quant_algo", UNQUANTIZED), ("quantized_layers", UNQUANTIZED)]))
}

pub(super) fn check_unquantized(json: &Object) -> Result<()> {
    json.refuse(&[("quantization_config", UNQUANTIZED)])
}

/// The keys that Transformers reads for every family.
pub(super) fn check_config(json: &Object, is_reranker: bool) -> Result<()> {
    let classes = json.optional::<Vec<&str>>("architectures")?.unwrap_or_default();
    if !is_reranker && classes.iter().any(|class| OTHER_HEADS.iter().any(|head| class.contains(head))) {
        return Err(json.unsupported("architectures", "classifiers and other such heads are not supported"));
    }
    json.refuse(&[
        ("per_layer_config", "all layers must have the same settings"),
        ("configuration_files", "save the one that you want as config.json"),
    ])
}
