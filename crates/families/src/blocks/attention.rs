//! The mixers that keep something of every token.

use super::{Block, Declare, Indexer, Norm};
use crate::{Builder, Need, keys::Keys};
use tensorite_base::{Result, RopeLayout};

const WINDOW: &str = "attention.sliding_window";
const PATTERN: &str = "attention.sliding_window_pattern";

/// Grouped-query attention.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attention {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The values in a head of queries or keys.
    pub key_size: usize,
    /// The values in a head of values.
    pub value_size: usize,
    /// Multiplies the scores, in place of `1 / √key_size`.
    pub scale: Option<f32>,
    /// The soft cap on the scores.
    pub cap: Option<f32>,
    /// Its place among the architecture's rotations.
    pub rope: Option<usize>,
    /// Whether a token sees only the architecture's window.
    pub has_window: bool,
    /// The norm on queries and keys, before they turn.
    pub head_norm: Option<HeadNorm>,
    /// Whether each head of values is normalised, with no gain.
    pub has_value_norm: bool,
    /// Whether the values come from the keys' matrix.
    pub values_are_keys: bool,
    /// Whether a sigmoid gates the result. Its rows follow each head's in the queries' matrix.
    pub has_gate: bool,
    /// With `(strength, period)`, a query is multiplied by `1 + strength · ln(1 + ⌊position / period⌋)`.
    pub growth: Option<(f32, usize)>,
    /// Whether converters write the queries, keys and values as one matrix.
    pub is_joined: bool,
    /// Whether each head has a sink.
    pub has_sinks: bool,
    /// The earlier layer whose keys and values it reads, if it has none of its own.
    pub cache_of: Option<usize>,
    /// What chooses the keys that a token sees, if it does not see all.
    pub indexer: Option<Indexer>,
}

/// What a norm on queries or keys spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadNorm {
    /// Each head, with one gain for all.
    Each,
    /// All of a token's heads together.
    Together,
}

/// DeepSeek's multi-head latent attention. All heads share one cached row: a latent, and then a key that turns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latent {
    /// The number of heads.
    pub heads: usize,
    /// The width of the queries' own latent, if they have one.
    pub query_rank: Option<usize>,
    /// The width of the cached latent.
    pub rank: usize,
    /// The values of a head's key that come from the latent.
    pub plain_size: usize,
    /// Those that turn.
    pub rope_size: usize,
    /// The values in a head of values.
    pub value_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Its place among the architecture's rotations.
    pub rope: Option<usize>,
}

impl Builder<'_> {
    /// This layer's attention as the usual keys give it, with no peculiarity.
    pub(crate) fn attention(&self, rope: Option<usize>) -> Result<Attention> {
        let (heads, key) = (self.required_size("attention.head_count")?, "attention.head_count_kv");
        let kv_heads = if self.keys.value(key).is_some() { self.required_size(key)? } else { heads };
        self.keys.check_divisor(key, kv_heads, heads, "heads")?;
        let (key_size, value_size) =
            (self.head_size("attention.key_length")?, self.head_size("attention.value_length")?);
        Ok(Attention { heads, kv_heads, key_size, value_size, rope, ..Attention::default() })
    }

    pub(crate) fn head_size(&self, key: &str) -> Result<usize> {
        let Some(size) = self.keys.count(key)? else {
            let (width, heads) = (self.model.width, self.required_size("attention.head_count")?);
            if !width.is_multiple_of(heads) || width / heads > crate::keys::MAX_COUNT {
                let problem = format_args!("is missing, and {heads} heads do not divide a width of {width}");
                return Err(self.keys.fault(key, problem));
            }
            return Ok(width / heads);
        };
        Ok(size)
    }

    /// Reads the window, and gives a flag for each layer that has it. Unless the file lists them, they are all but
    /// every `period`th.
    pub(crate) fn windows(&mut self, period: Option<usize>) -> Result<Vec<bool>> {
        if self.keys.value(WINDOW).is_some() {
            self.model.window = self.keys.unless_zero(WINDOW, Keys::size)?;
        }
        if self.model.window.is_none() {
            return Ok(vec![false; self.count()]);
        }
        if let Some(listed) = self.keys.flags(PATTERN, self.count())? {
            return Ok(listed);
        }
        let period = self.keys.get::<usize>(PATTERN)?.or(period).unwrap_or(0);
        Ok(Vec::from_iter((1..=self.count()).map(|number| !number.is_multiple_of(period))))
    }
}

