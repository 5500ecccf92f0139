//! A model's family and sizes, from a GGUF file's metadata.

use crate::encoder;
use crate::keys::{Keys, MAX_SIZE};
use crate::masks::Window;
use crate::weights::EMBEDDING;
use std::ops::Range;
use tensorite::gguf::{Gguf, Metadata, Value};
use tensorite::{Error, Result, RopeLayout};

/// Tokens that llama.cpp never draws.
const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";

/// All that sets a family apart. Biases, a tied output and experts are found in each file.
#[derive(Debug)]
pub(crate) struct Family {
    /// The value of `general.architecture`.
    name: &'static str,
    pub(crate) rope_layout: RopeLayout,
    /// Whether each head's queries and keys are normalised before they turn.
    pub(crate) head_norm: bool,
}

const FAMILIES: &[Family] = &[
    Family { name: "llama", rope_layout: RopeLayout::Interleaved, head_norm: false },
    Family { name: "qwen2", rope_layout: RopeLayout::Halves, head_norm: false },
    Family { name: "qwen3", rope_layout: RopeLayout::Halves, head_norm: true },
    Family { name: "qwen3moe", rope_layout: RopeLayout::Halves, head_norm: true },
];

impl Family {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.name == name)
    }

    pub(crate) fn of(metadata: &Metadata) -> Result<&'static Self> {
        let name: &str = metadata.require("general.architecture")?;
        if metadata.optional("general.type")? == Some("adapter") {
            return Err(Error::invalid("the file is an adapter, not a model: name its model, and give it to --lora"));
        }
        if encoder::ARCHITECTURES.contains(&name) {
            return Err(Error::unsupported(format!(
                "a {name} model is an encoder, which predicts no tokens: use `tensorite embed` or `rerank`"
            )));
        }
        Self::named(name).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
            Error::unsupported(format!("cannot run the architecture {name:?}; the families are {}", known.join(", ")))
        })
    }
}

/// A model's sizes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The family, as GGUF names it.
    pub architecture: &'static str,
    /// How many tokens there are, and so how many logits a position has.
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub trained_context: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The values in a token's hidden state.
    pub width: usize,
    /// The inner width of the feed-forward block, or of each expert.
    pub feed_forward: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The values in a head of queries or keys.
    pub key_size: usize,
    /// The values in a head of values.
    pub value_size: usize,
    /// What RMS norms add to the mean square.
    pub norm_eps: f32,
    /// The routing, if the feed-forward blocks are mixtures of experts.
    pub experts: Option<Experts>,
    pub(crate) window: Option<Window>,
    /// Whether rope's frequencies would have to change as a sequence grows past `trained_context`.
    has_dynamic_rope: bool,
}

/// How tokens are routed to experts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    /// The experts in a layer.
    pub count: usize,
    /// How many of them each token uses.
    pub used: usize,
    /// Whether the chosen experts' probabilities are scaled to sum to 1.
    pub normalize: bool,
}

impl Config {
    /// Fails unless the metadata is a decoder's, which shows before there is a file.
    #[doc(hidden)]
    pub fn check_family(metadata: &Metadata) -> Result<()> {
        Family::of(metadata).map(drop)
    }

