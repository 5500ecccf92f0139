//! BERT's sizes from `config.json`, and its tensors under GGUF's names.

use super::{config::MAX_VOCABULARY, sentence::Pipeline, shards::Stored, weights::take};
use crate::{Weight, json::Object};
use std::collections::BTreeMap;
use tensorite_base::{DType, Error, Result, TensorType};
use tensorite_gguf::Metadata;

/// In both `config.json` and GGUF.
pub(super) const NAME: &str = "bert";

/// The starts of the names of tensors that no embedding depends on: counters, and the heads of pre-training.
const UNUSED: [&str; 4] = ["embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "cls."];

pub(super) struct Bert {
    layers: u32,
    width: u32,
    feed_forward: u32,
    heads: u32,
    positions: u32,
    pub(super) vocabulary: u32,
    pub(super) token_types: u32,
    norm_eps: f32,
}

impl Bert {
    pub(super) fn new(json: &Object) -> Result<Self> {
        for (key, usual) in [("hidden_act", "gelu"), ("position_embedding_type", "absolute")] {
            if json.optional::<&str>(key)?.is_some_and(|found| found != usual) {
                return Err(json.unsupported(key, &format!("BERT's is {usual}")));
            }
        }
        json.refuse(&["is_decoder", "is_causal"].map(|key| (key, "BERT is an encoder")))?;
        let bert = Self {
            layers: json.size("num_hidden_layers", None)?,
            width: json.size("hidden_size", None)?,
            feed_forward: json.size("intermediate_size", None)?,
            heads: json.size("num_attention_heads", None)?,
            positions: json.size("max_position_embeddings", Some(512))?,
            vocabulary: json.size("vocab_size", None)?,
            token_types: json.size("type_vocab_size", Some(2))?,
            norm_eps: json.non_negative("layer_norm_eps")?.unwrap_or(1e-12),
        };
        if !bert.width.is_multiple_of(bert.heads) {
            return Err(json.fault("num_attention_heads", format_args!("does not divide a width of {}", bert.width)));
        }
        if bert.vocabulary > MAX_VOCABULARY {
            return Err(json.unsupported("vocab_size", &format!("the limit is {MAX_VOCABULARY}")));
        }
        Ok(bert)
    }

    /// GGUF's keys, without the architecture's name before them.
    pub(super) fn keys(&self, pipeline: &Pipeline) -> Metadata {
        let numbers = [
            ("block_count", self.layers),
            ("context_length", self.positions),
            ("embedding_length", self.width),
            ("feed_forward_length", self.feed_forward),
            ("vocab_size", self.vocabulary),
            ("attention.head_count", self.heads),
            ("pooling_type", pipeline.pooling),
            // Our own key. `context_length` cannot serve, since it is also the number of positions in the table.
            ("truncation_length", pipeline.length.min(self.positions)),
        ];
        let mut keys: Metadata = numbers.into_iter().map(|(key, number)| (key, number.into())).collect();
        if let Some(width) = pipeline.width.filter(|&width| width < self.width) {
            // Our own key too.
            keys.insert("truncation_width", width);
        }
        keys.insert("attention.layer_norm_epsilon", self.norm_eps);
        keys.insert("attention.causal", false);
        keys
    }

    /// Fails if a tensor is missing, has another shape than the configuration implies, or would be left behind.
    pub(super) fn gather(&self, stored: BTreeMap<String, Stored>) -> Result<Vec<Weight<'static>>> {
        let mut stored: BTreeMap<_, _> = stored.into_iter().map(|(name, tensor)| (modern(&name), tensor)).collect();
        let mut weights = Vec::new();
        let mut add = |from: &str, to: &str, shape: &[usize], biased: bool| -> Result<()> {
            for (part, shape) in [("weight", shape), ("bias", &shape[..1])].into_iter().take(1 + usize::from(biased)) {
                let (source, dtype) = take(&mut stored, &format!("{from}.{part}"), shape)?;
                let (name, ty) = (format!("{to}.{part}"), TensorType::new(dtype, shape)?);
                weights.push(Weight { name, ty, plain: DType::F32, source: Box::new(source) });
            }
            Ok(())
        };
        let (width, hidden) = (self.width as usize, self.feed_forward as usize);
        for (from, to, rows) in [
            ("word", "token_embd", self.vocabulary),
            ("position", "position_embd", self.positions),
            ("token_type", "token_types", self.token_types),
        ] {
            add(&format!("embeddings.{from}_embeddings"), to, &[rows as usize, width], false)?;
        }
        add("embeddings.LayerNorm", "token_embd_norm", &[width], true)?;
        for layer in 0..self.layers {
            for (from, to, shape) in [
                ("attention.self.query", "attn_q", &[width, width][..]),
                ("attention.self.key", "attn_k", &[width, width]),
                ("attention.self.value", "attn_v", &[width, width]),
                ("attention.output.dense", "attn_output", &[width, width]),
                ("attention.output.LayerNorm", "attn_output_norm", &[width]),
                ("intermediate.dense", "ffn_up", &[hidden, width]),
                ("output.dense", "ffn_down", &[width, hidden]),
                ("output.LayerNorm", "layer_output_norm", &[width]),
            ] {
                add(&format!("encoder.layer.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape, true)?;
            }
        }
        match stored.keys().find(|name| !UNUSED.iter().any(|start| name.starts_with(start))) {
            Some(name) => Err(Error::unsupported(format!(
                "the tensor {name:?} has no place in config.json's encoder; classifiers and rerankers cannot be converted"
            ))),
            None => Ok(weights),
        }
    }
}

/// A model that was saved with a head has `bert.` before its names, and the first checkpoints name norms as TensorFlow does.
fn modern(name: &str) -> String {
    name.strip_prefix("bert.").unwrap_or(name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
}
