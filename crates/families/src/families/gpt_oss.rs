//! OpenAI's gpt-oss. Attention has sinks, and a window in every other layer. The experts have biases, and come in MXFP4.

use crate::blocks::{Activation, Attention, MIXER_NORM, Mixture, POST_ATTENTION_NORM};
use crate::{Builder, Family, Folder, Origin, Storage};
use serde_json::json;
use tensorite_base::{DType, Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "gpt-oss", model_types: &["gpt_oss"], translate, describe }];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    // The model was trained with YaRN's ramp unrounded, and its first files have no key to say so.
    let rotation = model.scaled_rope(RopeLayout::Halves, false)?;
    model.refuse_window_rope(rotation.rope.base)?;
    let (rope, windows) = (model.add_rotation(rotation), model.windows(Some(2))?);
    model.layers(|model, layer| {
        let attention = Attention { has_window: windows[layer], has_sinks: true, ..model.attention(rope)? };
        let (activation, sources) = (Activation::ClampedSilu, ["mlp.router", "mlp.experts"]);
        let mixture = Mixture { activation, normalize: true, sources, ..model.mixture()? };
        let branches = vec![model.branch(MIXER_NORM, attention), model.branch(POST_ATTENTION_NORM, mixture)];
        stored_experts(model, mixture);
        Ok(branches)
    })
}

/// In a folder the rows of gate and up alternate, and matrices of floats are transposed.
fn stored_experts(model: &mut Builder<'_>, Mixture { count, inner, .. }: Mixture) {
    let width = model.model.width;
    for (part, source, half) in [("gate", "gate_up", Some(0)), ("up", "gate_up", Some(1)), ("down", "down", None)] {
        let [rows, columns] = if half.is_some() { [2 * inner, width] } else { [width, inner] };
        let own_rows =
            |all: Origin| half.into_iter().fold(all, |all, at| all.split(1, &[inner, 2]).slice(2, at..at + 1));
        let name = format!("mlp.experts.{source}_proj");
        let floats = model.origin(&name, &[count, columns, rows]).swap(1, 2);
        let blocks = model.origin(&name, &[count, rows, columns / DType::MXFP4.block_len()]).stored(Storage::Mxfp4);
        let bias = model.origin(&format!("{name}_bias"), &[count, rows]);
        model.tensor(&format!("ffn_{part}_exps.weight")).origins = vec![own_rows(floats), own_rows(blocks)];
        model.tensor(&format!("ffn_{part}_exps.bias")).origins = vec![own_rows(bias)];
    }
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.default_rope(
        json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}),
    );
    folder.sizes(json!({
        "max_position_embeddings": 131_072, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5,
        "attention_bias": true,
    }))?;
    if folder.json.object_or_empty("quantization_config")?.optional("quant_method")? == Some("mxfp4") {
        folder.json.remove("quantization_config");
    }
    folder.heads()?;
    folder.biases(&["self_attn."], Some("attention_bias"));
    folder.biases(&["router."], None);
    folder.only_number("swiglu_alpha", 1.702)?;
    folder.only_number("swiglu_limit", 7.0)?;
    folder.copy_sizes(&[("feed_forward_length", "intermediate_size")])?;
    folder.experts(["num_experts", "num_experts_per_tok", "intermediate_size"])?;
    folder.window(folder.sliding_layers(|layer| layer % 2 == 0)?, |layer| layer % 2 == 0)?;
    folder.set("rope.scaling.yarn_truncate", true);
    folder.rope(150_000.0)
}
