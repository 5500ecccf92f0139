//! What each op means. `signature.rs` checks their operands, and the reference back end computes them.

use crate::{BinaryOp, Error, Result, UnaryOp};

/// An operation. In the shapes below, `..` stands for any number of outer axes.
///
/// Unless an op says otherwise, its operands and its output may be of any float type, and it computes in `f32`
/// or better. An index out of range fails the run with an error.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op {
    /// `[x]`, converted to the output's type. Equal types copy the bits. Anything becomes a float by way of `f32`,
    /// rounding to nearest even, and floats become blocks as `tensorite_quant::round` makes them. Floats and
    /// integers become integers by saturating, toward zero.
    Copy,
    /// `[x]`: a function of each value.
    Unary(UnaryOp),
    /// `[a, b]` of one shape: a function of each pair. Broadcasting is a view's business.
    Binary(BinaryOp),
    /// `[x]`: folds one axis, which keeps a length of 1.
    Reduce {
        /// How values combine.
        op: ReduceOp,
        /// The axis, counted from the outermost.
        axis: usize,
    },
    /// `[x]`: each innermost row divided by `sqrt(mean(x²) + eps)`.
    RmsNorm {
        /// Added to the mean square.
        eps: f32,
    },
    /// `[x]`: the softmax of each innermost row. A row of `-inf` gives zeros.
    Softmax,
    /// `[x: [.., n]]` to `i32 [.., k]`: the indices of the largest values, largest first. Values are ordered by
    /// `f32::total_cmp`, and among equal ones the lower index comes first.
    TopK {
        /// How many to keep.
        k: usize,
    },
    /// `[x: [.., m, k], w: [.., n, k]]` to `[.., m, n]`: `x · wᵀ`, summed in `f32` or better.
    ///
    /// Both have one rank. Each outer length of `w` divides that of `x`, and with a ratio `r` between them,
    /// `x[i]` meets `w[i / r]`. `w` may be quantized; then a back end may round `x` to 8 bits, with one scale for
    /// at most as many values as a block of `w` holds, or to 15 bits or more with one for at most 256. A scale is
    /// an `f32` that maps the greatest magnitude to the greatest integer.
    ///
    /// A device with [half products](crate::DeviceInfo::HALF_PRODUCTS) instead does this, unless `w` is `f32`: it
    /// rounds `x` to the 11 bits of an `f16`, with a scale that keeps it in range, and computes each weight in `f16`.
    /// A `bf16` weight beyond that type's range gives the right product or an error, never infinity.
    ///
    /// If `w` is `bf16`, a device with [`bf16` products](crate::DeviceInfo::BF16_PRODUCTS) may round `x` to the nearest
    /// `bf16`, and count subnormal numbers in both as zero.
    ///
    /// So may a device with [half scales](crate::DeviceInfo::HALF_SCALES). If `w` has blocks of under 256 values, it may
    /// also round each scale of `x`, and the sum of each of its blocks, to the 11 bits of an `f16`.
    MatMul,
    /// `[x: [t, u, k], w: [experts, n, k], ids: [t, u]]` to `[t, u, n]`: each row of `x` times the expert that its id
    /// names, as in [`MatMul`](Self::MatMul). An id of -1 gives a row of zeros.
    ExpertMatMul,
    /// `[table: [batch.., r, rest..], ids: [batch.., n]]` to `[batch.., n, rest..]`: the rows that the ids name.
    /// `rest` has at least one axis, and the table may be quantized.
    GetRows,
    /// `[values: [batch.., n, rest..], ids: [batch.., n], table: [batch.., r, rest..]]`: stores each row of values
    /// in the table's row that its id names. The output is the table's own view, and its other rows keep their
    /// bytes. If an id repeats, each value of that row comes from any of the rows that name it.
    SetRows,
    /// `[x: [.., t, heads, d], positions: [t]]`, and optionally `factors: f32 [dims / 2]`: rotary position embedding.
    Rope(Rope),
    /// `[q: [.., t, heads, d], k: [.., s, kv_heads, d], v: [.., s, kv_heads, e]]`, then those of the mask, the sinks and
    /// the pages that there are, to `[.., t, heads, e]`: `softmax(cap(scale · q · kᵀ) + mask) · v`. Head `h` reads key
    /// head `h / (heads / kv_heads)`. The values may be a view of the keys, as in latent attention.
    ///
    /// A query with every key masked gives zeros. A key that is masked for every query may hold anything, NaN too.
    ///
    /// Keys and values may be quantized. If each is that or `f16`, a device with
    /// [half products](crate::DeviceInfo::HALF_PRODUCTS) may round to the 11 bits of an `f16` them, the queries, and
    /// the softmax's weights relative to the greatest. Nothing overflows that an `f32` holds.
    Attention(Attention),
    /// A layer that carries a state from token to token, for several sequences whose tokens lie end to end.
    ///
    /// The [`Recurrence`]'s own inputs are followed by `states: f32 [slots, ..]` and three vectors of integers with
    /// an item for each sequence:
    ///
    /// - `starts`: its first token. They begin with 0 and never fall, and the last sequence has the remaining tokens.
    /// - `from`: the slot whose state it starts with, or -1 for zeros.
    /// - `to`: the slot that gets its last state, or -1 for none. If another sequence names that slot too, in `from`
    ///   or in `to`, the values of both are unspecified.
    ///
    /// An instruction gives either the results or the states. Where one of each has the same inputs, back ends
    /// compute them together.
    Recurrence(Recurrence, Gives),
    /// `[logits: f32 [r, n], draws: i32 [r, 8], masks: i32 [r, ⌈n / 32⌉]]` to `i32 [r]`: a token from each row, as its
    /// [`Draw`](crate::sampling::Draw) says. A mask allows token `t` if bit `t % 32` of its word `t / 32` is set.
    ///
    /// Weights and scores may be computed in `f32`, so a near tie may go either way.
    Sample,
    /// A function of the host, with any operands, that the runtime knows by this number. No back end computes it.
    Custom(usize),
}

