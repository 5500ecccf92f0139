//! Sums, maxima and top-k.

use super::call::Use;
use super::chain::is_local;
use super::encoder::Encoder;
use super::layout::{Rows, axes_of};
use super::no_shader;
use crate::codes::ACCESS_SINGLE;
use crate::hardware::BASE_THREADS;
use tensorite_base::{ReduceOp, Result, View};
use tensorite_plan::Stage;

/// Up to this length, one thread folds an axis faster than a workgroup can.
const SHORT_AXIS: usize = 32;

pub(super) fn fold(
    encoder: &mut Encoder,
    op: ReduceOp,
    axis: usize,
    x: &View,
    stages: &[Stage],
    sink: Rows,
) -> Result<()> {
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
    let (width, kept) = (x.shape.row_len(), output.shape.row_len());
    // Counting takes a step for each value; searching, a few dozen for each that is kept.
    let counts = width <= 32 * kept.max(8);
    let (threads, parts) =
        if counts { (BASE_THREADS, width.div_ceil(BASE_THREADS)) } else { (encoder.hardware.threads_for(width), 1) };
    let mut call = encoder.call();
    call.view("SOURCE", x, Use::Read, false)?.view("SINK", output, Use::Write, false)?.set("COUNTS", counts.into());
    call.mark("ARGS").number(width)?.number(kept)?.divisor(parts)?;
    encoder.dispatch("top_k", call, threads, (output.shape.elements() / kept).saturating_mul(parts))
}
