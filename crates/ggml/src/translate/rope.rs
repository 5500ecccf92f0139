//! ROPE and ROPE_BACK. YaRN changes only each pair's frequency and the magnitude, so it is data.

use super::builder::{Builder, innermost, reshape, slice, swap_axes};
use super::node::Node;
use crate::codes::op;
use std::f32::consts::TAU;
use tensorite_base::{BinaryOp, DType, Error, Op, Result, Rope, RopeLayout, View, ensure};

// Which parameter is which.
const DIMS: usize = 1;
const MODE: usize = 2;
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
const MULTI: i32 = 8;
const VISION: i32 = 24;
const ALTERNATING: i32 = 40;

pub(super) fn translate(b: &mut Builder, node: &Node, x: View) -> Result<()> {
    let mode = node.integer(MODE);
    let layout = match mode {
        0 => RopeLayout::Interleaved,
        2 => RopeLayout::Halves,
        MULTI | VISION | ALTERNATING => RopeLayout::Sectioned,
        mode => return Err(Error::unsupported(format!("ggml's rope mode {mode} is not supported"))),
    };
    let mut rope = Rope::new(layout, node.size(DIMS)?, node.float(BASE));
    (rope.scale, rope.magnitude) = (node.float(SCALE), node.float(MAGNITUDE));
    let (first, width, output, yarn) = (node.size(FIRST)?, x.shape.row_len(), node.output, Yarn::of(node));
    let pairs = if mode == VISION { rope.dims } else { rope.dims / 2 };
    ensure!(2 * pairs <= width, "cannot rotate {pairs} pairs of a head of {width}");
    let mut positions = innermost(node.source(1)?, 1)?;
    let factors = node.optional_source(2)?.map(|factors| slice(innermost(factors, 1)?, 0, 0..pairs));
    let mut factors = factors.transpose()?;
    let places = if layout == RopeLayout::Sectioned { places(node, pairs)? } else { Vec::new() };
    if rope.dims == 0 {
        // This is how llama.cpp asks whether the factors may lie on a device.
        return b.copy(x, output);
    }

    if layout == RopeLayout::Sectioned {
        let axes = b.indices(places.iter().map(|place| place.0))?;
        let by_axis = b.shared(Op::Copy, &[reshape(positions, &[4, x.shape[1]])?], DType::F32)?;
        let by_pair = b.shared(Op::GetRows, &[by_axis, axes], DType::F32)?;
        positions = b.shared(Op::Copy, &[swap_axes(by_pair, 0, 1)], DType::I32)?;
    }
    if yarn.strength != 0.0 || mode == VISION {
        let mut divisors = yarn.divisors(&rope, pairs);
        if mode == VISION {
            // Each section starts again at the highest frequency, and they fall twice as fast as ours.
            for (pair, (divisor, (_, rank))) in divisors.iter_mut().zip(places).enumerate() {
                *divisor *= rope.base.powf((2.0 * rank as f32 - pair as f32) / pairs as f32);
            }
            rope.dims = 2 * pairs;
        }
        let divisors = b.constant(&divisors)?;
        let both = |own| b.shared(Op::Binary(BinaryOp::Mul), &[own, divisors], DType::F32);
        factors = Some(factors.map_or(Ok(divisors), both)?);
        (rope.scale, rope.magnitude) = (1.0, yarn.magnitude(&rope));
    }
    if node.tensor.op == op::ROPE_BACK {
        rope.scale = -rope.scale;
    }
    if first > 0 {
        b.copy(slice(x, 3, 0..first)?, slice(output, 3, 0..first)?)?;
    }
    let inputs: Vec<_> = [slice(x, 3, first..width)?, positions].into_iter().chain(factors).collect();
    b.emit(Op::Rope(rope), &inputs, slice(output, 3, first..width)?)
}

/// For each pair, the axis whose position it follows, and how far into that axis's section it is.
fn places(node: &Node, pairs: usize) -> Result<Vec<(usize, usize)>> {
    let sections = (SECTIONS..SECTIONS + 4).map(|index| node.size(index)).collect::<Result<Vec<_>>>()?;
    let starts = [0, 1, 2, 3, 4].map(|count| sections[..count].iter().sum::<usize>());
    ensure!(starts[4] > 0, "the sections are empty");
    let place_of = |pair: usize| match (node.integer(MODE), pair % starts[4]) {
        (ALTERNATING, place) => (if place < 3 * sections[place % 3] { place % 3 } else { 3 }, place / 3),
        (_, place) => {
            let axis = starts.partition_point(|&start| start <= place) - 1;
            (axis, place - starts[axis])
        }
    };
    Ok((0..pairs).map(place_of).collect())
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
