//! Ops that rearrange a tensor without computing: they lower to an operand's offset and strides.

use crate::graph::{Kind, Value};
use std::ops::{Bound, Range, RangeBounds};
use tensorite_base::{Dims, Result, StorageId, TensorType, View, ensure};

/// A rearrangement. The node that holds it has the resulting shape.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    Reshape,
    Broadcast,
    Permute(Dims),
    Slice {
        axis: usize,
        start: usize,
    },
    /// `axis` becomes two: which window, and where in it.
    Windows {
        axis: usize,
        stride: usize,
        dilation: usize,
    },
    /// Any view within a contiguous tensor.
    Part(View),
    /// No change, but gradients stop here.
    Detach,
}

impl Layout {
    /// The rearranged view, or `None` if it takes a contiguous one.
    pub(crate) fn apply(self, view: View, shape: Dims) -> Option<View> {
        match self {
            Self::Reshape => view.reshape(shape),
            Self::Broadcast => view.broadcast(shape).ok(),
            Self::Permute(axes) => Some(permuted(view, axes)),
            // An empty slice may start past the last value, which would be outside the storage.
            Self::Slice { .. } if shape.contains(&0) => Some(View { shape, ..view }),
            Self::Slice { axis, start } => {
                let steps = if axis + 1 == view.rank() { start / view.dtype.block_len() } else { start };
                Some(View { shape, offset: view.offset + steps * view.strides[axis], ..view })
            }
            Self::Windows { axis, stride, dilation } => {
                let steps = [stride, dilation].map(|step| step.saturating_mul(view.strides[axis]));
                Some(View { shape, strides: spliced(view.strides, axis..axis + 1, &steps).ok()?, ..view })
            }
            Self::Part(part) => view.is_contiguous().then(|| within(view, part)),
            Self::Detach => Some(view),
        }
    }
}

/// A part that was laid out before its whole had a place.
pub(crate) fn within(whole: View, part: View) -> View {
    View { storage: whole.storage, offset: whole.offset + part.offset, ..part }
}

/// The layout of a tensor that has no storage yet.
pub(crate) fn unplaced(ty: TensorType) -> View {
    View::contiguous(StorageId(0), ty)
}

/// `dims` with some axes replaced.
pub(crate) fn spliced(dims: Dims, axes: Range<usize>, new: &[usize]) -> Result<Dims> {
    Dims::new(&[&dims[..axes.start], new, &dims[axes.end..]].concat())
}

/// Checks that `axes` is an order that `ty` can take.
pub(crate) fn permutation(ty: TensorType, axes: &[usize]) -> Result<Dims> {
    let rank = ty.shape.len();
    let complete = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
    ensure!(complete, "{axes:?} does not name each axis of {} once", ty.shape);
    ensure!(!ty.dtype.is_quantized() || axes[rank - 1] == rank - 1, "{axes:?} would split the blocks of {ty}");
    Dims::new(axes)
}

pub(crate) fn permuted(view: View, axes: Dims) -> View {
    let mut result = view;
    for (to, &from) in axes.iter().enumerate() {
        (result.shape[to], result.strides[to]) = (view.shape[from], view.strides[from]);
    }
    result
}

/// The shape that both broadcast to, by NumPy's rules.
pub(crate) fn common_shape(a: Dims, b: Dims) -> Result<Dims> {
    let (mut common, other) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    for (len, &other) in common.iter_mut().rev().zip(other.iter().rev()) {
        ensure!(*len == other || *len == 1 || other == 1, "shapes {a} and {b} do not broadcast together");
        if *len == 1 {
            *len = other;
        }
    }
    Ok(common)
}

