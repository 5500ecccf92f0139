//! DeepSeek-V3 and GLM-4.7-Flash: latent attention, and after a few dense layers, routed experts beside shared ones.

use crate::blocks::{Block, Branch, Declare, FEED_FORWARD_NORM, FeedForward, Latent, MIXER_NORM, Scoring};
use crate::{Builder, Family, Folder, Need, keys::Keys, rope::SHARPENING};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "deepseek2", model_types: &["deepseek_v3", "glm4_moe_lite"], translate, describe }];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    model.allow_draft_layers()?;
    let (keys, key) = (model.keys, "attention.key_length_mla");
    let Some(key_size) = keys.unless_zero(key, Keys::count)? else {
        return Err(keys.unsupported(key, "the file is older than llama.cpp's latent cache, so convert it again"));
    };
    if model.factor("attention.temperature_scale")?.is_some() {
        return Err(keys.unsupported("attention.temperature_scale", "queries cannot be scaled by their position"));
    }
    let mut rotation = model.scaled_rope(RopeLayout::Interleaved, true)?;
    let (rope_size, mut scale) = (rotation.rope.dims, (key_size as f32).sqrt().recip());
    if rope_size >= key_size {
        return Err(keys.fault(key, format_args!("is {key_size}, and must exceed the {rope_size} values that turn")));
    }
    // With a tenth of `mscale_all_dim` in this key, YaRN sharpens whole scores, and not just the values that turn.
    if let Some((strength, log)) = model.yarn_sharpening()? {
        rotation.rope.magnitude /= 1.0 + 0.1 * log;
        scale *= (1.0 + strength * log).powi(2);
    }
    let latent = Latent {
        heads: keys.required("attention.head_count", Keys::count)?,
        query_rank: keys.unless_zero("attention.q_lora_rank", Keys::count)?,
        rank: keys.required("attention.kv_lora_rank", Keys::count)?,
        plain_size: key_size - rope_size,
        rope_size,
        value_size: keys.required("attention.value_length_mla", Keys::count)?,
        scale,
        rope: model.add_rotation(rotation),
    };
    // The first files of GLM-4.7-Flash do not say how it scores.
    let is_glm = matches!(model.count(), 47 | 48) && model.model.vocabulary == 154_880;
    let scoring = if is_glm { Scoring::Sigmoid } else { Scoring::Softmax };
    layers(model, |model, layer| {
        let (mixer, feed_forward) = (model.branch(MIXER_NORM, latent), feed_forward(model, layer, scoring)?);
        Ok(vec![mixer, model.branch(FEED_FORWARD_NORM, feed_forward)])
    })
}

