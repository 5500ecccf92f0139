//! Qwen3-Next and Qwen3.5. Most layers have a gated delta net, and every fourth has attention with a gate.
//!
//! Qwen3.5's rope has sections for time and space. Text has one position in all of them, which makes it plain rope.

use super::qwen2moe;
use crate::blocks::{Attention, Branch, Declare, HeadNorm, MIXER_NORM, POST_ATTENTION_NORM};
use crate::{Builder, Change, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "qwen35", model_types: &["qwen3_5", "qwen3_5_text"], translate, describe },
    Family { architecture: "qwen35moe", model_types: &["qwen3_5_moe", "qwen3_5_moe_text"], translate, describe },
    Family { architecture: "qwen3next", model_types: &["qwen3_next"], translate, describe },
];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    model.allow_draft_layers()?;
    model.norms = Change::PlusOne;
    let rope = model.rope(RopeLayout::Halves)?;
    let is_recurrent = recurrent_layers(model)?;
    model.layers(|model, layer| branches(model, rope, is_recurrent[layer]))?;
    model.drafts(|model, layer| {
        let inputs = ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"];
        model.within(layer, "mtp.".into(), |model| model.draft_inputs(inputs));
        model.within(layer, format!("mtp.layers.{}.", layer - model.count()), |model| branches(model, rope, false))
    })
}

/// For each layer that runs, whether it has a delta net.
pub(super) fn recurrent_layers(model: &Builder<'_>) -> Result<Vec<bool>> {
    let listed = model.keys.flags("attention.recurrent_layers", model.model.draft_layers.end)?;
    let period = model.keys.size("full_attention_interval")?.unwrap_or(4);
    let flag = |layer: usize| listed.as_ref().map_or(!(layer + 1).is_multiple_of(period), |flags| flags[layer]);
    Ok((0..model.count()).map(flag).collect())
}

pub(super) fn attention(model: &Builder<'_>, rope: Option<usize>) -> Result<Attention> {
    Ok(Attention { head_norm: Some(HeadNorm::Each), has_gate: true, ..model.attention(rope)? })
}

fn branches(model: &mut Builder<'_>, rope: Option<usize>, is_recurrent: bool) -> Result<Vec<Branch>> {
    let architecture = model.keys.prefix();
    let mixer = match is_recurrent {
        true => model.delta_net(architecture != "qwen3next")?.declare(model),
        false => attention(model, rope)?.declare(model),
    };
    let feed_forward =
        if architecture == "qwen35" { model.feed_forward()?.declare(model) } else { qwen2moe::experts(model, true)? };
    Ok(vec![model.branch(MIXER_NORM, mixer), model.branch(POST_ATTENTION_NORM, feed_forward)])
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    if folder.family.architecture == "qwen35moe" {
        // Its class has none of these settings.
        ["norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"]
            .into_iter()
            .for_each(|key| folder.json.remove(key));
    }
    folder.sizes(json!({
        "max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": true,
    }))?;
    hybrid(folder, "input_layernorm")
}

/// The keys of both mixers and of the networks. `norm` is one that every layer has.
pub(super) fn hybrid(folder: &mut Folder<'_>, norm: &str) -> Result<()> {
    let architecture = folder.family.architecture;
    folder.heads()?;
    folder.biases(&["self_attn."], Some("attention_bias"));
    if architecture != "qwen35" {
        folder.qwen_experts()?;
        folder.copy_sizes(&[("expert_shared_feed_forward_length", "shared_expert_intermediate_size")])?;
    }
    folder.feed_forward()?;
    folder.copy_sizes(&[
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.time_step_rank", "linear_num_value_heads"),
    ])?;
    let size = |key| folder.json.size(key, None);
    folder.set("ssm.inner_size", size("linear_num_value_heads")?.saturating_mul(size("linear_value_head_dim")?));

    let drafts = folder.draft_layers(|layer| format!("mtp.layers.{layer}.{norm}.weight"));
    match folder.layer_types(&["linear_attention", "mamba"])? {
        Some(flags) => folder.set("attention.recurrent_layers", [flags, vec![false; drafts as usize]].concat()),
        None => folder.set("full_attention_interval", folder.json.size("full_attention_interval", Some(4))?),
    }
    if architecture != "qwen3next" {
        let sections = folder.rope_settings(10_000.0)?.optional("mrope_section")?.unwrap_or([11, 11, 10]);
        folder.set("rope.dimension_sections", [&sections[..], &[0i32]].concat());
    }
    folder.partial_rope(10_000.0)
}
