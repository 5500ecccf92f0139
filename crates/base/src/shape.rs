//! Shapes, written outermost first as in NumPy.

use crate::{DType, Error, Result, ensure};
use std::fmt;
use std::ops::{Deref, DerefMut};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 8;

/// One number for each axis, outermost first: a shape, or its strides. It reads as a slice.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Dims {
    rank: u8,
    // Unused entries stay zero, so that the derived comparisons hold.
    values: [usize; MAX_RANK],
}

impl Dims {
    /// Fails if there are more than [`MAX_RANK`] values.
    pub fn new(values: &[usize]) -> Result<Self> {
        ensure!(values.len() <= MAX_RANK, "a tensor has {} axes, and the limit is {MAX_RANK}", values.len());
        let mut dims = Self { rank: values.len() as u8, ..Self::default() };
        dims.copy_from_slice(values);
        Ok(dims)
    }

    /// How many values a tensor of this shape holds, or `usize::MAX` if that overflows.
    pub fn elements(&self) -> usize {
        self.iter().fold(1, |count, &len| count.saturating_mul(len))
    }

    /// The innermost length. A scalar counts as one row of one value.
    pub fn row_len(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }
}

impl<const N: usize> From<[usize; N]> for Dims {
    fn from(values: [usize; N]) -> Self {
        const { assert!(N <= MAX_RANK) };
        let mut dims = Self { rank: N as u8, ..Self::default() };
        dims.copy_from_slice(&values);
        dims
    }
}

impl Deref for Dims {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.values[..self.rank as usize]
    }
}

impl DerefMut for Dims {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.values[..self.rank as usize]
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &self[..])
    }
}

/// What a tensor is, apart from where it lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// How the values are stored.
    pub dtype: DType,
    /// The lengths, outermost first.
    pub shape: Dims,
}

impl TensorType {
    /// Fails if the shape has too many axes, splits a block, or is larger than memory can be.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let ty = Self { dtype, shape: Dims::new(shape)? };
        ty.bytes().map(|_| ty)
    }

    /// The bytes that the tensor takes with no gaps.
    pub fn bytes(&self) -> Result<usize> {
        let row = self.dtype.row_bytes(self.shape.row_len())?;
        // An empty axis must not hide an overflow among the others, whose products become strides.
        let bytes = (self.shape.iter().rev().skip(1))
            .try_fold(row.max(1), |bytes, &len| bytes.checked_mul(len.max(1)))
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or_else(|| Error::invalid(format!("a tensor {self} is larger than memory can be")))?;
        Ok(if self.shape.contains(&0) { 0 } else { bytes })
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.dtype, self.shape)
    }
}