/// With those for multi-token prediction, which follow the others in a folder too.
pub(super) fn layers(
    model: &mut Builder<'_>,
    describe: impl Fn(&mut Builder<'_>, usize) -> Result<Vec<Branch>>,
) -> Result<()> {
    model.layers(&describe)?;
    model.drafts(|model, layer| {
        model.within(layer, format!("layers.{layer}."), |model| {
            let shape = [model.model.vocabulary, model.model.width];
            model.draft_inputs(["eh_proj", "enorm", "hnorm", "shared_head.norm"]);
            // These repeat the model's own, with which they were trained as one.
            let need = if model.file.is_none() { Need::Optional } else { Need::Unused };
            model.plain("nextn.embed_tokens.weight", "embed_tokens.weight", &shape, need);
            model.plain("nextn.shared_head_head.weight", "shared_head.head.weight", &shape, need);
            describe(model, layer)
        })
    })
}

pub(super) fn feed_forward(model: &mut Builder<'_>, layer: usize, scoring: Scoring) -> Result<Block> {
    if layer < model.keys.get("leading_dense_block_count")?.unwrap_or(0) {
        return Ok(model.feed_forward()?.declare(model));
    }
    let routed = model.scored_mixture(scoring)?;
    Ok(match model.size("expert_shared_count")? {
        Some(count) => model.with_shared(routed, FeedForward::shared(count * routed.inner, "mlp.shared_experts")),
        None => routed.declare(model),
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    let is_glm = folder.model_type() == "glm4_moe_lite";
    folder.sizes(match is_glm {
        true => json!({"max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8, "q_lora_rank": 768}),
        false => json!({
            "max_position_embeddings": 4096, "routed_scaling_factor": 2.5, "q_lora_rank": 1536, "n_group": 8,
            "topk_group": 4, "first_k_dense_replace": 3,
        }),
    })?;
    let json = folder.json.clone();
    let (rank, rope_size) = (json.size("kv_lora_rank", None)?, folder.head_dim(&json, "qk_rope_head_dim", None)?);
    folder.copy_sizes(&[
        ("attention.head_count", "num_attention_heads"),
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("attention.value_length", "kv_lora_rank"),
        ("attention.value_length_mla", "v_head_dim"),
    ])?;
    folder.only_number("num_key_value_heads", json.size("num_attention_heads", None)?.into())?;
    folder.set("attention.head_count_kv", 1u32);
    folder.set("attention.q_lora_rank", json.count("q_lora_rank")?.unwrap_or(0));
    folder.set("attention.key_length", rank.saturating_add(rope_size));
    folder.set("attention.key_length_mla", json.size("qk_nope_head_dim", None)?.saturating_add(rope_size));
    folder.biases(&["q_a_proj", "kv_a_proj", "o_proj"], Some("attention_bias"));

    // GLM's class names each layer's type, and ignores DeepSeek's key.
    let mut dense = if is_glm { 1 } else { json.count("first_k_dense_replace")?.unwrap_or(0) as usize };
    if let Some(types) = json.optional::<Vec<&str>>("mlp_layer_types")?.filter(|_| is_glm) {
        dense = types.iter().take_while(|&&name| name != "sparse").count();
        if types[dense..].iter().any(|&name| name != "sparse") {
            return Err(json.unsupported("mlp_layer_types", "the dense layers must come first"));
        }
    }
    experts(folder, dense as u32)?;

    if json.switch("rope_interleave") == Some(false) {
        return Err(json.unsupported("rope_interleave", "this family's rope turns neighbouring values"));
    }
    folder.head_size = rope_size;
    folder.rope(10_000.0)?;
    let settings = folder.rope_settings(10_000.0)?;
    if let Some(strength) = settings.non_negative("mscale_all_dim")?.filter(|&strength| strength > 0.0) {
        if folder.keys.optional("rope.scaling.type")? != Some("yarn") {
            return Err(settings.unsupported("mscale_all_dim", "it goes only with yarn"));
        }
        let usual = 1.0 + 0.1 * folder.keys.require::<f32>("rope.scaling.factor")?.max(1.0).ln();
        folder
            .set("rope.scaling.attn_factor", folder.keys.optional("rope.scaling.attn_factor")?.unwrap_or(1.0) * usual);
        folder.set(SHARPENING, 0.1 * strength);
    }
    Ok(())
}

/// The networks of so many dense layers, the experts of the others, and the layers for multi-token prediction.
pub(super) fn experts(folder: &mut Folder<'_>, dense: u32) -> Result<()> {
    folder.feed_forward()?;
    folder.set("leading_dense_block_count", dense.min(folder.layers));
    let layers = folder.layers;
    folder.draft_layers(|draft| format!("layers.{}.eh_proj.weight", layers + draft));
    routing(folder)
}

pub(super) fn routing(folder: &mut Folder<'_>) -> Result<()> {
    folder.json.complete(json!({"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "norm_topk_prob": true}));
    folder.experts(["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
    folder.copy_sizes(&[
        ("expert_shared_count", "n_shared_experts"),
        ("expert_group_count", "n_group"),
        ("expert_group_used_count", "topk_group"),
    ])?;
    folder.copy_factors(&[("expert_weights_scale", "routed_scaling_factor")])?;
    folder.only("scoring_func", &["sigmoid"])?;
    folder.set("expert_gating_func", 2u32);
    folder.set("expert_weights_norm", folder.json.is_on("norm_topk_prob"));
    Ok(())
}
