//! What each of ggml's ops is in ours. Every view arrives with four axes, outermost first.

use super::builder::{Builder, innermost, reshape, slice, swap_axes};
use super::node::Node;
use crate::codes::{glu, op, unary};
use tensorite_base::{Attention, BinaryOp, DType, Error, Mask, Op, ReduceOp, Result, UnaryOp, View, ensure};

const ROW: usize = 3;
const SUM_ROWS: Op = Op::Reduce { op: ReduceOp::Sum, axis: ROW };
/// Values of `ggml_prec`. Lower numbers ask for more bits.
const PRECISION_F32: i32 = 10;
const PRECISION_Q8: i32 = 30;

pub(super) fn translate(b: &mut Builder, node: &Node) -> Result<()> {
    let (x, output) = (node.source(0)?, node.output);
    let (last, inputs) = match node.tensor.op {
        op::DUP | op::CONT | op::CPY => {
            // The second source of CPY is its destination, which the node is a view of.
            node.optional_source(1)?;
            check_rounding(node, x)?;
            return b.copy(x, output);
        }
        op::REPEAT => return b.repeat_into(x, output),
        op::CONCAT => return concat(b, node, x),
        op::SET | op::ACC => return update(b, node, x),
        op::FILL => (Op::Copy, vec![b.constant(&[node.float(0)])?.broadcast(output.shape)?]),
        op::GET_ROWS => (Op::GetRows, vec![x, innermost(node.source(1)?, 3)?]),
        op::SET_ROWS => return set_rows(b, node, x),

        op::ADD => binary(b, BinaryOp::Add, x, node.source(1)?)?,
        op::SUB => binary(b, BinaryOp::Sub, x, node.source(1)?)?,
        op::MUL => binary(b, BinaryOp::Mul, x, node.source(1)?)?,
        op::DIV => binary(b, BinaryOp::Div, x, node.source(1)?)?,
        op::SQR => binary(b, BinaryOp::Mul, x, x)?,
        op::SQRT => (Op::Unary(UnaryOp::Sqrt), vec![x]),
        op::LOG => (Op::Unary(UnaryOp::Log), vec![x]),
        op::SCALE => (Op::Unary(UnaryOp::Affine { scale: node.float(0), bias: node.float(1) }), vec![x]),
        op::CLAMP => (Op::Unary(UnaryOp::Clamp { min: node.float(0), max: node.float(1) }), vec![x]),
        op::UNARY => (Op::Unary(function(node.integer(0))?), vec![x]),
        op::GLU => gated(b, node, x)?,

        op::SUM => {
            let rows = b.value(SUM_ROWS, &[x])?;
            (SUM_ROWS, vec![reshape(rows, &[1, 1, 1, rows.shape.elements()])?])
        }
        op::SUM_ROWS => (SUM_ROWS, vec![x]),
        op::MEAN => (times((x.shape[ROW] as f32).recip()), vec![b.value(SUM_ROWS, &[x])?]),
        op::RMS_NORM => (Op::RmsNorm { eps: node.float(0) }, vec![x]),
        op::NORM => (Op::RmsNorm { eps: node.float(0) }, vec![centred(b, x)?]),
        op::L2_NORM => {
            let length = row_lengths(b, x, node.float(0))?;
            binary(b, BinaryOp::Div, x, length)?
        }
        op::SOFT_MAX => (Op::Softmax, vec![scores(b, node, x)?]),
        op::TOP_K => (Op::TopK { k: output.shape[ROW] }, vec![x]),
        op::ARGSORT => {
            let is_descending = node.integer(0) != 0;
            (
                Op::TopK { k: x.shape[ROW] },
                vec![if is_descending { x } else { b.value(Op::Unary(UnaryOp::Neg), &[x])? }],
            )
        }

        op::MUL_MAT => (Op::MatMul, factors(b, node, x)?.into()),
        op::MUL_MAT_ID => return expert_product(b, node, x),
        op::ROPE => return super::rope::translate(b, node, x),
        op::FLASH_ATTN_EXT => attention(b, node, x)?,
        other => return Err(Error::unsupported(format!("ggml's op {other} is not supported"))),
    };
    b.emit(last, &inputs, output)
}

