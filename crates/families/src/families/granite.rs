//! IBM's Granite. It is Llama with a factor on the embedding, the scores, each branch and the logits.
//!
//! Some have experts. The hybrids have Mamba-2 in most layers and usually no rope, and a network beside any experts.

use crate::blocks::{Attention, Block, Declare, FEED_FORWARD_NORM, FeedForward, MIXER_NORM, Mixture};
use crate::{Builder, Family, Folder, Origin};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "granite", model_types: &["granite"], translate, describe },
    Family { architecture: "granitemoe", model_types: &["granitemoe"], translate, describe },
    Family { architecture: "granitehybrid", model_types: &["granitemoehybrid"], translate, describe },
];

/// Despite its name, it says whether there is any rope.
const HAS_ROPE: &str = "rope.scaling.finetuned";
const EXPERTS: [&str; 3] = ["num_local_experts", "num_experts_per_tok", "intermediate_size"];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let is_hybrid = model.keys.prefix() == "granitehybrid";
    (model.model.embedding_scale, model.model.residual_scale) =
        (model.factor("embedding_scale")?, model.factor("residual_scale")?);
    model.model.logit_scale = model.factor("logit_scale")?.map(f32::recip);
    // Converters reorder the rows for it even where nothing turns.
    let has_rope = model.keys.get(HAS_ROPE)? != Some(false);
    let rope = model.rope(RopeLayout::Interleaved)?.filter(|_| has_rope);
    model.layers(|model, _| {
        let mixer = if is_hybrid && model.size("attention.head_count_kv")?.is_none() {
            model.mamba("mamba")?.declare(model)
        } else {
            Attention { scale: model.factor("attention.scale")?, ..model.attention(rope)? }.declare(model)
        };
        let feed_forward = feed_forward(model, is_hybrid)?;
        Ok(vec![model.branch(MIXER_NORM, mixer), model.branch(FEED_FORWARD_NORM, feed_forward)])
    })
}

fn feed_forward(model: &mut Builder<'_>, is_hybrid: bool) -> Result<Block> {
    if model.size("expert_count")?.is_none() {
        let dense = model.feed_forward()?;
        let block = dense.declare(model);
        if is_hybrid {
            stored_joined(model, "shared_mlp", "", &[], dense.inner);
        }
        return Ok(block);
    }
    let sources = ["block_sparse_moe.router.layer", "block_sparse_moe.experts"];
    let routed =
        Mixture { inner: model.required_size("feed_forward_length")?, normalize: true, sources, ..model.mixture()? };
    let shared = model.size("expert_shared_feed_forward_length")?.map(|inner| FeedForward::shared(inner, "shared_mlp"));
    let block = if let Some(shared) = shared { model.with_shared(routed, shared) } else { routed.declare(model) };
    stored_joined(model, "block_sparse_moe", "_exps", &[routed.count], routed.inner);
    shared.into_iter().for_each(|shared| stored_joined(model, shared.source, shared.suffix, &[], shared.inner));
    Ok(block)
}

/// A folder has the gate followed by the up as one matrix, or one stack of them.
fn stored_joined(model: &mut Builder<'_>, source: &str, suffix: &str, stack: &[usize], inner: usize) {
    let width = model.model.width;
    let stored =
        |name, shape: [usize; 2]| model.origin(&format!("{source}.{name}_linear.weight"), &[stack, &shape].concat());
    let half = |half: usize| stored("input", [2 * inner, width]).slice(stack.len(), half * inner..(half + 1) * inner);
    let origins: [(_, Origin); 3] = [("gate", half(0)), ("up", half(1)), ("down", stored("output", [width, inner]))];
    for (part, origin) in origins {
        model.tensor(&format!("ffn_{part}{suffix}.weight")).origins.insert(0, origin);
    }
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(json!({"max_position_embeddings": 2048, "attention_multiplier": 1.0, "logits_scaling": 1.0}))?;
    folder.heads()?;
    folder.feed_forward()?;
    folder.biases(&["self_attn."], Some("attention_bias"));
    folder.copy_factors(&[
        ("attention.scale", "attention_multiplier"),
        ("embedding_scale", "embedding_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
    ])?;
    match folder.model_type() {
        "granite" => folder.biases(&["mlp."], Some("mlp_bias")),
        "granitemoe" => folder.experts(EXPERTS)?,
        _ => return hybrid(folder),
    }
    folder.rope(10_000.0)
}

fn hybrid(folder: &mut Folder<'_>) -> Result<()> {
    folder.json.complete(json!({"mamba_conv_bias": true, "mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2}));
    folder
        .mamba(["mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"], ["mamba_expand", "hidden_size"])?;
    folder.biases(&["conv1d."], Some("mamba_conv_bias"));
    folder.biases(&["mamba."], Some("mamba_proj_bias"));
    let is_mamba = folder.layer_types(&["mamba", "linear_attention"])?.unwrap_or(vec![true; folder.layers as usize]);
    folder.without_attention(is_mamba)?;
    if folder.json.switch("num_local_experts") == Some(false) {
        folder.copy_sizes(&[("feed_forward_length", "shared_intermediate_size")])?;
    } else {
        folder.experts(EXPERTS)?;
        folder.copy_sizes(&[("expert_shared_feed_forward_length", "shared_intermediate_size")])?;
    }
    let has_rope = folder.json.optional("position_embedding_type")? == Some("rope");
    folder.set(HAS_ROPE, has_rope);
    if has_rope { folder.rope(10_000.0) } else { Ok(()) }
}
