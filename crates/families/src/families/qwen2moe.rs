//! Qwen1.5-MoE and Qwen2-57B: Qwen2 with routed experts, beside a shared one that a sigmoid weighs.

use crate::blocks::{Attention, Block, FEED_FORWARD_NORM, FeedForward, MIXER_NORM, Mixture};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "qwen2moe", model_types: &["qwen2_moe"], translate, describe }];

const SHARED: &str = "expert_shared_feed_forward_length";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let (rope, windows) = (model.rope(RopeLayout::Halves)?, model.windows(None)?);
    model.layers(|model, layer| {
        let attention = Attention { has_window: windows[layer], ..model.attention(rope)? };
        let (mixer, experts) = (model.branch(MIXER_NORM, attention), experts(model, false)?);
        Ok(vec![mixer, model.branch(FEED_FORWARD_NORM, experts)])
    })
}

/// `normalize` holds unless the file says otherwise.
pub(super) fn experts(model: &mut Builder<'_>, normalize: bool) -> Result<Block> {
    let inner = model.size(SHARED)?.map_or_else(|| model.required_size("feed_forward_length"), Ok)?;
    let shared = FeedForward { has_weight: true, ..FeedForward::shared(inner, "mlp.shared_expert") };
    let normalize = model.keys.get("expert_weights_norm")?.unwrap_or(normalize);
    Ok(model.with_shared(Mixture { normalize, ..model.mixture()? }, shared))
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(json!({"max_position_embeddings": 32_768, "sliding_window": 4096, "qkv_bias": true}))?;
    folder.heads()?;
    folder.qwen_experts()?;
    folder.copy_sizes(&[(SHARED, "shared_expert_intermediate_size")])?;
    folder.feed_forward()?;
    folder.biases(&["q_proj", "k_proj", "v_proj"], Some("qkv_bias"));
    if folder.json.is_on("use_sliding_window") {
        let end = folder.json.count("max_window_layers")?.unwrap_or(28);
        folder.window(folder.sliding_layers(|layer| layer % 2 == 0 && layer < end)?, |_| true)?;
    }
    folder.rope(10_000.0)
}
