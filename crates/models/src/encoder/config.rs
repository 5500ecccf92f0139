//! An encoder's sizes and tensors, from a GGUF file.

use crate::config::{Family, vocabulary};
use crate::keys::Keys;
use crate::weights::{EMBEDDING, Inventory};
use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Error, Result};

pub(crate) const ARCHITECTURE: &str = "bert";

/// How the tokens' vectors become the text's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The mean over all tokens, the marks around the text included.
    Mean,
    /// The vector of the first token, `[CLS]`.
    Cls,
}

/// An encoder's sizes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EncoderConfig {
    /// How many tokens there are.
    pub vocabulary: usize,
    /// The most tokens that a sequence can have.
    pub positions: usize,
    /// The tokens that the model's authors cut a text to. It is at most `positions`.
    pub truncation: usize,
    /// The number of layers.
    pub layers: usize,
    /// The values in a text's vector: those of the hidden state, or its first few if the model's authors cut it.
    pub width: usize,
    /// The values in a token's hidden state.
    pub hidden: usize,
    /// The inner width of the feed-forward block.
    pub feed_forward: usize,
    /// The number of attention heads.
    pub heads: usize,
    /// What layer norms add to the variance.
    pub norm_eps: f32,
    /// The pooling that the file names, or the mean if it names none.
    pub pooling: Pooling,
}

impl EncoderConfig {
    /// Fails unless the metadata is an encoder's, which shows before there is a file.
    #[doc(hidden)]
    pub fn check_family(metadata: &Metadata) -> Result<()> {
        let name: &str = metadata.require("general.architecture")?;
        if name != ARCHITECTURE {
            return Err(Error::unsupported(match Family::named(name) {
                Some(_) => format!("a {name} model is a decoder, for `tensorite run`; embedding needs a bert model"),
                None => format!("cannot embed with the architecture {name:?}; the only family of encoders is bert"),
            }));
        }
        Ok(())
    }

    /// The sizes that a file states, without loading it.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        Self::check_family(gguf.metadata())?;
        let keys = Keys::new(gguf.metadata(), ARCHITECTURE);
        keys.refuse_variants()?;
        let width = keys.required("embedding_length", Keys::size)?;
        let heads = keys.required("attention.head_count", Keys::size)?;
        if !width.is_multiple_of(heads) {
            return Err(
                keys.fault("attention.head_count", format_args!("is {heads}, no divisor of a width of {width}"))
            );
        }
        if keys.get("attention.causal")? == Some(true) {
            return Err(keys.fault("attention.causal", "is true, and an encoder's tokens all see each other"));
        }
        let pooling = match keys.get::<i64>("pooling_type")? {
            None | Some(-1..=1) => Pooling::Mean,
            Some(2) => Pooling::Cls,
            Some(other) => {
                return Err(Error::unsupported(format!(
                    "the key {ARCHITECTURE}.pooling_type is {other}; only 1 (mean) and 2 (cls) are supported"
                )));
            }
        };
        let positions = keys.required("context_length", Keys::size)?;
        Ok(Self {
            vocabulary: vocabulary(gguf)?,
            positions,
            truncation: keys.size("truncation_length")?.map_or(positions, |length| length.min(positions)),
            layers: keys.required("block_count", Keys::size)?,
            width: keys.size("truncation_width")?.map_or(width, |cut| cut.min(width)),
            hidden: width,
            feed_forward: keys.required("feed_forward_length", Keys::size)?,
            heads,
            norm_eps: keys.required("attention.layer_norm_epsilon", Keys::non_negative)?,
            pooling,
        })
    }

    /// Fails if a tensor is missing, has the wrong shape, or has no part in the model.
    pub(super) fn inventory<'a>(&self, gguf: &'a Gguf) -> Result<Inventory<'a>> {
        let &Self { vocabulary, positions, layers, hidden: width, feed_forward, .. } = self;
        let norm = |all: &mut Inventory, module: &str| {
            all.weight(module, &[width])?;
            all.optional(&format!("{module}.bias"), &[width]).map(drop)
        };
        let token_types = gguf.metadata().optional("tokenizer.ggml.token_type_count")?.unwrap_or(2usize);
        let mut all = Inventory::new(gguf);
        all.weight(EMBEDDING, &[vocabulary, width])?;
        all.weight("position_embd", &[positions, width])?;
        all.optional("token_types.weight", &[token_types.max(1), width])?;
        norm(&mut all, "token_embd_norm")?;
        for layer in 0..layers {
            let name = |part| format!("blk.{layer}.{part}");
            if gguf.tensor(&name("attn_qkv.weight")).is_some() {
                all.linear(&name("attn_qkv"), width.saturating_mul(3), width)?;
            } else {
                ["attn_q", "attn_k", "attn_v"]
                    .into_iter()
                    .try_for_each(|part| all.linear(&name(part), width, width))?;
            }
            all.linear(&name("attn_output"), width, width)?;
            norm(&mut all, &name("attn_output_norm"))?;
            all.linear(&name("ffn_up"), feed_forward, width)?;
            all.linear(&name("ffn_down"), width, feed_forward)?;
            norm(&mut all, &name("layer_output_norm"))?;
        }
        all.refuse_strays(ARCHITECTURE, layers)?;
        Ok(all)
    }
}
