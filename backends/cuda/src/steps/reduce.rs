//! Sums, maxima and top-k, for `kernels/reduce.cu`.

use super::encoder::{Block, Encoder};
use super::{narrow, threads_for};
use crate::args::{ReduceArgs, SHORT_ROW, TopKArgs};
use crate::kernels::Function;
use tensorite_base::{ReduceOp, Result, View};

/// Up to this length, one thread folds an axis faster than a block can.
const SHORT_AXIS: usize = 32;

pub(super) fn fold(encoder: &mut Encoder, op: ReduceOp, axis: usize, x: &View, output: &View) -> Result<()> {
    let (length, inner, outputs) =
        (x.shape[axis], x.shape[axis + 1..].iter().product::<usize>(), output.shape.elements());
    // Threads with an output each read neighbouring values only if the axis is an outer one, and must be many.
    let by_block = length > SHORT_AXIS && (inner == 1 || outputs < length);
    let args = ReduceArgs {
        source: encoder.layout(x, 1),
        sink: encoder.layout(output, 1),
        outputs: outputs as u64,
        length: length as u64,
        inner: inner as u64,
        is_max: (op == ReduceOp::Max).into(),
        by_block: by_block.into(),
    };
    let threads = if by_block { threads_for(length / 8) } else { 128 };
    let block = Block(Function("reduce", c"reduce"), threads, 32 * size_of::<f64>());
    encoder.launch_over(block, outputs.saturating_mul(if by_block { threads as usize } else { 1 }), args)
}

pub(super) fn top_k(encoder: &mut Encoder, x: &View, output: &View) -> Result<()> {
    let (width, k) = (narrow(x.shape.row_len(), "values in a row")?, output.shape.row_len());
    let (rows, threads, padded) =
        (output.shape.elements() / k, threads_for(width as usize), width.next_power_of_two() as usize);
    let (source, sink) = (encoder.layout(x, 1), encoder.layout(output, 1));
    let mut args = TopKArgs { source, sink, rows: rows as u64, width, k: k as u32, scratch: 0, padded: padded as u64 };
    if width <= SHORT_ROW {
        let block = Block(Function("reduce", c"top_k_short"), threads, threads as usize * size_of::<u64>());
        return encoder.launch_over(block, rows.saturating_mul(threads as usize), args);
    }
    let blocks = rows.min(encoder.hardware.multiprocessors);
    args.scratch = encoder.scratch(&[blocks, padded, size_of::<u64>()]);
    encoder.launch(Block(Function("reduce", c"top_k_long"), threads, 0), blocks, args)
}
