//! A view joined to its memory, read and written a row at a time. All knowledge of strides and types is here.

use crate::memory::{Memory, zeros};
use tensorite_base::{Buffer, DType, Dims, Result, View};

#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    memory: &'a Memory,
    view: View,
}

/// Every index of a shape, with the innermost axis moving fastest.
pub(crate) fn indices(shape: &[usize]) -> impl Iterator<Item = Dims> + use<> {
    let shape = dims(shape);
    (0..shape.elements()).map(move |mut rest| {
        let mut index = shape;
        for place in index.iter_mut().rev() {
            (rest, *place) = (rest / *place, rest % *place);
        }
        index
    })
}

fn dims(part: &[usize]) -> Dims {
    Dims::new(part).expect("part of a shape is within the limit on axes")
}

impl<'a> Tensor<'a> {
    /// The view of a storage that starts `base` bytes into `memory`.
    pub(crate) fn new(memory: &'a Memory, base: usize, mut view: View) -> Self {
        view.offset += base;
        if view.is_empty() {
            // Nothing constrains the strides of an empty view, so stepping along them could overflow.
            view.strides.fill(0);
        }
        Self { memory, view }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.view.dtype
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.view.shape
    }

    /// The lengths outside the `inner` innermost axes.
    pub(crate) fn outer(&self, inner: usize) -> &[usize] {
        &self.shape()[..self.view.rank().saturating_sub(inner)]
    }

    /// The part at an index of the outermost axes: NumPy's `self[i, j]`.
    pub(crate) fn at(&self, index: &[usize]) -> Self {
        let View { offset, shape, strides, .. } = self.view;
        let offset = offset + index.iter().zip(strides.iter()).map(|(i, stride)| i * stride).sum::<usize>();
        let (shape, strides) = (dims(&shape[index.len()..]), dims(&strides[index.len()..]));
        Self { view: View { offset, shape, strides, ..self.view }, ..*self }
    }

    pub(crate) fn swap_axes(mut self, a: usize, b: usize) -> Self {
        self.view.shape.swap(a, b);
        self.view.strides.swap(a, b);
        self
    }

    /// The innermost rows, in order. A scalar is one row.
    pub(crate) fn rows(self) -> impl Iterator<Item = Self> {
        indices(self.outer(1)).map(move |index| self.at(&index))
    }

    /// All values of a float or quantized type, row after row.
    pub(crate) fn values(self) -> Result<Vec<f32>> {
        let mut values = zeros(self.view.shape.elements())?;
        for (into, row) in values.chunks_mut(self.view.shape.row_len().max(1)).zip(self.rows()) {
            tensorite_quant::dequantize(self.dtype(), &row.bytes()?, into)?;
        }
        Ok(values)
    }

    /// Where each value or block of a row starts.
    fn places(&self) -> impl Iterator<Item = usize> + use<> {
        let (offset, stride) = (self.view.offset, self.view.strides.last().copied().unwrap_or(0));
        (0..).map(move |i| offset + i * stride)
    }

    /// A row's bytes, without its gaps.
    pub(crate) fn bytes(&self) -> Result<Vec<u8>> {
        let mut row = zeros(self.view.ty().bytes()?)?;
        if self.view.is_contiguous() {
            self.memory.read(self.view.offset, &mut row)?;
        } else {
            let (memory, size) = (self.memory.bytes(), self.dtype().block_bytes());
            for (value, place) in row.chunks_mut(size).zip(self.places()) {
                value.copy_from_slice(&memory[place..][..size]);
            }
        }
        Ok(row)
    }

    pub(crate) fn set_bytes(&self, row: &[u8]) -> Result<()> {
        if self.view.is_contiguous() {
            return self.memory.write(self.view.offset, row);
        }
        let (mut memory, size) = (self.memory.bytes_mut(), self.dtype().block_bytes());
        for (value, place) in row.chunks(size).zip(self.places()) {
            memory[place..][..size].copy_from_slice(value);
        }
        Ok(())
    }

    /// The same as `f64`.
    pub(crate) fn floats(&self) -> Result<Vec<f64>> {
        collect(self.values()?.into_iter().map(f64::from))
    }

    pub(crate) fn set_floats(&self, values: impl ExactSizeIterator<Item = f64>) -> Result<()> {
        let mut row = zeros(self.view.ty().bytes()?)?;
        tensorite_quant::round(self.dtype(), &collect(values.map(|value| value as f32))?, &mut row)?;
        self.set_bytes(&row)
    }

    /// A row of an integer type.
    pub(crate) fn integers(&self) -> Result<Vec<i64>> {
        let row = self.bytes()?;
        match self.dtype() {
            DType::I32 => collect(row.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into())),
            _ => collect(row.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes))),
        }
    }

    /// Stores a row of integers, saturating.
    pub(crate) fn set_integers(&self, values: impl ExactSizeIterator<Item = i64>) -> Result<()> {
        let narrow = |value: i64| value.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        match self.dtype() {
            DType::I32 => self.set_bytes(collect(values.map(|value| narrow(value).to_le_bytes()))?.as_flattened()),
            _ => self.set_bytes(collect(values.map(i64::to_le_bytes))?.as_flattened()),
        }
    }
}

/// `Iterator::collect`, failing with an error when memory runs out.
pub(crate) fn collect<T: bytemuck::Zeroable>(values: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut all = zeros(values.len())?;
    all.iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
    Ok(all)
}
