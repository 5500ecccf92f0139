//! A decoder's family and sizes, from `config.json`.

use super::{bert, shards::Stored, window::Windows};
use crate::json::Object;
use std::collections::BTreeMap;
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
    pub(super) windows: Windows,
    /// Which of `q_proj`, `k_proj` and `v_proj`, `o_proj`, and the feed-forward matrices have biases.
    biases: [Bias; 3],
    /// Transformers' default for `max_position_embeddings`.
    positions: u32,
}

#[derive(Clone, Copy)]
enum Bias {
    Never,
    Always,
    /// If this key is true.
    If(&'static str),
}

const ATTENTION_BIAS: Bias = Bias::If("attention_bias");
const LLAMA: Family = Family {
    model_type: "llama",
    architecture: "llama",
    interleaved: true,
    head_norm: false,
    routed: false,
    windows: Windows::Never,
    biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::If("mlp_bias")],
    positions: 2048,
};
const MISTRAL: Family =
    Family { model_type: "mistral", windows: Windows::Mistral, biases: [Bias::Never; 3], positions: 131_072, ..LLAMA };
const QWEN2: Family = Family {
    model_type: "qwen2",
    architecture: "qwen2",
    interleaved: false,
    windows: Windows::Qwen,
    biases: [Bias::Always, Bias::Never, Bias::Never],
    positions: 32_768,
    ..LLAMA
};
const QWEN3: Family = Family {
    model_type: "qwen3",
    architecture: "qwen3",
    head_norm: true,
    biases: [ATTENTION_BIAS, ATTENTION_BIAS, Bias::Never],
    ..QWEN2
};
const FAMILIES: &[Family] = &[
    LLAMA,
    MISTRAL,
    // Transformers saves a Mistral that has `layer_types` under this name.
    Family { model_type: "ministral", ..MISTRAL },
    QWEN2,
    QWEN3,
    Family { model_type: "qwen3_moe", architecture: "qwen3moe", routed: true, windows: Windows::QwenMoe, ..QWEN3 },
];

/// Far above any real model's. Tables of these lengths are made before any tensor has vouched for them.
const MAX_LAYERS: u32 = 1 << 16;
const MAX_HEAD_SIZE: u32 = 1 << 16;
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
    pub(super) positions: u32,
    /// In the order of the family's: why those matrices may have no bias, if they may not.
    pub(super) unbiased: [Option<String>; 3],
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
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).chain(bert::NAMES).collect();
            json.unsupported("model_type", &format!("the families are {}", known.join(", ")))
        })?;
        // Transformers reads the first key, and llama.cpp both.
        let causal = "a decoder's attention must be causal";
        if json.optional("is_causal")? == Some(false) {
            return Err(json.unsupported("is_causal", causal));
        }
        json.refuse(&[("use_bidirectional_attention", causal)])?;
        if !matches!(json.optional("hidden_act")?, None | Some("silu" | "swish")) {
            return Err(json.unsupported("hidden_act", "these families use silu"));
        }

        let (width, heads) = (json.size("hidden_size", None)?, json.size("num_attention_heads", None)?);
        let layers = json.size("num_hidden_layers", None)?;
        let experts = family.routed.then(|| Experts::new(json, layers)).transpose()?;
        let config = Self {
            family,
            layers,
            width,
            feed_forward: match &experts {
                Some(experts) => json.count("intermediate_size")?.filter(|&size| size > 0).unwrap_or(experts.width),
                None => json.size("intermediate_size", None)?,
            },
            heads,
            kv_heads: json.size("num_key_value_heads", Some(heads))?,
            head_size: json.count("head_dim")?.filter(|&size| size > 0).unwrap_or(width / heads),
            vocabulary: json.size("vocab_size", None)?,
            tied: json.optional("tie_word_embeddings")?,
            positions: json.size("max_position_embeddings", Some(family.positions))?,
            unbiased: family.biases.map(|bias| match bias {
                Bias::Never => Some(format!("{model_type} has no such bias")),
                Bias::If(key) if !json.is_on(key) => Some(format!("config.json's {key} is not true")),
                _ => None,
            }),
            experts,
            norm_eps: json.non_negative("rms_norm_eps")?.unwrap_or(1e-6),
        };
        let is_bare = |class: &&str| class.eq_ignore_ascii_case(&format!("{}model", model_type.replace('_', "")));
        if config.tied == Some(false) && json.optional::<Vec<_>>("architectures")?.iter().flatten().any(is_bare) {
            return Err(json.unsupported("architectures", "it was saved without its lm_head, so it predicts no tokens"));
        }
        config.check(json).map(|()| config)
    }

    /// Takes the sizes that `config.json` leaves out from the tensors. Their defaults differ by family and by version of
    /// Transformers, and only one can fit.
    pub(super) fn complete(&mut self, json: &Object, stored: &BTreeMap<String, Stored>) -> Result<()> {
        let rows_over = |matrix: &str, divisor: u32| {
            let rows = *stored.get(&format!("layers.0.self_attn.{matrix}.weight"))?.shape.first()?;
            u32::try_from(rows).ok().map(|rows| rows / divisor).filter(|&size| size > 0)
        };
        if !json.has("head_dim") && self.family.head_norm {
            self.head_size = rows_over("q_norm", 1).unwrap_or(self.head_size);
        }
        if !json.has("num_key_value_heads") {
            self.kv_heads = rows_over("k_proj", self.head_size).unwrap_or(self.kv_heads);
        }
        self.check(json)
    }

    fn check(&self, json: &Object) -> Result<()> {
        let &Self { heads, head_size, .. } = self;
        if !heads.is_multiple_of(self.kv_heads) {
            return Err(json.fault("num_key_value_heads", format_args!("does not divide the {heads} attention heads")));
        }
        if head_size == 0 || !head_size.is_multiple_of(2) {
            return Err(json.fault("head_dim", format_args!("is {head_size}, and rope needs it even and above 0")));
        }
        for (key, size, limit) in [
            ("vocab_size", self.vocabulary, MAX_VOCABULARY),
            ("num_hidden_layers", self.layers, MAX_LAYERS),
            ("head_dim", head_size, MAX_HEAD_SIZE),
        ] {
            if size > limit {
                return Err(json.fault(key, format_args!("is {size}, and the limit is {limit}")));
            }
        }
        Ok(())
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
    fn new(json: &Object, layers: u32) -> Result<Self> {
        let advice = "every layer must have experts";
        if json.size("decoder_sparse_step", Some(1))? != 1 {
            return Err(json.unsupported("decoder_sparse_step", advice));
        }
        let dense = json.optional::<Vec<i64>>("mlp_only_layers")?.unwrap_or_default();
        if dense.iter().any(|layer| (0..layers.into()).contains(layer)) {
            return Err(json.unsupported("mlp_only_layers", advice));
        }
        if json.count("n_group")?.is_some_and(|groups| groups > 1) {
            return Err(json.unsupported("n_group", "experts cannot be chosen by groups"));
        }
        let count =
            json.size(if json.is_on("num_local_experts") { "num_local_experts" } else { "num_experts" }, None)?;
        let used = json.size("num_experts_per_tok", None)?;
        if used > count {
            return Err(json.fault("num_experts_per_tok", format_args!("is {used}, and there are {count} experts")));
        }
        let normalize = json.optional("norm_topk_prob")?.unwrap_or(false);
        Ok(Self { count, width: json.size("moe_intermediate_size", None)?, used, normalize })
    }
}
