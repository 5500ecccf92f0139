//! Gemma 4. It is Gemma 3 with normalised values, and with larger heads in the layers that see everything.
//!
//! The 26B model has experts beside each network. The small ones give a token an embedding for each layer, and their
//! last layers read the keys and values of earlier ones.

use super::gemma::{self, FEED_FORWARD_NORM};
use crate::blocks::{Activation, Attention, Block, Branch, HeadNorm, Mixture, Norm, POST_FEED_FORWARD_NORM};
use crate::{Builder, Family, Folder, LAYER_EMBEDDING, Need, keys::Keys, rope::FACTORS};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "gemma4", model_types: TYPES, translate, describe }];

/// The 12B model is "unified": it takes images and sound without towers.
const TYPES: &[&str] = &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"];

const SHARED: &str = "attention.shared_kv_layers";
const VALUES: &str = "attn_v.weight";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    gemma::scales(model)?;
    let (keys, window_size) = (model.keys, model.keys.required("attention.key_length_swa", Keys::count)?);
    let (rope, window_rope) = (model.rope(RopeLayout::Halves)?, model.window_rope(window_size, 1e4)?);
    let windows = model.windows(Some(6))?;
    let owners = model.count().saturating_sub(keys.get(SHARED)?.unwrap_or(0));
    layer_embeddings(model)?;
    model.layers(|model, layer| {
        let has_window = windows[layer];
        let mut attention = Attention {
            has_window,
            scale: Some(1.0),
            head_norm: Some(HeadNorm::Each),
            has_value_norm: true,
            values_are_keys: !(model.has(VALUES) || model.has("attn_qkv.weight") || model.file.is_none() && has_window),
            ..model.attention(if has_window { window_rope } else { rope })?
        };
        if has_window {
            attention.key_size = window_size;
        }
        attention.value_size = attention.key_size;
        if layer >= owners {
            let owner = (0..owners).rfind(|&owner| windows[owner] == has_window);
            attention.cache_of = Some(owner.ok_or_else(|| keys.fault(SHARED, "leaves a layer with no cache to read"))?);
        }
        let mut branches = vec![gemma::mixer(model, attention), feed_forward(model)?];
        if let size @ 1.. = model.model.layer_embedding {
            model.linear("inp_gate", "per_layer_input_gate", [size, model.model.width]);
            model.linear("proj", "per_layer_projection", [model.model.width, size]);
            let norm = Norm("post_norm", "post_per_layer_input_norm");
            branches.push(model.between(None, Block::LayerEmbedding, Some(norm)));
        }
        model.plain("layer_output_scale.weight", "layer_scalar", &[1], Need::Optional);
        Ok(branches)
    })
}

fn layer_embeddings(model: &mut Builder<'_>) -> Result<()> {
    let Some(size) = model.keys.unless_zero("embedding_length_per_layer_input", Keys::count)? else { return Ok(()) };
    let (all, vocabulary, width) = (model.count() * size, model.model.vocabulary, model.model.width);
    model.plain(
        &format!("{LAYER_EMBEDDING}.weight"),
        "embed_tokens_per_layer.weight",
        &[vocabulary, all],
        Need::Required,
    );
    model.plain("per_layer_model_proj.weight", "per_layer_model_projection.weight", &[all, width], Need::Required);
    model.norm(Norm("per_layer_proj_norm", "per_layer_projection_norm"), size);
    model.model.layer_embedding = size;
    Ok(())
}

