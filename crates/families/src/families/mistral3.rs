//! Mistral Small 3 and Ministral 3. They are Llama, and the latter's queries grow with the logarithm of their position.

use crate::blocks::{Attention, FEED_FORWARD_NORM, MIXER_NORM};
use crate::{Builder, Family, Folder, keys::Keys};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "mistral3", model_types: &["mistral3", "ministral3"], translate, describe }];

const GROWTH: &str = "attention.temperature_scale";
const ORIGINAL: &str = "rope.scaling.original_context_length";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let mut rotation = model.scaled_rope(RopeLayout::Interleaved, true)?;
    // Here this key is `mscale_all_dim` itself.
    if let Some((strength, log)) = model.yarn_sharpening()? {
        rotation.rope.magnitude /= 1.0 + 0.1 * strength * log;
    }
    let period = model.keys.unless_zero(ORIGINAL, Keys::size)?.unwrap_or(model.model.trained_context);
    let growth = model.factor(GROWTH)?.map(|strength| (strength, period));
    let (rope, windows) = (model.add_rotation(rotation), model.windows(None)?);
    model.layers(|model, layer| {
        let attention = Attention { has_window: windows[layer], growth, ..model.attention(rope)? };
        let (mixer, feed_forward) = (model.branch(MIXER_NORM, attention), model.feed_forward_or_mixture()?);
        Ok(vec![mixer, model.branch(FEED_FORWARD_NORM, feed_forward)])
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.only("model_type", &["ministral3", "mistral", "mistral3"])?;
    let grows = folder.model_type() == "ministral3";
    folder.sizes(match grows {
        true => json!({"max_position_embeddings": 262_144, "head_dim": 128, "rms_norm_eps": 1e-5}),
        false => json!({"max_position_embeddings": 131_072, "sliding_window": 4096}),
    })?;
    folder.heads()?;
    folder.feed_forward()?;
    folder.window(vec![true; folder.layers as usize], |_| true)?;
    if grows {
        folder.default_rope(json!({
            "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384, "mscale": 1,
            "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
        }));
        let settings = folder.rope_settings(10_000.0)?;
        if let Some(strength) = settings.non_negative("llama_4_scaling_beta")? {
            folder.set(GROWTH, strength);
            folder.set(ORIGINAL, settings.size("original_max_position_embeddings", None)?);
        }
    }
    folder.rope(10_000.0)
}
