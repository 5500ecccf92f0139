//! The slack of each op's results: what it inherits from its inputs, plus the rounding that its definition allows.

mod attention;
mod recurrence;

use crate::slack::{Slack, TINY};
use half::{bf16, f16};
use tensorite_base::{BinaryOp, DType, Device, DeviceInfo, Dims, Op, ReduceOp, Result, Rope, RopeLayout, UnaryOp};

/// An input, as the reference saw it, with its values in order.
pub(crate) struct Operand {
    pub(crate) dtype: DType,
    pub(crate) shape: Dims,
    pub(crate) values: Vec<f32>,
    /// One for each value, or none for a product's weights that are exact.
    pub(crate) slack: Vec<Slack>,
}

type Row<'a> = (&'a [f32], &'a [Slack]);

impl Operand {
    fn at(&self, index: usize) -> (f64, Slack) {
        (self.values[index].into(), self.slack[index])
    }

    fn row(&self, index: usize) -> Row<'_> {
        let len = self.shape.row_len();
        (&self.values[index * len..][..len], self.slack.get(index * len..(index + 1) * len).unwrap_or_default())
    }

    /// The lengths of the `N` innermost axes.
    fn inner<const N: usize>(&self) -> [usize; N] {
        std::array::from_fn(|axis| self.shape[self.shape.len() - N + axis])
    }
}

/// The relative error of one rounding to `f16`, and the absolute one among its subnormal numbers.
const HALF_UNIT: f64 = 1.0 / (1 << 11) as f64;
const HALF_TINY: f64 = 1.0 / (1 << 25) as f64;

/// Which of the roundings that the ops' definitions allow a device has declared.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Products {
    Single,
    Half,
    Bf16,
    /// As `Bf16`, and with `f16` scales for activations in 8 bits.
    HalfScales,
}

impl Products {
    pub(crate) fn of(device: &dyn Device) -> Self {
        match device.info() {
            info if info.capability(DeviceInfo::HALF_PRODUCTS).is_some() => Self::Half,
            info if info.capability(DeviceInfo::HALF_SCALES).is_some() => Self::HalfScales,
            info if info.capability(DeviceInfo::BF16_PRODUCTS).is_some() => Self::Bf16,
            _ => Self::Single,
        }
    }
}

/// The slack of each result before it is stored. `y` holds the reference's results in `f32`, and is not empty.
pub(crate) fn of_op(op: Op, inputs: &[Operand], y: &[f32], kind: Products) -> Result<Vec<Slack>> {
    let each = |slack: &dyn Fn(usize, f64) -> Option<Slack>| -> Option<Vec<_>> {
        y.iter().enumerate().map(|(index, &y)| slack(index, y.into())).collect()
    };
    let by_rows = |x: &Operand, slack: &dyn Fn(Row, &[f32]) -> Vec<Slack>| {
        y.chunks(x.shape.row_len()).enumerate().flat_map(|(index, y)| slack(x.row(index), y)).collect()
    };
    let unknown = || crate::failure(format!("the suite has no tolerance for {op:?}"));
    let slack = match (op, inputs) {
        // These move values and compute nothing.
        (Op::Copy, [x]) => return Ok(x.slack.clone()),
        (Op::GetRows, [table, ids]) => {
            return Ok(selected(table.shape, ids).map(|index| table.slack[index]).collect());
        }
        // A comparison rounds nothing, and is in doubt only if its operands may meet.
        (Op::Binary(BinaryOp::Less | BinaryOp::Equal), [a, b]) => {
            let doubt =
                |((a, a_slack), (b, b_slack)): ((f64, Slack), (f64, Slack))| jump_at(a - b, a_slack + b_slack, 1.0);
            return Ok((0..y.len()).map(|index| (a.at(index), b.at(index))).map(doubt).collect());
        }
        (Op::Unary(op), [x]) => each(&|index, y| Some(unary(op, x.at(index), y))),
        (Op::Binary(op), [a, b]) => each(&|index, y| binary(op, a.at(index), b.at(index), y)),
        (Op::Reduce { op, axis }, [x]) => each(&|index, _| reduce(op, axis, x, index)),
        (Op::RmsNorm { eps }, [x]) => Some(by_rows(x, &|x, y| rms_norm(eps, x, y))),
        (Op::Softmax, [x]) => Some(by_rows(x, &softmax)),
        (Op::MatMul, [x, w]) => Some(products(x, w, kind, |row| Some(shared_batch(x, w, row)))),
        (Op::ExpertMatMul, [x, w, ids]) => {
            Some(products(x, w, kind, |row| usize::try_from(ids.values[row] as i64).ok()))
        }
        (Op::Rope(op), [x, positions, factors @ ..]) => each(&|index, _| rope(op, x, positions, factors, index)),
        (Op::Attention(op), _) => attention::slack(op, op.inputs(inputs)?, y, kind),
        // The slots that it leaves alone are not rounded again.
        (Op::Recurrence(op, gives), _) => return recurrence::slack(op, gives, inputs).ok_or_else(unknown),
        _ => None,
    };
    let slack = slack.ok_or_else(unknown)?;
    // The device and the reference each round once more, to `f32`.
    let stored = |(slack, &y): (Slack, &f32)| slack + Slack::roundings(2.0, y.into()) + Slack::up_to(TINY);
    Ok(slack.into_iter().zip(y).map(stored).collect())
}

