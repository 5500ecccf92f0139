//! Which nodes compute each op. Those that ggml lacks, or defines otherwise at the edges, are declined.

use super::{Builder, bits, check_rounding, lacking, parts, pieces, reshape};
use crate::codes::{op, unary};
use crate::import::indices::Form;
use crate::translate::{PRECISION_F32, slice, swap_axes};
use tensorite_base::{
    Attention, BinaryOp, DType, DType::F32, Instruction, Mask, Op, ReduceOp, Result, Rope, RopeLayout, UnaryOp, View,
};

/// From so many keys on, ggml's CPU code may split them among its threads.
const SPLIT_KEYS: usize = 512;

pub(super) fn lower(b: &mut Builder, instruction: &Instruction, lengths: Option<&[usize]>) -> Result<()> {
    let (op, inputs, output) = (instruction.op, &instruction.inputs[..], instruction.output);
    match (op, inputs) {
        (Op::Copy, &[x]) => b.copy(x, output),
        (Op::SetRows, [values, ..]) if values.is_empty() => Ok(()),
        _ if inputs.iter().any(View::is_empty) => Err(lacking("an op on no values")),
        (Op::SetRows, &[values, ids, table]) => set_rows(b, values, ids, table),
        (Op::Reduce { op: ReduceOp::Sum, axis }, &[x]) => {
            let [x, output] = [x, output].map(|view| swap_axes(view, axis, x.rank() - 1));
            b.produce(output, |b, y| by_rows(b, op::SUM_ROWS, &[], x, y))
        }
        _ => b.produce(output, |b, y| match (op, inputs) {
            (Op::Unary(function), &[x]) => function_of(b, function, x, y),
            (Op::Binary(BinaryOp::Add), &[x, other]) => binary(b, op::ADD, x, other, y),
            (Op::Binary(BinaryOp::Sub), &[x, other]) => binary(b, op::SUB, x, other, y),
            (Op::Binary(BinaryOp::Mul), &[x, other]) => binary(b, op::MUL, x, other, y),
            (Op::Binary(BinaryOp::Div), &[x, other]) => binary(b, op::DIV, x, other, y),
            (Op::RmsNorm { eps }, &[x]) if eps >= 0.0 => by_rows(b, op::RMS_NORM, &[bits(eps)], x, y),
            (Op::Softmax, &[x]) => softmax(b, x, y),
            (Op::MatMul, &[x, w]) => {
                let (x, w) = (b.dense(x, F32)?, matrices(b, w)?);
                within_range(b, [x, w, y], |b, x| product(b, x, w, y))
            }
            (Op::ExpertMatMul, &[x, w, ids]) => {
                let x = if x.strides[1] == 0 { slice(x, 1, 0..1)? } else { x };
                let ids = b.indices(ids, ids_among(-1, w.shape[0]), &ids.shape)?;
                let (x, w) = (b.dense(x, F32)?, b.dense(w, w.dtype)?);
                within_range(b, [x, w, y], |b, x| b.node(op::MUL_MAT_ID, &[PRECISION_F32], &[w, x, ids].map(Some), y))
            }
            (Op::GetRows, &[table, ids]) => get_rows(b, table, ids, y),
            (Op::Rope(rope), &[x, positions, ref factors @ ..]) => rotate(b, rope, [x, positions], factors.first(), y),
            (Op::Attention(attention), &[q, k, v, ref mask @ ..])
                if attention == Attention::new(attention.scale, attention.mask) =>
            {
                let result = aligned_stand_in(b, y)?;
                attend(b, attention, [q, k, v], mask.first(), lengths, result)?;
                b.copy(result, y)
            }
            _ => Err(lacking(op.name())),
        }),
    }
}

/// A contiguous view as a matrix of its rows.
fn rows(view: View) -> Result<View> {
    let len = view.shape.row_len();
    reshape(view, &[view.shape.elements() / len, len])
}

fn by_rows(b: &mut Builder, op: i32, params: &[i32], x: View, y: View) -> Result<()> {
    let x = b.dense(x, F32)?;
    b.node(op, params, &[Some(rows(x)?)], rows(y)?)
}

