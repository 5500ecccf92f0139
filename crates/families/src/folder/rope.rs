//! How positions are encoded, and how many there may be.

use super::Folder;
use crate::{json::Object, rope::FACTORS};
use serde_json::json;
use std::f64::consts::TAU;
use tensorite_base::Result;
use tensorite_gguf::Metadata;

const BASE: &str = "rope_theta";
const SHARE: &str = "partial_rotary_factor";
const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

impl Folder<'_> {
    /// The rope of a family that turns whole heads. `base` is its default.
    pub(crate) fn rope(&mut self, base: f32) -> Result<()> {
        let settings = self.rope_settings(base)?;
        self.whole_rope(&settings, self.head_size)
    }

    /// That of a family that may turn only the start of each head.
    pub(crate) fn partial_rope(&mut self, base: f32) -> Result<()> {
        self.partial_rope_with(&self.rope_settings(base)?)
    }

    pub(crate) fn partial_rope_with(&mut self, settings: &Object) -> Result<()> {
        self.scaled_rope(settings, self.turned(settings)?)
    }

    /// How many of a head's values turn.
    pub(crate) fn turned(&self, settings: &Object) -> Result<u32> {
        let dims = (f64::from(self.head_size) * settings.number(SHARE)?.unwrap_or(1.0)) as u32;
        if dims == 0 || dims > self.head_size || !dims.is_multiple_of(2) {
            return Err(settings.unsupported(SHARE, "an even number of each head's values must turn"));
        }
        Ok(dims)
    }

    /// For a family whose rope is scaled unless the configuration describes another.
    pub(crate) fn default_rope(&mut self, settings: serde_json::Value) {
        if !self.json.is_on("rope_parameters") && !self.json.is_on("rope_scaling") {
            self.json.replace("rope_parameters", settings);
        }
    }

    /// All that describes the one rope of all layers, gathered from the places where Transformers looks.
    pub(crate) fn rope_settings(&self, default_base: f32) -> Result<Object> {
        let json = &self.json;
        let base = |own: &Object| Ok(if own.has(BASE) { own } else { json }.positive(BASE)?.unwrap_or(default_base));
        // Transformers 5 saves the base and the scaling as `rope_parameters`. A `rope_scaling` replaces that whole.
        let mut settings = json.object_or_empty("rope_parameters")?;
        if json.is_on("rope_scaling") {
            let meant: Result<f32> = base(&settings);
            settings = json.object_or_empty("rope_scaling")?;
            // Nobody who adds a scaling means the base to fall back to its default, as it then does in Transformers.
            if let (meant, false) = (meant?, json.is_on(BASE) || settings.is_on(BASE))
                && meant != default_base
            {
                let advice = format!("it replaces rope_parameters, so copy \"{BASE}\": {meant} into it");
                return Err(json.unsupported("rope_scaling", &advice));
            }
        }
        settings.refuse(&LAYER_TYPES.map(|key| (key, "all layers must share one rope")))?;
        settings.complete(json!({BASE: base(&settings)?, SHARE: json.number(SHARE)?}));
        // Here the outer key overrules the inner.
        settings.overrule(json, Some("original_max_position_embeddings").filter(|key| json.is_on(key)));
        Ok(settings)
    }

    /// The settings of the layers without a window, in a family whose other layers have an unscaled rope of their own.
    /// The keys that Gemma 3 was published with fill the gaps.
    pub(crate) fn rope_by_layer_type(&mut self, bases: [f32; 2]) -> Result<Object> {
        let all = self.json.object_or_empty("rope_parameters")?;
        if all.keys().any(|key| !LAYER_TYPES.contains(&key)) {
            return Err(self.json.unsupported("rope_parameters", "it must have an entry for each type of layer"));
        }
        let (mut full, mut sliding) = (all.object_or_empty(LAYER_TYPES[0])?, all.object_or_empty(LAYER_TYPES[1])?);
        if !all.is_on(LAYER_TYPES[0]) {
            full.complete(json!({"rope_type": "default"}));
        }
        let scaling = self.json.object_or_empty("rope_scaling")?;
        full.overrule(&scaling, scaling.keys());
        full.complete(json!({BASE: self.json.positive(BASE)?.unwrap_or(bases[0])}));
        sliding.complete(json!({BASE: self.json.positive("rope_local_base_freq")?.unwrap_or(bases[1])}));
        let (key, kind) = kind(&sliding)?;
        if kind != "default" {
            return Err(sliding.unsupported(key, "the layers with a window cannot scale their rope"));
        }
        self.set("rope.freq_base_swa", required(&sliding, BASE)?);
        Ok(full)
    }

    pub(crate) fn whole_rope(&mut self, settings: &Object, head: u32) -> Result<()> {
        // Plain rope ignores the share, and most others fail on it.
        let is_ignored = matches!(kind(settings)?.1, "default" | "proportional");
        if !is_ignored && settings.positive(SHARE)?.is_some_and(|share| share != 1.0) {
            return Err(settings.unsupported(SHARE, "this family turns the whole head"));
        }
        self.scaled_rope(settings, head)
    }

    fn scaled_rope(&mut self, settings: &Object, dims: u32) -> Result<()> {
        let (base, positions) = (required(settings, BASE)?, self.json.size("max_position_embeddings", None)?);
        let original = || settings.size("original_max_position_embeddings", Some(positions));
        self.set("rope.dimension_count", dims);
        self.set("rope.freq_base", base);
        match kind(settings)? {
            (_, "default") => {}
            // Our own key. Within the trained length this changes nothing, and past it the model must not run.
            (_, "dynamic") => self.set("rope.scaling.dynamic", true),
            (_, "linear") => {
                self.set("rope.scaling.type", "linear");
                self.set("rope.scaling.factor", required(settings, "factor")?);
            }
            (_, "yarn") => yarn(settings, original()?, positions, &mut self.keys)?,
            (_, "llama3") => self.tables.push((FACTORS, llama3(settings, original()?, base, dims / 2)?)),
            (_, "proportional") if dims >= self.head_size => {
                self.tables.push((FACTORS, proportional(settings, dims / 2)?))
            }
            (key, _) => {
                return Err(
                    settings.unsupported(key, "the types are default, dynamic, linear, yarn, llama3 and proportional")
                );
            }
        }
        Ok(())
    }
}

