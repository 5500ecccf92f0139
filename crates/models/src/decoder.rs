//! The transformer that every family shares, as a graph for one batch of tokens.
//!
//! Positions are an input and attention sees the whole cache, so a graph serves any point in a sequence.

use crate::adapter::{DOWN, REPLACEMENT, UP};
use crate::layout::{Layout, factors_on};
use crate::masks::Masks;
use crate::modules::Modules;
use crate::weights::{EMBEDDING, JOINED, OUTPUT};
use crate::{Config, ContextOptions, Experts, Logits, mixing};
use std::ops::Range;
use tensorite::{Attention, DType, Graph, Result, State, TensorType, Value, ensure};

pub(crate) const TOKENS: &str = "tokens";
/// What a rank without the first layer is given in place of the tokens.
pub(crate) const HIDDEN: &str = "hidden";
pub(crate) const POSITIONS: &str = "positions";
pub(crate) const LOGITS: &str = "logits";

/// The names and types of a layer's cached keys and values. Heads are outermost, so attention streams each one.
pub(crate) fn cache(config: &Config, layer: usize, options: &ContextOptions) -> Result<[(String, TensorType); 2]> {
    let (dtype, block) = (options.cache, options.cache.block_len());
    let part = |name, size: usize| -> Result<_> {
        ensure!(size.is_multiple_of(block), "a {dtype} cache needs heads of a multiple of {block} values, not {size}");
        Ok((format!("blk.{layer}.cache_{name}"), TensorType::new(dtype, &[config.kv_heads, options.length, size])?))
    };
    Ok([part("k", config.key_size)?, part("v", config.value_size)?])
}

/// The graph that puts `tokens` tokens into a context's cache. Weights are inputs, named as in the layout.
pub(crate) fn build(layout: &Layout, options: &ContextOptions, tokens: usize, logits: Logits) -> Result<Graph> {
    let graph = Graph::new();
    let positions = graph.input(POSITIONS, DType::I32, &[tokens])?;
    let decoder = Decoder::new(layout, positions, Sight::Cache(options))?;
    let mut x = match layout.own.start {
        0 => decoder.embed(graph.input(TOKENS, DType::I32, &[tokens])?)?,
        _ => graph.input(HIDDEN, DType::F32, &[tokens, layout.config.width])?,
    };
    for layer in layout.own.clone() {
        x = decoder.layer(x, layer, layer + 1 == layout.config.layers && logits == Logits::Last)?;
    }
    let result = if layout.has_head() { decoder.logits(x)? } else { x };
    // With no output, all that follows the last write to the cache is dead, and lowering drops it.
    if logits != Logits::None {
        graph.output(LOGITS, result)?;
    }
    Ok(graph)
}

/// Where attention finds its keys and values.
#[derive(Clone, Copy)]
pub(crate) enum Sight<'g> {
    /// In a context's cache, which the batch's own join first.
    Cache(&'g ContextOptions),
    /// In the batch alone. If it is packed, it has several examples, which do not see each other.
    Batch { is_packed: bool },
}

pub(crate) struct Decoder<'g> {
    graph: &'g Graph,
    layout: &'g Layout,
    config: &'g Config,
    pub(crate) modules: Modules<'g>,
    positions: Value<'g>,
    sight: Sight<'g>,
    masks: Masks<'g>,
}

impl<'g> Decoder<'g> {
    /// Declares the weights in the graph of `positions`.
    pub(crate) fn new(layout: &'g Layout, positions: Value<'g>, sight: Sight<'g>) -> Result<Self> {
        let graph = positions.graph();
        let pieces = layout.weights.iter().map(|(name, weight)| weight.pieces(name)).collect::<Result<Vec<_>>>()?;
        let modules = Modules::declare(graph, pieces.into_iter().flatten().map(|piece| (piece.name, piece.ty)))?;
        let masks = match sight {
            Sight::Cache(options) => Masks::over_cache(&layout.config, positions, options.length)?,
            Sight::Batch { is_packed } => Masks::over_batch(&layout.config, positions, is_packed)?,
        };
        Ok(Self { graph, layout, config: &layout.config, modules, positions, sight, masks })
    }

