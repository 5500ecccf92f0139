//! SmolLM3. It is Llama with no rope in every fourth layer.

use crate::blocks::{FEED_FORWARD_NORM, MIXER_NORM};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "smollm3", model_types: &["smollm3"], translate, describe }];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let rope = model.rope(RopeLayout::Interleaved)?;
    model.layers(|model, layer| {
        let (attention, network) = (model.attention(rope.filter(|_| layer % 4 != 3))?, model.feed_forward()?);
        Ok(vec![model.branch(MIXER_NORM, attention), model.branch(FEED_FORWARD_NORM, network)])
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(json!({"max_position_embeddings": 32_768, "tie_word_embeddings": true}))?;
    folder.heads()?;
    folder.feed_forward()?;
    folder.biases(&["self_attn."], Some("attention_bias"));
    folder.biases(&["mlp."], Some("mlp_bias"));
    match folder.json.optional::<Vec<u32>>("no_rope_layers")? {
        None => folder.only_number("no_rope_layer_interval", 4.0)?,
        Some(turns) if turns.iter().enumerate().all(|(layer, &turns)| (turns == 0) == (layer % 4 == 3)) => {}
        Some(_) => return Err(folder.json.unsupported("no_rope_layers", "GGUF implies every fourth layer")),
    }
    let slides = folder.sliding_layers(|_| folder.json.is_on("use_sliding_window"))?;
    if slides.contains(&true) {
        folder.json.refuse(&[("sliding_window", "this family has no window in GGUF")])?;
    }
    folder.rope(2e6)
}