impl Value<'_> {
    /// The same values in the same order under another shape. It costs a copy only if strides cannot express it.
    #[track_caller]
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.op("reshape", || {
            let (ty, own) = (TensorType::new(self.dtype(), shape)?, self.shape());
            ensure!(ty.shape.elements() == own.elements(), "{own} and {shape:?} hold different numbers of values");
            self.rearranged(Layout::Reshape, ty)
        })
    }

    /// Without this axis, whose length must be 1.
    #[track_caller]
    pub fn squeeze(self, axis: usize) -> Result<Self> {
        self.op("squeeze", || {
            ensure!(self.len(axis)? == 1, "axis {axis} of {} is not of length 1", self.shape());
            self.regroup(axis..axis + 1, &[])
        })
    }

    /// With a new axis of length 1 at this place.
    #[track_caller]
    pub fn unsqueeze(self, axis: usize) -> Result<Self> {
        self.op("unsqueeze", || {
            ensure!(axis <= self.rank(), "{} has no place {axis} for an axis", self.shape());
            self.regroup(axis..axis, &[1])
        })
    }

    /// The values repeated to fill `shape`, by NumPy's rules.
    #[track_caller]
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        self.op("broadcast", || {
            let ty = TensorType::new(self.dtype(), shape)?;
            unplaced(self.ty()).broadcast(ty.shape)?;
            self.rearranged(Layout::Broadcast, ty)
        })
    }

    /// The axes in another order: axis `i` of the result is axis `axes[i]` of this value.
    #[track_caller]
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        self.op("permute", || {
            let axes = permutation(self.ty(), axes)?;
            if axes.is_sorted() {
                return Ok(self);
            }
            self.graph.add(Kind::Layout(Layout::Permute(axes)), &[self], permuted(unplaced(self.ty()), axes).ty())
        })
    }

    /// With two axes exchanged.
    #[track_caller]
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        self.op("transpose", || {
            self.len(a.max(b))?;
            let mut axes: Vec<_> = (0..self.rank()).collect();
            axes.swap(a, b);
            self.permute(&axes)
        })
    }

    /// The part whose index on `axis` is in `range`, such as `2..5` or `1..`. A quantized row can be cut only between
    /// blocks.
    #[track_caller]
    pub fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        self.op("slice", || {
            let (own, range) = (self.ty(), bounded(range, self.len(axis)?));
            let is_within = range.start <= range.end && range.end <= own.shape[axis];
            ensure!(is_within, "{range:?} is not within axis {axis} of {own}");
            let block = if axis + 1 == own.shape.len() { own.dtype.block_len() } else { 1 };
            let whole_blocks = range.start.is_multiple_of(block) && range.end.is_multiple_of(block);
            ensure!(whole_blocks, "{range:?} would split the blocks of {own}");
            let mut ty = own;
            ty.shape[axis] = range.len();
            self.rearranged(Layout::Slice { axis, start: range.start }, ty)
        })
    }

    /// The part with this index on `axis`, without that axis.
    #[track_caller]
    pub fn at(self, axis: usize, index: usize) -> Result<Self> {
        self.op("at", || self.slice(axis, index..=index)?.squeeze(axis))
    }

    /// Every `step`th index of an axis, from the first.
    #[track_caller]
    pub fn step_by(self, axis: usize, step: usize) -> Result<Self> {
        self.op("step_by", || match self.len(axis)? {
            0 => Ok(self),
            _ => self.windows(axis, 1, step, 1)?.squeeze(axis + 1),
        })
    }

    /// Sliding windows: `axis` becomes `[count, size]`, and place `j` of window `i` is index `i·stride + j·dilation`.
    #[track_caller]
    pub fn windows(self, axis: usize, size: usize, stride: usize, dilation: usize) -> Result<Self> {
        self.op("windows", || {
            let (own, len, reach) = (self.ty(), self.len(axis)?, reach(size, stride, dilation)?);
            ensure!(reach <= len, "a window that spans {reach} does not fit axis {axis} of {own}");
            ensure!(!own.dtype.is_quantized() || axis + 1 < self.rank(), "windows would split the blocks of {own}");
            let shape = spliced(own.shape, axis..axis + 1, &[(len - reach) / stride + 1, size])?;
            self.rearranged(Layout::Windows { axis, stride, dilation }, TensorType::new(own.dtype, &shape)?)
        })
    }

    /// Reshapes some axes alone.
    pub(crate) fn regroup(self, axes: Range<usize>, lengths: &[usize]) -> Result<Self> {
        self.reshape(&spliced(self.shape(), axes, lengths)?)
    }

    /// Adds a layout that changes nothing unless it changes the shape.
    fn rearranged(self, layout: Layout, ty: TensorType) -> Result<Self> {
        if ty == self.ty() { Ok(self) } else { self.graph.add(Kind::Layout(layout), &[self], ty) }
    }
}

/// How many indices a window spans.
pub(crate) fn reach(size: usize, stride: usize, dilation: usize) -> Result<usize> {
    ensure!(size.min(stride).min(dilation) > 0, "size {size}, stride {stride} and dilation {dilation} must not be 0");
    Ok((size - 1).saturating_mul(dilation).saturating_add(1))
}

fn bounded(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match range.end_bound() {
        Bound::Included(&last) => start..last.saturating_add(1),
        Bound::Excluded(&end) => start..end,
        Bound::Unbounded => start..len,
    }
}

/// `len` indices of an axis of a view, from `start`.
pub(crate) fn part(whole: View, axis: usize, start: usize, len: usize) -> View {
    let mut shape = whole.shape;
    shape[axis] = len;
    Layout::Slice { axis, start }.apply(whole, shape).expect("strides express any slice")
}