fn function_of(b: &mut Builder, function: UnaryOp, x: View, y: View) -> Result<()> {
    let (op, params): (_, &[_]) = match function {
        UnaryOp::Neg => (op::UNARY, &[unary::NEG]),
        UnaryOp::Abs => (op::UNARY, &[unary::ABS]),
        UnaryOp::Exp => (op::UNARY, &[unary::EXP]),
        UnaryOp::Tanh => (op::UNARY, &[unary::TANH]),
        UnaryOp::Sigmoid => (op::UNARY, &[unary::SIGMOID]),
        UnaryOp::Relu => (op::UNARY, &[unary::RELU]),
        UnaryOp::Silu => (op::UNARY, &[unary::SILU]),
        UnaryOp::GeluErf => (op::UNARY, &[unary::GELU_ERF]),
        UnaryOp::Floor => (op::UNARY, &[unary::FLOOR]),
        UnaryOp::Sign => (op::UNARY, &[unary::SGN]),
        UnaryOp::Sqrt => (op::SQRT, &[]),
        UnaryOp::Log => (op::LOG, &[]),
        UnaryOp::Sin => (op::SIN, &[]),
        UnaryOp::Cos => (op::COS, &[]),
        UnaryOp::Affine { scale, bias } => (op::SCALE, &[bits(scale), bits(bias)]),
        UnaryOp::Clamp { min, max } if min <= max => (op::CLAMP, &[bits(min), bits(max)]),
        UnaryOp::Gelu => return gelu(b, x, y),
        _ => return Err(lacking(Op::Unary(function).name())),
    };
    by_rows(b, op, params, x, y)
}

/// `x · sigmoid(2√(2/π) (x + 0.044715 x³))`. ggml's own GELU may come from a table in `f16`.
fn gelu(b: &mut Builder, x: View, y: View) -> Result<()> {
    const SLOPE: f32 = 1.595_769_2;
    let (x, gate) = (b.dense(x, F32)?, b.scratch(F32, &x.shape)?);
    by_rows(b, op::SQR, &[], x, gate)?;
    function_of(b, UnaryOp::Affine { scale: 0.044715 * SLOPE, bias: SLOPE }, gate, gate)?;
    binary(b, op::MUL, gate, x, gate)?;
    function_of(b, UnaryOp::Sigmoid, gate, gate)?;
    binary(b, op::MUL, x, gate, y)
}

/// The view with a length of 1 on those of its `axes` outermost axes that only repeat.
fn unrepeated(mut view: View, axes: usize) -> View {
    (0..axes).filter(|&axis| view.strides[axis] == 0).for_each(|axis| view.shape[axis] = 1);
    view
}

/// ggml repeats the second operand by itself.
fn binary(b: &mut Builder, op: i32, x: View, other: View, y: View) -> Result<()> {
    let other = b.dense(unrepeated(other, other.rank()), F32)?.broadcast(y.shape)?;
    for [x, other, y] in pieces([b.dense(x, F32)?, other, y])? {
        b.node(op, &[], &[Some(x), Some(unrepeated(other, other.rank()))], y)?;
    }
    Ok(())
}

/// ggml gives NaN for a row of `-inf`. With a sink, one more score that is the least number, it gives zeros.
fn softmax(b: &mut Builder, x: View, y: View) -> Result<()> {
    let (x, sink) = (b.dense(x, F32)?, b.scratch(F32, &[1])?);
    b.fill(sink, f32::MIN)?;
    b.node(op::SOFT_MAX, &[bits(1.0)], &[Some(rows(x)?), None, Some(sink)], rows(y)?)
}

/// Whether rows have no gaps, and lie apart by whole blocks, as in a slice of a tensor or a permutation of its rows.
fn has_plain_rows(view: &View) -> bool {
    let row = view.dtype.row_bytes(view.shape.row_len()).unwrap_or(usize::MAX);
    let is_apart =
        |axis: usize| view.strides[axis] >= row && view.strides[axis].is_multiple_of(view.dtype.block_bytes());
    view.has_dense_rows() && (0..view.rank() - 1).all(|axis| view.shape[axis] == 1 || is_apart(axis))
}

/// A product's weights, where they lie if that is possible.
fn matrices(b: &mut Builder, w: View) -> Result<View> {
    let w = unrepeated(w, w.rank() - 2);
    if has_plain_rows(&w) { Ok(w) } else { b.dense(w, w.dtype) }
}

