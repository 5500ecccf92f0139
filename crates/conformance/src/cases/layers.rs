//! The runs of ops that today's models have between their products, at their real widths.

use super::{Catalog, Quick::*};
use crate::case::{Case, Layout::Dense, Load::Loaded};
use crate::data::{Fill::*, reshape, slice};
use tensorite_base::RopeLayout::{Halves, Interleaved, Sectioned};
use tensorite_base::{BinaryOp, DType, DType::*, Gives, Op, Recurrence, Result, Rope, UnaryOp, View};

const ADD: Op = Op::Binary(BinaryOp::Add);
const MUL: Op = Op::Binary(BinaryOp::Mul);
const NORM: Op = Op::RmsNorm { eps: 1e-6 };
const SILU: Op = Op::Unary(UnaryOp::Silu);

/// The depth of the products that feed a layer.
const DEPTH: usize = 256;

pub(super) fn add(cases: &mut Catalog) {
    let mut add = |quick, name: String, build: Box<super::Build>| {
        cases.add("fusion", quick, name, move |case| {
            case.matches_unfused = true;
            build(case)
        });
    };
    // Over a prompt, a GPU takes several tokens at once, and the last few are left over.
    for (layout, size, dims) in [(Halves, 512, 512), (Halves, 64, 64), (Interleaved, 128, 64), (Sectioned, 256, 64)] {
        let (tokens, rope) = (33_000 / size + 3, Rope::new(layout, dims, 1e6));
        let name = format!("heads of {size} of a prompt, normed, {dims} turned as {layout:?}");
        add(OneIn(2), name, Box::new(move |case| heads(case, tokens, size, None, rope)));
    }
    for size in [10, 12, 20] {
        let name = format!("a prompt's rows, normed whole, and turned in heads of {size}");
        add(Always, name, Box::new(move |case| narrow_heads(case, size)));
    }
    for (tokens, width) in [(27, 2816), (350, 196), (2101, 32), (23, 3076)] {
        let name = format!("three norms of {width} over a prompt");
        add(OneIn(2), name, Box::new(move |case| wide_norms(case, tokens, width, false)));
        let name = format!("a gate, a bias and a factor for each of a prompt's rows of {width}");
        add(OneIn(2), name, Box::new(move |case| gated_rows(case, tokens, width)));
    }
    for tokens in [1, 3, 19] {
        let quick = [Always, OneIn(3), Never][tokens.min(4) / 2];
        for (size, weights) in [(256, None), (512, None), (256, Some(Q4_K)), (512, Some(Q8_0))] {
            for (layout, dims) in
                [(Halves, size), (Halves, size / 4), (Interleaved, size / 2), (Sectioned, 64), (Sectioned, size)]
            {
                let source = weights.map_or("an input".into(), |dtype| format!("a {dtype} product"));
                let name =
                    format!("heads of {size} from {source}, normed, {dims} turned as {layout:?}, {tokens} tokens");
                let rope = Rope::new(layout, dims, 1e6);
                let quick = if weights.is_some() { OneIn(5 * tokens) } else { quick };
                add(quick, name, Box::new(move |case| heads(case, tokens, size, weights, rope)));
            }
        }
        for (width, keeps_sum) in [(2816, false), (2816, true), (5376, true)] {
            let name = format!(
                "three norms of {width}, {tokens} tokens{}",
                if keeps_sum { ", with a residual kept" } else { "" }
            );
            add(quick, name, Box::new(move |case| wide_norms(case, tokens, width, keeps_sum)));
        }
        for recurrence in [Recurrence::Delta { scale: 0.3 }, Recurrence::Linear { scale: 1.0 }] {
            for (dtype, size) in [(F16, 64), (Q4_K, 128), (Q8_0, 32)] {
                let name = Op::Recurrence(recurrence, Gives::Results).name();
                let name = format!("a {dtype} product, a convolution and a gated {name} of {size}, {tokens} tokens");
                add(quick, name, Box::new(move |case| recurrent(case, tokens, size, dtype, recurrence)));
            }
        }
        for dtype in [F16, Q8_0] {
            let name = format!("a residual of 60,000 plus a {dtype} product of 34,000, {tokens} tokens");
            add(Always, name, Box::new(move |case| large_residual(case, tokens, dtype)));
        }
    }
}

