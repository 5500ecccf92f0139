//! Mamba-2 alone, as in Codestral Mamba: each layer is one such block.

use crate::blocks::Norm;
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::Result;

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "mamba2", model_types: &["mamba2"], translate, describe }];

pub(super) const NORM: Norm = Norm("attn_norm", "norm");

fn describe(model: &mut Builder<'_>) -> Result<()> {
    spell_ends(model);
    model.layers(|model, _| Ok(vec![model.branch(NORM, model.mamba("mixer")?)]))
}

pub(super) fn spell_ends(model: &mut Builder<'_>) {
    (model.embedding, model.model.output_norm.1) = ("embeddings", "norm_f");
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.norm_eps("layer_norm_epsilon")?;
    // It has no positions, so nothing bounds its length. This is what llama.cpp's converter writes.
    folder.sizes(json!({
        "max_position_embeddings": 1 << 20, "state_size": 128, "expand": 2, "conv_kernel": 4, "n_groups": 8,
        "use_conv_bias": true,
    }))?;
    folder.only("hidden_act", &["silu", "swish"])?;
    folder
        .json
        .refuse(&[("rescale_prenorm_residual", "Transformers then rescales the weights whenever it loads them")])?;
    folder.biases(&["conv1d."], Some("use_conv_bias"));
    folder.biases(&["mixer."], Some("use_bias"));
    folder.mamba(["num_heads", "n_groups", "state_size", "conv_kernel"], ["expand", "hidden_size"])
}
