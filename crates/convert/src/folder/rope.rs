//! How positions are encoded, and how many there may be.

use super::config::Config;
use crate::{Weight, json::Object};
use std::f64::consts::TAU;
use tensorite_base::{DType, Result, Source, TensorType};
use tensorite_gguf::Metadata;

/// Adds the keys for rope and the context's length. Llama 3's scaling has no keys: it is the tensor returned.
pub(super) fn describe(json: &Object, config: &Config, keys: &mut Metadata) -> Result<Option<Weight<'static>>> {
    // Transformers 5 keeps the base and the scaling together under the first name.
    let scaling = json.object("rope_parameters")?.or(json.object("rope_scaling")?);
    let mut base = 10_000.0;
    for place in [Some(json), scaling.as_ref()].into_iter().flatten() {
        base = place.positive("rope_theta")?.unwrap_or(base);
        if place.positive("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
            return Err(place.unsupported("partial_rotary_factor", "these families turn the whole head"));
        }
    }
    let mut context = json.size("max_position_embeddings", None)?;
    keys.insert("context_length", context);
    keys.insert("rope.dimension_count", config.head_size);
    keys.insert("rope.freq_base", base);

    let mut tensor = None;
    if let Some(scaling) = &scaling {
        let key = if scaling.optional::<&str>("rope_type")?.is_some() { "rope_type" } else { "type" };
        match scaling.optional(key)? {
            // Dynamic scaling changes nothing within the trained length.
            Some("default" | "dynamic") => {}
            None if scaling.positive("factor")?.is_none() => {}
            Some("linear") => {
                keys.insert("rope.scaling.type", "linear");
                keys.insert("rope.scaling.factor", required(scaling, "factor")?);
            }
            Some("yarn") => context = yarn(scaling, context, keys)?,
            Some("llama3") if config.family.architecture == "llama" => tensor = Some(llama3(scaling, base, config)?),
            _ => {
                return Err(scaling.unsupported(key, "the types are default, dynamic, linear, yarn and Llama's llama3"));
            }
        }
    }
    // These families have no sliding window in GGUF, so the file equals the model only as far as the window reaches.
    let slides = json.optional("use_sliding_window")?.unwrap_or(json.require::<&str>("model_type")? == "mistral");
    keys.insert(
        "context_length",
        if slides { json.size("sliding_window", Some(context))?.min(context) } else { context },
    );
    Ok(tensor)
}

fn required(scaling: &Object, key: &str) -> Result<f32> {
    scaling.positive(key)?.ok_or_else(|| scaling.fault(key, "is missing"))
}

/// Returns the stretched context's length.
fn yarn(scaling: &Object, context: u32, keys: &mut Metadata) -> Result<u32> {
    if scaling.optional("truncate")? == Some(false) {
        return Err(scaling.unsupported("truncate", "these families round the ends of YaRN's ramp"));
    }
    let factor = required(scaling, "factor")?;
    let original = scaling.size("original_max_position_embeddings", Some(context))?;
    keys.insert("rope.scaling.type", "yarn");
    keys.insert("rope.scaling.factor", factor);
    keys.insert("rope.scaling.original_context_length", original);
    for key in ["beta_fast", "beta_slow"] {
        if let Some(turns) = scaling.positive(key)? {
            keys.insert(format!("rope.scaling.yarn_{key}"), turns);
        }
    }
    // Transformers lets a model replace YaRN's usual magnitude. GGUF's key multiplies it instead.
    let magnitude = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let ratio = scaling.optional("mscale")?.zip(scaling.optional("mscale_all_dim")?);
    let ratio = ratio.filter(|&(a, b)| a != 0.0 && b != 0.0).map(|(a, b)| magnitude(a) / magnitude(b));
    if let Some(wanted) = scaling.positive("attention_factor")?.or(ratio) {
        keys.insert("rope.scaling.attn_factor", wanted / magnitude(1.0));
    }
    Ok(context.max((f64::from(original) * f64::from(factor)) as u32))
}

/// A divisor for each frequency. Those that turn often within the original context stay, those that turn seldom are
/// slowed by the whole factor, and the speed of those between is interpolated.
fn llama3(scaling: &Object, base: f32, config: &Config) -> Result<Weight<'static>> {
    let factor = f64::from(required(scaling, "factor")?);
    let seldom = f64::from(required(scaling, "low_freq_factor")?);
    let often = f64::from(required(scaling, "high_freq_factor")?);
    let original = f64::from(scaling.size("original_max_position_embeddings", None)?);
    if often <= seldom {
        return Err(scaling.fault("high_freq_factor", "must be above low_freq_factor"));
    }
    let pairs = config.head_size / 2;
    let divisors = (0..pairs).map(|pair| {
        let turns = original * f64::from(base).powf(-f64::from(pair) / f64::from(pairs)) / TAU;
        let kept = ((turns - seldom) / (often - seldom)).clamp(0.0, 1.0);
        (kept + (1.0 - kept) / factor).recip() as f32
    });
    Ok(Weight {
        name: "rope_freqs.weight".into(),
        ty: TensorType::new(DType::F32, &[pairs as usize])?,
        plain: DType::F32,
        source: Box::new(Computed(divisors.flat_map(f32::to_le_bytes).collect())),
    })
}

struct Computed(Vec<u8>);

impl Source for Computed {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.0.as_slice().read_at(offset, into)
    }
}