fn scaled_norm(case: &mut Case, x: View) -> Result<View> {
    let (normed, weight) = (case.apply(NORM, &[x])?, case.repeated(&[x.shape.row_len()], &x.shape, Between(0.5, 1.5))?);
    case.apply(MUL, &[normed, weight])
}

fn linear(case: &mut Case, x: View, dtype: DType, rows: usize) -> Result<View> {
    let depth = x.shape.row_len();
    let weights = case.weight(dtype, &[rows, depth], Loaded, Normal((depth as f32).sqrt().recip()))?;
    case.apply(Op::MatMul, &[x, weights])
}

/// One norm covers all heads, as in OLMo 2. A head may start within a GPU's four values.
fn narrow_heads(case: &mut Case, size: usize) -> Result<()> {
    const TOKENS: usize = 512;
    let x = case.floats(&[TOKENS, 16 * size], Normal(2.0))?;
    let (normed, positions) = (case.apply(NORM, &[x])?, case.ids(&[TOKENS], &Vec::from_iter(0..TOKENS as i64))?);
    case.emit(Op::Rope(Rope::new(Interleaved, 8, 1e6)), &[reshape(normed, &[TOKENS, 16, size])?, positions]).map(drop)
}

/// Queries and keys are normed, weighted and turned, and values only normed. Keys and values go to a cache.
fn heads(case: &mut Case, tokens: usize, size: usize, weights: Option<DType>, rope: Rope) -> Result<()> {
    let x = case.floats(&[tokens, DEPTH], Ternary)?;
    let mut project = |heads: usize| match weights {
        Some(dtype) => reshape(linear(case, x, dtype, heads * size)?, &[tokens, heads, size]),
        None => case.floats(&[tokens, heads, size], Normal(2.0)),
    };
    let (q, k, v) = (project(3)?, project(2)?, project(2)?);
    let slots = case.random.distinct(tokens, tokens + 5);
    let slots = case.ids(&[tokens], &slots)?;
    let shape = if rope.layout == Sectioned { vec![tokens, rope.dims / 2] } else { vec![tokens] };
    let positions = Vec::from_iter((0..shape.iter().product()).map(|_| case.random.below(300) as i64));
    let mut operands = vec![case.ids(&shape, &positions)?];
    if size > 256 {
        operands.push(case.floats(&[rope.dims / 2], Between(1.0, 8.0))?);
    }
    let q = scaled_norm(case, q)?;
    case.emit(Op::Rope(rope), &[&[q], &operands[..]].concat())?;
    let k = scaled_norm(case, k)?;
    for rows in [case.apply(Op::Rope(rope), &[&[k], &operands[..]].concat())?, case.apply(NORM, &[v])?] {
        let cache = case.output(F16, &[tokens + 5, 2 * size], Dense)?;
        case.push(Op::SetRows, &[reshape(rows, &[tokens, 2 * size])?, slots, cache], cache)?;
    }
    Ok(())
}

/// Gemma norms a block's result, adds the residual, and norms that for the next block.
fn wide_norms(case: &mut Case, tokens: usize, width: usize, keeps_sum: bool) -> Result<()> {
    let (x, residual) = (case.floats(&[tokens, width], Normal(30.0))?, case.floats(&[tokens, width], Normal(2.0))?);
    let inputs = [scaled_norm(case, x)?, residual];
    let sum = if keeps_sum { case.emit(ADD, &inputs)? } else { case.apply(ADD, &inputs)? };
    let second = scaled_norm(case, sum)?;
    let third = scaled_norm(case, second)?;
    case.emit(Op::Unary(UnaryOp::Affine { scale: 0.7, bias: 0.0 }), &[third]).map(drop)
}

/// Each operand moves on at its own pace: with half of a row, not at all, and with a token.
fn gated_rows(case: &mut Case, tokens: usize, width: usize) -> Result<()> {
    let both = case.floats(&[tokens, 2 * width], Normal(1.0))?;
    let [x, gate] = [0..width, width..2 * width].map(|half| slice(both, 1, half));
    let mut values = case.apply(SILU, &[gate])?;
    let (bias, factors) = (case.repeated(&[width], &x.shape, Normal(1.0))?, case.floats(&[tokens, 1], Normal(1.0))?);
    for (op, operand) in [(MUL, x), (ADD, bias)] {
        values = case.apply(op, &[values, operand])?;
    }
    case.emit(MUL, &[values, factors.broadcast(x.shape)?]).map(drop)
}

