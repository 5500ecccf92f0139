//! Gemma 2 and 3. Each block lies between two norms, and layers with a window alternate with those that see all.
//!
//! Gemma 2 caps its scores. Gemma 3 has norms on its heads for that, and a second rope for the windows.

use crate::blocks::{Activation, Attention, Branch, Declare, FeedForward, HeadNorm, Norm};
use crate::blocks::{MIXER_NORM, POST_ATTENTION_NORM, POST_FEED_FORWARD_NORM};
use crate::{Builder, Change, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "gemma2", model_types: &["gemma2"], translate, describe },
    Family { architecture: "gemma3", model_types: &["gemma3", "gemma3_text"], translate, describe },
];

pub(super) const FEED_FORWARD_NORM: Norm = Norm("ffn_norm", "pre_feedforward_layernorm");

const SCORE_CAP: &str = "attn_logit_softcapping";
const LOGIT_CAP: &str = "final_logit_softcapping";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let is_second = model.keys.prefix() == "gemma2";
    model.norms = Change::PlusOne;
    scales(model)?;
    // Gemma 2's first files leave these out.
    let cap =
        |key, usual| if is_second && model.keys.value(key).is_none() { Ok(Some(usual)) } else { model.factor(key) };
    let score_cap = cap(SCORE_CAP, 50.0)?;
    (model.model.logit_cap, model.model.window) = (cap(LOGIT_CAP, 30.0)?, is_second.then_some(4096));
    let (rope, windows) = (model.rope(RopeLayout::Halves)?, model.windows(Some(if is_second { 2 } else { 6 }))?);
    let window_rope = match is_second {
        true => model.refuse_window_rope(model.plain_rope(RopeLayout::Halves)?.base).map(|()| rope)?,
        false => model.window_rope(model.head_size("attention.key_length")?, 1e4)?,
    };
    model.layers(|model, layer| {
        let mut attention = model.attention(if windows[layer] { window_rope } else { rope })?;
        let scalar = query_scalar(is_second, model.count(), model.model.width / attention.heads, attention.key_size);
        (attention.has_window, attention.scale) = (windows[layer], Some((scalar.max(1) as f32).sqrt().recip()));
        match is_second {
            true => attention.cap = score_cap,
            false => attention.head_norm = Some(HeadNorm::Each),
        }
        let feed_forward = feed_forward(model)?;
        Ok(vec![
            mixer(model, attention),
            model.between(Some(FEED_FORWARD_NORM), feed_forward, Some(POST_FEED_FORWARD_NORM)),
        ])
    })
}

/// GGUF has no key for `query_pre_attn_scalar`. It is a head's size, but in the 27B models, which their depth shows.
fn query_scalar(is_second: bool, layers: usize, width_per_head: usize, head_size: usize) -> usize {
    if layers == if is_second { 46 } else { 62 } { width_per_head } else { head_size }
}

pub(super) fn scales(model: &mut Builder<'_>) -> Result<()> {
    model.model.embedding_scale = Some((model.model.width as f32).sqrt());
    model.factor(LOGIT_CAP).map(|cap| model.model.logit_cap = cap)
}

pub(super) fn mixer(model: &mut Builder<'_>, attention: Attention) -> Branch {
    model.between(Some(MIXER_NORM), attention, Some(POST_ATTENTION_NORM))
}

pub(super) fn feed_forward(model: &Builder<'_>) -> Result<impl Declare + use<>> {
    Ok(FeedForward { activation: Activation::Gelu, ..model.feed_forward()? })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    let is_second = folder.model_type() == "gemma2";
    folder.json.complete(json!({"query_pre_attn_scalar": 256, "sliding_window": 4096}));
    if is_second {
        // What is `null` must be written as off, since a missing key has a default.
        folder.set(SCORE_CAP, 0f32);
        folder.set("attention.sliding_window", 0u32);
        folder.json.complete(json!({
            "max_position_embeddings": 8192, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0,
        }));
    }
    sizes(folder, 262_208)?;
    let width_per_head = folder.json.size("hidden_size", None)? / folder.json.size("num_attention_heads", None)?;
    let scalar = query_scalar(is_second, folder.layers as usize, width_per_head as usize, folder.head_size as usize);
    folder.only_number("query_pre_attn_scalar", scalar as f64)?;
    if is_second {
        folder.copy_factors(&[(SCORE_CAP, SCORE_CAP)])?;
        folder.window(folder.sliding_layers(|layer| layer % 2 == 0)?, |layer| layer % 2 == 0)?;
        return folder.rope(10_000.0);
    }
    let period = folder.json.size("sliding_window_pattern", Some(6))?;
    folder.window(folder.sliding_layers(|layer| (layer + 1) % period != 0)?, |layer| layer % 6 != 5)?;
    let settings = folder.rope_by_layer_type([1e6, 1e4])?;
    folder.whole_rope(&settings, folder.head_size)
}

pub(super) fn sizes(folder: &mut Folder<'_>, vocabulary: u32) -> Result<()> {
    folder.sizes(json!({
        "vocab_size": vocabulary, "max_position_embeddings": 131_072, "tie_word_embeddings": true,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
    }))?;
    folder.heads()?;
    folder.biases(&["self_attn."], Some("attention_bias"));
    folder.only("hidden_activation", &["gelu_pytorch_tanh", "gelu_new"])?;
    // Without the key, llama.cpp caps at 30.
    folder.set(LOGIT_CAP, folder.json.positive(LOGIT_CAP)?.unwrap_or(0.0));
    folder.copy_sizes(&[("feed_forward_length", "intermediate_size")])
}