/// The slack once `y` is stored as `dtype`. A narrow type must round as the reference does, unless `y` is near a tie.
pub(crate) fn of_store(dtype: DType, y: f32, slack: Slack) -> Slack {
    let (round, step): (fn(f32) -> f32, f64) = match dtype {
        DType::F16 if slack != Slack::EXACT => (|y| f16::from_f32(y).to_f32(), f16::EPSILON.into()),
        DType::BF16 if slack != Slack::EXACT => (|y| bf16::from_f32(y).to_f32(), bf16::EPSILON.into()),
        _ => return slack,
    };
    let reach = slack.bound() as f32;
    let worst = f64::from((round(y + reach) - round(y)).max(round(y) - round(y - reach)));
    let step = (step * f64::from(y.abs())).max(f16::MIN_POSITIVE_SUBNORMAL.into());
    Slack { worst, deviation: slack.deviation + worst.min(step) } + Slack::up_to(TINY)
}

/// The index in a table of each value of the rows that the ids name.
pub(crate) fn selected(table: Dims, ids: &Operand) -> impl Iterator<Item = usize> {
    let (rows, len) = (table[ids.shape.len() - 1], table[ids.shape.len()..].iter().product::<usize>());
    ids.values.iter().enumerate().flat_map(move |(index, &id)| {
        let start = (index / ids.shape.row_len() * rows + id as usize) * len;
        start..start + len
    })
}

/// The roundings that a fast `eˣ` is worth: a polynomial's, and those of `x · log₂e`. Past 128 it is 0 or infinite.
fn exp_roundings(x: f64) -> f64 {
    8.0 + 2.0 * x.abs().min(128.0)
}

/// What a function that jumps by `height` adds, unless its input is exact.
fn jump(slack: Slack, height: f64) -> Slack {
    if slack == Slack::EXACT { slack } else { Slack::up_to(height) }
}

/// Likewise for one that jumps only at zero, which `x` may be clear of.
fn jump_at(x: f64, slack: Slack, height: f64) -> Slack {
    if x.abs() > slack.bound() { Slack::EXACT } else { jump(slack, height) }
}

