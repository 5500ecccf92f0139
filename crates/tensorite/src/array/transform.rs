//! What weights need between a file and a device: another type, shape or order of axes.

use crate::{Array, DType, Element, Result, TensorType, ensure};
use std::borrow::Cow;
use tensorite_quant::{dequantize, quantize};

impl Array {
    /// The values converted to another type. Floats round to nearest, and integers saturate and round toward zero.
    /// A quantized type needs rows of whole blocks, and gets the search that converting a model uses.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.converted(dtype).map(Cow::into_owned).map_err(|error| error.context("cast"))
    }

    pub(super) fn converted(&self, dtype: DType) -> Result<Cow<'_, Self>> {
        let shape = self.shape();
        Ok(Cow::Owned(match (self.dtype(), dtype) {
            (from, to) if from == to => return Ok(Cow::Borrowed(self)),
            (DType::I32, DType::I64) => self.map(|value: i32| i64::from(value))?,
            (DType::I64, DType::I32) => self.map(|value: i64| value.clamp(i32::MIN.into(), i32::MAX.into()) as i32)?,
            (DType::I32, DType::F32) => self.map(|value: i32| value as f32)?,
            (DType::I64, DType::F32) => self.map(|value: i64| value as f32)?,
            (DType::F32, DType::I32) => self.map(|value: f32| value as i32)?,
            (DType::F32, DType::I64) => self.map(|value: f32| value as i64)?,
            (DType::F32, to) => {
                let mut result = Self::zeros(to, &shape)?;
                quantize(to, self.as_slice()?, result.as_bytes_mut()).map(|()| result)?
            }
            (from, DType::F32) => {
                let mut result = Self::zeros(DType::F32, &shape)?;
                dequantize(from, self.as_bytes(), result.as_mut_slice()?).map(|()| result)?
            }
            (_, to) => self.converted(DType::F32)?.converted(to)?.into_owned(),
        }))
    }

    fn map<T: Element, U: Element>(&self, convert: impl Fn(T) -> U) -> Result<Self> {
        Self::collect(&self.shape(), self.as_slice()?.iter().copied().map(convert))
    }

    /// The same values in the same order under another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let ty = TensorType::new(self.dtype(), shape).map_err(|error| error.context("reshape"))?;
        let own = self.shape();
        ensure!(ty.shape.elements() == own.elements(), "reshape: {own} and {shape:?} hold different numbers of values");
        Ok(Self { ty, ..self })
    }

    /// A copy with the axes in another order: axis `i` of the result is axis `axes[i]` of this array. The innermost
    /// axis of a quantized array cannot move.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let TensorType { dtype, shape } = self.ty;
        let each_once = axes.len() == shape.len() && (0..shape.len()).all(|axis| axes.contains(&axis));
        ensure!(each_once, "permute: {axes:?} does not name each axis of {shape} once");
        let rows_stay = axes.last().is_none_or(|&axis| axis + 1 == shape.len());
        ensure!(rows_stay || dtype.block_len() == 1, "permute: {axes:?} would split the blocks of {}", self.ty);

        let lens: Vec<_> = axes.iter().map(|&axis| shape[axis]).collect();
        let mut result = Self::zeros(dtype, &lens)?;
        if self.bytes > 0 {
            let stride = |axis: usize| self.bytes / shape[..=axis].iter().product::<usize>();
            // Axes of length 1 move nothing, and a row that stays innermost is copied whole.
            let moving: Vec<_> = axes.iter().copied().filter(|&axis| shape[axis] > 1).collect();
            let outer = if moving.is_sorted() { &[] } else { &moving[..] };
            let outer = outer.strip_suffix(&[shape.len().saturating_sub(1)]).unwrap_or(outer);
            let walk: Vec<_> = outer.iter().map(|&axis| (shape[axis], stride(axis))).collect();
            gather(self.as_bytes(), &walk, result.as_bytes_mut());
        }
        Ok(result)
    }
}

/// Fills `into` by walking axes of these lengths and byte strides. What is left within them is contiguous.
fn gather(from: &[u8], axes: &[(usize, usize)], into: &mut [u8]) {
    let Some((&(len, stride), inner)) = axes.split_first() else { return into.copy_from_slice(&from[..into.len()]) };
    for (index, part) in into.chunks_exact_mut(into.len() / len).enumerate() {
        gather(&from[index * stride..], inner, part);
    }
}
