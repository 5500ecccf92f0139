//! All that a model is, but for the values of its weights.

use crate::blocks::{Block, Branch, Mixture, NGrams, Norm, Streams};
use crate::{Joint, Tensor, rope::Rotation};
use std::ops::Range;

/// A model's layers and tensors.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Architecture {
    /// How many tokens there are.
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub trained_context: usize,
    /// The length past which it cannot run, if there is one, and what it would then need.
    pub limit: Option<(usize, &'static str)>,
    /// The length past which all of a sequence's tokens turn by LongRoPE's [second table](Rotation::long_factors).
    pub short_length: Option<usize>,
    /// The values in a token's hidden state.
    pub width: usize,
    /// What norms add to the mean square.
    pub norm_eps: f32,
    /// Whether the norms subtract the mean first, and add a bias last.
    pub has_layer_norms: bool,
    /// The norm before the output matrix.
    pub output_norm: Norm,
    /// Multiplies a token's embedding.
    pub embedding_scale: Option<f32>,
    /// The values in the embedding that a token has for each layer, as in Gemma 4's small models, or 0.
    pub layer_embedding: usize,
    /// The hyper-connections, if a token has several hidden states.
    pub streams: Option<Streams>,
    /// How a token finds the embeddings of its n-grams, if it has any.
    pub ngrams: Option<NGrams>,
    /// Multiplies each branch's result before it joins the hidden state.
    pub residual_scale: Option<f32>,
    /// Multiplies the logits.
    pub logit_scale: Option<f32>,
    /// A logit `x` then becomes `cap · tanh(x / cap)`.
    pub logit_cap: Option<f32>,
    /// The keys that a token sees, with its own, in the layers that have a window.
    pub window: Option<usize>,
    /// The ropes. Attention names one by its place here.
    pub rotations: Vec<Rotation>,
    /// The layers, in order.
    pub layers: Vec<Layer>,
    /// The numbers of the layers that follow in the file, for multi-token prediction.
    pub draft_layers: Range<usize>,
    /// The first of them, if it can be run. It reads a token's [normed](Self::output_norm) hidden state beside the next
    /// token's embedding, and predicts the token after both (DeepSeek-V3's report, section 2.2).
    pub draft: Option<Layer>,
    /// Every tensor that a file may have.
    pub tensors: Vec<Tensor>,
    /// The matrices that may be stored as one, and are loaded apart.
    pub joints: Vec<Joint>,
}

/// Branches that each add their result to the hidden state in turn.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// Usually a mixer, in which tokens meet, and then a feed-forward block.
    pub branches: Vec<Branch>,
}

impl Layer {
    /// The block in which tokens meet, if there is one.
    pub fn mixer(&self) -> Option<&Block> {
        let is_mixer = |block: &&Block| block.is_recurrent() || matches!(block, Block::Attention(_) | Block::Latent(_));
        self.branches.iter().map(|branch| &branch.block).find(is_mixer)
    }

    /// The earlier layer whose keys and values it reads, if it has none of its own.
    pub fn borrows_from(&self) -> Option<usize> {
        match self.mixer()? {
            Block::Attention(attention) => attention.cache_of,
            _ => None,
        }
    }

    /// Its routed experts, if it has any.
    pub fn mixture(&self) -> Option<&Mixture> {
        fn among(branches: &[Branch]) -> Option<&Mixture> {
            branches.iter().find_map(|branch| match &branch.block {
                Block::Mixture(mixture) => Some(mixture),
                Block::Sum(branches) => among(branches),
                _ => None,
            })
        }
        among(&self.branches)
    }
}

impl Architecture {
    /// A layer by its number in the file, which may be the draft layer's.
    pub fn layer(&self, number: usize) -> &Layer {
        self.layers.get(number).or(self.draft.as_ref()).expect("there is such a layer")
    }

    /// Whether a sequence of so many tokens is past the [`short_length`](Self::short_length).
    pub fn is_long(&self, tokens: usize) -> bool {
        self.short_length.is_some_and(|most| tokens > most)
    }

    /// The values in all of a token's hidden states.
    pub fn hidden(&self) -> usize {
        self.width * self.streams.map_or(1, |streams| streams.count)
    }

    /// The joint that a module is a part of, and its place there.
    pub fn joint_of(&self, module: &str) -> Option<(&Joint, usize)> {
        self.joints.iter().find_map(|joint| Some((joint, joint.parts.iter().position(|(part, _)| part == module)?)))
    }

    /// The joint that a module is the whole of.
    pub fn joint(&self, module: &str) -> Option<&Joint> {
        self.joints.iter().find(|joint| joint.whole == module)
    }
}
