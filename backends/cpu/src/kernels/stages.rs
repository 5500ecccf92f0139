//! Runs a chain's stages over a piece of a tensor that sits in the cache. Products' prologues and epilogues, fused
//! chains and lone elementwise ops all come here.

use super::layout::Layout;
use super::{Context, least_common_multiple, rope};
use crate::simd::{Simd, math};
use tensorite_base::{BinaryOp, Error, Result, Rope, RopeLayout, UnaryOp};
use tensorite_plan::{Sink, Stage};

pub(super) struct Stages {
    stages: Vec<Compiled>,
    /// Pieces start and end at multiples of this.
    pub granule: usize,
}

enum Compiled {
    Unary(UnaryOp),
    Binary { op: BinaryOp, operand: Option<Layout>, swapped: bool },
    RmsNorm { eps: f32, width: usize },
    Softmax { width: usize },
    Rope { rope: Rope, width: usize, token_len: usize, tokens: usize, table: usize },
}

/// The values that stages work on.
pub(super) struct Piece<'a> {
    /// The index of the first value in its tensor.
    pub start: usize,
    pub values: &'a mut [f32],
    /// The same piece of the product's gate, if it has one.
    pub gate: &'a [f32],
    /// Room for as many values again.
    pub spare: &'a mut [f32],
}

pub(super) fn sink_layout(sink: &Sink) -> Layout {
    sink.rows.map_or_else(|| Layout::of(&sink.view), |ids| Layout::of_rows(&sink.view, &ids))
}

impl Stages {
    pub(super) const NONE: Self = Self { stages: Vec::new(), granule: 1 };