    /// The sizes that a file states, without loading it.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        Self::read(gguf, Family::of(gguf.metadata())?)
    }

    pub(crate) fn read(gguf: &Gguf, family: &Family) -> Result<Self> {
        let keys = Keys::new(gguf.metadata(), family.name);
        keys.refuse_variants()?;
        if keys.get("attention.causal")? == Some(false) {
            return Err(keys.unsupported("attention.causal", "a decoder's attention must be causal"));
        }
        if matches!(gguf.metadata().get(SUPPRESSED), Some(Value::Array(ids)) if !ids.is_empty()) {
            return Err(Error::unsupported(format!("cannot run a model that bans tokens with the key {SUPPRESSED}")));
        }
        let width = keys.required("embedding_length", Keys::size)?;
        let layers = keys.required("block_count", Keys::size)?;
        let heads = keys.required("attention.head_count", Keys::size)?;
        let kv_heads = keys.size("attention.head_count_kv")?.unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            return Err(
                keys.fault("attention.head_count_kv", format_args!("is {kv_heads}, no divisor of {heads} heads"))
            );
        }
        let head_size = |key| match keys.size(key)? {
            Some(size) => Ok(size),
            None if width.is_multiple_of(heads) => Ok(width / heads),
            None => {
                Err(keys.fault(key, format_args!("is missing, and {heads} heads do not divide a width of {width}")))
            }
        };
        // Converters copy a stray count of experts into a dense model's file.
        let is_dense = gguf.tensor("blk.0.ffn_gate.weight").is_some();
        let experts = if is_dense { None } else { Experts::read(&keys)? };
        let expert_width = match experts {
            // Early files lack the key.
            Some(_) => keys
                .unless_zero("expert_feed_forward_length", Keys::size)?
                .or_else(|| gguf.tensor("blk.0.ffn_up_exps.weight")?.shape().get(1).copied().filter(|&rows| rows > 0)),
            None => None,
        };
        Ok(Self {
            architecture: family.name,
            vocabulary: vocabulary(gguf)?,
            trained_context: keys.required("context_length", Keys::size)?,
            layers,
            width,
            feed_forward: expert_width.map_or_else(|| keys.required("feed_forward_length", Keys::size), Ok)?,
            heads,
            kv_heads,
            key_size: head_size("attention.key_length")?,
            value_size: head_size("attention.value_length")?,
            norm_eps: keys.required("attention.layer_norm_rms_epsilon", Keys::non_negative)?,
            experts,
            window: Window::read(&keys, layers)?,
            has_dynamic_rope: keys.get("rope.scaling.dynamic")?.unwrap_or(false),
        })
    }

    /// The rows of the queries, keys and values, were their matrices joined.
    pub(crate) fn projections(&self) -> [(&'static str, Range<usize>); 3] {
        let queries = self.heads.saturating_mul(self.key_size);
        let keys = queries.saturating_add(self.kv_heads.saturating_mul(self.key_size));
        let values = keys.saturating_add(self.kv_heads.saturating_mul(self.value_size));
        [("q", 0..queries), ("k", queries..keys), ("v", keys..values)]
    }

    /// Fails if a sequence of this length would be computed wrongly.
    pub(crate) fn check_length(&self, tokens: usize) -> Result<()> {
        let most = self.trained_context;
        if self.has_dynamic_rope && tokens > most {
            let problem = format!("past {most} tokens this model needs dynamic rope_scaling, which is not supported");
            return Err(Error::unsupported(format!("the sequence has {tokens} tokens: {problem}")));
        }
        Ok(())
    }
}

impl Experts {
    fn read(keys: &Keys<'_>) -> Result<Option<Self>> {
        let Some(count @ 1..) = keys.get::<usize>("expert_count")? else { return Ok(None) };
        let used = keys.required("expert_used_count", Keys::size)?;
        if used > count {
            return Err(keys.fault("expert_used_count", format_args!("is {used}, and there are {count} experts")));
        }
        if keys.get::<usize>("expert_group_count")?.is_some_and(|groups| groups > 1) {
            return Err(keys.unsupported("expert_group_count", "experts cannot be chosen by groups"));
        }
        Ok(Some(Self { count, used, normalize: keys.get("expert_weights_norm")?.unwrap_or(true) }))
    }
}

/// The embedding's rows. Files without a tokenizer have them too, and many files have no `vocab_size`.
pub(crate) fn vocabulary(gguf: &Gguf) -> Result<usize> {
    let name = format!("{EMBEDDING}.weight");
    let tensor = gguf.tensor(&name).ok_or_else(|| Error::malformed(format!("the tensor {name} is missing")))?;
    match tensor.ty()?.shape[..] {
        [rows @ 1..=MAX_SIZE, _] => Ok(rows),
        ref shape => Err(Error::malformed(format!("the tensor {name} is {shape:?}, which is no table of tokens"))),
    }
}
