//! What the rules of a mix ask about a model and its matrices.

use crate::Weight;
use tensorite_gguf::Metadata;
use {Role::*, When::*};

/// What a matrix does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Gives the logits: the output matrix, or the embedding if there is none.
    Head,
    /// The embedding, unless it is the head.
    Embedding,
    Query,
    Key,
    Value,
    AttentionOut,
    /// The feed-forward network's first two matrices, gate and up.
    Up,
    Down,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum When {
    Always,
    /// In this many layers at the start.
    First(usize),
    /// In the first `1 / n` of the layers.
    FirstShare(usize),
    /// In the first and last eighth of the layers, and every third between.
    Spread,
    /// In all but the first and last eighth.
    Middle,
    /// Four or more query heads share a key head, so the matrix is small and cheap to widen.
    Grouped,
    /// As in Mixtral, where attention is a small part of the model.
    EightExperts,
    /// There are at least this many experts.
    Experts(usize),
    /// An importance matrix was given.
    Weighted,
    Unweighted,
    All(&'static [When]),
}

pub(super) struct Outline {
    layers: usize,
    /// Query heads for each key head.
    group: usize,
    experts: usize,
    head: &'static str,
    weighted: bool,
}

impl Outline {
    pub(super) fn new(metadata: &Metadata, weights: &[Weight<'_>], weighted: bool) -> Self {
        // A file of any architecture can be quantized, so a key that is missing or is an array just matches no rule.
        let architecture = metadata.require::<&str>("general.architecture").unwrap_or_default();
        let count = |key| metadata.require::<u32>(&format!("{architecture}.{key}")).unwrap_or(0) as usize;
        let tied = weights.iter().all(|weight| weight.name != "output.weight");
        Self {
            layers: count("block_count"),
            group: count("attention.head_count").checked_div(count("attention.head_count_kv")).unwrap_or(1),
            experts: count("expert_count"),
            head: if tied { "token_embd.weight" } else { "output.weight" },
            weighted,
        }
    }

    /// A matrix's role and layer.
    pub(super) fn place(&self, name: &str) -> (Role, usize) {
        let in_layer = || {
            let (layer, part) = name.strip_prefix("blk.")?.split_once('.')?;
            let role = match part.strip_suffix(".weight")? {
                "attn_q" => Query,
                "attn_k" => Key,
                "attn_v" | "attn_qkv" | "attn_kv_b" => Value,
                "attn_output" => AttentionOut,
                part if part.starts_with("ffn_gate") || part.starts_with("ffn_up") => Up,
                "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" => Down,
                _ => Other,
            };
            Some((role, layer.parse().ok()?))
        };
        match name {
            _ if name == self.head => (Head, 0),
            "token_embd.weight" | "per_layer_token_embd.weight" => (Embedding, 0),
            _ => in_layer().unwrap_or((Other, 0)),
        }
    }

    /// The 70B models, whose value matrices are an eighth the size of their query matrices.
    pub(super) fn is_70b(&self) -> bool {
        self.layers == 80 && self.group > 1
    }

    pub(super) fn holds(&self, when: When, layer: usize) -> bool {
        let eighth = self.layers / 8;
        match when {
            Always => true,
            First(count) => layer < count,
            FirstShare(share) => layer < self.layers / share,
            Spread => !self.holds(Middle, layer) || (layer - eighth) % 3 == 2,
            Middle => (eighth..self.layers - self.layers.div_ceil(8)).contains(&layer),
            Grouped => self.group >= 4,
            EightExperts => self.experts == 8,
            Experts(least) => self.experts >= least,
            Weighted => self.weighted,
            Unweighted => !self.weighted,
            All(each) => each.iter().all(|&when| self.holds(when, layer)),
        }
    }
}