/// The instruction that gives a node's result.
type Last = (Op, Vec<View>);

fn times(scale: f32) -> Op {
    Op::Unary(UnaryOp::Affine { scale, bias: 0.0 })
}

fn binary(b: &mut Builder, op: BinaryOp, x: View, y: View) -> Result<Last> {
    Ok((Op::Binary(op), vec![x, b.repeat(y, x.shape)?]))
}

fn function(code: i32) -> Result<UnaryOp> {
    Ok(match code {
        unary::ABS => UnaryOp::Abs,
        unary::NEG => UnaryOp::Neg,
        unary::TANH => UnaryOp::Tanh,
        unary::RELU => UnaryOp::Relu,
        unary::SIGMOID => UnaryOp::Sigmoid,
        unary::GELU => UnaryOp::Gelu,
        unary::SILU => UnaryOp::Silu,
        unary::EXP => UnaryOp::Exp,
        _ => return Err(Error::unsupported(format!("ggml's unary op {code} is not supported"))),
    })
}

/// `activation(gate) · up`, from two tensors or from the halves of each row of one.
fn gated(b: &mut Builder, node: &Node, x: View) -> Result<Last> {
    let activation = match node.integer(0) {
        glu::REGLU => UnaryOp::Relu,
        glu::GEGLU => UnaryOp::Gelu,
        glu::SWIGLU => UnaryOp::Silu,
        code => return Err(Error::unsupported(format!("ggml's gated op {code} is not supported"))),
    };
    let (width, gate_half) = (node.output.shape[ROW], usize::from(node.integer(1) != 0));
    let half = |half: usize| slice(x, ROW, half * width..(half + 1) * width);
    let (gate, up) = match node.optional_source(1)? {
        Some(up) => (x, up),
        None => (half(gate_half)?, half(1 - gate_half)?),
    };
    Ok((Op::Binary(BinaryOp::Mul), vec![b.value(Op::Unary(activation), &[gate])?, up]))
}

/// Each row less its mean.
fn centred(b: &mut Builder, x: View) -> Result<View> {
    let sums = b.value(SUM_ROWS, &[x])?;
    let means = b.value(times((x.shape[ROW] as f32).recip()), &[sums])?;
    b.value(Op::Binary(BinaryOp::Sub), &[x, means.broadcast(x.shape)?])
}

/// Each row's Euclidean length, or `least` if that is more.
fn row_lengths(b: &mut Builder, x: View, least: f32) -> Result<View> {
    let squares = b.value(Op::Binary(BinaryOp::Mul), &[x, x])?;
    let sums = b.value(SUM_ROWS, &[squares])?;
    let lengths = b.value(Op::Unary(UnaryOp::Sqrt), &[sums])?;
    b.value(Op::Unary(UnaryOp::Clamp { min: least, max: f32::INFINITY }), &[lengths])
}

/// What SOFT_MAX takes the softmax of: `x · scale + mask`. The mask may have spare rows.
fn scores(b: &mut Builder, node: &Node, x: View) -> Result<View> {
    let scaled = if node.float(0) == 1.0 { x } else { b.value(times(node.float(0)), &[x])? };
    let Some(mask) = node.optional_source(1)? else { return Ok(scaled) };
    let mask = b.repeat(slice(mask, 2, 0..x.shape[2])?, x.shape)?;
    b.value(Op::Binary(BinaryOp::Add), &[scaled, mask])
}

fn concat(b: &mut Builder, node: &Node, first: View) -> Result<()> {
    let axis = ROW.checked_sub(node.size(0)?).ok_or_else(|| Error::invalid("there is no such axis"))?;
    let (middle, end) = (first.shape[axis], node.output.shape[axis]);
    b.emit(Op::Copy, &[first], slice(node.output, axis, 0..middle)?)?;
    b.emit(Op::Copy, &[node.source(1)?], slice(node.output, axis, middle..end)?)
}

