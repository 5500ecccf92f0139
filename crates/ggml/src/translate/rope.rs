//! ROPE and ROPE_BACK. YaRN changes only each pair's frequency and the magnitude, so it is data.

use super::builder::{Builder, innermost, slice};
use super::composed::Sources;
use super::node::Node;
use crate::codes::op;
use std::f32::consts::TAU;
use tensorite_base::{BinaryOp, DType, Error, Op, Result, Rope, RopeLayout, View, ensure};
use tensorite_graph::Value;

// Which parameter is which.
const DIMS: usize = 1;
pub(super) const MODE: usize = 2;
const EXACT_RAMP: usize = 3;
const TRAINED_LENGTH: usize = 4;
const BASE: usize = 5;
const SCALE: usize = 6;
const YARN: usize = 7;
const MAGNITUDE: usize = 8;
const FAST_TURNS: usize = 9;
const SLOW_TURNS: usize = 10;
const SECTIONS: usize = 11;
const FIRST: usize = 15;

// The modes in which a token has a position on each of four axes.
pub(super) const MULTI: i32 = 8;
const VISION: i32 = 24;
const ALTERNATING: i32 = 40;

pub(super) fn translate(b: &mut Builder, node: &Node, x: View) -> Result<()> {
    let layout = match node.integer(MODE) {
        0 => RopeLayout::Interleaved,
        2 => RopeLayout::Halves,
        mode => return Err(Error::unsupported(format!("ggml's rope mode {mode} is not supported"))),
    };
    let mut rope = rotation(node, layout)?;
    let (first, width, output) = (node.size(FIRST)?, x.shape.row_len(), node.output);
    ensure!(rope.dims <= width, "cannot rotate {} values of a head of {width}", rope.dims);
    let positions = innermost(node.source(1)?, 1)?;
    let factors = node.optional_source(2)?.map(|factors| slice(innermost(factors, 1)?, 0, 0..rope.dims / 2));
    let mut factors = factors.transpose()?;

    let yarn = Yarn::of(node);
    if rope.dims == 0 {
        // This is how llama.cpp asks whether the factors may lie on a device.
        return b.copy(x, output);
    }
    if yarn.strength != 0.0 {
        let divisors = b.constant(&yarn.divisors(&rope, rope.dims / 2))?;
        factors = Some(factors.map_or(Ok(divisors), |own| b.value(Op::Binary(BinaryOp::Mul), &[own, divisors]))?);
        (rope.scale, rope.magnitude) = (1.0, yarn.magnitude(&rope));
    }
    rope.scale *= direction(node);
    if first > 0 {
        b.copy(slice(x, 3, 0..first)?, slice(output, 3, 0..first)?)?;
    }
    let inputs: Vec<_> = [slice(x, 3, first..width)?, positions].into_iter().chain(factors).collect();
    b.emit(Op::Rope(rope), &inputs, slice(output, 3, first..width)?)
}

fn rotation(node: &Node, layout: RopeLayout) -> Result<Rope> {
    let mut rope = Rope::new(layout, node.size(DIMS)?, node.float(BASE));
    (rope.scale, rope.magnitude) = (node.float(SCALE), node.float(MAGNITUDE));
    Ok(rope)
}

fn direction(node: &Node) -> f32 {
    if node.tensor.op == op::ROPE_BACK { -1.0 } else { 1.0 }
}

/// The modes with several axes: sections of the pairs each follow one.
pub(super) fn multi<'g>(sources: &Sources<'g>) -> Result<Value<'g>> {
    let (node, graph, x) = (sources.node, sources.graph, sources.get(0)?);
    let (mode, first, yarn) = (node.integer(MODE), node.size(FIRST)?, Yarn::of(node));
    ensure!(matches!(mode, MULTI | VISION | ALTERNATING), "ggml's rope mode {mode} is not supported");
    let rope = rotation(node, RopeLayout::Halves)?;
    let pairs = if mode == VISION { rope.dims } else { rope.dims / 2 };
    let turned = x.slice(3, first..first + 2 * pairs)?;

    let sections: [usize; 4] = sources.sizes(SECTIONS)?;
    let starts = [0, 1, 2, 3, 4].map(|count| sections[..count].iter().sum::<usize>());
    ensure!(starts[4] > 0, "the sections are empty");
    let (mut axes, mut frequencies) = (Vec::new(), Vec::new());
    for (pair, divisor) in yarn.divisors(&rope, pairs).into_iter().enumerate() {
        let place = pair % starts[4];
        let axis = match mode {
            ALTERNATING if place < 3 * sections[place % 3] => place % 3,
            ALTERNATING => 3,
            _ => starts.partition_point(|&start| start <= place) - 1,
        };
        // For pictures, each section starts again at the highest frequency.
        let rank = if mode == VISION { place - starts[axis] } else { pair };
        axes.push(axis as i32);
        frequencies.push(direction(node) * rope.base.powf(-2.0 * rank as f32 / rope.dims as f32) / divisor);
    }
    let mut frequencies = graph.constant(&[pairs], &frequencies)?;
    if let Some(factors) = sources.optional(2)? {
        frequencies = (frequencies / factors.slice(3, ..pairs))?;
    }
    let positions = sources.get(1)?.cast(DType::F32)?.reshape(&[4, x.shape()[1]])?;
    let positions = positions.take(0, graph.indices(&[pairs], &axes)?)?.transpose(0, 1)?.unsqueeze(1)?;
    let turned = (turned.rotate(rope.layout, (positions * frequencies)?)? * yarn.magnitude(&rope))?;
    x.slice(3, ..first)?.concat(3, &[turned, x.slice(3, first + 2 * pairs..)?])
}

/// Pairs that turned often within the trained length keep their frequency, those that seldom did are scaled, and
/// between them runs a ramp (Peng et al., "YaRN", 2023).
struct Yarn {
    strength: f32,
    trained_length: f32,
    /// The turns at the ramp's two ends.
    turns: [f32; 2],
    /// Otherwise the ramp widens to whole pairs.
    is_exact: bool,
}

impl Yarn {
    fn of(node: &Node) -> Self {
        Self {
            strength: node.float(YARN),
            trained_length: node.integer(TRAINED_LENGTH) as f32,
            turns: [node.float(FAST_TURNS), node.float(SLOW_TURNS)],
            is_exact: node.integer(EXACT_RAMP) != 0,
        }
    }

    fn magnitude(&self, rope: &Rope) -> f32 {
        if self.strength == 0.0 { rope.magnitude } else { rope.magnitude * (1.0 - 0.1 * rope.scale.ln()) }
    }

    /// What the unscaled frequency of each of so many pairs is divided by.
    fn divisors(&self, rope: &Rope, pairs: usize) -> Vec<f32> {
        if self.strength == 0.0 {
            return vec![rope.scale.recip(); pairs];
        }
        let [start, end] =
            self.turns.map(|turns| (rope.dims / 2) as f32 * (self.trained_length / (turns * TAU)).log(rope.base));
        let (start, end) = if self.is_exact { (start, end) } else { (start.floor(), end.ceil()) };
        let (start, end) = (start.max(0.0), end.min(rope.dims as f32 - 1.0));
        let divisor = |pair: usize| {
            let kept = self.strength * (1.0 - ((pair as f32 - start) / (end - start).max(0.001)).clamp(0.0, 1.0));
            (kept + (1.0 - kept) * rope.scale).recip()
        };
        (0..pairs).map(divisor).collect()
    }
}
