//! OLMo 2. The norms come after the blocks, and one spans all query heads. OLMo 3 adds windows.

use crate::blocks::{Attention, HeadNorm, POST_ATTENTION_NORM, POST_FEED_FORWARD_NORM};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "olmo2", model_types: &["olmo2", "olmo3"], translate, describe }];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let (rope, windows) = (model.rope(RopeLayout::Halves)?, model.windows(Some(4))?);
    let window_rope =
        model.window_rope(model.head_size("attention.key_length")?, model.model.rotations[0].rope.base)?;
    model.layers(|model, layer| {
        let plain = model.attention(if windows[layer] { window_rope } else { rope })?;
        let attention = Attention { has_window: windows[layer], head_norm: Some(HeadNorm::Together), ..plain };
        let (mixer, network) = (model.between(None, attention, Some(POST_ATTENTION_NORM)), model.feed_forward()?);
        Ok(vec![mixer, model.between(None, network, Some(POST_FEED_FORWARD_NORM))])
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(json!({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}))?;
    folder.heads()?;
    folder.feed_forward()?;
    folder.biases(&["self_attn."], Some("attention_bias"));
    if folder.model_type() == "olmo2" {
        return folder.rope(10_000.0);
    }
    folder.json.complete(json!({"sliding_window": 4096}));
    folder.window(folder.sliding_layers(|layer| layer % 4 != 3)?, |layer| layer % 4 != 3)?;
    // Only Gemma reads this key.
    folder.json.remove("rope_local_base_freq");
    let settings = folder.rope_by_layer_type([5e5; 2])?;
    folder.whole_rope(&settings, folder.head_size)
}