fn feed_forward(model: &mut Builder<'_>) -> Result<Branch> {
    let dense = gemma::feed_forward(model)?;
    if model.size("expert_count")?.is_none() || model.file.is_some() && model.stored("ffn_gate_inp.weight").is_none() {
        return Ok(model.between(Some(FEED_FORWARD_NORM), dense, Some(POST_FEED_FORWARD_NORM)));
    }
    let sources = ["router.proj", "experts"];
    let routed = Mixture { activation: Activation::Gelu, has_router_norm: true, sources, ..model.mixture()? };
    let norms = [
        Norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
        Norm("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ];
    let both = vec![
        model.between(Some(FEED_FORWARD_NORM), dense, Some(Norm("post_ffw_norm_1", "post_feedforward_layernorm_1"))),
        model.between(Some(norms[0]), routed, Some(norms[1])),
    ];
    model.plain("ffn_gate_inp.scale", "router.scale", &[model.model.width], Need::Required);
    model.tensor("ffn_down_exps.scale").origins = vec![model.origin("router.per_expert_scale", &[routed.count])];
    Ok(model.between(None, Block::Sum(both), Some(POST_FEED_FORWARD_NORM)))
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    if folder.model_type().starts_with("gemma4_unified") {
        // Its class has neither embeddings for each layer nor experts.
        ["hidden_size_per_layer_input", "enable_moe_block"].into_iter().for_each(|key| folder.json.replace(key, 0));
        folder.json.complete(json!({"sliding_window": 1024, "max_position_embeddings": 262_144}));
    }
    folder.json.complete(json!({
        "sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }));
    gemma::sizes(folder, 262_144)?;
    let mut slides = folder.sliding_layers(|layer| layer % 6 != 5)?;
    // Transformers overrules the last one's type.
    slides[folder.layers as usize - 1] = false;
    folder.copy_sizes(&[("attention.sliding_window", "sliding_window")])?;
    folder.window(slides.clone(), |_| false)?;
    folder.set("attention.sliding_window_pattern", slides.clone());

    let (json, shared) = (folder.json.clone(), folder.json.count("num_kv_shared_layers")?.unwrap_or(0));
    let [window_heads, heads] = full_layers(folder, &slides)?;
    folder
        .set("attention.head_count_kv", Vec::from_iter(slides.iter().map(|&it| if it { window_heads } else { heads })));
    if !json.is_on("attention_k_eq_v") {
        folder.expect(VALUES);
    }
    folder.set(SHARED, shared);
    if json.is_on("use_double_wide_mlp") {
        let (inner, layers) = (json.size("intermediate_size", None)?, folder.layers);
        let widths = (0..layers).map(|layer| if layers - layer > shared { inner } else { inner.saturating_mul(2) });
        folder.set("feed_forward_length", Vec::from_iter(widths));
    }
    folder.set("embedding_length_per_layer_input", json.count("hidden_size_per_layer_input")?.unwrap_or(0));
    if json.is_on("hidden_size_per_layer_input") {
        folder.only_number("vocab_size_per_layer_input", json.size("vocab_size", None)?.into())?;
    }
    if json.is_on("enable_moe_block") {
        folder.experts(["num_experts", "top_k_experts", "moe_intermediate_size"])?;
    }
    Ok(())
}

/// The heads and the rope of the layers without a window. The result is the number of key heads in each type of layer.
fn full_layers(folder: &mut Folder<'_>, slides: &[bool]) -> Result<[u32; 2]> {
    let (json, key) = (folder.json.clone(), "per_layer_config");
    let (window_size, window_heads) = (folder.head_size, json.size("num_key_value_heads", None)?);
    let (size, heads) = if json.has(key) {
        // Transformers saves the two settings below as changes to each such layer.
        let (all, mut found) = (json.object_or_empty(key)?, vec![(window_size, window_heads); slides.len()]);
        let refusal = || json.unsupported(key, "it may only give all layers without a window the same heads");
        for name in all.keys() {
            let (own, layer) = (all.object_or_empty(name)?, name.parse().ok().and_then(|at: usize| found.get_mut(at)));
            let is_known = own.keys().all(|key| matches!(key, "head_dim" | "num_key_value_heads"));
            *layer.filter(|_| is_known).ok_or_else(refusal)? = (
                folder.head_dim(&own, "head_dim", Some(window_size))?,
                own.size("num_key_value_heads", Some(window_heads))?,
            );
        }
        let full = found[slides.len() - 1];
        let expected = slides.iter().map(|&slides| if slides { (window_size, window_heads) } else { full });
        expected.eq(found).then_some(full).ok_or_else(refusal)?
    } else {
        let own = json.count("num_global_key_value_heads")?.filter(|_| json.is_on("attention_k_eq_v"));
        (folder.head_dim(&json, "global_head_dim", Some(512))?, own.unwrap_or(window_heads))
    };
    [key, "rope_scaling"].into_iter().for_each(|key| folder.json.remove(key));
    json.refuse(&[("rope_scaling", "this family reads only rope_parameters")])?;
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        folder.set(key, size);
        folder.set(&format!("{key}_swa"), window_size);
    }
    folder.head_size = size;
    let settings = folder.rope_by_layer_type([1e6, 1e4])?;
    folder.whole_rope(&settings, size)?;
    // llama.cpp demands the tensor.
    if folder.tables.is_empty() {
        folder.tables.push((FACTORS, vec![1.0; size as usize / 2]));
    }
    Ok([window_heads, heads])
}
