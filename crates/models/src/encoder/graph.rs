//! The graph from one batch of sequences to their unit vectors or scores, through BERT's layers or a decoder's.

use super::{EncoderConfig, Pooling, batch::Shape, bert};
use crate::decoder::{Decoder, Past};
use crate::layout::{Header, Layout, Weight};
use crate::{Model, ngrams::NGramTable, weights::OUTPUT};
use std::{collections::HashMap, sync::Arc};
use tensorite::{DType, Device, Graph, Result, Tensor, TensorType, Value, ensure, gguf::Gguf};

/// `i32 [count · length]`, with any token as padding.
pub(super) const TOKENS: &str = "tokens";
/// `i32 [count · length]`: each token's type. Only a reranker reads it.
pub(super) const TYPES: &str = "types";
/// `i32 [count, length]`: the position of each sequence's last token, repeated for all its tokens.
pub(super) const LAST: &str = "last";
/// `f32 [count, length, 1]`: each token's share of the mean, which is 0 for padding.
pub(super) const SHARES: &str = "shares";
/// `f32 [count, width]`, or `[count, 1]` for scores.
pub(super) const VECTORS: &str = "vectors";

/// Keeps a vector of zeros from becoming NaN.
const LEAST_NORM: f32 = 1e-12;

/// By their names in a graph.
pub(super) type Weights = Arc<HashMap<String, Tensor>>;

/// All that building a model's graphs takes.
pub(super) struct Recipe {
    pub(super) config: EncoderConfig,
    pooling: Pooling,
    layers: Layers,
}

enum Layers {
    Bert(Vec<(String, TensorType)>),
    Decoder(Box<Layout>),
}

/// The inputs that are no weights.
pub(super) struct Batch<'g> {
    pub(super) shape: Shape,
    pub(super) tokens: Value<'g>,
    pub(super) types: Value<'g>,
    pub(super) last: Value<'g>,
    pub(super) shares: Value<'g>,
}

/// Moves a file's weights to their device.
type Load<'a> = Box<dyn FnOnce() -> Result<Weights> + 'a>;

impl Recipe {
    /// Checks the file's metadata against its tensors, and allocates nothing.
    pub(super) fn read<'a>(gguf: &'a Gguf, device: &Device, pooling: Option<Pooling>) -> Result<(Self, Load<'a>)> {
        let config = EncoderConfig::from_gguf(gguf)?;
        let pooling = pooling.unwrap_or(config.pooling);
        if let Some(decoder) = &config.decoder {
            ensure!(pooling != Pooling::Cls, "a decoder's first token sees no other: pool by the mean or the last");
            let header = Header::new(gguf, decoder.clone())?.with_draft(false);
            let mut layout = Layout::new(&header, &[(device.clone(), config.layers)], &HashMap::new(), false)?;
            layout.weights.retain(|name, _| name.split('.').next() != Some(OUTPUT));
            let recipe = Self { config, pooling, layers: Layers::Decoder(Box::new(layout.clone())) };
            return Ok((recipe, Box::new(move || Ok(Model::new(&header, layout)?.weights))));
        }
        let inventory = config.inventory(gguf)?;
        let types = Vec::from_iter(inventory.tensors().iter().map(|tensor| (tensor.name.clone(), tensor.ty)));
        let place = |(index, (name, ty))| (name, Weight::whole(ty, device, Some(index)));
        let places = types.iter().cloned().enumerate().map(place).collect();
        let recipe = Self { config, pooling, layers: Layers::Bert(types) };
        Ok((recipe, Box::new(move || inventory.load(&places).map(Arc::new))))
    }

    pub(super) fn ngrams(&self) -> Option<&NGramTable> {
        match &self.layers {
            Layers::Bert(_) => None,
            Layers::Decoder(layout) => layout.ngrams.as_deref(),
        }
    }

    pub(super) fn build(&self, shape: Shape) -> Result<Graph> {
        let (graph, Shape { count, length }) = (Graph::new(), shape);
        let batch = Batch {
            shape,
            tokens: graph.input(TOKENS, DType::I32, &[shape.tokens()])?,
            types: graph.input(TYPES, DType::I32, &[shape.tokens()])?,
            last: graph.input(LAST, DType::I32, &[count, length])?,
            shares: graph.input(SHARES, DType::F32, &[count, length, 1])?,
        };
        let mut results = match &self.layers {
            Layers::Bert(weights) => bert::results(&self.config, weights, self.pooling, &batch)?,
            Layers::Decoder(layout) => batch.pool(batch.decode(layout)?, self.pooling)?,
        };
        if !self.config.is_reranker {
            results = results.slice(1, 0..self.config.width)?.l2_norm(LEAST_NORM)?;
        }
        graph.output(VECTORS, results)?;
        Ok(graph)
    }
}

impl<'g> Batch<'g> {
    /// A decoder's last hidden states. It keeps no cache, and padding comes last, so no token sees any.
    fn decode(&self, layout: &'g Layout) -> Result<Value<'g>> {
        let Shape { count, length } = self.shape;
        let positions = Vec::from_iter(0..length as i32).repeat(count);
        let positions = self.tokens.graph().indices(&[positions.len()], &positions)?;
        let mut decoder = Decoder::new(layout, positions, Past::Batch { is_packed: count > 1, is_long: false })?;
        let x = decoder.embed(self.tokens)?;
        decoder.output_norm((0..layout.config.layers).try_fold(x, |x, layer| decoder.layer(x, layer, false))?)
    }

    /// From `[count · length, width]` to each sequence's mean, or to its last row.
    pub(super) fn pool(&self, x: Value<'g>, pooling: Pooling) -> Result<Value<'g>> {
        let (Shape { count, length }, width) = (self.shape, x.shape().row_len());
        let x = x.reshape(&[count, length, width])?;
        let pooled =
            if pooling == Pooling::Last { x.get_rows(self.last.slice(1, ..1)?) } else { x.mul(self.shares)?.sum(1) };
        pooled?.reshape(&[count, width])
    }
}
