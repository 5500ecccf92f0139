//! Copies, conversions, gathers and scatters, for `kernels/copy.cu`.

use super::encoder::{Block, Encoder};
use super::layout::{Rows, selected};
use super::{chain, no_kernel};
use crate::args::CopyArgs;
use crate::kernels::Function;
use crate::packing::Packing;
use bytemuck::Zeroable;
use tensorite_base::{DType, Result, View};
use tensorite_plan::{Chain, Sink};

const THREADS: u32 = 256;

/// Keeps the bits, or converts to or from integers.
pub(super) fn exact(encoder: &mut Encoder, x: &View, output: &View) -> Result<()> {
    if (x.dtype, output.dtype) == (DType::F32, DType::F32) {
        return convert(encoder, (x, None), (output, None));
    }
    let length = x.shape.elements() / x.dtype.block_len();
    let (source, sink) = (encoder.table((x, None), 1), encoder.table((output, None), 1));
    let args =
        CopyArgs { source, sink, length: length as u64, bytes: x.dtype.block_bytes() as u64, ..CopyArgs::zeroed() };
    encoder.launch_over(Block(Function("copy", c"copy"), THREADS, 0), length, args)
}

/// Goes by way of `f32`.
pub(super) fn convert(encoder: &mut Encoder, source: Rows, sink: Rows) -> Result<()> {
    let (from, to, length) = (source.0, sink.0.dtype, selected(source).shape.elements());
    let is_known = |view: &View| view.dtype == DType::F32 || Packing::padded(view.ty()).is_some();
    if !is_known(from) || !(to.is_float() || to.has_rounding_rule()) {
        return Err(no_kernel(format_args!("converting {} to {to}", from.dtype)));
    }
    // A table may be packed, as an embedding that is also the output's weights is. It must then start with a panel.
    let may_be_packed = source.1.is_some_and(|ids| from.rank() == ids.rank() + 1);
    let (address, packing) = if may_be_packed { encoder.weights(from) } else { (encoder.address(from), None) };
    let mut args =
        CopyArgs { source: encoder.table_at(address, source, length), length: length as u64, ..CopyArgs::zeroed() };
    if packing.is_none() && from.dtype.is_float() && to.is_float() {
        let chain = Chain { stages: Vec::new(), sink: Sink { view: *sink.0, rows: sink.1.copied() } };
        return chain::map(encoder, args.source, length, &chain);
    }
    (args.depth, args.row_bytes) = packing.map_or((0, 0), |own| (own.depth as u64, own.row_bytes() as u64));
    args.sink = encoder.table(sink, length);
    let (name, per_thread) = match packing {
        _ if !to.is_float() => (c"encode", 32),
        // A few rows are sooner done by more threads.
        Some(own) if !own.is_rare() && length / 16 >= encoder.hardware.multiprocessors * THREADS as usize => {
            (c"decode_tiles", 16)
        }
        _ => (c"decode", 4),
    };
    encoder.launch_over(Block(Function("copy", name), THREADS, 0), length.div_ceil(per_thread), args)
}
