//! A decoder's family and sizes, from `config.json`.

use super::bert;
use crate::json::Object;
use tensorite_base::Result;
use tensorite_gguf::Metadata;

pub(super) struct Family {
    /// In `config.json`.
    model_type: &'static str,
    /// In GGUF.
    pub(super) architecture: &'static str,
    /// Whether GGUF's rope turns neighbouring values of a head, where Transformers turns its two halves.
    pub(super) interleaved: bool,
    /// Whether each head's query and key are normalised.
    pub(super) head_norm: bool,
    routed: bool,
}

const LLAMA: Family =
    Family { model_type: "llama", architecture: "llama", interleaved: true, head_norm: false, routed: false };
const QWEN2: Family = Family { model_type: "qwen2", architecture: "qwen2", interleaved: false, ..LLAMA };
const QWEN3: Family = Family { model_type: "qwen3", architecture: "qwen3", head_norm: true, ..QWEN2 };
const FAMILIES: &[Family] = &[
    LLAMA,
    Family { model_type: "mistral", ..LLAMA },
    QWEN2,
    QWEN3,
    Family { model_type: "qwen3_moe", architecture: "qwen3moe", routed: true, ..QWEN3 },
];

/// Sixty times the largest real vocabulary.
pub(super) const MAX_VOCABULARY: u32 = 1 << 24;

pub(super) struct Config {
    pub(super) family: &'static Family,
    pub(super) layers: u32,
    pub(super) width: u32,
    pub(super) feed_forward: u32,
    pub(super) heads: u32,
    pub(super) kv_heads: u32,
    pub(super) head_size: u32,
    pub(super) vocabulary: u32,
    /// Whether the embedding also gives the logits, if the file says.
    pub(super) tied: Option<bool>,
    pub(super) experts: Option<Experts>,
    norm_eps: f32,
}

pub(super) struct Experts {
    pub(super) count: u32,
    pub(super) width: u32,
    used: u32,
    normalize: bool,
}

impl Config {
    pub(super) fn new(json: &Object) -> Result<Self> {
        let model_type: &str = json.require("model_type")?;
        let family = FAMILIES.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).chain([bert::NAME]).collect();
            json.unsupported("model_type", &format!("the families are {}", known.join(", ")))
        })?;
        if json.object("quantization_config")?.is_some() {
            return Err(json.unsupported("quantization_config", "convert the weights that it was made from"));
        }
        if !matches!(json.optional("hidden_act")?, None | Some("silu" | "swish")) {
            return Err(json.unsupported("hidden_act", "these families use silu"));
        }

        let (width, heads) = (json.size("hidden_size", None)?, json.size("num_attention_heads", None)?);
        let experts = family.routed.then(|| Experts::new(json)).transpose()?;
        let config = Self {
            family,
            layers: json.size("num_hidden_layers", None)?,
            width,
            feed_forward: json.size("intermediate_size", experts.as_ref().map(|experts| experts.width))?,
            heads,
            kv_heads: json.size("num_key_value_heads", Some(heads))?,
            head_size: json.size("head_dim", Some(width / heads))?,
            vocabulary: json.size("vocab_size", None)?,
            tied: json.optional("tie_word_embeddings")?,
            experts,
            norm_eps: json.positive("rms_norm_eps")?.unwrap_or(1e-6),
        };
        if !heads.is_multiple_of(config.kv_heads) {
            return Err(json.fault("num_key_value_heads", format_args!("does not divide the {heads} attention heads")));
        }
        if !config.head_size.is_multiple_of(2) {
            return Err(json.fault("head_dim", format_args!("is {}, and rope needs it even", config.head_size)));
        }
        if config.vocabulary > MAX_VOCABULARY {
            return Err(json.unsupported("vocab_size", &format!("the limit is {MAX_VOCABULARY}")));
        }
        Ok(config)
    }

    /// GGUF's keys for these sizes, without the architecture's name before them.
    pub(super) fn keys(&self) -> Metadata {
        let sizes = [
            ("block_count", self.layers),
            ("embedding_length", self.width),
            ("feed_forward_length", self.feed_forward),
            ("vocab_size", self.vocabulary),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("attention.value_length", self.head_size),
        ];
        let mut keys: Metadata = sizes.into_iter().map(|(key, size)| (key, size.into())).collect();
        keys.insert("attention.layer_norm_rms_epsilon", self.norm_eps);
        if let Some(experts) = &self.experts {
            keys.insert("expert_count", experts.count);
            keys.insert("expert_used_count", experts.used);
            keys.insert("expert_feed_forward_length", experts.width);
            keys.insert("expert_weights_norm", experts.normalize);
        }
        keys
    }
}

impl Experts {
    fn new(json: &Object) -> Result<Self> {
        let advice = "every layer must have experts";
        if json.size("decoder_sparse_step", Some(1))? != 1 {
            return Err(json.unsupported("decoder_sparse_step", advice));
        }
        if json.optional::<Vec<u32>>("mlp_only_layers")?.is_some_and(|layers| !layers.is_empty()) {
            return Err(json.unsupported("mlp_only_layers", advice));
        }
        let count = json.size("num_experts", json.optional("num_local_experts")?)?;
        let used = json.size("num_experts_per_tok", None)?;
        if used > count {
            return Err(json.fault("num_experts_per_tok", format_args!("is {used}, and there are {count} experts")));
        }
        let normalize = json.optional("norm_topk_prob")?.unwrap_or(false);
        Ok(Self { count, width: json.size("moe_intermediate_size", None)?, used, normalize })
    }
}
