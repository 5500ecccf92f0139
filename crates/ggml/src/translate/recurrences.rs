//! SSM_CONV, GATED_DELTA_NET and SSM_SCAN are our recurrences. Their sources have sequences outside tokens.

use super::ROW;
use super::builder::{Builder, innermost, reshape, slice, swap_axes};
use super::in_cache::InCache;
use super::node::Node;
use crate::codes::op;
use tensorite_base::{BinaryOp, DType, Dims, Gives, Op, Recurrence, Result, UnaryOp, View, ensure};

/// A recurrence over sequences of one length.
struct Layer {
    recurrence: Recurrence,
    /// The inputs that have an item for each token, as `[sequences, tokens, ..]`.
    inputs: Vec<View>,
    /// The input that has none.
    weights: Option<View>,
    /// The shape of one state.
    state: Dims,
}

pub(super) fn translate(b: &mut Builder, node: &Node, in_cache: Option<&InCache>) -> Result<()> {
    let layer = match node.tensor.op {
        op::SSM_CONV => return convolution(b, node, in_cache),
        op::GATED_DELTA_NET => delta_net(b, node)?,
        _ => selective_scan(b, node)?,
    };
    let [sequences, tokens] = layer.lengths();
    let (results, snapshots) = results_and_states(node)?;
    let results = reshape(results, &layer.inputs[3].shape)?;
    if let Some(cache) = in_cache {
        let to = slots(b, cache.first_slot, sequences)?;
        return layer.run(b, 0..tokens, [cache.table, cache.from, to], results);
    }

    // The node keeps the states after each of its last few tokens, the latest first. The rest are zeros.
    let count = node.size(0)?;
    ensure!(tokens > 0 && count > 0, "there are {tokens} tokens and {count} states");
    let table = reshape(snapshots, &[count * sequences, layer.state.elements()])?;
    let oldest = count.min(tokens) - 1;
    let first = slice(table, 0, oldest * sequences..(oldest + 1) * sequences)?;
    if node.tensor.op == op::SSM_SCAN {
        let states = node.source(0)?;
        let states = reshape(states, &[states.shape[0], table.shape[1]])?;
        b.emit(Op::GetRows, &[states, innermost(node.source(6)?, 1)?], first)?;
    } else {
        b.copy(node.source(5)?, first)?;
    }
    let unused = slice(table, 0, (oldest + 1) * sequences..count * sequences)?;
    if !unused.is_empty() {
        let zeros = b.constant(&[0.0])?.broadcast(unused.shape)?;
        b.copy(zeros, unused)?;
    }
    let (mut from, mut start) = (slots(b, oldest * sequences, sequences)?, 0);
    for snapshot in (0..=oldest).rev() {
        let (to, end) = (slots(b, snapshot * sequences, sequences)?, tokens - snapshot);
        layer.run(b, start..end, [table, from, to], slice(results, 1, start..end)?)?;
        (from, start) = (to, end);
    }
    Ok(())
}

/// The two parts of the output of GATED_DELTA_NET or SSM_SCAN, as vectors.
pub(super) fn results_and_states(node: &Node) -> Result<(View, View)> {
    let values = node.source(if node.tensor.op == op::SSM_SCAN { 1 } else { 2 })?;
    let (middle, end) = (values.shape.elements(), node.output.shape.elements());
    let all = reshape(node.output, &[end])?;
    Ok((slice(all, 0, 0..middle)?, slice(all, 0, middle..end)?))
}

fn slots(b: &mut Builder, first: usize, count: usize) -> Result<View> {
    b.indices(first..first + count)
}

/// The source `[1, sequences, channels, time]` starts with each channel's state.
fn convolution(b: &mut Builder, node: &Node, in_cache: Option<&InCache>) -> Result<()> {
    let (joint, weights) = (innermost(node.source(0)?, 3)?, innermost(node.source(1)?, 2)?);
    let (sequences, time, kept) = (joint.shape[0], joint.shape[2], weights.shape[1].saturating_sub(1));
    let (x, states) = match in_cache {
        Some(&InCache { table, from, first_slot, new_values: Some(x) }) => {
            (swap_axes(innermost(x, 3)?, 1, 2), [table, from, slots(b, first_slot, sequences)?])
        }
        _ => {
            let (table, own) = (b.convert(slice(joint, 2, 0..kept)?, DType::F32)?, slots(b, 0, sequences)?);
            (b.convert(swap_axes(slice(joint, 2, kept..time)?, 1, 2), DType::F32)?, [table, own, own])
        }
    };
    let state = [weights.shape[0], kept].into();
    let layer = Layer { recurrence: Recurrence::Convolution, inputs: vec![x], weights: Some(weights), state };
    layer.run(b, 0..x.shape[1], states, innermost(node.output, 3)?)
}

