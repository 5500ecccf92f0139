//! A family's layers as a graph for one batch of tokens.
//!
//! Positions, cache slots and ranges of keys are inputs, so a graph serves any point in a sequence.

mod attention;
mod draft;
mod feed_forward;
mod indexer;
mod masks;
mod products;
mod recurrent;
mod streams;

use crate::layout::Layout;
use crate::modules::Modules;
use crate::runner::step::{Pass, ROWS, Rows, Shape};
use crate::weights::{EMBEDDING, OUTPUT};
use crate::{cache, cache::Capacity, ngrams::NGRAM_ROWS};
use masks::Masks;
use std::{cell::RefCell, collections::HashMap};
use tensorite::{DType, Graph, Result, Sequences, Value};
use tensorite_families::blocks::{Block, Branch, Norm, OUTPUT_CONNECTION};
use tensorite_families::{Architecture, LAYER_EMBEDDING, Layer, POSITION_EMBEDDING};

pub(crate) use crate::runner::step::{POSITIONS, TOKENS};
pub(crate) use products::Operand;

/// What a rank without the first layer is given in place of the tokens, and the draft layer beside them.
pub(crate) const HIDDEN: &str = "hidden";
pub(crate) const LOGITS: &str = "logits";
/// Hidden states as the output matrix takes them, which is also how the draft layer does.
pub(crate) const NORMED: &str = "normed";

/// The graph that puts a step's tokens into a cache. Weights are inputs, named as in the layout.
pub(crate) fn build(layout: &Layout, capacity: &Capacity, shape: &Shape) -> Result<Graph> {
    let (graph, config, &Shape { tokens, rows, .. }) = (Graph::new(), &layout.config, shape);
    let positions = graph.input(POSITIONS, DType::I32, &[tokens])?;
    let mut decoder = Decoder::new(layout, positions, Past::Cache(capacity, shape))?;
    if shape.pass == Pass::Draft {
        decoder.draft(rows)?;
        return Ok(graph);
    }
    let mut x = match layout.own.start {
        0 => decoder.embed(graph.input(TOKENS, DType::I32, &[tokens])?)?,
        _ => decoder.receive(graph.input(HIDDEN, DType::F32, &[tokens, config.carried()])?)?,
    };
    // After the last layer that keeps anything of them, tokens do not meet again, so only the wanted ones need go on.
    // But only a slice can narrow a mask, so listed ones wait for the last mixer.
    let keeps = |layer: &Layer| layer.mixer().is_some() && (layer.borrows_from().is_none() || rows != Rows::Last);
    let narrows = matches!(rows, Rows::Last | Rows::Listed(_)) && layout.has_head() && shape.pass == Pass::Plain;
    let last_to_keep = config.model.layers.iter().rposition(keeps).filter(|_| narrows);
    for layer in layout.own.clone() {
        if last_to_keep.is_some_and(|last| layer > last) {
            x = decoder.narrow(x)?;
        }
        x = decoder.layer(x, layer, last_to_keep == Some(layer))?;
    }
    if shape.pass == Pass::Followed {
        graph.output(NORMED, decoder.output_norm(x)?)?;
    }
    let result = if layout.has_head() {
        decoder.logits(decoder.output_norm(decoder.wanted(x)?)?)?
    } else {
        x.concat(1, decoder.layer_inputs.as_slice())?
    };
    // With no output, all that follows the last write to the cache is dead, and lowering drops it.
    if rows != Rows::None {
        graph.output(LOGITS, result)?;
    }
    Ok(graph)
}

/// Where a token finds those before it.
#[derive(Clone, Copy)]
pub(crate) enum Past<'g> {
    /// In a cache, which the batch's own join first.
    Cache(&'g Capacity, &'g Shape),
    /// In the batch alone. If it is packed, it has several examples, which do not see each other. If one
    /// of them is long, all have LongRoPE's second table, as in a batch of Transformers.
    Batch { is_packed: bool, is_long: bool },
}

pub(crate) struct Decoder<'g> {
    graph: &'g Graph,
    layout: &'g Layout,
    model: &'g Architecture,
    pub(crate) modules: Modules<'g>,
    past: Past<'g>,
    positions: Value<'g>,
    masks: Masks<'g>,
    /// The tokens whose logits are wanted, if they are listed.
    listed: Option<Value<'g>>,
    /// The slots that recurrent layers start from and end in, if the cache has any.
    sequences: Option<Sequences<'g>>,
    /// Each token's embeddings for all layers, `[tokens, layers · size]`, or those of its n-grams.
    layer_inputs: Option<Value<'g>>,
    /// The keys and values of each layer so far, for those that have none of their own.
    attended: RefCell<HashMap<usize, [Value<'g>; 2]>>,
    /// Those of the products so far, if they are wanted.
    pub(crate) operands: Option<RefCell<Vec<Operand<'g>>>>,
}