/// How an axis is folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum; 0 for an empty axis.
    Sum,
    /// The greatest value, passing over NaN; `-inf` for an empty axis.
    Max,
}

/// Which values of a head form the pairs that [`Rope`] rotates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeLayout {
    /// Pair `i` is `(2i, 2i + 1)`, as in GGUF files of the llama family.
    Interleaved,
    /// Pair `i` is `(i, i + dims / 2)`, as in GPT-NeoX and Qwen.
    Halves,
    /// The pairs of [`Halves`](Self::Halves), each with a position of its own: the positions are `[t, dims / 2]`.
    /// Models that place tokens in time and space give each axis a section of the pairs.
    Sectioned,
}

/// Rotary position embedding.
///
/// Pair `i` of each head turns by the angle `position · scale · base^(-2i / dims) / factors[i]`, and is multiplied
/// by `magnitude`. Values past `dims` are copied.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Which values pair up.
    pub layout: RopeLayout,
    /// How many values of each head turn. It is even.
    pub dims: usize,
    /// The base of the frequencies.
    pub base: f32,
    /// Multiplies positions.
    pub scale: f32,
    /// Multiplies the rotated values.
    pub magnitude: f32,
}

impl Rope {
    /// A rotation with a `scale` and a `magnitude` of 1.
    pub fn new(layout: RopeLayout, dims: usize, base: f32) -> Self {
        Self { layout, dims, base, scale: 1.0, magnitude: 1.0 }
    }
}

/// Which keys a query of [`Attention`] sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mask {
    /// All of them; the mask has no input.
    None,
    /// The fourth input, floats `[.., t, heads, s]`, is added to the scores; `-inf` masks a key.
    Additive,
    /// The fourth input, integers `[.., t]`, is the last key that each query sees: its position, in a causal model.
    /// A negative one masks every key, and one past the end masks none. So one plan serves a cache at any fill.
    Causal,
    /// The fourth input, integers `[.., t, 2]`, is the first and the last key that each query sees, of those that
    /// exist. That gives sliding windows, and several sequences in one cache.
    Ranges,
}

/// Scaled dot-product attention.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Multiplies each score before the mask is added.
    pub scale: f32,
    /// Which keys each query sees.
    pub mask: Mask,
    /// Unless it is 0, a scaled score `x` becomes `soft_cap · tanh(x / soft_cap)` before the mask is added.
    pub soft_cap: f32,
    /// Whether an input of floats `[heads]` follows the mask: for each head, one more score, whose value is zeros.
    pub has_sinks: bool,
    /// Unless it is 0, the cache is made of pages of this many keys, and the last input, integers `[.., n]`, lists
    /// some. Their keys, in that order, are the `n · page_len` keys that masks count. A page that no query sees must
    /// exist too, though a back end need not notice if it does not.
    pub page_len: usize,
}

/// The inputs of [`Op::Attention`], by name.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the op describes them")]
pub struct AttentionInputs<T> {
    pub queries: T,
    pub keys: T,
    pub values: T,
    pub mask: Option<T>,
    pub sinks: Option<T>,
    pub pages: Option<T>,
}