/// Runs a product. For weights in small blocks the CPU code rounds `x` with scales in `f16`, which overflow for large
/// values and vanish for small ones. So there each row is divided by its mean magnitude, and its results multiplied.
fn within_range(
    b: &mut Builder,
    [x, w, y]: [View; 3],
    product: impl Fn(&mut Builder, View) -> Result<()>,
) -> Result<()> {
    if !b.target.is_cpu() || !(2..256).contains(&w.dtype.block_len()) {
        return product(b, x);
    }
    let mut shape = x.shape;
    shape[x.rank() - 1] = 1;
    let (scaled, means) = (b.scratch(F32, &x.shape)?, b.scratch(F32, &shape)?);
    function_of(b, UnaryOp::Abs, x, scaled)?;
    by_rows(b, op::SUM_ROWS, &[], scaled, means)?;
    function_of(
        b,
        UnaryOp::Affine { scale: (x.shape.row_len() as f32).recip(), bias: f32::MIN_POSITIVE },
        means,
        means,
    )?;
    binary(b, op::DIV, x, means.broadcast(x.shape)?, scaled)?;
    product(b, scaled)?;
    binary(b, op::MUL, y, means.broadcast(y.shape)?, y)
}

fn product(b: &mut Builder, x: View, w: View, y: View) -> Result<()> {
    if x.rank() <= 4 {
        return b.node(op::MUL_MAT, &[PRECISION_F32], &[Some(w), Some(x)], y);
    }
    let (inner, uses) = (x.rank() - 1, x.shape[0] / w.shape[0]);
    let weights = parts(w, inner)?.flat_map(|w| std::iter::repeat_n(w, uses));
    parts(x, inner)?.zip(weights).zip(parts(y, inner)?).try_for_each(|((x, w), y)| product(b, x, w, y))
}

fn ids_among(least: i64, count: usize) -> Form {
    Form::Checked { least, end: count.min(i32::MAX as usize) as i64 }
}

fn get_rows(b: &mut Builder, table: View, ids: View, y: View) -> Result<()> {
    let (axis, count) = (ids.rank() - 1, ids.shape.row_len());
    let (batches, rows) = (ids.shape.elements() / count, table.shape[axis]);
    let shape = [batches, rows, table.shape[axis + 1..].iter().product()];
    let table = match reshape(table, &shape) {
        Ok(table) if has_plain_rows(&table) => table,
        _ => reshape(b.dense(table, table.dtype)?, &shape)?,
    };
    let ids = b.indices(ids, ids_among(0, rows), &[batches, count])?;
    b.node(op::GET_ROWS, &[], &[Some(table), Some(ids)], reshape(y, &[batches, count, shape[2]])?)
}

/// ggml's rows have one axis. The others of ours, such as a cache's heads, go outside, where it repeats the ids.
fn set_rows(b: &mut Builder, values: View, ids: View, table: View) -> Result<()> {
    check_rounding(table.dtype)?;
    let (axis, count) = (ids.rank() - 1, ids.shape.row_len());
    let (batches, rows) = (ids.shape.elements() / count, table.shape[axis]);
    let len = if table.has_dense_rows() { table.shape.row_len() } else { 1 };
    let lines = table.shape[axis + 1..].iter().product::<usize>() / len;
    let table = swap_axes(reshape(table, &[batches, rows, lines, len])?, 1, 2);
    let values = swap_axes(reshape(b.dense(values, F32)?, &[batches, count, lines, len])?, 1, 2);
    let ids = b.indices(ids, ids_among(0, rows), &[batches, 1, count])?;
    b.node(op::SET_ROWS, &[], &[values, ids, table].map(Some), table)
}