impl Declare for Attention {
    fn declare(self, model: &mut Builder<'_>) -> Block {
        let Self { heads, kv_heads, key_size, value_size, .. } = self;
        let (width, gate) = (model.model.width, if self.has_gate { value_size } else { 0 });
        let rows = [heads * (key_size + gate), kv_heads * key_size, kv_heads * value_size];
        let head_norm = |model: &mut Builder<'_>, norm, heads| match self.head_norm {
            Some(HeadNorm::Each) => model.norm(norm, key_size),
            Some(HeadNorm::Together) => model.norm(norm, heads * key_size),
            None => {}
        };
        let linear = |model: &mut Builder<'_>, part, rows| {
            if !self.is_joined {
                model.linear(&format!("attn_{part}"), &format!("self_attn.{part}_proj"), [rows, width]);
            }
        };
        if self.is_joined {
            model.linear("attn_qkv", "self_attn.qkv_proj", [rows.iter().sum(), width]);
        }
        linear(model, "q", rows[0]);
        head_norm(model, Norm("attn_q_norm", "self_attn.q_norm"), heads);
        let first_of_keys = model.model.tensors.len();
        linear(model, "k", rows[1]);
        head_norm(model, Norm("attn_k_norm", "self_attn.k_norm"), kv_heads);
        if !self.values_are_keys {
            linear(model, "v", rows[2]);
            model.joint("attn_qkv", 1, &[("attn_q", rows[0]), ("attn_k", rows[1]), ("attn_v", rows[2])]);
        }
        if self.cache_of.is_some() {
            // Published weights have them all the same.
            for tensor in &mut model.model.tensors[first_of_keys..] {
                (tensor.need, tensor.is_adapted) = (Need::Unused, false);
            }
        }
        model.linear("attn_output", "self_attn.o_proj", [width, heads * value_size]);
        if self.has_gate {
            model.joint("attn_q", heads, &[("attn_q_heads", key_size), ("attn_q_gate", gate)]);
        }
        if self.has_sinks {
            model.plain("attn_sinks.weight", "self_attn.sinks", &[heads], Need::Required);
        }
        // Transformers pairs a head's halves. With their rows dealt alternately, the pairs lie side by side.
        let interleaves = model.model.rotations.iter().any(|rotation| rotation.rope.layout == RopeLayout::Interleaved);
        for (module, heads) in [("attn_q", heads), ("attn_k", kv_heads)].into_iter().filter(|_| interleaves) {
            model.rearrange(module, |rows| rows.split(0, &[heads, 2, key_size / 2]).swap(1, 2));
        }
        Block::Attention(self)
    }
}

impl Declare for Latent {
    fn declare(self, model: &mut Builder<'_>) -> Block {
        let Self { heads, rank, plain_size, rope_size, value_size, .. } = self;
        let (width, queries) = (model.model.width, heads * (plain_size + rope_size));
        let parts = [("attn_q_plain", plain_size), ("attn_q_rope", rope_size)];
        if let Some(query_rank) = self.query_rank {
            model.linear("attn_q_a", "self_attn.q_a_proj", [query_rank, width]);
            model.norm(Norm("attn_q_a_norm", "self_attn.q_a_layernorm"), query_rank);
            model.linear("attn_q_b", "self_attn.q_b_proj", [queries, query_rank]);
            model.joint("attn_q_b", heads, &parts);
        } else {
            model.linear("attn_q", "self_attn.q_proj", [queries, width]);
            model.joint("attn_q", heads, &parts);
        }
        model.linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", [rank + rope_size, width]);
        model.joint("attn_kv_a_mqa", 1, &[("attn_kv_latent", rank), ("attn_k_rope", rope_size)]);
        model.norm(Norm("attn_kv_a_norm", "self_attn.kv_a_layernorm"), rank);

        // No key is ever expanded: a query goes into the latent's space, by the transpose of its head's matrix.
        let rows = plain_size + value_size;
        let both = model.origin("self_attn.kv_b_proj.weight", &[heads * rows, rank]).split(0, &[heads, rows]);
        let (keys, values) = (both.clone().slice(1, 0..plain_size).swap(1, 2), both.slice(1, plain_size..rows));
        model.declare("attn_k_b.weight", &[heads, rank, plain_size], Need::Required, [keys]);
        model.declare("attn_v_b.weight", &[heads, value_size, rank], Need::Required, [values]);
        model.linear("attn_output", "self_attn.o_proj", [width, heads * value_size]);
        Block::Latent(self)
    }
}
