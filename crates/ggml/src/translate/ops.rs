//! The ops of ggml that write in place, or are one of ours but for the layout.
//! Every view arrives with four axes, outermost first.

use super::ROW;
use super::builder::{Builder, innermost, reshape, slice};
use super::node::Node;
use crate::codes::op;
use tensorite_base::{BinaryOp, DType, Error, Op, ReduceOp, Result, View, ensure};

const SUM_ROWS: Op = Op::Reduce { op: ReduceOp::Sum, axis: ROW };
/// Values of `ggml_prec`. Lower numbers ask for more bits.
pub(crate) const PRECISION_F32: i32 = 10;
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

        op::SUM => {
            let rows = b.value(SUM_ROWS, &[x])?;
            (SUM_ROWS, vec![reshape(rows, &[1, 1, 1, rows.shape.elements()])?])
        }
        op::SUM_ROWS => (SUM_ROWS, vec![x]),
        op::RMS_NORM => (Op::RmsNorm { eps: node.float(0) }, vec![x]),
        op::TOP_K => (Op::TopK { k: output.shape[ROW] }, vec![x]),

        op::MUL_MAT => (Op::MatMul, factors(b, node, x)?.into()),
        op::MUL_MAT_ID => return expert_product(b, node, x),
        op::ROPE | op::ROPE_BACK => return super::rope::translate(b, node, x),
        op::FLASH_ATTN_EXT => return super::attention::translate(b, node, x),
        other => return Err(Error::unsupported(format!("ggml's op {other} is not supported"))),
    };
    b.emit(last, &inputs, output)
}

/// The instruction that gives a node's result.
type Last = (Op, Vec<View>);

fn binary(b: &mut Builder, op: BinaryOp, x: View, y: View) -> Result<Last> {
    Ok((Op::Binary(op), vec![x, b.repeat(y, x.shape)?]))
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
