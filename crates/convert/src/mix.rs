//! Which type each tensor gets.
//!
//! A mix has one type for most matrices, and wider ones where errors cost most. The names and the choices are
//! llama-quantize's, so that a `q4_k_m` file has the size and speed that users expect of that name.

use crate::Weight;
use std::{fmt, str::FromStr};
use tensorite_base::DType::{self, *};
use tensorite_base::{Error, Result};
use tensorite_gguf::Metadata;
use {Role::*, When::*};

/// A recipe for the types of a model's tensors, such as `q4_k_m`. Parse one from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    name: &'static str,
    /// Its number in `general.file_type`.
    file_type: u32,
    body: DType,
    /// The first that applies decides.
    rules: &'static [Rule],
}

type Rule = (Role, When, DType);

/// What a matrix does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// Gives the logits: the output matrix, or the embedding if there is none.
    Head,
    Key,
    Value,
    AttentionOut,
    Down,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum When {
    Always,
    /// In this many layers at the start.
    First(usize),
    /// In the first `1 / n` of the layers.
    FirstShare(usize),
    /// In the first and last eighth of the layers, and every third between.
    Spread,
    /// Four or more query heads share a key head, so the matrix is small and cheap to widen.
    Grouped,
    /// As in Mixtral, where attention is a small part of the model.
    EightExperts,
}

const fn mix(name: &'static str, file_type: u32, body: DType, rules: &'static [Rule]) -> Mix {
    Mix { name, file_type, body, rules }
}

const DEFAULT: Mix = mix("q8_0", 7, Q8_0, &[]);
const MIXTRAL: Rule = (AttentionOut, EightExperts, Q5_K);

#[rustfmt::skip]
const MIXES: &[Mix] = &[
    mix("f32", 0, F32, &[]),
    mix("f16", 1, F16, &[]),
    mix("bf16", 32, BF16, &[]),
    DEFAULT,
    mix("q6_k", 18, Q6_K, &[]),
    mix("q5_k_m", 17, Q5_K, &[(Value, Spread, Q6_K), (Down, Spread, Q6_K)]),
    mix("q5_k_s", 16, Q5_K, &[]),
    mix("q5_1", 9, Q5_1, &[]),
    mix("q5_0", 8, Q5_0, &[]),
    mix("q4_k_m", 15, Q4_K, &[MIXTRAL, (Value, Spread, Q6_K), (Down, Spread, Q6_K)]),
    mix("q4_k_s", 14, Q4_K, &[MIXTRAL, (Value, First(4), Q5_K), (Down, FirstShare(8), Q5_K)]),
    mix("q4_1", 3, Q4_1, &[]),
    mix("q4_0", 2, Q4_0, &[]),
    mix("iq4_nl", 25, IQ4_NL, &[MIXTRAL, (Value, Grouped, Q5_K), (Down, FirstShare(8), Q5_K)]),
    mix("q3_k_l", 13, Q3_K, &[
        // Narrower than in the smaller mixes, but it is what llama-quantize writes.
        (AttentionOut, EightExperts, Q3_K),
        (Value, Always, Q5_K), (Down, Always, Q5_K), (AttentionOut, Always, Q5_K),
    ]),
    mix("q3_k_m", 12, Q3_K, &[
        MIXTRAL, (Value, First(2), Q5_K), (Down, FirstShare(16), Q5_K),
        (Value, Always, Q4_K), (Down, Always, Q4_K), (AttentionOut, Always, Q4_K),
    ]),
    mix("q3_k_s", 11, Q3_K, &[MIXTRAL]),
    mix("q2_k", 10, Q2_K, &[
        MIXTRAL, (Value, Grouped, Q4_K), (Value, Always, Q3_K), (Down, Always, Q3_K), (AttentionOut, Always, Q3_K),
    ]),
];

/// Come before the rules of every mix below 8 bits.
const SHARED: &[Rule] = &[(Head, Always, Q6_K), (Key, EightExperts, Q8_0), (Value, EightExperts, Q8_0)];

/// Parts of the names of matrices that stay as they are: small, sensitive, or read by ops that take only floats.
const LEFT_ALONE: &[&str] = &["_norm.", "ffn_gate_inp.", "position_embd.", "token_types.", "conv"];

impl Mix {
    /// Every mix, from the largest files to the smallest.
    pub const ALL: &[Self] = MIXES;

