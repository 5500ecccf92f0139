//! Which of a tensor's values a view of its storage sees.

use crate::translate::slice;
use std::ops::Range;
use tensorite_base::{Dims, View};

/// An axis of a tensor that lies in two places.
struct Axis {
    len: usize,
    old_stride: usize,
    new_stride: usize,
}

/// The view that sees in `to` what `view` sees in `from`, which has the same shape. `None` if it sees anything else
/// too, or if strides cannot express that.
pub(super) fn moved(view: View, from: View, to: View) -> Option<View> {
    let is_alike = view.storage == from.storage && [view.dtype, to.dtype] == [from.dtype; 2] && from.shape == to.shape;
    (is_alike && !view.dtype.is_quantized() && !view.is_empty() && !from.is_empty()).then_some(())?;
    let axis = |at: usize| Axis { len: from.shape[at], old_stride: from.strides[at], new_stride: to.strides[at] };
    let mut axes = Vec::from_iter((0..from.rank()).map(axis).filter(|axis| axis.len > 1));
    axes.sort_by_key(|axis| axis.old_stride);
    axes.dedup_by(|outer, inner| {
        let goes_on = [inner.old_stride, inner.new_stride].map(|stride| stride * inner.len);
        let is_even = goes_on == [outer.old_stride, outer.new_stride];
        inner.len *= if is_even { outer.len } else { 1 };
        is_even
    });

    // Each length becomes the room that is left on that axis.
    let (mut result, mut rest) =
        (View { storage: to.storage, offset: to.offset, ..view }, view.offset.checked_sub(from.offset)?);
    for axis in axes.iter_mut().rev() {
        let first = rest.checked_div(axis.old_stride)?;
        (axis.len, rest) = (axis.len.checked_sub(first + 1)?, rest % axis.old_stride);
        result.offset += first * axis.new_stride;
    }
    for (&len, stride) in view.shape.iter().zip(result.strides.iter_mut()).filter(|own| *own.0 > 1 && *own.1 > 0) {
        let axis = axes.iter_mut().rfind(|axis| stride.is_multiple_of(axis.old_stride))?;
        let step = *stride / axis.old_stride;
        (axis.len, *stride) = (axis.len.checked_sub(step * (len - 1))?, step * axis.new_stride);
    }
    // Views of the same bytes should compare equal.
    (rest == 0).then(|| if result.is_contiguous() { result.reshape(view.shape) } else { Some(result) })?
}

/// The columns of a contiguous `tensor` from the first that a view sees to the last.
pub(super) fn columns(view: View, tensor: View) -> Option<Range<usize>> {
    let (size, width) = (tensor.dtype.block_bytes(), tensor.shape.row_len());
    let first = (view.offset.checked_sub(tensor.offset)? / size).checked_rem(width)?;
    let within_rows = view.shape.iter().zip(view.strides.iter()).filter(|own| *own.1 < width * size);
    let end = first + 1 + within_rows.map(|(len, stride)| len.saturating_sub(1) * stride / size).sum::<usize>();
    Some(if end <= width { first..end } else { 0..width })
}

pub(super) fn column_slice(view: View, columns: &Range<usize>) -> Option<View> {
    slice(view, view.rank().checked_sub(1)?, columns.clone()).ok()
}

/// Views of one layout at even distances, as one with a new axis for them.
pub(super) fn stacked(views: &[View], axis: usize) -> Option<View> {
    let (first, distance) = (*views.first()?, views.get(1)?.offset.checked_sub(views[0].offset)?);
    let are_even =
        views.iter().enumerate().all(|(at, &own)| own == View { offset: first.offset + at * distance, ..first });
    let with = |old: &[usize], new| Dims::new(&[&old[..axis], &[new], &old[axis..]].concat()).ok();
    are_even.then_some(View {
        shape: with(&first.shape, views.len())?,
        strides: with(&first.strides, distance)?,
        ..first
    })
}