/// One layer of a [`Decoder`]. The blocks are its methods, and name their modules without the layer's prefix.
struct Scope<'a, 'g> {
    decoder: &'a Decoder<'g>,
    layer: usize,
}

impl<'g> Decoder<'g> {
    /// Declares the weights in the graph of `positions`.
    pub(crate) fn new(layout: &'g Layout, positions: Value<'g>, past: Past<'g>) -> Result<Self> {
        let (graph, model) = (positions.graph(), &*layout.config.model);
        let pieces = layout.weights.iter().map(|(name, weight)| weight.pieces(name)).collect::<Result<Vec<_>>>()?;
        let modules = Modules::declare(graph, pieces.into_iter().flatten().map(|piece| (piece.name, piece.ty)))?;
        let (masks, sequences) = match past {
            Past::Cache(_, shape) => {
                let sequences = cache::is_recurrent(model).then(|| recurrent::sequences(graph, shape.sequences));
                (Masks::over_cache(positions, shape)?, sequences.transpose()?)
            }
            Past::Batch { is_packed, .. } => (Masks::over_batch(positions, model.window, is_packed)?, None),
        };
        let listed = match past {
            Past::Cache(_, &Shape { rows: Rows::Listed(count), .. }) => {
                Some(graph.input(ROWS, DType::I32, &[count])?)
            }
            _ => None,
        };
        let (layer_inputs, attended, operands) = (None, RefCell::default(), None);
        Ok(Self {
            graph,
            layout,
            model,
            modules,
            past,
            positions,
            masks,
            listed,
            sequences,
            layer_inputs,
            attended,
            operands,
        })
    }

