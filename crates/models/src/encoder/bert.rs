//! BERT and its variants, as a graph for one batch of sequences.

use super::{EncoderConfig, Pooling, batch::Shape, config::HEAD, family::Mixture, graph::Batch, outliers::Outliers};
use crate::modules::Modules;
use crate::weights::EMBEDDING;
use tensorite::{Attention, DType, Graph, Mask, Result, TensorType, Value};

/// Each sequence's pooled vector, or its score. Weights are inputs, named as in the file.
pub(super) fn results<'g>(
    config: &'g EncoderConfig,
    weights: &[(String, TensorType)],
    pooling: Pooling,
    batch: &Batch<'g>,
) -> Result<Value<'g>> {
    let &Batch { shape, tokens, types, last, shares } = batch;
    let graph = tokens.graph();
    let bert = Bert { graph, config, modules: Modules::declare(graph, weights.iter().cloned())?, shape, last, shares };
    let only_first = config.is_reranker || pooling == Pooling::Cls;

    let mut x = bert.embedding(tokens, types)?;
    for layer in 0..config.layers {
        x = bert.layer(x, layer, only_first && layer + 1 == config.layers)?;
    }
    let pooled = if only_first { x } else { batch.pool(x, pooling)? };
    if config.is_reranker { bert.scores(pooled) } else { Ok(pooled) }
}

/// Hidden states are `[count · length, width]`, so that each product sees every token of the batch.
struct Bert<'g> {
    graph: &'g Graph,
    config: &'g EncoderConfig,
    modules: Modules<'g>,
    shape: Shape,
    last: Value<'g>,
    shares: Value<'g>,
}

impl<'g> Bert<'g> {
    fn embedding(&self, tokens: Value<'g>, types: Value<'g>) -> Result<Value<'g>> {
        let (Shape { count, length }, width) = (self.shape, self.config.hidden);
        let mut x = self.modules.weight(EMBEDDING)?.get_rows(tokens)?;
        if let Some(table) = self.modules.find("token_types", "weight") {
            // A text on its own is all of the first type.
            let is_typed = self.config.is_reranker && self.config.token_types > 1;
            x = x.add(table.get_rows(if is_typed { types } else { self.graph.indices(&[1], &[0])? })?)?;
        }
        if let Some(table) = self.modules.find("position_embd", "weight") {
            x = x.reshape(&[count, length, width])?.add(table.get_rows(self.positions()?)?)?;
        }
        self.norm(x.reshape(&[count * length, width])?, "token_embd_norm")
    }

    fn positions(&self) -> Result<Value<'g>> {
        self.graph.indices(&[self.shape.length], &Vec::from_iter(0..self.shape.length as i32))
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
        let update = match self.config.blocks.mixture(layer) {
            Some(mixture) => self.mixture(x, layer, mixture)?,
            None => {
                let outliers = Outliers::find(x, self.shares.slice(1, 0..if only_first { 1 } else { length })?)?;
                self.feed_forward(x, |x, part| self.delicate(x, &format!("blk.{layer}.ffn_{part}"), outliers))?
            }
        };
        self.norm(update.add(x)?, &name("layer_output_norm"))
    }

    fn feed_forward(&self, x: Value<'g>, times: impl Fn(Value<'g>, &str) -> Result<Value<'g>>) -> Result<Value<'g>> {
        let inner = match self.config.blocks.is_gated {
            true => times(x, "gate")?.silu()?.mul(times(x, "up")?)?,
            false => times(x, "up")?.gelu_erf()?,
        };
        times(inner, "down")
    }

    /// Each token's likeliest experts, summed by their probabilities among all.
    fn mixture(&self, x: Value<'g>, layer: usize, Mixture { used, .. }: Mixture) -> Result<Value<'g>> {
        let probabilities = self.linear(x, &format!("blk.{layer}.ffn_gate_inp"))?.softmax()?;
        let chosen = probabilities.top_k(used)?;
        let copies = x.unsqueeze(1)?.broadcast(&[x.shape()[0], used, self.config.hidden])?;
        let answers = self.feed_forward(copies, |x, part| {
            x.expert_matmul(self.modules.weight(&format!("blk.{layer}.ffn_{part}_exps"))?, chosen)
        })?;
        answers.mul(probabilities.unsqueeze(2)?.get_rows(chosen)?)?.sum(1)?.reshape(&x.shape())
    }

    fn scores(&self, first_tokens: Value<'g>) -> Result<Value<'g>> {
        let logits = self.graph.precisely(|| self.linear(self.linear(first_tokens, HEAD[0])?.tanh()?, HEAD[1]))?;
        if self.config.has_sigmoid { logits.sigmoid() } else { Ok(logits) }
    }

    fn attention(&self, x: Value<'g>, layer: usize) -> Result<Value<'g>> {
        let (Shape { count, length }, &EncoderConfig { hidden: width, heads, .. }) = (self.shape, self.config);
        let name = |part| format!("blk.{layer}.attn_{part}");
        // Queries and keys lose little to rounding.
        let outliers = Outliers::find(x, self.shares)?;
        let times = |part: &'static str| match part {
            "q" | "k" => self.linear(x, &name(part)),
            _ => self.delicate(x, &name(part), outliers),
        };
        let joined = self.modules.find(&name("qkv"), "weight").map(|_| times("qkv")).transpose()?;
        let project = |index: usize, part| {
            let own = |all: Value<'g>| all.slice(1, index * width..(index + 1) * width);
            joined.map_or_else(|| times(part), own)?.reshape(&[count, length, heads, width / heads])
        };
        // A causal mask is the last key that each query sees. Here that is the same for all, and hides the padding.
        let attention = Attention::new(((width / heads) as f32).sqrt().recip(), Mask::Causal);
        let turn = |x: Value<'g>| self.config.blocks.rope.map_or(Ok(x), |rope| x.rope(rope, self.positions()?, None));
        let (queries, keys, values) = (turn(project(0, "q")?)?, turn(project(1, "k")?)?, project(2, "v")?);
        queries.attention(attention, keys, values, Some(self.last))?.reshape(&[count * length, width])
    }

    fn norm(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.modules.biased(x.layer_norm(self.config.norm_eps)?.mul(self.modules.weight(module)?)?, module)
    }

    fn linear(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.modules.biased(x.linear(self.modules.weight(module)?)?, module)
    }

    /// A product that suffers from a rounded input. Weights of under 8 bits lose far more themselves.
    fn delicate(&self, x: Value<'g>, module: &str, outliers: Outliers<'g>) -> Result<Value<'g>> {
        match self.modules.weight(module)? {
            weight if weight.dtype() == DType::Q8_0 => self.modules.biased(outliers.linear(x, weight)?, module),
            _ => self.linear(x, module),
        }
    }
}
