//! Which layers see only a sliding window of the sequence.

use super::config::Config;
use crate::json::Object;
use tensorite_base::Result;
use tensorite_gguf::Metadata;

/// Transformers' defaults for `sliding_window` and `max_window_layers`.
const WINDOW: u32 = 4096;
const FULL_LAYERS: u32 = 28;

/// How a family's `config.json` chooses those layers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Windows {
    Never,
    /// Those of `layer_types`, or else all.
    Mistral,
    /// With `use_sliding_window`: those of `layer_types`, or else all from `max_window_layers` on.
    Qwen,
    /// With `use_sliding_window`: all.
    QwenMoe,
}

/// Adds the window's keys, if any layer has one.
pub(super) fn describe(json: &Object, config: &Config, keys: &mut Metadata) -> Result<()> {
    let windows = config.family.windows;
    let is_used = match windows {
        Windows::Never => false,
        Windows::Mistral => true,
        Windows::Qwen | Windows::QwenMoe => json.is_on("use_sliding_window"),
    };
    // A window of `null` is none, and a missing one is the default.
    if !is_used || json.switch("sliding_window") == Some(false) {
        return Ok(());
    }
    let listed = if windows == Windows::QwenMoe { None } else { json.optional::<Vec<&str>>("layer_types")? };
    let slides = match listed {
        Some(types) if types.len() != config.layers as usize => {
            return Err(json.fault("layer_types", format_args!("names {} layers of {}", types.len(), config.layers)));
        }
        Some(types) => {
            let slides = |name| match name {
                "sliding_attention" => Ok(true),
                "full_attention" | "attention" => Ok(false),
                _ => Err(json.unsupported("layer_types", "the types are full_attention and sliding_attention")),
            };
            types.into_iter().map(slides).collect::<Result<_>>()?
        }
        None => {
            let full = if windows == Windows::Qwen { json.count("max_window_layers")? } else { Some(0) };
            Vec::from_iter((0..config.layers).map(|layer| layer >= full.unwrap_or(FULL_LAYERS)))
        }
    };
    if slides.contains(&true) {
        if json.switch("is_causal") == Some(false) {
            // Without a window, a `null` here leaves attention causal.
            return Err(json.unsupported("is_causal", "Transformers then lets a sliding window see later tokens too"));
        }
        keys.insert("attention.sliding_window", json.size("sliding_window", Some(WINDOW))?);
        if slides.contains(&false) {
            keys.insert("attention.sliding_window_pattern", slides);
        }
    }
    Ok(())
}