fn unary(op: UnaryOp, (x, slack): (f64, Slack), y: f64) -> Slack {
    let least = (x - slack.bound()).max(0.0);
    // A sigmoid below the least normal number may come out as that, or as zero.
    let sigmoid = Slack::roundings(2.0 + exp_roundings(x), y) + Slack::up_to(2.0 * TINY);
    let (slope, own) = match op {
        UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Relu | UnaryOp::Clamp { .. } => (1.0, Slack::EXACT),
        UnaryOp::Sqrt => (0.5 / least.sqrt(), Slack::roundings(2.0, y)),
        UnaryOp::Exp => (y * slack.bound().exp(), Slack::roundings(exp_roundings(x), y) + Slack::up_to(TINY)),
        UnaryOp::Log => (1.0 / least, Slack::roundings(4.0, y.abs().max(1.0))),
        // Computed from `eˣ`, tanh is a difference of numbers near 1, and so is GELU's `1 + tanh`.
        UnaryOp::Tanh => (1.0, Slack::roundings(8.0, 1.0)),
        UnaryOp::Gelu | UnaryOp::GeluErf => {
            (1.13, Slack::roundings(8.0, x.abs().min(16.0).max(y)) + Slack::up_to(2.0 * TINY) * x)
        }
        // A device may turn the angle into revolutions, in `f32`.
        UnaryOp::Sin | UnaryOp::Cos => (1.0, Slack::roundings(8.0 + 2.0 * x.abs(), 1.0)),
        UnaryOp::Floor | UnaryOp::Sign => (1.0, jump(slack, 2.0)),
        UnaryOp::Expm1 => ((y + 1.0) * slack.bound().exp(), Slack::roundings(4.0 * exp_roundings(x), y)),
        UnaryOp::Softplus => (1.0, Slack::roundings(16.0 + exp_roundings(x.min(0.0)), y) + Slack::up_to(2.0 * TINY)),
        UnaryOp::Sigmoid => (0.25, sigmoid),
        UnaryOp::Silu => (1.1, sigmoid + Slack::up_to(2.0 * TINY) * x),
        UnaryOp::Affine { scale, .. } => (scale.into(), Slack::roundings(1.0, x * f64::from(scale))),
        // Any other is held to its definition, as closely as a good library computes one.
        _ => (steepest(op, x, slack.bound()), Slack::roundings(16.0, y)),
    };
    slack * slope + own
}

/// The greater slope from `x` to either end of its reach. Past the end of a function's domain it is infinite.
fn steepest(op: UnaryOp, x: f64, reach: f64) -> f64 {
    let slopes = [x - reach, x + reach].map(|end| (op.exact(end) - op.exact(x)).abs() / reach);
    if slopes.iter().any(|slope| slope.is_nan()) { f64::INFINITY } else { slopes[0].max(slopes[1]) }
}

fn binary(op: BinaryOp, (a, a_slack): (f64, Slack), (b, b_slack): (f64, Slack), y: f64) -> Option<Slack> {
    Some(match op {
        BinaryOp::Add | BinaryOp::Sub | BinaryOp::Maximum | BinaryOp::Minimum => a_slack + b_slack,
        BinaryOp::Keep => a_slack + jump_at(b, b_slack, a.abs()),
        BinaryOp::Mul => a_slack * (b.abs() + b_slack.bound()) + b_slack * a,
        // A device may multiply by a reciprocal.
        BinaryOp::Div => {
            (a_slack + b_slack * y) * (1.0 / (b.abs() - b_slack.bound()).max(0.0)) + Slack::roundings(3.0, y)
        }
        _ => return None,
    })
}

fn reduce(op: ReduceOp, axis: usize, x: &Operand, index: usize) -> Option<Slack> {
    let (len, inner) = (x.shape[axis], x.shape[axis + 1..].iter().product::<usize>());
    let terms = (0..len).map(|term| x.at((index / inner * len + term) * inner + index % inner));
    let inherited = terms.clone().map(|(_, slack)| slack).sum::<Slack>();
    match op {
        ReduceOp::Sum => Some(inherited + Slack::of_sum(len, terms.map(|(x, _)| x.abs()).sum())),
        ReduceOp::Max => Some(inherited),
        _ => None,
    }
}

fn rms_norm(eps: f32, (x, slack): Row, y: &[f32]) -> Vec<Slack> {
    let len = x.len() as f64;
    let square = x.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / len + f64::from(eps);
    let inherited: Slack = x.iter().zip(slack).map(|(&x, &slack)| slack * (f64::from(x) / len / square)).sum();
    let relative = inherited + Slack::of_sum(x.len(), 0.5) + Slack::roundings(4.0, 1.0);
    slack.iter().zip(y).map(|(&slack, &y)| slack * square.sqrt().recip() + relative * y.into()).collect()
}

/// The relative slack of `e^(score - max)`, from the score's own.
fn weight_slack(slack: Slack, score: f64, max: f64) -> Slack {
    slack * slack.bound().exp() + Slack::roundings(exp_roundings(score - max) + (score - max).abs().min(128.0), 1.0)
}

