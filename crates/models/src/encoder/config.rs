//! An encoder's sizes and tensors, from a GGUF file.

use super::family::{ARCHITECTURES, Blocks, Mixture};
use crate::config::{Config, Family, vocabulary};
use crate::keys::Keys;
use crate::weights::{EMBEDDING, Inventory};
use tensorite::gguf::{Gguf, Metadata};
use tensorite::{Error, Result};

/// The `pooling_type` of a reranker.
const RANK: i64 = 4;

/// A reranker's head: a dense layer with `tanh` on the first token's vector, and then the score.
pub(super) const HEAD: [&str; 2] = ["cls", "cls.output"];

/// How the tokens' vectors become the text's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// The mean over all tokens, the marks around the text included.
    Mean,
    /// The vector of the first token, `[CLS]`.
    Cls,
    /// The vector of the last token. In a decoder, no other has seen the whole text.
    Last,
}

/// An encoder's sizes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EncoderConfig {
    /// The family, as GGUF names it.
    pub architecture: &'static str,
    /// Whether it is a cross-encoder, which gives a pair of texts a score, and no text a vector.
    pub is_reranker: bool,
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
    /// The inner width of the feed-forward block. It is 0 for a decoder, whose layers may differ.
    pub feed_forward: usize,
    /// The number of attention heads, or likewise 0.
    pub heads: usize,
    /// What layer norms add to the variance.
    pub norm_eps: f32,
    /// The pooling that the file names. If it names none, the mean, or for a decoder the last token.
    pub pooling: Pooling,
    /// The rows of the table of token types.
    pub(super) token_types: usize,
    /// Whether a reranker's authors ask for scores from 0 to 1.
    pub(super) has_sigmoid: bool,
    pub(super) blocks: Blocks,
    /// What a decoder has in place of those blocks.
    pub(super) decoder: Option<Config>,
}

impl EncoderConfig {
    /// Whether the model was made to give vectors or scores, which shows before there is a file.
    #[doc(hidden)]
    pub fn is_meant(metadata: &Metadata) -> bool {
        let pools = |name| matches!(Keys::new(metadata, name).get::<i64>("pooling_type"), Ok(Some(1..=3)));
        architecture(metadata).is_ok_and(|name| !is_decoder(name) || pools(name))
    }

    /// Fails unless the model is for reranking, or else for embedding, as asked.
    #[doc(hidden)]
    pub fn check_use(metadata: &Metadata, header: Option<&Gguf>, reranks: bool) -> Result<()> {
        let name = architecture(metadata)?;
        if reranks && is_decoder(name) {
            return Err(Error::unsupported(format!("a {name} model is a decoder, and only a cross-encoder reranks")));
        }
        let is_reranker = match header {
            Some(gguf) => Self::from_gguf(gguf)?.is_reranker,
            None => Keys::new(metadata, name).get("pooling_type")? == Some(RANK),
        };
        check_use(is_reranker, reranks)
    }