impl Attention {
    /// Attention with this scale, usually `1 / √d`, and with no cap, sinks or pages.
    pub fn new(scale: f32, mask: Mask) -> Self {
        Self { scale, mask, soft_cap: 0.0, has_sinks: false, page_len: 0 }
    }

    /// Names the inputs, or says which ones there should be.
    pub fn inputs<'a, T>(&self, inputs: &'a [T]) -> Result<AttentionInputs<&'a T>> {
        let mask = match self.mask {
            Mask::None => None,
            Mask::Additive => Some("a mask"),
            Mask::Causal => Some("each query's position"),
            Mask::Ranges => Some("each query's range of keys"),
        };
        let wanted = [mask, self.has_sinks.then_some("sinks"), (self.page_len > 0).then_some("a list of pages")];
        match inputs {
            [queries, keys, values, rest @ ..] if rest.len() == wanted.iter().flatten().count() => {
                let mut rest = rest.iter();
                let [mask, sinks, pages] = wanted.map(|name| name.and_then(|_| rest.next()));
                Ok(AttentionInputs { queries, keys, values, mask, sinks, pages })
            }
            _ => {
                let names =
                    Vec::from_iter(["queries", "keys", "values"].into_iter().chain(wanted.into_iter().flatten()));
                Err(Error::invalid(format!("needs {}, and got {} inputs", names.join(", "), inputs.len())))
            }
        }
    }
}

/// What a token does to the state of an [`Op::Recurrence`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Recurrence {
    /// Linear attention with a decaying state, as in Mamba.
    ///
    /// The inputs are `queries`, `keys` and `log_decays`, each `[t, heads.., d]`, then `values: [t, heads.., e]` and
    /// `rates: [t, heads..]`, and a state is `[heads.., e, d]`. Heads share keys, and a head's columns a decay, by
    /// broadcasting. For each token, a head's matrix `S` has its columns multiplied by `exp(log_decay)`, and gains
    /// `rate · value ⊗ key`. The token's result `[heads.., e]` is then `scale · S · query`.
    Linear {
        /// Multiplies the results.
        scale: f32,
    },
    /// The gated delta rule. It is [`Linear`](Self::Linear), but the decayed `S` gains
    /// `rate · (value - S · key) ⊗ key`.
    Delta {
        /// Multiplies the results.
        scale: f32,
    },
    /// A short causal convolution of each channel.
    ///
    /// The inputs are `x: [t, channels]` and `weights: [channels, width]`, and a state `[channels, width - 1]` holds
    /// the latest values of `x`, oldest first. A token's result is the sum of those and its own, times the weights.
    Convolution,
}

/// The output of an [`Op::Recurrence`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gives {
    /// Each token's results. The states do not change.
    Results,
    /// The states' own view, in which the slots that `to` names change.
    States,
}

impl Op {
    /// The name in messages, profiles and `check --op`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Unary(function) => function.name(),
            Self::Binary(function) => function.name(),
            Self::Reduce { op: ReduceOp::Sum, .. } => "sum",
            Self::Reduce { op: ReduceOp::Max, .. } => "max",
            Self::RmsNorm { .. } => "rms_norm",
            Self::Softmax => "softmax",
            Self::TopK { .. } => "top_k",
            Self::MatMul => "matmul",
            Self::ExpertMatMul => "expert_matmul",
            Self::GetRows => "get_rows",
            Self::SetRows => "set_rows",
            Self::Rope(_) => "rope",
            Self::Attention(_) => "attention",
            Self::Recurrence(Recurrence::Linear { .. }, _) => "linear_recurrence",
            Self::Recurrence(Recurrence::Delta { .. }, _) => "delta_rule",
            Self::Recurrence(Recurrence::Convolution, _) => "short_convolution",
            Self::Sample => "sample",
            Self::Custom(_) => "custom",
        }
    }

    /// Whether the output may be the very same view as this input. No other overlap with an input is allowed.
    pub fn may_overwrite(&self, input: usize) -> bool {
        match self {
            Self::Copy | Self::Unary(_) | Self::Binary(_) => true,
            Self::RmsNorm { .. } | Self::Softmax | Self::Rope(_) => input == 0,
            _ => self.updates() == Some(input),
        }
    }

    /// The input whose own view the output must be, if the op changes only some of it.
    pub fn updates(&self) -> Option<usize> {
        match self {
            Self::SetRows | Self::Recurrence(Recurrence::Convolution, Gives::States) => Some(2),
            Self::Recurrence(_, Gives::States) => Some(5),
            _ => None,
        }
    }
}
