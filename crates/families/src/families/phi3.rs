//! Phi-3 and Phi-4. They are Llama with joined matrices, and some have LongRoPE.
//!
//! That has one table of divisors for short sequences and one for long ones. A sequence that crosses from one to the
//! other is read again, as in Transformers' `generate`.

use crate::blocks::{Attention, FEED_FORWARD_NORM, FeedForward, MIXER_NORM};
use crate::{Builder, Family, Folder, keys::Keys, rope};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "phi3", model_types: &["phi3"], translate, describe }];

const TABLES: [&str; 2] = ["rope_factors_short.weight", "rope_factors_long.weight"];
const ORIGINAL: &str = "rope.scaling.original_context_length";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let rotation = match model.file.filter(|_| model.stored(TABLES[0]).is_some()) {
        None => model.scaled_rope(RopeLayout::Halves, true)?,
        Some(file) => {
            let (plain, original) = (model.plain_rope(RopeLayout::Halves)?, model.keys.required(ORIGINAL, Keys::size)?);
            TABLES.into_iter().for_each(|name| model.pass_over(name));
            let with = |table| rope::Rotation::new(plain, rope::stored_factors(file, table, plain.dims / 2)?);
            let long_factors = with(TABLES[1])?.factors;
            if long_factors.is_some() {
                model.model.short_length = Some(original);
            } else {
                model.model.limit = Some((original, "LongRoPE without its second table"));
                // Callers plan their sequences by this.
                model.model.trained_context = model.model.trained_context.min(original);
            }
            rope::Rotation { long_factors, ..with(TABLES[0])? }
        }
    };
    let (rope, windows) = (model.add_rotation(rotation), model.windows(None)?);
    model.layers(|model, layer| {
        let is_joined = model.stored("attn_q.weight").is_none();
        let attention = Attention { has_window: windows[layer], is_joined, ..model.attention(rope)? };
        let network = FeedForward { is_joined: true, ..model.feed_forward()? };
        Ok(vec![model.branch(MIXER_NORM, attention), model.branch(FEED_FORWARD_NORM, network)])
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(
        json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}),
    )?;
    folder.heads()?;
    folder.feed_forward()?;
    folder.window(vec![true; folder.layers as usize], |_| true)?;
    let mut settings = folder.rope_settings(10_000.0)?;
    if settings.has("short_factor") {
        let original = settings.size("original_max_position_embeddings", None)?;
        let positions = folder.json.size("max_position_embeddings", None)?;
        let stretch = settings.positive("factor")?.unwrap_or(positions as f32 / original as f32);
        let usual = (1.0 + stretch.max(1.0).ln() / (original as f32).ln()).sqrt();
        folder.set("rope.scaling.attn_factor", settings.positive("attention_factor")?.unwrap_or(usual));
        folder.set(ORIGINAL, original);
        folder.tables =
            vec![(TABLES[0], settings.require("short_factor")?), (TABLES[1], settings.require("long_factor")?)];
        settings.replace("rope_type", "default");
    }
    folder.partial_rope_with(&settings)?;
    let pairs = folder.turned(&settings)? as usize / 2;
    match folder.tables.iter().zip(["short_factor", "long_factor"]).find(|((_, table), _)| table.len() != pairs) {
        Some((_, key)) => Err(settings.fault(key, format_args!("must have {pairs} numbers, one for each pair"))),
        None => Ok(()),
    }
}