    pub(crate) fn embed(&self, tokens: Value<'g>) -> Result<Value<'g>> {
        let rows = self.modules.weight(EMBEDDING)?.get_rows(tokens)?;
        self.adapted(rows, EMBEDDING, |down| down.get_rows(tokens), Value::linear)
    }

    /// With `only_last`, the result has just the last token.
    pub(crate) fn layer(&self, mut x: Value<'g>, layer: usize, only_last: bool) -> Result<Value<'g>> {
        let name = |part| format!("blk.{layer}.{part}");
        let mut attended = self.attention(self.norm(x, &name("attn_norm"))?, layer)?;
        if only_last {
            // Tokens do not meet again, so only the last need go on.
            let count = x.shape()[0];
            (x, attended) = (x.slice(0, count - 1..count)?, attended.slice(0, count - 1..count)?);
        }
        x = self.linear(attended, &name("attn_output"))?.add(x)?;
        let update = match self.config.experts {
            Some(experts) => self.mixture(x, layer, experts)?,
            None => self.feed_forward(self.norm(x, &name("ffn_norm"))?, layer)?,
        };
        update.add(x)
    }

    /// The last layer's result, as the output matrix takes it.
    pub(crate) fn output_norm(&self, x: Value<'g>) -> Result<Value<'g>> {
        self.norm(x, "output_norm")
    }

    fn logits(&self, x: Value<'g>) -> Result<Value<'g>> {
        let product = self.product(self.output_norm(x)?, self.layout.head_module(), OUTPUT, None)?;
        self.modules.biased(product, OUTPUT)
    }

    /// `[t, width]` to `[t, heads · value_size]`, adding the tokens to the layer's cache, if any, on the way.
    fn attention(&self, x: Value<'g>, layer: usize) -> Result<Value<'g>> {
        let &Config { heads, kv_heads, key_size, value_size, .. } = self.config;
        let tokens = x.shape()[0];
        let [q, k, v] = self.config.projections();
        let project = |(part, rows): &(&str, Range<usize>), heads, size| {
            let y = self.linear(x, &format!("blk.{layer}.attn_{part}"))?;
            let own_rows = |y: Value<'g>, up: Value<'g>| y.linear(up.slice(0, rows.clone())?);
            self.adapted(y, &format!("blk.{layer}.{JOINED}"), |down| x.linear(down), own_rows)?
                .reshape(&[tokens, heads, size])
        };
        let factors = self.modules.named(&factors_on(&self.layout.layers[layer]));
        let rotated = |projection @ (part, _): &(&str, Range<usize>), heads| {
            let mut y = project(projection, heads, key_size)?;
            if self.layout.family.head_norm {
                y = self.norm(y, &format!("blk.{layer}.attn_{part}_norm"))?;
            }
            y.rope(self.layout.rope, self.positions, factors)
        };
        let (queries, keys, values) =
            (|| rotated(&q, heads), || rotated(&k, kv_heads), || project(&v, kv_heads, value_size));
        let (mask, operand) = self.masks.of(layer);
        let attention = Attention::new((key_size as f32).sqrt().recip(), mask);

        let attended = match self.sight {
            // Rounded as a cache rounds them, which is also what the GPUs' fast kernels take.
            Sight::Batch { .. } => queries()?.attention(
                attention,
                keys()?.cast(DType::F16)?,
                values()?.cast(DType::F16)?,
                Some(operand),
            )?,
            Sight::Cache(options) => {
                let [all_keys, all_values] = cache(self.config, layer, options)?;
                let (all_keys, all_values) = (self.by_position(all_keys)?, self.by_position(all_values)?);
                let matrix = mixing::matrix(self.config, layer, options);
                let matrix =
                    matrix.map(|(name, size)| self.graph.input(&name, DType::F16, &[size, size])).transpose()?;
                let mixed = |y: Value<'g>| {
                    let Some(matrix) = matrix else { return Ok(y) };
                    let (shape, size) = (y.shape(), matrix.shape()[0]);
                    y.reshape(&[shape.elements() / size, size])?.linear(matrix)?.reshape(&shape)
                };
                let queries = mixed(queries()?)?;
                all_keys.set_rows(mixed(keys()?)?, self.positions)?;
                all_values.set_rows(mixed(values()?)?, self.positions)?;
                let (keys, values) = (all_keys.read()?, all_values.read()?);
                mixed(queries.attention(attention, keys, values, Some(operand))?)?
            }
        };
        attended.reshape(&[tokens, heads * value_size])
    }

    /// Half of a layer's cache, seen as `[position, head, value]`.
    fn by_position(&self, (name, ty): (String, TensorType)) -> Result<State<'g>> {
        self.graph.state(&name, ty.dtype, &ty.shape)?.permute(&[1, 0, 2])
    }

    fn feed_forward(&self, x: Value<'g>, layer: usize) -> Result<Value<'g>> {
        gated(x, |x, part| self.linear(x, &format!("blk.{layer}.ffn_{part}")))
    }

    /// Each token's likeliest experts, summed by their probabilities.
    fn mixture(&self, x: Value<'g>, layer: usize, experts: Experts) -> Result<Value<'g>> {
        let (tokens, width) = (x.shape()[0], self.config.width);
        // A norm of its own can fuse with the router, and a GPU computes the experts' at the same time.
        let normed = || self.norm(x, &format!("blk.{layer}.ffn_norm"));
        let for_experts = normed()?;
        let scores = self.linear(normed()?, &format!("blk.{layer}.ffn_gate_inp"))?;
        let chosen = scores.top_k(experts.used)?;
        let of_chosen = |all: Value<'g>| all.reshape(&[tokens, experts.count, 1])?.get_rows(chosen);
        // The chosen probabilities over their sum are the softmax of the chosen scores.
        let shares = match experts.normalize {
            true => {
                of_chosen(scores)?.reshape(&[tokens, experts.used])?.softmax()?.reshape(&[tokens, experts.used, 1])?
            }
            false => of_chosen(scores.softmax()?)?,
        };
        let x = for_experts.reshape(&[tokens, 1, width])?.broadcast(&[tokens, experts.used, width])?;
        let answers = gated(x, |x, part| {
            let module = format!("blk.{layer}.ffn_{part}_exps");
            self.product(x, &module, &module, Some(chosen))
        })?;
        answers.mul(shares)?.sum(1)?.reshape(&[tokens, width])
    }

    fn norm(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        let replacement = self.modules.find(module, &format!("weight.{REPLACEMENT}"));
        x.rms_norm(self.config.norm_eps)?.mul(replacement.map_or_else(|| self.modules.weight(module), Ok)?)
    }

    fn linear(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.modules.biased(self.product(x, module, module, None)?, module)
    }

    /// `x` times the matrix of `owner`, or its `chosen` experts, as the adapter changes it for `module`.
    fn product(&self, x: Value<'g>, owner: &str, module: &str, chosen: Option<Value<'g>>) -> Result<Value<'g>> {
        let times = |x: Value<'g>, weight| chosen.map_or_else(|| x.linear(weight), |ids| x.expert_matmul(weight, ids));
        let name = format!("{owner}.weight");
        let pieces = self.layout.weights[&name].pieces(&name)?;
        let results = pieces.iter().map(|piece| times(x, self.modules.named(&piece.name).expect("it was declared")));
        let results = results.collect::<Result<Vec<_>>>()?;
        let mut result = results[0].concat(x.shape().len() - 1, &results[1..])?;
        if let Some(mut scale) = self.modules.find(owner, "scale") {
            if let Some(ids) = chosen {
                let of_each =
                    scale.reshape(&[scale.shape()[0], 1])?.get_rows(ids.reshape(&[ids.shape().elements()])?)?;
                scale = of_each.reshape(&[ids.shape()[0], ids.shape()[1], 1])?;
            }
            result = result.mul(scale)?;
        }
        self.adapted(result, module, |down| times(x, down), times)
    }

    /// A module's result plus the adapter's change to it, if it has one. `narrow` applies the first half of the pair.
    fn adapted(
        &self,
        result: Value<'g>,
        module: &str,
        narrow: impl Fn(Value<'g>) -> Result<Value<'g>>,
        times: impl Fn(Value<'g>, Value<'g>) -> Result<Value<'g>>,
    ) -> Result<Value<'g>> {
        let [Some(down), Some(up)] = [DOWN, UP].map(|half| self.modules.find(module, &format!("weight.{half}"))) else {
            return Ok(result);
        };
        let scale = if self.layout.alpha == 0.0 { 1.0 } else { self.layout.alpha / up.shape().row_len() as f32 };
        times(narrow(down)?.affine(scale, 0.0)?, up)?.add(result)
    }
}

/// SwiGLU, given a way to multiply by the matrices `gate`, `up` and `down`.
fn gated<'g>(x: Value<'g>, product: impl Fn(Value<'g>, &str) -> Result<Value<'g>>) -> Result<Value<'g>> {
    product(product(x, "gate")?.silu()?.mul(product(x, "up")?)?, "down")
}