fn rotate(b: &mut Builder, rope: Rope, [x, positions]: [View; 2], factors: Option<&View>, y: View) -> Result<()> {
    let mode = match rope.layout {
        _ if rope.dims == 0 || !x.shape.row_len().is_multiple_of(2) => return Err(lacking("a rope without pairs")),
        // ggml multiplies each angle up from the one before, and past this its error leaves the op's bound.
        _ if rope.dims > 256 => return Err(lacking("an exact rope of over 256 values")),
        RopeLayout::Interleaved => 0,
        RopeLayout::Halves => 2,
        _ => return Err(lacking("this layout of rope")),
    };
    let dims = i32::try_from(rope.dims).map_err(|_| lacking("so long a head"))?;
    let params = [0, dims, mode, 0, 0, bits(rope.base), bits(rope.scale), 0, bits(rope.magnitude)];
    let inner = &x.shape[x.rank() - 3..];
    let shape = [x.shape[..x.rank() - 3].iter().product(), inner[0], inner[1], inner[2]];
    let sources = [
        Some(reshape(b.dense(x, F32)?, &shape)?),
        Some(b.indices(positions, ids_among(i32::MIN.into(), usize::MAX), &positions.shape)?),
        factors.map(|&factors| b.dense(factors, F32)).transpose()?,
    ];
    b.node(op::ROPE, &params, &sources, reshape(y, &shape)?)
}

/// Whether attention can take the view where it lies. Kernels for GPUs move its rows 16 bytes at a time.
fn is_aligned(b: &Builder, view: &View) -> bool {
    let steps = (0..view.rank() - 1).filter(|&axis| view.shape[axis] > 1).map(|axis| view.strides[axis]);
    b.target.is_cpu() || steps.chain([view.offset]).all(|bytes| bytes.is_multiple_of(16))
}

/// The view if it is aligned and contiguous `f32`, and otherwise room for one that is.
fn aligned_stand_in(b: &mut Builder, view: View) -> Result<View> {
    if is_aligned(b, &view) { b.stand_in(view, F32) } else { b.scratch(F32, &view.shape) }
}

/// The values, as aligned and contiguous `f32`.
fn aligned(b: &mut Builder, x: View) -> Result<View> {
    let copy = aligned_stand_in(b, x)?;
    b.copy(x, copy).map(|()| copy)
}

/// A node for each sequence. Keys past its length are left out, which saves their time and lets them hold NaN.
fn attend(
    b: &mut Builder,
    attention: Attention,
    [q, k, v]: [View; 3],
    mask: Option<&View>,
    lengths: Option<&[usize]>,
    y: View,
) -> Result<()> {
    let (tokens, keys) = (q.shape[q.rank() - 3], k.shape[k.rank() - 3]);
    let last = match attention.mask {
        Mask::None | Mask::Causal => mask,
        _ => return Err(lacking("a mask that is added in f32")),
    };
    let sequences = parts(aligned(b, q)?, 3)?.zip(parts(k, 3)?.zip(parts(v, 3)?)).zip(parts(y, 3)?);
    for (index, ((q, (k, v)), y)) in sequences.enumerate() {
        let len = lengths.map_or(keys, |lengths| lengths[index]);
        if len == 0 {
            b.fill(y, 0.0)?;
            continue;
        }
        // The CPU code splits a lone query's keys among its threads, and then its sums depend on how many there are.
        // It does not if the heads count as a batch.
        let batch = match (q.shape[1], k.shape[1]) {
            _ if tokens > 1 || !b.target.is_cpu() => 1,
            (1, _) if keys >= SPLIT_KEYS => return Err(lacking("one head's attention with sums in a fixed order")),
            (heads, 1) | (_, heads) => heads,
        };
        let heads_outside = |view: View| {
            let (len, heads) = (view.shape[0], view.shape[1]);
            let view = swap_axes(view, 0, 1).broadcast([heads.max(batch), len, view.shape[2]].into())?;
            reshape(view, &[batch, heads.div_ceil(batch), len, view.shape[2]])
        };
        let y = reshape(y, &[batch, tokens, y.shape[1] / batch, y.shape[2]])?;
        let mut sources = vec![Some(heads_outside(q)?)];
        for cache in [slice(k, 0, 0..len)?, slice(v, 0, 0..len)?] {
            // With keys of any other type, ggml would round the queries to 8 bits.
            let is_read = matches!(cache.dtype, DType::F16 | F32) && has_plain_rows(&cache) && is_aligned(b, &cache);
            sources.push(Some(heads_outside(if is_read { cache } else { aligned(b, cache)? })?));
        }
        let mask = last.map(|&last| b.indices(last, Form::Mask { keys }, &[tokens, len])).transpose()?;
        sources.push(mask.map(|mask| View { offset: index * tokens * keys * 2, ..mask }));
        b.node(op::FLASH_ATTN_EXT, &[bits(attention.scale), 0, 0, PRECISION_F32], &sources, y)?;
    }
    Ok(())
}
