//! Copies, conversions, gathers and scatters.

use super::call::{Call, Use};
use super::encoder::Encoder;
use super::layout::{Axis, Rows, axes_of, has_aligned_rows, is_aligned, merge};
use super::{chain, no_shader};
use crate::codes::{ACCESS_SINGLE, CHUNK, WEIGHTS_ALIGNED, WEIGHTS_LOOSE, WEIGHTS_PACKED};
use crate::packing::{holds_floats, pieces};
use tensorite_base::{DType, Result, View};

/// Keeps the bits, or converts to or from integers.
pub(super) fn exact(encoder: &mut Encoder, x: &View, output: &View) -> Result<()> {
    let (bytes, axes) = match (in_quads(x), in_quads(output)) {
        _ if x.dtype != output.dtype => (0, [x, output].map(axes_of)),
        (Some(from), Some(to)) => (16, [from, to]),
        _ => (x.dtype.block_bytes(), [x, output].map(axes_of)),
    };
    let (count, mut call) = (axes[0].iter().map(|axis| axis.0).product(), encoder.call());
    call.set("BYTES", bytes).mark("ARGS").number(count)?;
    call.rows_along(["SOURCE", ""], Rows::all(x), Use::Read, &axes[0], ACCESS_SINGLE)?;
    call.rows_along(["SINK", ""], Rows::all(output), Use::Write, &axes[1], ACCESS_SINGLE)?;
    encoder.dispatch_over("copy", call, count)
}

/// A view's axes in steps of 16 aligned bytes, if it is made of those.
fn in_quads(view: &View) -> Option<Vec<Axis>> {
    let mut axes = merge(&axes_of(view));
    let (len, stride) = axes[0];
    let fits =
        stride == view.dtype.block_bytes() && (len * stride).is_multiple_of(16) && is_aligned(view, &axes[1..], 16);
    axes[0] = (len * stride / 16, 16);
    axes.reverse();
    fits.then_some(axes)
}

/// Goes by way of `f32`.
pub(super) fn convert(encoder: &mut Encoder, source: Rows, sink: Rows) -> Result<()> {
    let (from, to) = (source.table.dtype, sink.table.dtype);
    if !to.is_float() && !to.has_rounding_rule() {
        return Err(no_shader(format_args!("converting {from} to {to}")));
    }
    // An embedding that is also the output's weights is packed.
    let is_packed = source.ids.is_some() && source.table.rank() == 2 && encoder.call().is_packed(&source.table);
    match (from.is_float(), to.is_float()) {
        (true, true) if !is_packed => chain::encode(encoder, source, &[], sink),
        (_, true) if sink.ids.is_some() => Err(no_shader("decoding into chosen rows")),
        (_, true) => decode(encoder, source, is_packed, &sink.table),
        (_, false) if source.ids.is_some() => Err(no_shader("quantizing chosen rows")),
        (true, false) => encode(encoder, &source.table, sink),
        (false, false) => {
            let floats = encoder.scratch(DType::F32, &source.table.shape)?;
            decode(encoder, source, false, &floats).and_then(|()| encode(encoder, &floats, sink))
        }
    }
}

impl Call<'_> {
    /// Tells `shaders/common/formats.glsl` how these weights lie, which have one type.
    pub(super) fn format(&mut self, weights: &[View], are_packed: bool) -> Use {
        let dtype = weights[0].dtype;
        let has_whole_pieces = pieces(dtype).is_some_and(|sizes| sizes.iter().all(|&size| size == 16));
        let are_aligned = has_whole_pieces && weights.iter().all(|view| has_aligned_rows(view, 16));
        let unpacked = if are_aligned { WEIGHTS_ALIGNED } else { WEIGHTS_LOOSE };
        self.set("FORMAT", dtype.id() as usize).set("PLACEMENT", if are_packed { WEIGHTS_PACKED } else { unpacked });
        self.set("BLOCK_BYTES", dtype.block_bytes()).codebook(dtype);
        if are_packed { Use::ReadPacked } else { Use::Read }
    }
}

fn decode(encoder: &mut Encoder, source: Rows, is_packed: bool, output: &View) -> Result<()> {
    let (chosen, mut call) = (source.chosen(), encoder.call());
    let (depth, starts) = (chosen.shape.row_len(), &axes_of(&chosen)[..chosen.rank() - 1]);
    let own = if holds_floats(chosen.dtype) { 16 / chosen.dtype.block_bytes() } else { CHUNK };
    let (chunks, how) = (depth.div_ceil(own), call.format(&[source.table], is_packed));
    let count = (chosen.shape.elements() / depth).saturating_mul(chunks);
    call.mark("ARGS").number(count)?.divisor(chunks)?.number(depth)?;
    call.rows_along(["SOURCE", "SOURCE_IDS"], source, how, starts, ACCESS_SINGLE)?;
    call.view("SINK", output, Use::Write, depth.is_multiple_of(4))?;
    encoder.dispatch_over("decode", call, count)
}

fn encode(encoder: &mut Encoder, x: &View, sink: Rows) -> Result<()> {
    let (dtype, mut call) = (sink.table.dtype, encoder.call());
    let count = x.shape.elements() / dtype.block_len();
    call.set("FORMAT", dtype.id() as usize).set("BLOCK_BYTES", dtype.block_bytes());
    call.mark("ARGS").number(count)?.view("SOURCE", x, Use::Read, false)?;
    call.rows(["SINK", "SINK_IDS"], sink, Use::Write, false)?;
    encoder.dispatch_over("encode", call, count)
}