    /// The lower-case name.
    pub fn name(self) -> &'static str {
        self.name
    }

    pub(crate) fn file_type(self) -> u32 {
        self.file_type
    }

    /// A type for each weight.
    pub(crate) fn choose(self, metadata: &Metadata, weights: &[Weight<'_>]) -> Vec<DType> {
        let outline = Outline::new(metadata, weights);
        let choose = |Weight { name, ty, plain, .. }: &Weight<'_>| {
            let is_matrix = matches!(ty.shape[..], [(2..), _] | [_, _, _]) && name.ends_with("weight");
            if ty.dtype.is_integer() {
                ty.dtype
            } else if self.body == F32 || (is_matrix && !LEFT_ALONE.iter().any(|part| name.contains(part))) {
                fitting(self.wanted(name, &outline), ty.shape.row_len())
            } else {
                *plain
            }
        };
        weights.iter().map(choose).collect()
    }

    fn wanted(self, name: &str, outline: &Outline) -> DType {
        if self.body.is_float() || self.body == Q8_0 {
            return self.body;
        }
        let (role, layer) = outline.place(name);
        let rule = SHARED.iter().chain(self.rules).find(|rule| rule.0 == role && outline.holds(rule.1, layer));
        match rule.map_or(self.body, |rule| rule.2) {
            // The 70B models, whose value matrices are an eighth the size of their query matrices.
            Q3_K | Q4_K if role == Value && outline.layers == 80 && outline.group > 1 => Q5_K,
            dtype => dtype,
        }
    }
}

/// The type itself if its blocks divide the row, and otherwise one with shorter blocks that is no less precise.
fn fitting(dtype: DType, row: usize) -> DType {
    match dtype {
        _ if row.is_multiple_of(dtype.block_len()) => dtype,
        Q2_K | Q3_K => fitting(Q4_0, row),
        Q4_K => fitting(Q5_0, row),
        Q5_K => fitting(Q5_1, row),
        Q6_K => fitting(Q8_0, row),
        _ => F16,
    }
}

/// What the rules ask about a model.
struct Outline {
    layers: usize,
    /// Query heads for each key head.
    group: usize,
    experts: usize,
    head: &'static str,
}

impl Outline {
    fn new(metadata: &Metadata, weights: &[Weight<'_>]) -> Self {
        // A file of any architecture can be quantized, so a key that is missing or is an array just matches no rule.
        let architecture = metadata.require::<&str>("general.architecture").unwrap_or_default();
        let count = |key| metadata.require::<u32>(&format!("{architecture}.{key}")).unwrap_or(0) as usize;
        let tied = weights.iter().all(|weight| weight.name != "output.weight");
        Self {
            layers: count("block_count"),
            group: count("attention.head_count").checked_div(count("attention.head_count_kv")).unwrap_or(1),
            experts: count("expert_count"),
            head: if tied { "token_embd.weight" } else { "output.weight" },
        }
    }

    /// A matrix's role and layer.
    fn place(&self, name: &str) -> (Role, usize) {
        let in_layer = || {
            let (layer, part) = name.strip_prefix("blk.")?.split_once('.')?;
            let role = match part.strip_suffix(".weight")? {
                "attn_k" => Key,
                "attn_v" | "attn_qkv" | "attn_kv_b" => Value,
                "attn_output" => AttentionOut,
                "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" => Down,
                _ => Other,
            };
            Some((role, layer.parse().ok()?))
        };
        in_layer().unwrap_or((if name == self.head { Head } else { Other }, 0))
    }

    fn holds(&self, when: When, layer: usize) -> bool {
        let eighth = self.layers / 8;
        match when {
            Always => true,
            First(count) => layer < count,
            FirstShare(share) => layer < self.layers / share,
            Spread => layer < eighth || layer >= self.layers - self.layers.div_ceil(8) || (layer - eighth) % 3 == 2,
            Grouped => self.group >= 4,
            EightExperts => self.experts == 8,
        }
    }
}

impl Default for Mix {
    fn default() -> Self {
        DEFAULT
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl FromStr for Mix {
    type Err = Error;

    /// Takes either case, and `q3_k`, `q4_k` and `q5_k` for the medium mixes.
    fn from_str(name: &str) -> Result<Self> {
        let lower = name.to_ascii_lowercase();
        MIXES.iter().copied().find(|mix| mix.name == lower || mix.name == format!("{lower}_m")).ok_or_else(|| {
            let known: Vec<_> = MIXES.iter().map(|mix| mix.name).collect();
            Error::invalid(format!("unknown type {name:?}; the types are {}", known.join(", ")))
        })
    }
}
