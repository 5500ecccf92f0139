//! Nomic's encoder. Its `config.json` has Transformers' keys, or those of Nomic's own code, or both.

use super::{Bert, Family, is_reranker, require_usual};
use crate::json::Object;
use tensorite_base::Result;

const ROPE_BASE: &str = "rope_theta";

pub(super) fn read(json: &Object) -> Result<Bert> {
    refuse_variants(json)?;
    let key = |usual, own| if json.has(usual) { usual } else { own };
    let size = |usual, own, default| json.size(key(usual, own), Some(default));
    let (width, heads) = (size("hidden_size", "n_embd", 768)?, size("num_attention_heads", "n_head", 12)?);
    if json.count("head_dim")?.is_some_and(|size| size != width / heads) {
        return Err(json.unsupported("head_dim", "the heads must make up the hidden state"));
    }

    let scaling = json.object(if json.is_on("rope_scaling") { "rope_scaling" } else { "rope_parameters" })?;
    let mut is_dynamic = json.is_on("rotary_scaling_factor");
    if let Some(scaling) = &scaling {
        let key = if scaling.is_on("rope_type") { "rope_type" } else { "type" };
        require_usual(scaling, &[(key, &["default", "dynamic"])])?;
        is_dynamic |= scaling.optional(key)? == Some("dynamic");
    }
    let own_base = scaling.as_ref().map(|scaling| scaling.positive(ROPE_BASE)).transpose()?.flatten();
    let rope_base = own_base.or(json.positive(key(ROPE_BASE, "rotary_emb_base"))?).unwrap_or(1000.0);

    Ok(Bert {
        // Dynamic scaling changes nothing within the trained length, and past it the model must not run.
        family: Family::Nomic { rope_base, has_limit: is_dynamic },
        is_reranker: is_reranker(json)?,
        layers: size("num_hidden_layers", "n_layer", 12)?,
        width,
        feed_forward: size("intermediate_size", "n_inner", 3072)?,
        heads,
        positions: size("max_position_embeddings", "max_trained_positions", 2048)?,
        vocabulary: json.size("vocab_size", Some(30528))?,
        token_types: json.size("type_vocab_size", Some(2))?,
        norm_eps: json.non_negative(key("layer_norm_eps", "layer_norm_epsilon"))?.unwrap_or(1e-12),
    })
}

/// All but `hidden_act` are read only by Nomic's own code, for models that Transformers cannot run.
fn refuse_variants(json: &Object) -> Result<()> {
    json.refuse(&[("moe_every_n_layers", "for a model with experts, use its GGUF file")])?;
    let others =
        ["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved", "rotary_emb_scale_base"];
    json.refuse(&others.map(|key| (key, "only the layers of nomic-embed-text are supported")))?;
    if json.number("rotary_emb_fraction")?.is_some_and(|share| share != 1.0) {
        return Err(json.unsupported("rotary_emb_fraction", "rope must turn the whole head"));
    }
    require_usual(json, &[("hidden_act", &["silu", "swish"]), ("activation_function", &["swiglu"])])
}
