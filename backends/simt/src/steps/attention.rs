//! Attention's arguments, and the choice between [`flash`] and the plain kernel of `kernels/attention.cu`.

use super::encoder::{Block, Derived, Encoder};
use super::layout::{layout_of_axes, merge_axes};
use super::{flash, narrow, no_kernel, threads_for};
use crate::args::{self, AttentionArgs, Cache, Layout, Span, SpansArgs};
use crate::kernels::Function;
use bytemuck::Zeroable;
use tensorite_base::{Attention, AttentionInputs, DType, Mask, Result, View};

const PLAIN_THREADS: u32 = 128;

/// Whether the tensor cores' kernels can read a cache's rows.
fn suits_flash(cache: &View) -> bool {
    let outer = (0..cache.rank() - 1).filter(|&axis| cache.shape[axis] > 1).map(|axis| cache.strides[axis]);
    let is_aligned = outer.chain([cache.offset, 2 * cache.shape.row_len()]).all(|bytes| bytes.is_multiple_of(16));
    (cache.dtype == DType::F16 && is_aligned || cache.dtype.is_quantized())
        && cache.has_dense_rows()
        && cache.strides[cache.rank() - 3] <= u32::MAX as usize
        && !cache.is_empty()
}

/// Where each query's span of an additive mask is. Unless an earlier step left them there, a launch finds them.
fn spans(encoder: &mut Encoder, mask: &View) -> Result<Layout> {
    let (mut distinct, last, mut rows) = (*mask, mask.rank() - 1, 1);
    let mut axes = vec![(1, 0); last];
    for axis in (0..last).rev() {
        let repeats = mask.strides[axis] == 0;
        axes[axis] = (mask.shape[axis], if repeats { 0 } else { rows * size_of::<Span>() });
        distinct.shape[axis] = if repeats { 1 } else { mask.shape[axis] };
        rows = narrow(rows.saturating_mul(distinct.shape[axis]), "rows in a mask")? as usize;
    }
    let address = encoder.derive(Derived::Spans(*mask), &[rows, size_of::<Span>()], |encoder, spans| {
        let (key_count, stride) = (mask.shape[last], mask.strides[last] as u64);
        let args = SpansArgs { mask: encoder.layout(&distinct, 1), spans, key_count: key_count as u64, stride };
        let threads = threads_for(key_count / 4);
        encoder.launch(Block(Function("attention", c"mask_spans"), threads, 32 * size_of::<u32>()), rows, args)
    })?;
    Ok(layout_of_axes(address, DType::I64, &merge_axes(&axes)))
}

/// Whether the values are the first columns of the keys.
fn is_latent(keys: &View, values: &View) -> bool {
    let mut widened = *values;
    widened.shape = keys.shape;
    widened == *keys && values.shape.row_len() <= keys.shape.row_len()
}

/// `axis` is that of the slots.
fn cache(encoder: &mut Encoder, view: &View, axis: usize) -> Result<Cache> {
    if !(view.dtype.is_float() || matches!(view.dtype, DType::Q8_0 | DType::Q4_0)) {
        return Err(no_kernel(format_args!("attention over a {} cache", view.dtype)));
    }
    let (mut by_head, width) = (*view, view.shape.row_len());
    by_head.shape.swap(axis, axis + 1);
    by_head.strides.swap(axis, axis + 1);
    let (layout, stride) = (encoder.layout(&by_head, width), view.strides[axis] as u64);
    Ok(Cache { layout, stride, width: narrow(width, "values in a head")?, ..Cache::zeroed() })
}

pub(super) fn encode(
    encoder: &mut Encoder,
    op: Attention,
    inputs: AttentionInputs<&View>,
    output: &View,
) -> Result<()> {
    let (AttentionInputs { queries, keys, values, mask, sinks, pages }, axis) = (inputs, output.rank() - 3);
    let (slots, kv_heads, key_width) = (keys.shape[axis], keys.shape[axis + 1], keys.shape.row_len());
    let (tokens, group, value_width) = (output.shape[axis], output.shape[axis + 1] / kv_heads, output.shape.row_len());
    let (heads, rows) = (output.shape[..axis].iter().product::<usize>() * kv_heads, tokens * group);
    narrow(rows.saturating_mul(value_width.div_ceil(128)), "queries for one key head")?;
    let last_stride = |view: &View| view.strides[view.rank() - 1] as u64;
    let mut args = AttentionArgs {
        caches: [cache(encoder, keys, axis)?, cache(encoder, values, axis)?],
        queries: encoder.layout(queries, key_width),
        output: encoder.layout(output, value_width),
        sinks: sinks.map_or(Layout::zeroed(), |sinks| encoder.layout(sinks, 1)),
        mask_kind: match op.mask {
            Mask::None => args::MASK_NONE,
            Mask::Additive => args::MASK_ADDITIVE,
            Mask::Causal => args::MASK_CAUSAL,
            Mask::Ranges => args::MASK_RANGES,
            other => return Err(no_kernel(format_args!("a mask {other:?}"))),
        },
        scale: op.scale,
        soft_cap: op.soft_cap,
        tokens: tokens as u32,
        heads: narrow(heads, "heads")?,
        kv_heads: kv_heads as u32,
        group: group as u32,
        key_count: narrow(pages.map_or(slots, |pages| pages.shape.row_len().saturating_mul(op.page_len)), "keys")?,
        slots: narrow(slots, "keys")?,
        page_len: narrow(op.page_len, "keys in a page")?,
        ..AttentionArgs::zeroed()
    };
    if let Some(mask) = mask {
        (args.mask, args.mask_stride) = (encoder.layout(mask, 1), last_stride(mask));
    }
    if let Some(pages) = pages {
        (args.pages, args.page_stride) = (encoder.ids(pages, slots / op.page_len), last_stride(pages));
    }

    let has_plain_rows = args.queries.has_plain_rows(key_width) && args.output.has_plain_rows(value_width);
    let suits = has_plain_rows && args.key_count > 0 && suits_flash(keys) && suits_flash(values);
    let Some(shape) = suits.then(|| flash::Shape::choose(encoder.hardware, &args, is_latent(keys, values))).flatten()
    else {
        let per_head = (rows * value_width.div_ceil(128)).div_ceil(PLAIN_THREADS as usize / 32);
        let block = Block(Function("attention", c"attend_plainly"), PLAIN_THREADS, 0);
        return encoder.launch(block, heads.saturating_mul(per_head), args);
    };
    if let Some(mask) = mask.filter(|_| op.mask == Mask::Additive) {
        args.spans = spans(encoder, mask)?;
    }
    shape.encode(encoder, args)
}
