//! BERT, as a graph from one batch of sequences to their unit vectors.

use super::{EncoderConfig, Pooling, batch::Shape};
use crate::modules::Modules;
use crate::weights::EMBEDDING;
use tensorite::{Attention, DType, Graph, Mask, Result, TensorType, Value};

/// `i32 [count · length]`, with any token as padding.
pub(super) const TOKENS: &str = "tokens";
/// `i32 [count, length]`: the position of each sequence's last token, repeated for all its tokens.
pub(super) const LAST: &str = "last";
/// `f32 [count, length, 1]`: each token's share of the mean, which is 0 for padding.
pub(super) const SHARES: &str = "shares";
/// `f32 [count, width]`
pub(super) const VECTORS: &str = "vectors";

/// Keeps a vector of zeros from becoming NaN.
const LEAST_NORM: f32 = 1e-12;

/// The products that suffer most from rounded inputs. The marks' states have a few values far larger than the rest, and
/// in a short sequence the marks weigh enough that this costs more accuracy than `q8_0` weights do.
const DELICATE: [&str; 4] = ["attn_v", "attn_qkv", "ffn_up", "ffn_down"];

/// Weights are inputs, named as in the file.
pub(super) fn build(
    config: &EncoderConfig,
    weights: impl Iterator<Item = (String, TensorType)>,
    pooling: Pooling,
    shape: Shape,
) -> Result<Graph> {
    let (graph, Shape { count, length }) = (Graph::new(), shape);
    let last = graph.input(LAST, DType::I32, &[count, length])?;
    let bert = Bert { graph: &graph, config, modules: Modules::declare(&graph, weights)?, shape, last };
    let shares = graph.input(SHARES, DType::F32, &[count, length, 1])?;

    let mut x = bert.embedding(graph.input(TOKENS, DType::I32, &[shape.tokens()])?)?;
    for layer in 0..config.layers {
        x = bert.layer(x, layer, pooling == Pooling::Cls && layer + 1 == config.layers)?;
    }
    if pooling == Pooling::Mean {
        x = x.reshape(&[count, length, config.hidden])?.mul(shares)?.sum(1)?.reshape(&[count, config.hidden])?;
    }
    graph.output(VECTORS, x.slice(1, 0..config.width)?.l2_norm(LEAST_NORM)?)?;
    Ok(graph)
}

/// Hidden states are `[count · length, width]`, so that each product sees every token of the batch.
struct Bert<'g> {
    graph: &'g Graph,
    config: &'g EncoderConfig,
    modules: Modules<'g>,
    shape: Shape,
    last: Value<'g>,
}

impl<'g> Bert<'g> {
    fn embedding(&self, tokens: Value<'g>) -> Result<Value<'g>> {
        let (Shape { count, length }, width) = (self.shape, self.config.hidden);
        let positions = self.graph.indices(&[length], &Vec::from_iter(0..length as i32))?;
        let mut places = self.modules.weight("position_embd")?.get_rows(positions)?;
        // A text on its own is all of the first type.
        if let Some(types) = self.modules.find("token_types", "weight") {
            places = places.add(types.get_rows(self.graph.indices(&[1], &[0])?)?)?;
        }
        let words = self.modules.weight(EMBEDDING)?.get_rows(tokens)?.reshape(&[count, length, width])?;
        self.norm(words.add(places)?.reshape(&[count * length, width])?, "token_embd_norm")
    }

    /// With `only_first`, the result has just the first token of each sequence.
    fn layer(&self, mut x: Value<'g>, layer: usize, only_first: bool) -> Result<Value<'g>> {
        let (Shape { count, length }, width) = (self.shape, self.config.hidden);
        let name = |part| format!("blk.{layer}.{part}");
        let mut attended = self.attention(x, layer)?;
        if only_first {
            let first = |y: Value<'g>| y.reshape(&[count, length * width])?.slice(1, 0..width);
            (x, attended) = (first(x)?, first(attended)?);
        }
        let x = self.norm(self.linear(attended, &name("attn_output"))?.add(x)?, &name("attn_output_norm"))?;
        let update = self.linear(self.linear(x, &name("ffn_up"))?.gelu_erf()?, &name("ffn_down"))?;
        self.norm(update.add(x)?, &name("layer_output_norm"))
    }

    fn attention(&self, x: Value<'g>, layer: usize) -> Result<Value<'g>> {
        let (Shape { count, length }, &EncoderConfig { hidden: width, heads, .. }) = (self.shape, self.config);
        let name = |part| format!("blk.{layer}.attn_{part}");
        let joined = self.modules.find(&name("qkv"), "weight").map(|_| self.linear(x, &name("qkv"))).transpose()?;
        let project = |index: usize, part| {
            let own = |all: Value<'g>| all.slice(1, index * width..(index + 1) * width);
            joined.map_or_else(|| self.linear(x, &name(part)), own)?.reshape(&[count, length, heads, width / heads])
        };
        // A causal mask is the last key that each query sees. Here that is the same for all, and hides the padding.
        let attention = Attention::new(((width / heads) as f32).sqrt().recip(), Mask::Causal);
        let (queries, keys, values) = (project(0, "q")?, project(1, "k")?, project(2, "v")?);
        queries.attention(attention, keys, values, Some(self.last))?.reshape(&[count * length, width])
    }

    fn norm(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.modules.biased(x.layer_norm(self.config.norm_eps)?.mul(self.modules.weight(module)?)?, module)
    }

    fn linear(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        let weight = self.modules.weight(module)?;
        if !(self.shape.is_short() && weight.dtype() == DType::Q8_0 && DELICATE.iter().any(|end| module.ends_with(end)))
        {
            return self.modules.biased(x.linear(weight)?, module);
        }
        // A device may round `x` to 8 bits. That leaves the first term as it is, and the second is small.
        let rounded = x.cast(DType::Q8_0)?.cast(DType::F32)?;
        self.modules.biased(rounded.linear(weight)?.add(x.sub(rounded)?.linear(weight)?)?, module)
    }
}