/// A layer of Qwen3.5 or Mamba-2, up to its last product. Two heads share each key.
fn recurrent(case: &mut Case, tokens: usize, size: usize, dtype: DType, recurrence: Recurrence) -> Result<()> {
    const SHARED: usize = 2;
    const HEADS: usize = 2 * SHARED;
    let (x, channels) = (case.floats(&[tokens, DEPTH], Ternary)?, (2 * SHARED + HEADS) * size);
    let (mixed, gate) = (linear(case, x, dtype, channels)?, linear(case, x, dtype, HEADS * size)?);
    let (steps, rates) = (linear(case, x, F32, HEADS)?, linear(case, x, F32, HEADS)?);
    let sequence = [case.ids(&[1], &[0])?, case.ids(&[1], &[1])?, case.ids(&[1], &[1])?];
    let carry = |case: &mut Case, recurrence, own: &[View], state: &[usize]| {
        let states = case.floats(&[&[2], state].concat(), Normal(0.5))?;
        let inputs = [own, &[states], &sequence].concat();
        let results = case.apply(Op::Recurrence(recurrence, Gives::Results), &inputs)?;
        case.push(Op::Recurrence(recurrence, Gives::States), &inputs, states).map(|_| results)
    };

    let taps = case.floats(&[channels, 4], Normal(0.5))?;
    let mixed = carry(case, Recurrence::Convolution, &[mixed, taps], &[channels, 3])?;
    let bias = case.repeated(&[channels], &mixed.shape, Normal(0.5))?;
    let mixed = case.apply(ADD, &[mixed, bias])?;
    let mixed = case.apply(SILU, &[mixed])?;

    let shape = [tokens, SHARED, HEADS / SHARED, size];
    let mut unit = |part: usize| {
        let heads =
            reshape(slice(mixed, 1, part * SHARED * size..(part + 1) * SHARED * size), &[tokens, SHARED, 1, size])?;
        let normed = case.apply(NORM, &[heads])?;
        let scale = Op::Unary(UnaryOp::Affine { scale: (size as f32).sqrt().recip(), bias: 0.0 });
        case.apply(scale, &[normed])?.broadcast(shape.into())
    };
    let (q, k, v) = (unit(0)?, unit(1)?, reshape(slice(mixed, 1, 2 * SHARED * size..channels), &shape)?);
    let (steps, speeds) = (
        case.apply(Op::Unary(UnaryOp::Softplus), &[steps])?,
        case.repeated(&[HEADS], &steps.shape, Between(-1.0, -0.1))?,
    );
    let log_decays = reshape(case.apply(MUL, &[steps, speeds])?, &[tokens, SHARED, HEADS / SHARED, 1])?;
    let rates = reshape(case.apply(Op::Unary(UnaryOp::Sigmoid), &[rates])?, &shape[..3])?;
    let own = [q, k, log_decays.broadcast(shape.into())?, v, rates];
    let results = carry(case, recurrence, &own, &[SHARED, HEADS / SHARED, size, size])?;

    let inputs = [scaled_norm(case, results)?, case.apply(SILU, &[reshape(gate, &shape)?])?];
    case.emit(MUL, &inputs).map(drop)
}

/// Gemma and gpt-oss reach sums that an `f16` cannot hold, and then norm them for the next product.
fn large_residual(case: &mut Case, tokens: usize, dtype: DType) -> Result<()> {
    let x = case.floats(&[tokens, DEPTH], Floats(&[34_000.0 / DEPTH as f32]))?;
    let weights = case.weight(dtype, &[DEPTH, DEPTH], Loaded, Floats(&[1.0]))?;
    let inputs = [case.apply(Op::MatMul, &[x, weights])?, case.floats(&[tokens, DEPTH], Floats(&[60_000.0]))?];
    let sum = case.emit(ADD, &inputs)?;
    let normed = scaled_norm(case, sum)?;
    let logits = linear(case, normed, dtype, 48)?;
    case.emit(Op::Copy, &[logits]).map(drop)
}
