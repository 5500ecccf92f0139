//! The tensors of BERT and its variants, under GGUF's names.

use super::{Bert, Family};
use crate::Weight;
use crate::folder::{sentence::Pipeline, shards::Stored, weights::take};
use std::{collections::BTreeMap, ops::Range};
use tensorite_base::{DType, Error, Result, TensorType};

/// What a model that was saved with a head has before its other names.
const PREFIXES: [&str; 3] = ["bert.", "roberta.", "nomic_bert."];

/// The starts of the names of tensors that no result depends on: counters, and the heads of pre-training.
const UNUSED: [&str; 5] = ["embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "cls.", "lm_head."];

/// Older parts of names, and today's: TensorFlow's for norms, and Nomic's own, which Transformers still saves.
const RENAMED: [(&str, &str); 10] = [
    ("Norm.gamma", "Norm.weight"),
    ("Norm.beta", "Norm.bias"),
    ("encoder.layers.", "layers."),
    ("emb_ln.", "embeddings.LayerNorm."),
    (".attn.out_proj.", ".self_attn.o_proj."),
    (".fc11.", ".up_proj."),
    (".fc12.", ".gate_proj."),
    (".fc2.", ".down_proj."),
    (".norm1.", ".post_attention_layernorm."),
    (".norm2.", ".post_mlp_layernorm."),
];

struct Gathering {
    stored: BTreeMap<String, Stored>,
    weights: Vec<Weight<'static>>,
}

impl Bert {
    /// Fails if a tensor is missing, has another shape than the configuration implies, or would be left behind.
    pub(in crate::folder) fn gather(
        &self,
        stored: BTreeMap<String, Stored>,
        pipeline: &Pipeline,
    ) -> Result<Vec<Weight<'static>>> {
        let stored = stored.into_iter().map(|(name, tensor)| (modern(&name), tensor)).collect();
        let (mut all, width) = (Gathering { stored, weights: Vec::new() }, self.width as usize);
        let mut table = |from: &str, to: &str, rows: u32, kept: Range<u32>| {
            all.rows(&format!("embeddings.{from}_embeddings"), to, [rows as usize, width], kept)
        };
        table("word", "token_embd", self.vocabulary, 0..self.vocabulary)?;
        match self.family {
            Family::Bert => table("position", "position_embd", self.positions, 0..self.positions)?,
            Family::Roberta { first } => {
                table("position", "position_embd", first + self.positions, first..first + self.positions)?;
            }
            Family::Nomic { .. } => {}
        }
        table("token_type", "token_types", self.token_types, 0..self.token_types(pipeline))?;
        all.module("embeddings.LayerNorm", "token_embd_norm", &[width], true)?;
        for layer in 0..self.layers {
            match self.family {
                Family::Nomic { .. } => self.nomic_layer(layer, &mut all)?,
                _ => self.layer(layer, &mut all)?,
            }
        }
        if self.is_reranker {
            let [dense, score] = match self.family {
                Family::Roberta { .. } => ["classifier.dense", "classifier.out_proj"],
                _ => ["pooler.dense", "classifier"],
            };
            all.module(dense, "cls", &[width, width], true)?;
            all.module(score, "cls.output", &[1, width], true)?;
        }
        let is_unused = |name: &str| UNUSED.iter().any(|start| name.starts_with(start)) || name.ends_with("inv_freq");
        match all.stored.keys().find(|name| !is_unused(name)) {
            Some(name) => Err(Error::unsupported(format!("the tensor {name:?} has no place in config.json's encoder"))),
            None => Ok(all.weights),
        }
    }

    fn layer(&self, layer: u32, all: &mut Gathering) -> Result<()> {
        let (width, hidden) = (self.width as usize, self.feed_forward as usize);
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
            all.module(&format!("encoder.layer.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape, true)?;
        }
        Ok(())
    }

    /// Only its norms have biases.
    fn nomic_layer(&self, layer: u32, all: &mut Gathering) -> Result<()> {
        let (width, hidden) = (self.width as usize, self.feed_forward as usize);
        let (joined, square) = ([3 * width, width], [width, width]);
        let projections = match all.stored.contains_key(&format!("layers.{layer}.attn.Wqkv.weight")) {
            true => &[("attn.Wqkv", "attn_qkv", &joined[..])][..],
            false => &[
                ("self_attn.q_proj", "attn_q", &square[..]),
                ("self_attn.k_proj", "attn_k", &square),
                ("self_attn.v_proj", "attn_v", &square),
            ],
        };
        for (from, to, shape) in projections.iter().copied().chain([
            ("self_attn.o_proj", "attn_output", &square[..]),
            ("post_attention_layernorm", "attn_output_norm", &[width]),
            ("mlp.gate_proj", "ffn_gate", &[hidden, width]),
            ("mlp.up_proj", "ffn_up", &[hidden, width]),
            ("mlp.down_proj", "ffn_down", &[width, hidden]),
            ("post_mlp_layernorm", "layer_output_norm", &[width]),
        ]) {
            all.module(&format!("layers.{layer}.{from}"), &format!("blk.{layer}.{to}"), shape, shape.len() == 1)?;
        }
        Ok(())
    }
}

impl Gathering {
    fn module(&mut self, from: &str, to: &str, shape: &[usize], is_biased: bool) -> Result<()> {
        for (part, shape) in [("weight", shape), ("bias", &shape[..1])].into_iter().take(1 + usize::from(is_biased)) {
            let (source, dtype) = take(&mut self.stored, &format!("{from}.{part}"), shape)?;
            self.push(format!("{to}.{part}"), TensorType::new(dtype, shape)?, source);
        }
        Ok(())
    }

    /// Some rows of a table.
    fn rows(&mut self, from: &str, to: &str, shape: [usize; 2], kept: Range<u32>) -> Result<()> {
        let (source, dtype) = take(&mut self.stored, &format!("{from}.weight"), &shape)?;
        let source = source.skip(kept.start as usize * shape[1] * dtype.block_bytes());
        self.push(format!("{to}.weight"), TensorType::new(dtype, &[kept.len(), shape[1]])?, source);
        Ok(())
    }

    fn push(&mut self, name: String, ty: TensorType, source: Stored) {
        self.weights.push(Weight { name, ty, plain: DType::F32, source: Box::new(source) });
    }
}

fn modern(name: &str) -> String {
    let name = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    RENAMED.iter().fold(name.into(), |name: String, (old, new)| name.replace(old, new))
}
