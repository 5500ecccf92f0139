//! Ops that rearrange a tensor without computing: they lower to an operand's offset and strides.

use crate::graph::{Kind, Value};
use std::ops::Range;
use tensorite_base::{Dims, Error, Result, StorageId, TensorType, View, ensure};

/// A rearrangement. The node that holds it has the resulting shape.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout {
    Reshape,
    Broadcast,
    Permute(Dims),
    Slice { axis: usize, start: usize },
}

impl Layout {
    /// The rearranged view, or `None` for a reshape that strides cannot express.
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
        }
    }
}

/// The layout of a tensor that has no storage yet.
pub(crate) fn unplaced(ty: TensorType) -> View {
    View::contiguous(StorageId(0), ty)
}

/// Checks that `axes` is an order that `ty` can take.
pub(crate) fn permutation(ty: TensorType, axes: &[usize]) -> Result<Dims> {
    let rank = ty.shape.len();
    let complete = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
    ensure!(complete, "permute: {axes:?} does not name each axis of {} once", ty.shape);
    ensure!(!ty.dtype.is_quantized() || axes[rank - 1] == rank - 1, "permute: {axes:?} would split the blocks of {ty}");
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
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let ty = TensorType::new(self.dtype(), shape).map_err(|error| error.context("reshape"))?;
        let own = self.shape();
        ensure!(ty.shape.elements() == own.elements(), "reshape: {own} and {shape:?} hold different numbers of values");
        self.rearranged(Layout::Reshape, ty)
    }

    /// The values repeated to fill `shape`, by NumPy's rules.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        let ty = TensorType::new(self.dtype(), shape).map_err(|error| error.context("broadcast"))?;
        unplaced(self.ty()).broadcast(ty.shape)?;
        self.rearranged(Layout::Broadcast, ty)
    }

    /// The axes in another order: axis `i` of the result is axis `axes[i]` of this value.
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        let axes = permutation(self.ty(), axes)?;
        if axes.is_sorted() {
            return Ok(self);
        }
        self.graph.add(Kind::Layout(Layout::Permute(axes)), &[self], permuted(unplaced(self.ty()), axes).ty())
    }

    /// The part whose index on `axis` is in `range`. A quantized row can be cut only between blocks.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let own = self.ty();
        let len = *own.shape.get(axis).ok_or_else(|| Error::invalid(format!("slice: {own} has no axis {axis}")))?;
        ensure!(range.start <= range.end && range.end <= len, "slice: {range:?} is not within axis {axis} of {own}");
        let block = if axis + 1 == own.shape.len() { own.dtype.block_len() } else { 1 };
        let whole_blocks = range.start.is_multiple_of(block) && range.end.is_multiple_of(block);
        ensure!(whole_blocks, "slice: {range:?} would split the blocks of {own}");
        let mut ty = own;
        ty.shape[axis] = range.len();
        self.rearranged(Layout::Slice { axis, start: range.start }, ty)
    }

    /// Adds a layout that changes nothing unless it changes the shape.
    fn rearranged(self, layout: Layout, ty: TensorType) -> Result<Self> {
        if ty == self.ty() { Ok(self) } else { self.graph.add(Kind::Layout(layout), &[self], ty) }
    }
}