/// Head `h` has key head `h % key_heads`, so the key heads are the inner of two axes.
fn delta_net(b: &mut Builder, node: &Node) -> Result<Layer> {
    let [queries, keys, values, log_decays, rates] = [0, 1, 2, 3, 4].map(|index| node.source(index));
    let (keys, values) = (keys?, values?);
    let [sequences, tokens, heads, width] = lengths(values);
    let shape = [sequences, tokens, ratio(heads, keys.shape[2])?, keys.shape[2], width];
    let mut shared = |x: View| {
        let [own_sequences, _, own_heads, _] = lengths(x);
        let all = [own_sequences, ratio(sequences, own_sequences)?, tokens, ratio(heads, own_heads)?, own_heads, width];
        b.reshaped(reshape(x, &[own_sequences, 1, tokens, 1, own_heads, width])?.broadcast(all.into())?, &shape)
    };
    let inputs = vec![
        shared(queries?)?,
        shared(keys)?,
        reshape(log_decays?.broadcast(values.shape)?, &shape)?,
        reshape(values, &shape)?,
        reshape(rates?, &shape[..4])?,
    ];
    // Whoever works in the cache has checked these.
    node.source(5)?;
    node.ignore(0);
    let recurrence = Recurrence::Delta { scale: (width as f32).sqrt().recip() };
    Ok(Layer { recurrence, inputs, weights: None, state: [shape[2], shape[3], width, width].into() })
}

/// Mamba's step size is the rate, and scales the decay. Neighbouring heads share their keys, so the groups are the
/// outer of two axes.
fn selective_scan(b: &mut Builder, node: &Node) -> Result<Layer> {
    let [values, steps, decays, keys, queries] = [1, 2, 3, 4, 5].map(|index| node.source(index));
    let (values, decays, keys) = (values?, decays?, keys?);
    let ([sequences, tokens, heads, width], [_, _, groups, depth]) = (lengths(values), lengths(keys));
    let in_groups = ratio(heads, groups)?;
    let shape = |last: usize| Dims::from([sequences, tokens, groups, in_groups, last]);

    let rates = b.value(Op::Unary(UnaryOp::Softplus), &[steps?])?;
    let each_decay = [sequences, tokens, heads, decays.shape[ROW]].into();
    let factors =
        [reshape(rates, &[sequences, tokens, heads, 1])?.broadcast(each_decay)?, decays.broadcast(each_decay)?];
    let log_decays = b.value(Op::Binary(BinaryOp::Mul), &factors)?;
    let shared = |x: View| reshape(x, &[sequences, tokens, groups, 1, depth])?.broadcast(shape(depth));
    let inputs = vec![
        shared(queries?)?,
        shared(keys)?,
        reshape(log_decays, &shape(decays.shape[ROW]))?.broadcast(shape(depth))?,
        reshape(values, &shape(width))?,
        reshape(rates, &shape(1)[..4])?,
    ];
    // Whoever works in the cache has checked these.
    node.source(0)?;
    node.source(6)?;
    node.ignore(0);
    let state = [groups, in_groups, width, depth].into();
    Ok(Layer { recurrence: Recurrence::Linear { scale: 1.0 }, inputs, weights: None, state })
}

fn lengths(x: View) -> [usize; 4] {
    std::array::from_fn(|axis| x.shape[axis])
}

fn ratio(all: usize, own: usize) -> Result<usize> {
    ensure!(own > 0 && all.is_multiple_of(own), "{all} heads or sequences cannot share {own}");
    Ok(all / own)
}

impl Layer {
    /// The sequences, and the tokens of each.
    fn lengths(&self) -> [usize; 2] {
        [self.inputs[0].shape[0], self.inputs[0].shape[1]]
    }

    /// Runs some `tokens` of each sequence on a table of states, from the slots of one vector to those of another.
    fn run(&self, b: &mut Builder, tokens: std::ops::Range<usize>, states: [View; 3], results: View) -> Result<()> {
        let ([sequences, _], [table, from, to]) = (self.lengths(), states);
        let end_to_end = |x: View| [&[sequences * tokens.len()], &x.shape[2..]].concat();
        let piece = |&x: &View| b.reshaped(slice(x, 1, tokens.clone())?, &end_to_end(x));
        let mut inputs = self.inputs.iter().map(piece).collect::<Result<Vec<_>>>()?;
        let table = reshape(table, &[&table.shape[..1], &self.state[..]].concat())?;
        inputs.extend(self.weights);
        inputs.extend([table, b.indices((0..sequences).map(|sequence| sequence * tokens.len()))?, from, to]);

        // The planner pairs the two, so nothing may come between them or change their inputs.
        let direct = reshape(results, &end_to_end(results)).ok();
        let direct = direct.filter(|own| own.is_contiguous() && !inputs.iter().any(|input| input.overlaps(own)));
        let op = |gives| Op::Recurrence(self.recurrence, gives);
        let made = match direct {
            Some(output) => b.emit(op(Gives::Results), &inputs, output).map(|()| output),
            None => b.value(op(Gives::Results), &inputs),
        }?;
        b.emit(op(Gives::States), &inputs, table)?;
        b.copy(made, direct.unwrap_or(results))
    }
}
