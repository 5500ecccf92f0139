//! Packs floats whose rows are not aligned runs of memory, with `shaders/products/pack.comp`.

use super::Job;
use crate::codes::{ACCESS_SINGLE, PANEL, WEIGHTS_LOOSE};
use crate::packing::holds_floats;
use crate::steps::call::Use;
use crate::steps::encoder::Encoder;
use crate::steps::layout::{axes_of, has_aligned_rows};
use tensorite_base::{Result, View};

impl Job {
    /// Makes packed copies of its weights, if they are loose floats.
    pub(super) fn pack_loose(&mut self, encoder: &mut Encoder) -> Result<()> {
        // A copy would repeat what a broadcast does not.
        let repeats = |own: &View| axes_of(own).iter().any(|&(len, stride)| len > 1 && stride == 0);
        let is_loose = |own: &View| !has_aligned_rows(own, 16) && !repeats(own) && own.shape.elements() > 0;
        if holds_floats(self.dtype()) && self.weights.iter().all(is_loose) {
            self.weights = self.weights.iter().map(|own| pack(encoder, own)).collect::<Result<_>>()?;
            self.is_copied = true;
        }
        Ok(())
    }
}

fn pack(encoder: &mut Encoder, weight: &View) -> Result<View> {
    let (axes, outer, in_piece) = (axes_of(weight), weight.rank() - 2, 16 / weight.dtype.block_bytes());
    let ([(rows, row_stride), (depth, stride)], mut shape) = ([axes[outer], axes[outer + 1]], weight.shape);
    (shape[outer], shape[outer + 1]) = (rows.next_multiple_of(PANEL), depth.next_multiple_of(in_piece));
    let (packed, count, mut call) =
        (encoder.scratch(weight.dtype, &shape)?, shape.elements() / in_piece, encoder.call());
    call.set("FORMAT", weight.dtype.id() as usize).set("BLOCK_BYTES", weight.dtype.block_bytes());
    call.set("PLACEMENT", WEIGHTS_LOOSE).mark("ARGS").number(count)?;
    call.divisor(shape[outer])?.divisor(shape[outer + 1] / in_piece)?;
    call.number(rows)?.number(row_stride)?.number(depth)?.number(stride)?.address(&packed, Use::Write);
    let source = call.walk(weight, Use::Read, &axes[..outer], ACCESS_SINGLE)?;
    call.set("SOURCE", source);
    encoder.dispatch_over("products/pack", call, count).map(|()| packed)
}
