//! Liquid's LFM2. Most layers mix tokens by a gated short convolution, and the others have Qwen3's attention.

use crate::blocks::{Attention, Declare, HeadNorm, Mixture, Norm, Scoring, ShortConvolution};
use crate::{Builder, Family, Folder, keys::Keys};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "lfm2", model_types: &["lfm2", "lfm2_vl"], translate, describe },
    Family { architecture: "lfm2moe", model_types: &["lfm2_moe"], translate, describe },
];

const TAPS: &str = "shortconv.l_cache";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    // Despite both its names, it comes last.
    model.model.output_norm = Norm("token_embd_norm", "embedding_norm");
    let (rope, taps) = (model.rope(RopeLayout::Halves)?, model.taps(TAPS)?);
    let (dense, windows) = match model.keys.prefix() {
        "lfm2" => (model.count(), model.windows(None)?),
        _ => {
            (model.keys.unless_zero("leading_dense_block_count", Keys::size)?.unwrap_or(0), vec![false; model.count()])
        }
    };
    model.layers(|model, layer| {
        let mixer = if model.size("attention.head_count_kv")?.is_none() {
            ShortConvolution { taps }.declare(model)
        } else {
            Attention { head_norm: Some(HeadNorm::Each), has_window: windows[layer], ..model.attention(rope)? }
                .declare(model)
        };
        let feed_forward = match layer < dense {
            true => model.feed_forward()?.declare(model),
            false => Mixture { normalize: true, scale: None, ..model.scored_mixture(Scoring::Sigmoid)? }.declare(model),
        };
        Ok(vec![
            model.branch(Norm("attn_norm", "operator_norm"), mixer),
            model.branch(Norm("ffn_norm", "ffn_norm"), feed_forward),
        ])
    })?;
    model.respell(&[
        (".mlp.", ".feed_forward."),
        (".gate_proj.", ".w1."),
        (".down_proj.", ".w2."),
        (".up_proj.", ".w3."),
        ("gate.e_score_correction_bias", "expert_bias"),
        (".o_proj.", ".out_proj."),
        (".q_norm.", ".q_layernorm."),
        (".k_norm.", ".k_layernorm."),
    ]);
    Ok(())
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.json.rename("tie_embedding", "tie_word_embeddings");
    folder.norm_eps("norm_eps")?;
    folder.sizes(json!({
        "max_position_embeddings": 128_000, "tie_word_embeddings": true, "conv_L_cache": 3, "norm_topk_prob": true,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
    }))?;
    folder.heads()?;
    folder.copy_sizes(&[(TAPS, "conv_L_cache")])?;
    folder.biases(&["conv."], Some("conv_bias"));
    let attends = folder.json.optional::<Vec<u32>>("full_attn_idxs")?;
    let by_index = (0..folder.layers).map(|layer| attends.as_ref().is_some_and(|attends| !attends.contains(&layer)));
    folder.without_attention(folder.layer_types(&["conv"])?.unwrap_or(by_index.collect()))?;
    if folder.family.architecture == "lfm2" {
        folder.json.rename("block_ff_dim", "intermediate_size");
        folder.set("feed_forward_length", adjusted_width(folder)?);
    } else {
        folder.copy_sizes(&[("feed_forward_length", "intermediate_size")])?;
        folder.experts(["num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
        folder.only_number("routed_scaling_factor", 1.0)?;
        folder.only_on("norm_topk_prob")?;
        folder.set("expert_gating_func", 2u32);
        folder.set("leading_dense_block_count", folder.json.count("num_dense_layers")?.unwrap_or(2));
    }
    folder.rope(1e6)
}

/// The configuration has the width of a network without a gate, of which two thirds have as many weights.
fn adjusted_width(Folder { json, .. }: &Folder<'_>) -> Result<u32> {
    let given = json.size("intermediate_size", None)?;
    if !json.is_on("block_auto_adjust_ff_dim") {
        return Ok(given);
    }
    let (width, multiple) = ((u64::from(given) * 2 / 3) as u32, json.size("block_multiple_of", None)?);
    let scaled = |factor| ((factor * f64::from(width)) as u32).div_ceil(multiple).saturating_mul(multiple);
    Ok(json.number("block_ffn_dim_multiplier")?.map_or(width, scaled))
}
