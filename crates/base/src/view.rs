//! Where an operand's values lie.

use crate::{DType, Dims, Error, Result, TensorType, ensure};
use std::{fmt, ops::Range};

/// A storage's index in its [`Program`](crate::Program).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StorageId(pub usize);

/// An operand's layout within a storage.
///
/// The value at index `i` lies at `offset + Σ i[axis] * strides[axis]`. A stride of 0 repeats values, which is how
/// inputs broadcast. In a quantized view the innermost stride is that of whole blocks, and they have no gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The storage that holds the values.
    pub storage: StorageId,
    /// The first value's distance from the storage's start, in bytes.
    pub offset: usize,
    /// How the values are stored.
    pub dtype: DType,
    /// The lengths, outermost first.
    pub shape: Dims,
    /// The distance between neighbours on each axis, in bytes.
    pub strides: Dims,
}

impl View {
    /// A tensor with no gaps at the start of a storage.
    pub fn contiguous(storage: StorageId, ty: TensorType) -> Self {
        let mut view = Self { storage, offset: 0, dtype: ty.dtype, shape: ty.shape, strides: ty.shape };
        let mut stride = ty.dtype.block_bytes();
        for axis in (0..view.rank()).rev() {
            view.strides[axis] = stride;
            stride = stride.saturating_mul(view.steps(axis).max(1));
        }
        view
    }

    /// The type and shape.
    pub fn ty(&self) -> TensorType {
        TensorType { dtype: self.dtype, shape: self.shape }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Whether the view holds no values.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// How many strides an axis spans: its length, counted in blocks on the innermost axis.
    fn steps(&self, axis: usize) -> usize {
        if axis + 1 == self.rank() { self.shape[axis] / self.dtype.block_len() } else { self.shape[axis] }
    }

    /// The steps and strides of the axes that move at all, outermost first.
    fn moving_axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        (0..self.rank()).map(|axis| (self.steps(axis), self.strides[axis])).filter(|&(steps, _)| steps > 1)
    }

    /// Whether the values lie in order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let next = |bytes: usize, (steps, stride)| (stride == bytes).then(|| bytes.saturating_mul(steps));
        self.is_empty() || self.moving_axes().rev().try_fold(self.dtype.block_bytes(), next).is_some()
    }

    /// Whether each innermost row lies in order with no gaps.
    pub fn has_dense_rows(&self) -> bool {
        self.shape.row_len() <= 1 || self.strides.last() == Some(&self.dtype.block_bytes())
    }

    /// The storage's bytes from the first that the view touches to the last. An overflow ends at `usize::MAX`.
    pub fn span(&self) -> Range<usize> {
        if self.is_empty() {
            return self.offset..self.offset;
        }
        let reach = |end: usize, (steps, stride): (usize, usize)| end.saturating_add(stride.saturating_mul(steps - 1));
        self.offset..self.moving_axes().fold(self.offset.saturating_add(self.dtype.block_bytes()), reach)
    }

    /// Whether the two views' spans meet. Views that interleave count as overlapping.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.storage == other.storage && {
            let (a, b) = (self.span(), other.span());
            a.start.max(b.start) < a.end.min(b.end)
        }
    }

    /// Whether each index has bytes of its own, as an output's must.
    pub(crate) fn is_injective(&self) -> bool {
        let mut axes: Vec<_> = self.moving_axes().collect();
        axes.sort_by_key(|&(_, stride)| stride);
        let next = |bytes: usize, (steps, stride): (usize, usize)| {
            (stride >= bytes).then(|| stride.saturating_mul(steps - 1).saturating_add(bytes))
        };
        self.is_empty() || axes.into_iter().try_fold(self.dtype.block_bytes(), next).is_some()
    }

    /// The same values in the same order under another shape, or `None` if strides cannot express that.
    pub fn reshape(&self, shape: Dims) -> Option<Self> {
        let ty = TensorType::new(self.dtype, &shape).ok().filter(|_| shape.elements() == self.shape.elements())?;
        let mut view = Self { offset: self.offset, ..Self::contiguous(self.storage, ty) };
        if self.is_contiguous() {
            return Some(view);
        }
        // Walk outwards, cutting the new axes from runs of old axes that step evenly.
        let mut old = self.moving_axes().rev();
        let (mut left, mut stride) = (1, 0);
        for axis in (0..view.rank()).rev() {
            let steps = view.steps(axis);
            if steps == 1 {
                continue;
            }
            while !usize::is_multiple_of(left, steps) {
                let (more, next) = old.next()?;
                if left == 1 {
                    stride = next;
                } else if Some(next) != stride.checked_mul(left) {
                    return None;
                }
                left *= more;
            }
            view.strides[axis] = stride;
            (left, stride) = (left / steps, stride.saturating_mul(steps));
        }
        (!view.dtype.is_quantized() || view.has_dense_rows()).then_some(view)
    }

    /// The view repeated to fill `shape`, by NumPy's rules.
    pub fn broadcast(&self, shape: Dims) -> Result<Self> {
        let refusal = || Error::invalid(format!("cannot broadcast {} to {shape}", self.ty()));
        let added = shape.len().checked_sub(self.rank()).ok_or_else(refusal)?;
        let mut strides = shape;
        for (axis, stride) in strides.iter_mut().enumerate() {
            *stride = match axis.checked_sub(added) {
                Some(own) if self.shape[own] == shape[axis] => self.strides[own],
                Some(own) if self.shape[own] != 1 => return Err(refusal()),
                _ => 0,
            };
        }
        Ok(Self { shape, strides, ..*self })
    }

    /// Checks that the view is well formed and lies within a storage of `bytes`.
    pub(crate) fn check(&self, bytes: usize) -> Result<()> {
        self.ty().bytes()?;
        ensure!(self.strides.len() == self.rank(), "{self} needs one stride for each axis");
        ensure!(!self.dtype.is_quantized() || self.has_dense_rows(), "{self} has gaps between the blocks of a row");
        let align = if self.dtype.is_quantized() { 2 - self.dtype.block_bytes() % 2 } else { self.dtype.block_bytes() };
        let mut distances = self.moving_axes().map(|(_, stride)| stride).chain([self.offset]);
        ensure!(distances.all(|bytes| bytes.is_multiple_of(align)), "{self} is not aligned to {align} bytes");
        // A span that overflows ends at `usize::MAX`, which must not pass for the end of a storage of that size.
        let end = self.span().end;
        ensure!(end <= bytes && end < usize::MAX, "{self} reaches past the {bytes} bytes of its storage");
        Ok(())
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.storage.0)?;
        if self.offset != 0 {
            write!(f, "+{}", self.offset)?;
        }
        write!(f, " {}", self.ty())?;
        if self.strides.len() != self.rank() || !self.is_contiguous() {
            write!(f, " by {}", self.strides)?;
        }
        Ok(())
    }
}