fn softmax((x, slack): Row, y: &[f32]) -> Vec<Slack> {
    let max = f64::from(x.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let weights = x.iter().zip(slack).map(|(&x, &slack)| weight_slack(slack, x.into(), max));
    let sum = weights.clone().zip(y).map(|(slack, &y)| slack * y.into()).sum::<Slack>() + Slack::of_sum(x.len(), 1.0);
    weights.zip(y).map(|(slack, &y)| (slack + sum) * y.into() + Slack::up_to(TINY)).collect()
}

/// Which of the weights' matrices a row of `x` meets.
fn shared_batch(x: &Operand, w: &Operand, row: usize) -> usize {
    let (mut rest, mut batch, mut stride) = (row / x.inner::<2>()[0], 0, 1);
    for (&len, &shared) in x.shape.iter().zip(w.shape.iter()).rev().skip(2) {
        batch += rest % len / (len / shared) * stride;
        (rest, stride) = (rest / len, stride * shared);
    }
    batch
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

fn magnitude_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a.abs()) * f64::from(b.abs())).sum()
}

/// Values of one magnitude round alike, so their errors add up and do not cancel: `n` of them count `√n` times each.
fn alike(row: &[f32]) -> impl Fn(f32) -> f64 + use<> {
    let mut sorted: Vec<_> = row.iter().map(|x| x.abs()).filter(|&x| x > 0.0).collect();
    sorted.sort_unstable_by(f32::total_cmp);
    move |x| {
        let count = sorted.partition_point(|&own| own <= x.abs()) - sorted.partition_point(|&own| own < x.abs());
        (count.max(1) as f64).sqrt()
    }
}

/// A row's slack after rounding to `f16`, where the subnormal numbers are `floor` apart.
fn halved((x, slack): Row, floor: f64) -> Vec<Slack> {
    let alike = alike(x);
    let rounded = |(&x, &slack): (&f32, &Slack)| {
        let size = f64::from(x.abs()) + slack.bound();
        let own = Slack::up_to((HALF_UNIT * size).max(floor.min(size)));
        slack + Slack { deviation: own.deviation * alike(x), ..own }
    };
    x.iter().zip(slack).map(rounded).collect()
}

/// A row's slack after rounding to `bf16`. Where a value is known exactly, so is how far it moves.
fn in_bf16((x, slack): Row) -> Vec<Slack> {
    let alike = alike(x);
    let rounded = |(&x, &slack): (&f32, &Slack)| {
        let own = Slack::up_to(match slack == Slack::EXACT {
            true => f64::from((bf16::from_f32(x).to_f32() - x).abs()),
            false => f64::from(bf16::EPSILON) / 2.0 * (f64::from(x.abs()) + slack.bound()),
        });
        slack + Slack { deviation: own.worst * alike(x), ..own } + Slack::up_to(TINY)
    };
    x.iter().zip(slack).map(rounded).collect()
}

/// What computing a block's weights in `f16` does to their products with values whose magnitudes add up to 1.
///
/// The scale, the minimum and the result are each rounded, and the scale times a code may be twice the largest weight.
/// Among subnormal numbers, a scale's error is multiplied by a code of up to 32.
fn halved_block(dtype: DType, largest: f32) -> Slack {
    match dtype {
        DType::F16 | DType::F32 | DType::F8_E4M3 => Slack::EXACT,
        DType::BF16 => Slack::up_to(HALF_TINY),
        _ => Slack::up_to(4.0 * HALF_UNIT * f64::from(largest) + 34.0 * HALF_TINY),
    }
}

/// A row's slack after the rounding that weights in blocks of `block` allow: 8 bits a block, or 15 for 256 values.
///
/// Zero and the largest magnitude are on every such grid, so a value moves no further than to the nearer of them.
fn rounded((x, slack): Row, block: usize) -> Vec<Slack> {
    let alike = alike(x);
    let mut rounded = Vec::with_capacity(x.len());
    for (x, slack) in x.chunks(256).zip(slack.chunks(256)) {
        let (top, drift) = (f64::from(largest(x)), slack.iter().map(|slack| slack.bound()).fold(0.0, f64::max));
        for (x, slack) in x.chunks(block).zip(slack.chunks(block)) {
            let half_step = 0.5 * ((f64::from(largest(x)) + drift) / 127.0).max((top + drift) / 16383.0);
            rounded.extend(x.iter().zip(slack).map(|(&x, &slack)| {
                let deviation = Slack::up_to(half_step).deviation * alike(x);
                let x = f64::from(x.abs());
                let to_grid = x.min(top - x) + 2.0 * drift;
                slack + Slack { worst: half_step.min(to_grid), deviation: deviation.min(to_grid) }
            }));
        }
    }
    rounded
}

