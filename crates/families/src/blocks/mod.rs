//! The blocks that layers are made of. Each reads its usual keys, and declares its tensors when it joins a branch.

mod attention;
mod feed_forward;
pub(crate) mod indexer;
pub(crate) mod ngrams;
mod recurrent;
mod streams;

pub use attention::{Attention, HeadNorm, Latent};
pub use feed_forward::{Activation, FeedForward, Mixture, Scoring};
pub use indexer::Indexer;
pub use ngrams::NGrams;
pub use recurrent::{DeltaNet, Mamba, ShortConvolution};
pub use streams::{OUTPUT_CONNECTION, Streams};

use crate::Builder;

/// A norm, by its module's names in GGUF and in a folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Norm(pub &'static str, pub &'static str);

pub(crate) const MIXER_NORM: Norm = Norm("attn_norm", "input_layernorm");
pub(crate) const FEED_FORWARD_NORM: Norm = Norm("ffn_norm", "post_attention_layernorm");
/// Newer families keep the folder's word in GGUF.
pub(crate) const POST_ATTENTION_NORM: Norm = Norm("post_attention_norm", "post_attention_layernorm");
pub(crate) const POST_FEED_FORWARD_NORM: Norm = Norm("post_ffw_norm", "post_feedforward_layernorm");

/// A block between its norms.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    /// For the block's input.
    pub norm: Option<Norm>,
    /// The block.
    pub block: Block,
    /// For its result.
    pub post_norm: Option<Norm>,
    /// The module through which it reads and writes the [`Streams`].
    pub connection: Option<&'static str>,
}

/// A function from hidden states to their change.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each block's type describes it")]
pub enum Block {
    Attention(Attention),
    Latent(Latent),
    DeltaNet(DeltaNet),
    Mamba(Mamba),
    ShortConvolution(ShortConvolution),
    FeedForward(FeedForward),
    Mixture(Mixture),
    /// The layer's own embedding of the token, gated by the hidden state.
    LayerEmbedding,
    /// The embeddings of the token's [`NGrams`], gated by each of its [`Streams`].
    NGrams,
    /// Branches side by side, as routed and shared experts are. One without a norm has that of the whole.
    Sum(Vec<Branch>),
}

impl Block {
    /// Whether it carries a state of fixed size from token to token.
    pub fn is_recurrent(&self) -> bool {
        match self {
            Self::Attention(attention) => attention.indexer.is_some(),
            _ => matches!(self, Self::DeltaNet(_) | Self::Mamba(_) | Self::ShortConvolution(_)),
        }
    }
}

/// A block's settings, before its tensors are declared.
pub(crate) trait Declare {
    fn declare(self, model: &mut Builder<'_>) -> Block;
}

/// One whose tensors are declared already.
impl Declare for Block {
    fn declare(self, _: &mut Builder<'_>) -> Block {
        self
    }
}

impl Builder<'_> {
    /// A block after its norm, as in most families.
    pub(crate) fn branch(&mut self, norm: Norm, block: impl Declare) -> Branch {
        self.between(Some(norm), block, None)
    }

    pub(crate) fn between(&mut self, norm: Option<Norm>, block: impl Declare, post_norm: Option<Norm>) -> Branch {
        norm.into_iter().for_each(|norm| self.norm(norm, self.model.width));
        let block = block.declare(self);
        post_norm.into_iter().for_each(|norm| self.norm(norm, self.model.width));
        Branch { norm, block, post_norm, connection: None }
    }

    /// Routed experts, beside one that every token uses.
    pub(crate) fn with_shared(&mut self, routed: Mixture, shared: FeedForward) -> Block {
        Block::Sum(vec![self.between(None, routed, None), self.between(None, shared, None)])
    }
}
