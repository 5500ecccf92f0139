//! Sums, maxima and top-k.

use super::call::Use;
use super::chain::{is_local, sum};
use super::encoder::Encoder;
use super::layout::{Rows, axes_of, merge};
use super::no_shader;
use crate::codes::ACCESS_SINGLE;
use crate::hardware::BASE_THREADS;
use tensorite_base::{ReduceOp, Result, View};
use tensorite_plan::Stage;

/// Up to this length, one thread folds an axis faster than a workgroup can.
const SHORT_AXIS: usize = 32;
/// Up to this many terms of a sum, a thread reads them all at once.
const FEW_TERMS: usize = 16;

pub(super) fn fold(
    encoder: &mut Encoder,
    op: ReduceOp,
    axis: usize,
    x: &View,
    stages: &[Stage],
    sink: Rows,
) -> Result<()> {
    if op == ReduceOp::Sum && (1..=FEW_TERMS).contains(&x.shape[axis]) {
        let mut first = *x;
        first.shape[axis] = 1;
        return sum(encoder, &first, merge(&axes_of(x)[axis..=axis])[0], stages, sink);
    }
    if !matches!(op, ReduceOp::Sum | ReduceOp::Max) || !stages.iter().all(|stage| is_local(stage, false)) {
        return Err(no_shader("this reduction"));
    }
    let (length, results, mut axes) = (x.shape[axis], sink.chosen().shape.elements(), axes_of(x));
    axes[axis..].rotate_left(1);
    // Threads with a result each read neighbouring values only if the axis is an outer one, and must be many.
    let is_shared = length > SHORT_AXIS && (x.strides[axis] == x.dtype.block_bytes() || results < length);
    let mut call = encoder.call();
    let source = call.walk(x, Use::Read, &axes, ACCESS_SINGLE)?;
    call.set("SOURCE", source).chain(stages, sink, false)?.mark("ARGS").number(results)?.number(length)?;
    call.set("IS_MAX", (op == ReduceOp::Max).into()).set("IS_SHARED", is_shared.into());
    if is_shared {
        encoder.dispatch("reduce", call, encoder.hardware.threads_for(length / 4), results)
    } else {
        encoder.dispatch_over("reduce", call, results)
    }
}

pub(super) fn top_k(encoder: &mut Encoder, x: &View, output: &View) -> Result<()> {
    let (hardware, width, kept) = (encoder.hardware, x.shape.row_len(), output.shape.row_len());
    // Counting takes a step for each value; searching, a few dozen for each that is kept.
    let (threads, sharers) = match width <= 32 * kept.max(8) {
        false => (hardware.threads_for(width), 0),
        // A few rows leave the device idle, so several threads count for each value.
        true if x.shape.elements() <= hardware.compute_units * 16 => {
            let threads = hardware.most_threads.min(2 * BASE_THREADS);
            (threads, hardware.subgroup.min(threads / 16))
        }
        true => (BASE_THREADS, 1),
    };
    let parts = (width * sharers).div_ceil(threads).max(1);
    let mut call = encoder.call();
    call.view("SOURCE", x, Use::Read, false)?.view("SINK", output, Use::Write, false)?.set("SHARERS", sharers);
    call.mark("ARGS").number(width)?.number(kept)?.divisor(parts)?;
    encoder.dispatch("top_k", call, threads, (output.shape.elements() / kept).saturating_mul(parts))
}