/// The key that names the type of scaling, and that type.
fn kind(settings: &Object) -> Result<(&'static str, &str)> {
    let key = if settings.is_on("rope_type") { "rope_type" } else { "type" };
    Ok((key, settings.optional(key)?.unwrap_or("default")))
}

/// Only a share of the pairs turn. The others get the divisor that llama.cpp's converter gives them, which stops them.
fn proportional(settings: &Object, pairs: u32) -> Result<Vec<f32>> {
    let turning = (settings.number(SHARE)?.unwrap_or(1.0) * f64::from(pairs)) as u32;
    let factor = settings.positive("factor")?.unwrap_or(1.0);
    Ok(Vec::from_iter((0..pairs).map(|pair| if pair < turning { factor } else { 1e30 })))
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
fn llama3(scaling: &Object, original: u32, base: f32, pairs: u32) -> Result<Vec<f32>> {
    let factor = f64::from(required(scaling, "factor")?);
    let seldom = f64::from(required(scaling, "low_freq_factor")?);
    let often = f64::from(required(scaling, "high_freq_factor")?);
    if often < seldom {
        return Err(scaling.fault("high_freq_factor", "must not be below low_freq_factor"));
    }
    let divisors = (0..pairs).map(|pair| {
        let turns = f64::from(original) * f64::from(base).powf(-f64::from(pair) / f64::from(pairs)) / TAU;
        let kept = ((turns - seldom) / (often - seldom)).clamp(0.0, 1.0);
        (kept + (1.0 - kept) / factor).recip() as f32
    });
    Ok(divisors.collect())
}
