//! Qwen2 and Qwen3. They are Llama with rope on a head's halves, and Qwen3 has a norm on each query and key head.

use crate::blocks::{Attention, FEED_FORWARD_NORM, HeadNorm, MIXER_NORM};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "qwen2", model_types: &["qwen2"], translate, describe: |model| describe(model, None) },
    Family { architecture: "qwen3", model_types: &["qwen3"], translate, describe: qwen3 },
    Family { architecture: "qwen3moe", model_types: &["qwen3_moe"], translate, describe: qwen3 },
];

fn qwen3(model: &mut Builder<'_>) -> Result<()> {
    describe(model, Some(HeadNorm::Each))
}

fn describe(model: &mut Builder<'_>, head_norm: Option<HeadNorm>) -> Result<()> {
    let (rope, windows) = (model.rope(RopeLayout::Halves)?, model.windows(None)?);
    model.layers(|model, layer| {
        let attention = Attention { has_window: windows[layer], head_norm, ..model.attention(rope)? };
        let mixer = model.branch(MIXER_NORM, attention);
        let feed_forward = model.feed_forward_or_mixture()?;
        Ok(vec![mixer, model.branch(FEED_FORWARD_NORM, feed_forward)])
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(json!({"max_position_embeddings": 32_768, "sliding_window": 4096}))?;
    folder.heads()?;
    let has_experts = folder.model_type() == "qwen3_moe";
    if has_experts {
        folder.qwen_experts()?;
    }
    folder.feed_forward()?;
    match folder.model_type() {
        "qwen2" => folder.biases(&["q_proj", "k_proj", "v_proj"], None),
        _ => folder.biases(&["self_attn."], Some("attention_bias")),
    }
    if folder.json.is_on("use_sliding_window") {
        let first = folder.json.count("max_window_layers")?.unwrap_or(28);
        let slides = match has_experts {
            true => vec![true; folder.layers as usize],
            false => folder.sliding_layers(|layer| layer >= first)?,
        };
        folder.window(slides, |_| true)?;
    }
    folder.rope(10_000.0)
}
