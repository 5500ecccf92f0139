//! Sums, maxima and top-k, for `kernels/reduce.cuh`.

use super::chain::granule;
use super::encoder::{Block, Encoder};
use super::{narrow, no_kernel, sequence, threads_for};
use crate::args::{PICKED_ROW, QUADS_FLAT, ReduceArgs, SHORT_ROW, TASK_REDUCE, TASK_TOP_K, TopKArgs};
use crate::kernels::Function;
use tensorite_base::{DType, ReduceOp, Result, View};
use tensorite_plan::Chain;

/// Up to this length, one thread folds an axis faster than a block can.
const SHORT_AXIS: usize = 32;
const LONGEST_FOR_A_WARP: usize = 2048;

pub(super) fn fold(encoder: &mut Encoder, op: ReduceOp, axis: usize, x: &View, chain: &Chain) -> Result<()> {
    if !matches!(op, ReduceOp::Sum | ReduceOp::Max) || chain.stages.iter().any(|stage| granule(stage) != Some(1)) {
        return Err(no_kernel("this reduction"));
    }
    let (length, inner) = (x.shape[axis], x.shape[axis + 1..].iter().product::<usize>());
    let outputs = x.shape[..axis].iter().product::<usize>() * inner;
    // Threads with an output each read neighbouring values only if the axis is an outer one, and must be many.
    let by_block = length > SHORT_AXIS && (inner == 1 || outputs < length);
    let source = encoder.layout(x, if length > SHORT_AXIS { 1 } else { inner });
    let run = if source.quads == QUADS_FLAT { 4 } else { 1 };
    let args = ReduceArgs {
        source,
        outputs: outputs as u64,
        length: length as u64,
        inner: inner.into(),
        is_max: (op == ReduceOp::Max).into(),
        by_block: by_block.into(),
        chain: encoder.chain(&[], chain, run)?,
    };
    let threads = if by_block { threads_for(length / 8).min(512) } else { 128 };
    let block = Block(Function("reduce", c"reduce"), threads, 32 * size_of::<f64>());
    if encoder.join(TASK_REDUCE, if by_block { outputs } else { sequence::parts_for(outputs / run) }, block.2, &args) {
        return Ok(());
    }
    // A block would spend longer on starting than on such a row.
    let rows = ReduceArgs { source: encoder.layout(x, length), ..args };
    if by_block && inner == 1 && length <= LONGEST_FOR_A_WARP && rows.source.has_plain_rows(length) {
        let blocks = outputs.div_ceil(8).min(8 * encoder.hardware.multiprocessors);
        return encoder.launch(Block(Function("reduce", c"reduce_rows"), 256, 0), blocks, rows);
    }
    encoder.launch_over(block, (outputs / run).saturating_mul(if by_block { threads as usize } else { 1 }), args)
}

pub(super) fn top_k(encoder: &mut Encoder, x: &View, output: &View) -> Result<()> {
    let (width, k) = (narrow(x.shape.row_len(), "values in a row")?, output.shape.row_len());
    let (rows, threads, padded) =
        (output.shape.elements() / k, threads_for(width as usize), width.next_power_of_two() as usize);
    let (source, sink) = (encoder.layout(x, 1), encoder.layout(output, 1));
    let mut args = TopKArgs { source, sink, rows: rows as u64, width, k: k as u32, scratch: 0, padded: padded as u64 };
    if width <= PICKED_ROW && k <= 32 && x.dtype == DType::F32 && x.has_dense_rows() {
        if encoder.join(TASK_TOP_K, sequence::parts_for(rows.saturating_mul(32)), 0, &args) {
            return Ok(());
        }
        return encoder.launch(Block(Function("reduce", c"top_k_few"), 128, 0), rows.div_ceil(4), args);
    }
    if width <= SHORT_ROW {
        let block = Block(Function("reduce", c"top_k_short"), threads, threads as usize * size_of::<u64>());
        return encoder.launch_over(block, rows.saturating_mul(threads as usize), args);
    }
    let blocks = rows.min(encoder.hardware.multiprocessors);
    args.scratch = encoder.scratch(&[blocks, padded, size_of::<u64>()]);
    encoder.launch(Block(Function("reduce", c"top_k_long"), threads, 0), blocks, args)
}
