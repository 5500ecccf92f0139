//! ROPE in its plain and NeoX modes. YaRN changes only each pair's frequency and the magnitude, so it is data.

use super::builder::{Builder, innermost, slice};
use super::node::Node;
use std::f32::consts::TAU;
use tensorite_base::{BinaryOp, Error, Op, Result, Rope, RopeLayout, View, ensure};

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
const FIRST: usize = 15;

pub(super) fn translate(b: &mut Builder, node: &Node, x: View) -> Result<()> {
    let layout = match node.integer(MODE) {
        0 => RopeLayout::Interleaved,
        2 => RopeLayout::Halves,
        mode => return Err(Error::unsupported(format!("ggml's rope mode {mode} is not supported"))),
    };
    let mut rope = Rope::new(layout, node.size(DIMS)?, node.float(BASE));
    (rope.scale, rope.magnitude) = (node.float(SCALE), node.float(MAGNITUDE));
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
        let divisors = b.constant(&yarn.divisors(&rope))?;
        factors = Some(factors.map_or(Ok(divisors), |own| b.value(Op::Binary(BinaryOp::Mul), &[own, divisors]))?);
        (rope.scale, rope.magnitude) = (1.0, rope.magnitude * (1.0 - 0.1 * rope.scale.ln()));
    }
    if first > 0 {
        b.copy(slice(x, 3, 0..first)?, slice(output, 3, 0..first)?)?;
    }
    let inputs: Vec<_> = [slice(x, 3, first..width)?, positions].into_iter().chain(factors).collect();
    b.emit(Op::Rope(rope), &inputs, slice(output, 3, first..width)?)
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

    /// What each pair's unscaled frequency is divided by.
    fn divisors(&self, rope: &Rope) -> Vec<f32> {
        let pairs = rope.dims / 2;
        let [start, end] = self.turns.map(|turns| pairs as f32 * (self.trained_length / (turns * TAU)).log(rope.base));
        let (start, end) = if self.is_exact { (start, end) } else { (start.floor(), end.ceil()) };
        let (start, end) = (start.max(0.0), end.min(rope.dims as f32 - 1.0));
        let divisor = |pair: usize| {
            let kept = self.strength * (1.0 - ((pair as f32 - start) / (end - start).max(0.001)).clamp(0.0, 1.0));
            (kept + (1.0 - kept) * rope.scale).recip()
        };
        (0..pairs).map(divisor).collect()
    }
}