    pub(super) fn new(stages: &[Stage], tables: &mut rope::Tables) -> Result<Self> {
        use {BinaryOp::*, UnaryOp::*};
        let compile = |stage: &Stage| match *stage {
            Stage::Unary(op @ (Neg | Abs | Sqrt | Exp | Log | Tanh | Sigmoid | Relu | Silu | Gelu))
            | Stage::Unary(op @ (GeluErf | Sin | Cos | Floor | Sign | Expm1 | Log1p | Softplus))
            | Stage::Unary(op @ (Affine { .. } | Clamp { .. })) => Ok(Compiled::Unary(op)),
            Stage::Binary {
                op: op @ (Add | Sub | Mul | Div | Maximum | Minimum | Less | Equal | Keep),
                operand,
                swapped,
            } => Ok(Compiled::Binary { op, operand: operand.as_ref().map(Layout::of), swapped }),
            Stage::RmsNorm { eps, width } => Ok(Compiled::RmsNorm { eps, width }),
            Stage::Softmax { width } => Ok(Compiled::Softmax { width }),
            Stage::Rope { rope, heads, width, positions, factors }
                if matches!(rope.layout, RopeLayout::Halves | RopeLayout::Interleaved | RopeLayout::Sectioned) =>
            {
                let (tokens, table) = (positions.shape[0], tables.find(rope, positions, factors));
                Ok(Compiled::Rope { rope, width, token_len: heads * width, tokens, table })
            }
            _ => Err(Error::unsupported(format!("the CPU back end has no kernel for {stage:?}"))),
        };
        let granule = stages.iter().map(Stage::width).fold(1, least_common_multiple);
        Ok(Self { stages: stages.iter().map(compile).collect::<Result<_>>()?, granule })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    #[inline]
    /// The operands in memory that have values of their own for each row of this length.
    pub(super) fn large_operands(&self, row_len: usize) -> impl Iterator<Item = &Layout> {
        self.stages.iter().filter_map(move |stage| match stage {
            Compiled::Binary { operand: Some(operand), .. } if operand.run_len() > row_len => Some(operand),
            _ => None,
        })
    }

    pub(super) fn apply(&self, context: Context, piece: Piece) {
        if !self.is_empty() {
            with_simd!(context.token, |s| vectorized!(s, self.apply_with(s, context, piece)));
        }
    }

    #[inline(always)]
    fn apply_with<S: Simd>(&self, s: S, context: Context, Piece { start, values, gate, spare }: Piece) {
        for stage in &self.stages {
            match *stage {
                Compiled::Unary(op) => unary(s, op, values),
                Compiled::Binary { op, ref operand, swapped } => {
                    let operand = match operand {
                        Some(operand) => operand.fetch(context, start, &mut spare[..values.len()]),
                        None => gate,
                    };
                    binary(op, swapped, values, operand);
                }
                Compiled::RmsNorm { eps, width } => {
                    for row in values.chunks_exact_mut(width) {
                        rms_norm(s, eps, row);
                    }
                }
                Compiled::Softmax { width } => {
                    for row in values.chunks_exact_mut(width) {
                        softmax(s, row);
                    }
                }
                Compiled::Rope { rope, width, token_len, tokens, table } => {
                    for (index, head) in values.chunks_exact_mut(width).enumerate() {
                        let token = (start + index * width) / token_len % tokens;
                        let row = &context.tables[table + token * 2 * rope.dims..][..2 * rope.dims];
                        rope::rotate(rope.layout, row, head);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn unary<S: Simd>(s: S, op: UnaryOp, values: &mut [f32]) {
    macro_rules! vectors {
        (|$x:ident| $body:expr) => {
            math::map(
                s,
                values,
                #[inline(always)]
                |$x| $body,
            )
        };
    }
    macro_rules! scalars {
        (|$x:ident| $body:expr) => {
            for value in values {
                let $x = *value;
                *value = $body;
            }
        };
    }
    match op {
        UnaryOp::Neg => scalars!(|x| -x),
        UnaryOp::Abs => scalars!(|x| x.abs()),
        UnaryOp::Sqrt => scalars!(|x| x.sqrt()),
        UnaryOp::Log => scalars!(|x| x.ln()),
        UnaryOp::Tanh => vectors!(|x| math::tanh(s, x)),
        UnaryOp::Relu => scalars!(|x| x.max(0.0)),
        UnaryOp::Affine { scale, bias } => scalars!(|x| x * scale + bias),
        UnaryOp::Clamp { min, max } => scalars!(|x| x.max(min).min(max)),
        UnaryOp::Sin => scalars!(|x| x.sin()),
        UnaryOp::Cos => scalars!(|x| x.cos()),
        UnaryOp::Floor => scalars!(|x| x.floor()),
        UnaryOp::Sign => scalars!(|x| f32::from(x > 0.0) - f32::from(x < 0.0)),
        UnaryOp::Expm1 => scalars!(|x| x.exp_m1()),
        UnaryOp::Log1p => scalars!(|x| x.ln_1p()),
        UnaryOp::Softplus => vectors!(|x| math::softplus(s, x)),
        UnaryOp::GeluErf => vectors!(|x| s.mul(x, math::normal_below(s, x))),
        UnaryOp::Exp => vectors!(|x| math::exp(s, x)),
        UnaryOp::Sigmoid => vectors!(|x| math::times_sigmoid(s, s.splat(1.0), x)),
        UnaryOp::Silu => vectors!(|x| math::times_sigmoid(s, x, x)),
        // (1 + tanh u) / 2 = sigmoid 2u, which stays finite where tanh's own exponentials would not.
        UnaryOp::Gelu => vectors!(|x| {
            const TWICE_ROOT: f32 = 1.595_769_2; // 2 √(2/π)
            let cubic = s.mul_add(s.mul(x, x), s.splat(TWICE_ROOT * 0.044_715), s.splat(TWICE_ROOT));
            math::times_sigmoid(s, x, s.mul(x, cubic))
        }),
        _ => unreachable!("refused when the stage was compiled"),
    }
}

#[inline(always)]
fn binary(op: BinaryOp, swapped: bool, values: &mut [f32], operand: &[f32]) {
    macro_rules! pairs {
        (|$a:ident, $b:ident| $body:expr) => {
            for (value, &$b) in values.iter_mut().zip(operand) {
                let $a = *value;
                *value = $body;
            }
        };
    }
    match (op, swapped) {
        (BinaryOp::Add, _) => pairs!(|a, b| a + b),
        (BinaryOp::Mul, _) => pairs!(|a, b| a * b),
        (BinaryOp::Sub, false) => pairs!(|a, b| a - b),
        (BinaryOp::Sub, true) => pairs!(|a, b| b - a),
        (BinaryOp::Div, false) => pairs!(|a, b| a / b),
        (BinaryOp::Div, true) => pairs!(|a, b| b / a),
        (BinaryOp::Maximum, _) => pairs!(|a, b| a.max(b)),
        (BinaryOp::Minimum, _) => pairs!(|a, b| a.min(b)),
        (BinaryOp::Less, false) => pairs!(|a, b| f32::from(a < b)),
        (BinaryOp::Less, true) => pairs!(|a, b| f32::from(b < a)),
        (BinaryOp::Equal, _) => pairs!(|a, b| f32::from(a == b)),
        (BinaryOp::Keep, false) => pairs!(|a, b| if b == 0.0 { 0.0 } else { a }),
        (BinaryOp::Keep, true) => pairs!(|a, b| if a == 0.0 { 0.0 } else { b }),
        _ => unreachable!("refused when the stage was compiled"),
    }
}

#[inline(always)]
fn scale(row: &mut [f32], factor: f64) {
    for value in row {
        *value *= factor as f32;
    }
}

#[inline(always)]
fn rms_norm<S: Simd>(s: S, eps: f32, row: &mut [f32]) {
    let squares = math::sum_of(
        s,
        row,
        #[inline(always)]
        |x| s.mul(x, x),
    );
    scale(row, 1.0 / (squares / row.len() as f64 + f64::from(eps)).sqrt());
}

#[inline(always)]
fn softmax<S: Simd>(s: S, row: &mut [f32]) {
    // A row of -inf must not be shifted by -inf, which would give NaN.
    let shift = s.splat(math::greatest(s, row).max(f32::MIN));
    math::map(
        s,
        row,
        #[inline(always)]
        |x| math::exp(s, s.sub(x, shift)),
    );
    let total = math::sum_of(s, row, |x| x);
    scale(row, if total == 0.0 { 0.0 } else { 1.0 / total });
}