    pub(crate) fn embed(&mut self, tokens: Value<'g>) -> Result<Value<'g>> {
        let mut x = scaled(self.rows(EMBEDDING, tokens)?, self.model.embedding_scale)?;
        if let Some(table) = self.modules.find(POSITION_EMBEDDING, "weight") {
            // A training batch's padding may run past the table.
            let within =
                self.positions.cast(DType::F32)?.clamp(0.0, (table.shape()[0] - 1) as f32)?.cast(DType::I32)?;
            x = x.add(self.rows(POSITION_EMBEDDING, within)?)?;
        }
        if let size @ 1.. = self.model.layer_embedding {
            // It is the sum of a row of its own table and a projection of `x`, over √2.
            let (own, width) = (self.rows(LAYER_EMBEDDING, tokens)?, self.model.width as f32);
            let projected = (self.linear(x, "per_layer_model_proj")? * width.sqrt().recip())?;
            let by_layer = projected.reshape(&[x.shape()[0], self.model.layers.len(), size])?;
            let projected = self.norm(by_layer, "per_layer_proj_norm")?.reshape(&own.shape())?;
            self.layer_inputs = Some(((own * (size as f32).sqrt())?.add(projected)? * 0.5f32.sqrt())?);
        }
        if let Some(ngrams) = &self.model.ngrams {
            let rows = self.graph.input(NGRAM_ROWS, DType::F32, &[x.shape()[0], ngrams.width()])?;
            self.layer_inputs = Some(self.modules.find(LAYER_EMBEDDING, "scale").map_or(Ok(rows), |it| rows.mul(it))?);
        }
        self.model.streams.map_or(Ok(x), |streams| x.tile(1, streams.count))
    }

    /// The hidden state among what another rank has sent.
    fn receive(&mut self, carried: Value<'g>) -> Result<Value<'g>> {
        let hidden = self.model.hidden();
        if carried.shape()[1] == hidden {
            return Ok(carried);
        }
        self.layer_inputs = Some(carried.slice(1, hidden..)?);
        carried.slice(1, ..hidden)
    }

    /// The rows of the tokens whose logits are wanted, unless it has only those already.
    fn wanted(&self, x: Value<'g>) -> Result<Value<'g>> {
        match (self.past, self.listed) {
            (_, Some(listed)) if x.shape()[0] > listed.shape()[0] => x.get_rows(listed),
            (Past::Cache(_, Shape { rows: Rows::Last, .. }), _) => last_row(x),
            _ => Ok(x),
        }
    }

    /// Leaves only those tokens for the layers that follow.
    fn narrow(&mut self, x: Value<'g>) -> Result<Value<'g>> {
        if self.listed.is_none() {
            (self.positions, self.masks) = (last_row(self.positions)?, self.masks.map(last_row)?);
        }
        self.wanted(x)
    }

    /// If it `narrows`, the result has just the tokens whose logits are wanted.
    pub(crate) fn layer(&self, mut x: Value<'g>, layer: usize, narrows: bool) -> Result<Value<'g>> {
        let scope = Scope { decoder: self, layer };
        for branch in &self.model.layer(layer).branches {
            // The n-grams come before the mixer, which needs every token.
            let narrows = narrows && branch.block != Block::NGrams;
            let kept = |rows| if narrows { self.wanted(rows) } else { Ok(rows) };
            let change = match branch.connection.map(|module| scope.named(module)) {
                None => scope.branch(x, branch, None, narrows),
                Some(connection) => {
                    let [input, normed] = self.read_streams(x, &connection)?;
                    self.write_streams(scope.branch(input, branch, None, narrows)?, kept(normed)?, &connection)
                }
            };
            x = scaled(change?, self.model.residual_scale)?.add(kept(x)?)?;
        }
        scope.parameter("layer_output_scale.weight").map_or(Ok(x), |scale| x.mul(scale))
    }

    /// The last layer's result, as the output matrix takes it.
    pub(crate) fn output_norm(&self, x: Value<'g>) -> Result<Value<'g>> {
        match self.model.streams {
            None => self.norm(x, self.model.output_norm.0),
            Some(_) => self.read_streams(x, OUTPUT_CONNECTION).map(|[mean, _]| mean),
        }
    }

    fn logits(&self, normed: Value<'g>) -> Result<Value<'g>> {
        let product = self.product(normed, self.layout.head_module(), OUTPUT, None)?;
        self.finish_logits(self.modules.biased(product, OUTPUT)?)
    }

    /// From the output matrix's products to logits.
    pub(crate) fn finish_logits(&self, products: Value<'g>) -> Result<Value<'g>> {
        let logits = scaled(products, self.model.logit_scale)?;
        self.model.logit_cap.map_or(Ok(logits), |cap| (logits * cap.recip())?.tanh()? * cap)
    }
}

impl<'g> Scope<'_, 'g> {
    /// What a branch adds to `x`. Each reader computes the norm anew, which then costs nothing: it is the prologue of
    /// that reader's products. `outer` is the norm of the sum that the branch is part of.
    fn branch(&self, x: Value<'g>, branch: &Branch, outer: Option<Norm>, narrows: bool) -> Result<Value<'g>> {
        let norm = branch.norm.or(outer);
        let normed = || norm.map_or(Ok(x), |Norm(name, _)| self.norm(x, name));
        let project = |mixed, module| self.linear(if narrows { self.decoder.wanted(mixed)? } else { mixed }, module);
        let result = match &branch.block {
            Block::Attention(attention) => project(self.attention(normed()?, attention)?, "attn_output"),
            Block::Latent(latent) => project(self.latent_attention(normed()?, latent)?, "attn_output"),
            Block::DeltaNet(net) => project(self.delta_net(normed()?, net)?, "ssm_out"),
            Block::Mamba(mamba) => project(self.mamba(normed()?, mamba)?, "ssm_out"),
            Block::ShortConvolution(_) => project(self.short_convolution(normed()?)?, "shortconv.out_proj"),
            Block::FeedForward(network) => self.feed_forward(normed, network),
            Block::Mixture(mixture) => self.mixture(x, normed, mixture),
            Block::LayerEmbedding => self.layer_embedding(normed()?),
            Block::NGrams => self.ngrams(x),
            Block::Sum(branches) => {
                let results = branches.iter().map(|branch| self.branch(x, branch, norm, narrows));
                results.reduce(|sum, next| next? + sum).expect("a sum has branches")
            }
        }?;
        branch.post_norm.map_or(Ok(result), |Norm(name, _)| self.norm(result, name))
    }

    fn named(&self, name: &str) -> String {
        format!("blk.{}.{name}", self.layer)
    }

    fn parameter(&self, name: &str) -> Option<Value<'g>> {
        self.decoder.modules.named(&self.named(name))
    }

    /// One that the block cannot be without.
    fn required(&self, name: &str) -> Value<'g> {
        self.parameter(name).expect("the inventory has it")
    }

    fn norm(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.decoder.norm(x, &self.named(module))
    }

    fn linear(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.decoder.linear(x, &self.named(module))
    }
}

fn scaled(x: Value<'_>, scale: Option<f32>) -> Result<Value<'_>> {
    scale.filter(|&scale| scale != 1.0).map_or(Ok(x), |scale| x * scale)
}

fn last_row(x: Value<'_>) -> Result<Value<'_>> {
    let rows = x.shape()[0];
    if rows == 1 { Ok(x) } else { x.slice(0, rows - 1..) }
}