    /// The sizes that a file states, without loading it.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let architecture = architecture(gguf.metadata())?;
        let keys = Keys::new(gguf.metadata(), architecture);
        let mut config = match is_decoder(architecture) {
            true => Self::of_decoder(Config::of_layers(gguf)?, &keys)?,
            false => Self::of_bert(gguf, architecture, &keys)?,
        };
        config.truncation = config.positions.min(keys.size("truncation_length")?.unwrap_or(usize::MAX));
        config.width = config.hidden.min(keys.size("truncation_width")?.unwrap_or(usize::MAX));
        Ok(config)
    }

    fn of_decoder(config: Config, keys: &Keys) -> Result<Self> {
        let Config { architecture, vocabulary, trained_context, layers, width, ref model } = config;
        // Texts share batches, which have one of LongRoPE's tables.
        let most = model.limit.map(|(most, _)| most).or(model.short_length);
        let positions = most.map_or(trained_context, |most| most.min(trained_context));
        Ok(Self {
            architecture,
            is_reranker: false,
            vocabulary,
            positions,
            truncation: positions,
            layers,
            width,
            hidden: width,
            feed_forward: 0,
            heads: 0,
            norm_eps: model.norm_eps,
            pooling: pooling(keys)?.unwrap_or(Pooling::Last),
            token_types: 1,
            has_sigmoid: false,
            blocks: Blocks::default(),
            decoder: Some(config),
        })
    }

    fn of_bert(gguf: &Gguf, architecture: &'static str, keys: &Keys) -> Result<Self> {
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
        // llama.cpp's converter names no pooling for a reranker.
        let named = keys.get::<i64>("pooling_type")?;
        let is_reranker = named == Some(RANK) || HEAD.iter().any(|module| has_weight(gguf, module));
        let pooling = if is_reranker { Pooling::Cls } else { pooling(keys)?.unwrap_or(Pooling::Mean) };
        if is_reranker {
            check_head(gguf)?;
        }
        let token_types = gguf.metadata().optional("tokenizer.ggml.token_type_count")?.unwrap_or(2usize);
        let positions = keys.required("context_length", Keys::size)?;
        Ok(Self {
            architecture,
            is_reranker,
            vocabulary: vocabulary(gguf)?,
            positions,
            truncation: positions,
            layers: keys.required("block_count", Keys::size)?,
            width,
            hidden: width,
            feed_forward: keys.required("feed_forward_length", Keys::size)?,
            heads,
            norm_eps: keys.required("attention.layer_norm_epsilon", Keys::non_negative)?,
            pooling,
            token_types: token_types.max(1),
            has_sigmoid: keys.get("classifier.sigmoid")?.unwrap_or(false),
            blocks: Blocks::read(architecture, keys, width / heads)?,
            decoder: None,
        })
    }

    /// Fails if a tensor is missing, has the wrong shape, or has no part in the model.
    pub(super) fn inventory<'a>(&self, gguf: &'a Gguf) -> Result<Inventory<'a>> {
        let &Self { vocabulary, positions, layers, hidden: width, feed_forward, token_types, .. } = self;
        let norm = |all: &mut Inventory, module: &str| {
            all.weight(module, &[width])?;
            all.optional(&format!("{module}.bias"), &[width]).map(drop)
        };
        let mut all = Inventory::new(gguf);
        all.weight(EMBEDDING, &[vocabulary, width])?;
        if self.blocks.rope.is_none() {
            all.weight("position_embd", &[positions, width])?;
        }
        all.optional("token_types.weight", &[token_types, width])?;
        norm(&mut all, "token_embd_norm")?;
        for layer in 0..layers {
            let name = |part| format!("blk.{layer}.{part}");
            if has_weight(gguf, &name("attn_qkv")) {
                all.linear(&name("attn_qkv"), width.saturating_mul(3), width)?;
            } else {
                ["attn_q", "attn_k", "attn_v"]
                    .into_iter()
                    .try_for_each(|part| all.linear(&name(part), width, width))?;
            }
            all.linear(&name("attn_output"), width, width)?;
            norm(&mut all, &name("attn_output_norm"))?;
            if let Some(Mixture { experts, .. }) = self.blocks.mixture(layer) {
                all.weight(&name("ffn_gate_inp"), &[experts, width])?;
                all.weight(&name("ffn_up_exps"), &[experts, feed_forward, width])?;
                all.weight(&name("ffn_down_exps"), &[experts, width, feed_forward])?;
            } else {
                if self.blocks.is_gated {
                    all.linear(&name("ffn_gate"), feed_forward, width)?;
                }
                all.linear(&name("ffn_up"), feed_forward, width)?;
                all.linear(&name("ffn_down"), width, feed_forward)?;
            }
            norm(&mut all, &name("layer_output_norm"))?;
        }
        if self.is_reranker {
            all.linear(HEAD[0], width, width)?;
            all.linear(HEAD[1], 1, width)?;
        }
        all.refuse_strays(self.architecture, layers)?;
        Ok(all)
    }
}

fn architecture(metadata: &Metadata) -> Result<&'static str> {
    let name: &str = metadata.require("general.architecture")?;
    let decoder = Family::named(name).map(|family| family.architecture);
    ARCHITECTURES.into_iter().find(|&known| known == name).or(decoder).ok_or_else(|| {
        let known = ARCHITECTURES.join(", ");
        Error::unsupported(format!("the architecture {name:?} is no decoder that runs, nor an encoder: {known}"))
    })
}

fn is_decoder(architecture: &str) -> bool {
    !ARCHITECTURES.contains(&architecture)
}

fn pooling(keys: &Keys) -> Result<Option<Pooling>> {
    Ok(match keys.get::<i64>("pooling_type")? {
        None | Some(-1..=0) => None,
        Some(1) => Some(Pooling::Mean),
        Some(2) => Some(Pooling::Cls),
        Some(3) => Some(Pooling::Last),
        Some(_) => {
            let known = "the types are 1 (mean), 2 (cls), 3 (last), and for an encoder 4 (rank)";
            return Err(keys.unsupported("pooling_type", known));
        }
    })
}

pub(super) fn check_use(is_reranker: bool, reranks: bool) -> Result<()> {
    match (is_reranker, reranks) {
        (true, false) => Err(Error::invalid("the model is a reranker, which gives no vectors: use `tensorite rerank`")),
        (false, true) => {
            Err(Error::invalid("the model has no head that scores a pair: use `tensorite embed`, or a cross-encoder"))
        }
        _ => Ok(()),
    }
}

fn has_weight(gguf: &Gguf, module: &str) -> bool {
    gguf.tensor(&format!("{module}.weight")).is_some()
}

/// llama.cpp's converter writes two kinds of reranker that would run, and give other scores than their originals.
fn check_head(gguf: &Gguf) -> Result<()> {
    let problem = if !has_weight(gguf, HEAD[0]) {
        "cls.weight, the pooler that llama.cpp's converter drops: use the model's safetensors"
    } else if !has_weight(gguf, "token_types") {
        "token_types.weight, as DistilBERT does, whose head is not supported"
    } else {
        return Ok(());
    };
    Err(Error::unsupported(format!("the reranker lacks the tensor {problem}")))
}
