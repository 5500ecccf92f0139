//! Which type each tensor gets.
//!
//! A mix has one type for most matrices, and wider ones where errors cost most.

mod outline;
mod recipes;

use crate::Weight;
use outline::{Outline, Role};
use recipes::{DEFAULT, MIXES, Rule, USUAL};
use std::{fmt, str::FromStr};
use tensorite_base::DType::{self, *};
use tensorite_base::{Error, Result};
use tensorite_gguf::Metadata;

/// A recipe for the types of a model's tensors, such as `q4_k_m`. Parse one from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    name: &'static str,
    /// Its number in `general.file_type`.
    file_type: u32,
    body: DType,
    /// For the matrix that gives the logits.
    head: DType,
    /// The body of stacks of experts.
    experts: DType,
    /// The first rule that applies decides, and the shared ones come first.
    shared: &'static [Rule],
    rules: &'static [Rule],
}

/// Parts of the names of matrices that stay as they are: small, sensitive, or read by ops that take only floats.
const LEFT_ALONE: &[&str] = &[
    "_norm.",
    "ffn_gate_inp.",
    "position_embd.",
    "token_types.",
    "conv",
    "cls.",
    "ple_norm_",
    "indexer.q_proj.",
    "indexer.k_proj.",
];

impl Mix {
    /// Every mix, from the largest files to the smallest.
    pub const ALL: &[Self] = MIXES;

    /// The lower-case name.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The same, with the type that the name says for every matrix, and no wider ones.
    #[must_use]
    pub fn pure(self) -> Self {
        let dtype = self.name.parse().unwrap_or(self.experts);
        Self { body: dtype, head: dtype, experts: dtype, shared: &[], rules: &[], ..self }
    }

    /// Whether the types are so narrow that a model loses much without an importance matrix.
    pub fn needs_importance(self) -> bool {
        matches!(self.body, IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS) || self.name == "q2_k_s"
    }

    pub(crate) fn file_type(self) -> u32 {
        self.file_type
    }

    /// A type for each weight.
    pub(crate) fn choose(self, metadata: &Metadata, weights: &[Weight<'_>], weighted: bool) -> Vec<DType> {
        let outline = Outline::new(metadata, weights, weighted);
        let choose = |Weight { name, ty, plain, .. }: &Weight<'_>| {
            let is_matrix = matches!(ty.shape[..], [(2..), _] | [_, _, _]) && name.ends_with("weight");
            if ty.dtype.is_integer() {
                ty.dtype
            } else if self.body == F32 || (is_matrix && !is_left_alone(name)) {
                let wanted = self.for_matrix(name, ty.shape.row_len(), &outline);
                // A folder's MXFP4 is the model as it was trained. Wider blocks would only cost memory.
                let is_original = ty.dtype.is_quantized() && *plain != ty.dtype;
                let bits = |dtype: DType| dtype.block_bytes() as f32 / dtype.block_len() as f32;
                if is_original && wanted.is_quantized() && bits(wanted) >= bits(ty.dtype) { ty.dtype } else { wanted }
            } else {
                *plain
            }
        };
        weights.iter().map(choose).collect()
    }

    fn for_matrix(self, name: &str, row: usize, outline: &Outline) -> DType {
        let (role, layer) = outline.place(name);
        let body = if name.contains("exps.") { self.experts } else { self.body };
        let rule = self.shared.iter().chain(self.rules).find(|rule| rule.0 == role && outline.holds(rule.1, layer));
        let wanted = match (role, rule.map_or(body, |rule| rule.2)) {
            // A head that was widened takes the widest of the short blocks.
            (Role::Head, _) if self.head != self.body && !row.is_multiple_of(self.head.block_len()) => Q8_0,
            (Role::Head, _) => self.head,
            (Role::Value, Q3_K | Q4_K) if self.shared == USUAL && outline.is_70b() => Q5_K,
            (_, dtype) => dtype,
        };
        fitting(wanted, row)
    }
}

fn is_left_alone(name: &str) -> bool {
    // LFM2's projections have their convolution's name before theirs.
    LEFT_ALONE.iter().any(|part| name.contains(part)) && !(name.contains("shortconv.") && name.contains("_proj."))
}

/// The type itself if its blocks divide the row, and otherwise one with shorter blocks that is no less precise.
fn fitting(dtype: DType, row: usize) -> DType {
    match dtype {
        _ if row.is_multiple_of(dtype.block_len()) => dtype,
        Q1_0 | Q2_0 | TQ1_0 | TQ2_0 | Q2_K | Q3_K => fitting(Q4_0, row),
        IQ1_S | IQ1_M | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_XS | NVFP4 => fitting(IQ4_NL, row),
        Q4_K => fitting(Q5_0, row),
        Q5_K => fitting(Q5_1, row),
        Q6_K => fitting(Q8_0, row),
        _ => F16,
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
        MIXES
            .iter()
            .copied()
            .find(|mix| mix.name == lower || lower.ends_with("_k") && mix.name == format!("{lower}_m"))
            .ok_or_else(|| {
                let known: Vec<_> = MIXES.iter().map(|mix| mix.name).collect();
                Error::invalid(format!("unknown type {name:?}; the types are {}", known.join(", ")))
            })
    }
}