/// The slack of each row of `x` times the matrix of `w` that `matrix` names for it, if any.
fn products(x: &Operand, w: &Operand, kind: Products, matrix: impl Fn(usize) -> Option<usize>) -> Vec<Slack> {
    let ([n, k], block) = (w.inner(), w.dtype.block_len());
    let rows: usize = x.shape[..x.shape.len() - 1].iter().product();
    // A kernel may sum a block's codes and its minimum apart, so any weight in it counts as the largest.
    let w_sizes: Vec<_> = w.values.chunks(block).map(largest).collect();
    let is_half = kind == Products::Half && w.dtype != DType::F32;
    let w_halved: Vec<_> = w_sizes.iter().filter(|_| is_half).map(|&size| halved_block(w.dtype, size)).collect();
    let carries = |slack: &[Slack]| slack.iter().any(|&slack| slack != Slack::EXACT);
    let w_carries = carries(&w.slack);
    let mut all = vec![Slack::EXACT; rows * n];
    for (row, out) in all.chunks_mut(n).enumerate() {
        let Some(matrix) = matrix(row) else { continue };
        let x = x.row(row);
        let x_slack = match block > 1 {
            // A row is scaled so that its largest value is at least 2¹³.
            _ if is_half => halved(x, f64::from(largest(x.0)) * HALF_TINY / f64::from(1 << 13)),
            _ if matches!(kind, Products::Bf16 | Products::HalfScales) && w.dtype == DType::BF16 => in_bf16(x),
            true => rounded(x, block),
            false => x.1.to_vec(),
        };
        let x_sizes: Vec<f32> = x.0.chunks(block).map(|block| block.iter().map(|x| x.abs()).sum()).collect();
        let x_carries = carries(&x_slack);
        // A scale in `f16` is rounded, and so is the block's sum that meets the weights' minimum.
        let rescaled = x_sizes.iter().filter(|_| kind == Products::HalfScales && (2..256).contains(&block));
        let rescaled: Vec<_> = rescaled.map(|&size| Slack::up_to(2.0 * HALF_UNIT * f64::from(size))).collect();
        for (column, out) in (matrix * n..).zip(out) {
            let (weights, w_slack) = w.row(column);
            let size = magnitude_dot(&x_sizes, &w_sizes[column * (k / block)..]);
            if is_half {
                *out = Slack::of_dot(&w_halved[column * (k / block)..], &x_sizes) + Slack::of_truncated_sum(k, size);
            }
            *out = *out
                + Slack::of_sum(k, size)
                + Slack::of_dot(&rescaled, &w_sizes[column * (k / block)..])
                + if x_carries { Slack::of_dot(&x_slack, weights) } else { Slack::EXACT }
                + if w_carries { Slack::of_dot(w_slack, x.0) } else { Slack::EXACT };
        }
    }
    all
}

fn rope(op: Rope, x: &Operand, positions: &Operand, factors: &[Operand], index: usize) -> Option<Slack> {
    let [tokens, heads, len] = x.inner();
    let (place, half) = (index % len, op.dims / 2);
    let (pair, partner) = match op.layout {
        _ if place >= op.dims => return Some(x.slack[index]),
        RopeLayout::Interleaved => (place / 2, place ^ 1),
        RopeLayout::Halves | RopeLayout::Sectioned => (place % half, (place + half) % op.dims),
        _ => return None,
    };
    let ((a, a_slack), (b, b_slack)) = (x.at(index), x.at(index - place + partner));
    let exponent = f64::from(op.base).ln() * pair as f64 / half as f64;
    let factor = factors.first().map_or(1.0, |factors| factors.at(pair).0);
    let token = index / len / heads % tokens;
    let position = positions.at(if op.layout == RopeLayout::Sectioned { token * half + pair } else { token }).0;
    let angle = position * f64::from(op.scale) * (-exponent).exp() / factor;
    // An angle in `f32` is off in proportion to its size, which grows with the position.
    let roundings = 6.0 + angle.abs() * (6.0 + 2.0 * exponent.abs());
    Some((a_slack + b_slack + Slack::roundings(roundings, a.hypot(b))) * op.magnitude.into())
}