/// SET and ACC: `x`, with a window of it replaced by or added to the second source.
fn update(b: &mut Builder, node: &Node, x: View) -> Result<()> {
    let (values, output) = (node.source(1)?, node.output);
    // Whether it works in place shows in its address.
    node.ignore(4);
    let strides = [node.size(2)?, node.size(1)?, node.size(0)?, output.dtype.block_bytes()].into();
    let window = View { offset: output.offset + node.size(3)?, shape: values.shape, strides, ..output };
    ensure!(output.is_contiguous() && window.span().end <= output.span().end, "the window is not within the tensor");
    b.copy(x, output)?;
    match node.tensor.op {
        op::SET => b.emit(Op::Copy, &[values], window),
        _ => b.emit(Op::Binary(BinaryOp::Add), &[window, values], window),
    }
}

/// Where codes come from a search, ours and ggml's differ, so ggml keeps that work. But when the destination has
/// its memory already, as a cache has, ggml aborts if we refuse.
fn check_rounding(node: &Node, values: View) -> Result<()> {
    let dtype = node.output.dtype;
    let is_searched = dtype.is_quantized() && !dtype.has_rounding_rule();
    if dtype != values.dtype && is_searched && node.tensor.root().buffer.is_none() {
        return Err(Error::unsupported(format!("ggml quantizes to {dtype} in another way")));
    }
    Ok(())
}

/// The ids repeat over the two outer axes.
fn set_rows(b: &mut Builder, node: &Node, values: View) -> Result<()> {
    check_rounding(node, values)?;
    // The third source is the table, which the node is a view of.
    node.source(2)?;
    let ids = innermost(node.source(1)?, 3)?;
    let ids = b.repeat(ids, [values.shape[0], values.shape[1], values.shape[2]].into())?;
    b.emit(Op::SetRows, &[values, ids, node.output], node.output)
}

/// A product's input and weights. The node may ask that the input keep more bits than our product would.
fn factors(b: &mut Builder, node: &Node, weights: View) -> Result<[View; 2]> {
    // The least precision of the sums, where ours are f32; and a hint of what the weights hold.
    node.ignore(0);
    node.ignore(1);
    let (input, precision) = (node.source(1)?, node.integer(3));
    if (1..PRECISION_Q8).contains(&precision) && weights.dtype.is_quantized() {
        return Err(Error::unsupported("products with quantized weights may round their input to 8 bits"));
    }
    let rounds =
        b.has_half_products && weights.dtype != DType::F32 || b.has_bf16_products && weights.dtype == DType::BF16;
    let must_widen = precision == PRECISION_F32 && rounds;
    Ok([input, if must_widen { b.convert(weights, DType::F32)? } else { weights }])
}

fn expert_product(b: &mut Builder, node: &Node, weights: View) -> Result<()> {
    let [x, weights] = factors(b, node, weights)?;
    let (x, ids) = (innermost(x, 3)?, innermost(node.source(2)?, 2)?);
    let x = b.repeat(x, [ids.shape[0], ids.shape[1], x.shape[2]].into())?;
    b.emit(Op::ExpertMatMul, &[x, innermost(weights, 3)?, ids], innermost(node.output, 3)?)
}

/// ggml's operands have heads outside tokens, and its result, like ours, has them inside.
fn attention(b: &mut Builder, node: &Node, queries: View) -> Result<Last> {
    // The least precision of the sums, and a hint of how many keys the mask leaves.
    node.ignore(3);
    node.ignore(4);
    let mut inputs = vec![queries];
    for cache in [node.source(1)?, node.source(2)?] {
        // Not every device's attention reads the other formats.
        let is_read = cache.dtype.is_float() || matches!(cache.dtype, DType::Q8_0 | DType::Q4_0);
        inputs.push(if is_read { cache } else { b.convert(cache, DType::F16)? });
    }
    let mask = node.optional_source(3)?;
    if let Some(mask) = mask {
        let mut shape = queries.shape;
        shape[ROW] = inputs[1].shape[2];
        inputs.push(b.repeat(slice(mask, 2, 0..shape[2])?, shape)?);
    }
    let attention = Attention::new(node.float(0), if mask.is_some() { Mask::Additive } else { Mask::None });
    Ok((Op::Attention(attention), inputs.into_iter().map(|view| swap_axes(view, 1, 2)).collect()))
}
