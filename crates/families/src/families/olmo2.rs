//! OLMo 2. The norms come after the blocks, and one spans all query heads. OLMo 3's files add windows.

use crate::blocks::{Attention, HeadNorm, POST_ATTENTION_NORM, POST_FEED_FORWARD_NORM};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "olmo2", model_types: &["olmo2"], translate, describe }];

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
    folder.rope(10_000.0)
}
