//! Llama, Mistral and Mixtral: grouped-query attention and SwiGLU, each after an RMS norm.

use crate::blocks::{Attention, FEED_FORWARD_NORM, MIXER_NORM};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

// Transformers saves a Mistral that has `layer_types` under the last name.
pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "llama", model_types: &["llama", "mistral", "ministral"], translate, describe }];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let (rope, windows) = (model.rope(RopeLayout::Interleaved)?, model.windows(None)?);
    model.layers(|model, layer| {
        let attention = Attention { has_window: windows[layer], ..model.attention(rope)? };
        let mixer = model.branch(MIXER_NORM, attention);
        let feed_forward = model.feed_forward_or_mixture()?;
        Ok(vec![mixer, model.branch(FEED_FORWARD_NORM, feed_forward)])
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    if folder.model_type() == "llama" {
        folder.sizes(json!({"max_position_embeddings": 2048}))?;
        folder.biases(&["self_attn."], Some("attention_bias"));
        folder.biases(&["mlp."], Some("mlp_bias"));
    } else {
        folder.sizes(json!({"max_position_embeddings": 131_072, "sliding_window": 4096}))?;
        folder.window(folder.sliding_layers(|_| true)?, |_| true)?;
    }
    folder.heads()?;
    folder.feed_forward()?;
    folder.rope(10_000.0)
}
