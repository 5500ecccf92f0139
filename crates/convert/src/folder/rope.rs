//! How positions are encoded, and how many there may be.

use super::config::Config;
use crate::{Weight, json::Object};
use std::f64::consts::TAU;
use tensorite_base::{DType, Result, Source, TensorType};
use tensorite_gguf::Metadata;

const BASE: &str = "rope_theta";
const DEFAULT_BASE: f32 = 10_000.0;

/// Adds the keys for rope and the context's length. Llama 3's scaling has no keys: it is the tensor returned.
pub(super) fn describe(json: &Object, config: &Config, keys: &mut Metadata) -> Result<Option<Weight<'static>>> {
    let scaling = scaling(json)?;
    let base = base(json, scaling.as_ref())?;
    keys.insert("context_length", config.positions);
    keys.insert("rope.dimension_count", config.head_size);
    keys.insert("rope.freq_base", base);

    let Some(scaling) = &scaling else { return Ok(None) };
    scaling.refuse(&["full_attention", "sliding_attention"].map(|key| (key, "all layers must share one rope")))?;
    let key = if scaling.is_on("rope_type") { "rope_type" } else { "type" };
    let kind = scaling.optional(key)?.unwrap_or("default");
    // These families' plain rope ignores the share, and the others fail on it.
    let place = if scaling.has("partial_rotary_factor") { scaling } else { json };
    if kind != "default" && place.positive("partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
        return Err(place.unsupported("partial_rotary_factor", "these families turn the whole head"));
    }
    // Here the outer key overrules the inner.
    let original = || {
        let key = "original_max_position_embeddings";
        if json.is_on(key) { json } else { scaling }.size(key, Some(config.positions))
    };
    match kind {
        "default" => {}
        // Our own key. Within the trained length this changes nothing, and past it the model must not run.
        "dynamic" => drop(keys.insert("rope.scaling.dynamic", true)),
        "linear" => {
            keys.insert("rope.scaling.type", "linear");
            keys.insert("rope.scaling.factor", required(scaling, "factor")?);
        }
        "yarn" => yarn(scaling, original()?, config.positions, keys)?,
        "llama3" => return llama3(scaling, original()?, base, config).map(Some),
        _ => return Err(scaling.unsupported(key, "the types are default, dynamic, linear, yarn and llama3")),
    }
    Ok(None)
}

/// Transformers 5 saves the base and the scaling as `rope_parameters`. A `rope_scaling` replaces that whole.
fn scaling(json: &Object) -> Result<Option<Object>> {
    let saved = json.object("rope_parameters")?;
    if !json.is_on("rope_scaling") {
        return Ok(saved);
    }
    let scaling = json.object("rope_scaling")?;
    // Nobody who adds a scaling means the base to fall back to its default, as it then does in Transformers.
    let names_base = json.is_on(BASE) || scaling.as_ref().is_some_and(|scaling| scaling.is_on(BASE));
    let meant = base(json, saved.as_ref())?;
    if !names_base && meant != DEFAULT_BASE {
        let advice = format!("it replaces rope_parameters, so copy \"{BASE}\": {meant} into it");
        return Err(json.unsupported("rope_scaling", &advice));
    }
    Ok(scaling)
}

fn base(json: &Object, scaling: Option<&Object>) -> Result<f32> {
    let place = scaling.filter(|scaling| scaling.has(BASE)).unwrap_or(json);
    Ok(place.positive(BASE)?.unwrap_or(DEFAULT_BASE))
}

fn required(scaling: &Object, key: &str) -> Result<f32> {
    scaling.positive(key)?.ok_or_else(|| scaling.fault(key, "is missing"))
}

fn yarn(scaling: &Object, original: u32, context: u32, keys: &mut Metadata) -> Result<()> {
    let factor = scaling.positive("factor")?.unwrap_or(context as f32 / original as f32);
    keys.insert("context_length", context.max((f64::from(original) * f64::from(factor)) as u32));
    keys.insert("rope.scaling.type", "yarn");
    keys.insert("rope.scaling.factor", factor);
    keys.insert("rope.scaling.original_context_length", original);
    for key in ["beta_fast", "beta_slow"] {
        if let Some(turns) = scaling.non_negative(key)?.filter(|&turns| turns > 0.0) {
            keys.insert(format!("rope.scaling.yarn_{key}"), turns);
        }
    }
    if scaling.switch("truncate") == Some(false) {
        keys.insert("rope.scaling.yarn_truncate", false);
    }
    // Transformers lets a model replace YaRN's usual magnitude. GGUF's key multiplies it instead.
    let magnitude = |strength: f32| 1.0 + 0.1 * strength * factor.max(1.0).ln();
    let ratio = scaling.optional("mscale")?.zip(scaling.optional("mscale_all_dim")?);
    let ratio = ratio.filter(|&(a, b)| a != 0.0 && b != 0.0).map(|(a, b)| magnitude(a) / magnitude(b));
    if let Some(wanted) = scaling.positive("attention_factor")?.or(ratio) {
        keys.insert("rope.scaling.attn_factor", wanted / magnitude(1.0));
    }
    Ok(())
}

/// A divisor for each frequency. Those that turn often within the original context stay, those that turn seldom are
/// slowed by the whole factor, and the speed of those between is interpolated.
fn llama3(scaling: &Object, original: u32, base: f32, config: &Config) -> Result<Weight<'static>> {
    let factor = f64::from(required(scaling, "factor")?);
    let seldom = f64::from(required(scaling, "low_freq_factor")?);
    let often = f64::from(required(scaling, "high_freq_factor")?);
    if often < seldom {
        return Err(scaling.fault("high_freq_factor", "must not be below low_freq_factor"));
    }
    let pairs = config.head_size / 2;
    let divisors = (0..pairs).map(|pair| {
        let turns = f64::from(original) * f64::from(base).powf(-f64::from(pair) / f64::from(pairs)) / TAU;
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
