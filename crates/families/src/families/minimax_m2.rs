//! MiniMax-M2: one norm over all query heads and one over all key heads, and experts that are scored by sigmoids.

use crate::blocks::{Attention, FEED_FORWARD_NORM, HeadNorm, MIXER_NORM, Mixture, Scoring};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "minimax-m2", model_types: &["minimax_m2"], translate, describe }];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let rope = model.rope(RopeLayout::Halves)?;
    model.layers(|model, _| {
        let attention = Attention { head_norm: Some(HeadNorm::Together), ..model.attention(rope)? };
        let (inner, sources) =
            (model.required_size("feed_forward_length")?, ["block_sparse_moe.gate", "block_sparse_moe.experts"]);
        let mixture =
            Mixture { inner, normalize: true, scale: None, sources, ..model.scored_mixture(Scoring::Sigmoid)? };
        Ok(vec![model.branch(MIXER_NORM, attention), model.branch(FEED_FORWARD_NORM, mixture)])
    })?;
    model.respell(&[
        ("gate.e_score", "e_score"),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
    ]);
    Ok(())
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(json!({"max_position_embeddings": 196_608, "head_dim": 128}))?;
    folder.heads()?;
    folder.feed_forward()?;
    folder.experts(["num_experts", "num_experts_per_tok", "intermediate_size"])?;
    folder.set("expert_gating_func", 2u32);
    if let Some(dims) = folder.json.count("rotary_dim")? {
        folder.json.complete(json!({"partial_rotary_factor": f64::from(dims) / f64::from(folder.head_size)}));
    }
    folder.partial_rope(5e6)
}
