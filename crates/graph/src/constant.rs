//! Values that are known when the graph is built.

use crate::graph::{Graph, Kind, Value};
use std::{collections::HashMap, sync::Arc};
use tensorite_base::{DType, Result, TensorType, ensure};

/// The most values in a table that an op makes up for itself, such as the indices of a flip. It keeps a mistaken
/// length from taking all memory, and `f32` counts exactly this far.
const MAX_TABLE: usize = 1 << 24;

/// Each distinct constant, once.
#[derive(Debug, Default)]
pub(crate) struct Constants {
    bytes: Vec<Arc<[u8]>>,
    indices: HashMap<(TensorType, Arc<[u8]>), usize>,
}

impl Constants {
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn bytes(&self, index: usize) -> &Arc<[u8]> {
        &self.bytes[index]
    }

    pub(crate) fn index(&mut self, ty: TensorType, bytes: Arc<[u8]>) -> usize {
        *self.indices.entry((ty, Arc::clone(&bytes))).or_insert_with(|| {
            self.bytes.push(bytes);
            self.bytes.len() - 1
        })
    }
}

/// The values of a function at `0..len`.
pub(crate) fn table<T>(len: usize, value: impl FnMut(usize) -> T) -> Result<Vec<T>> {
    ensure!(len <= MAX_TABLE, "it needs a table of {len} values, and the limit is {MAX_TABLE}");
    Ok((0..len).map(value).collect())
}

impl Graph {
    /// These `f32` values, in row-major order. Each compiled graph keeps a copy, so make weights inputs.
    #[track_caller]
    pub fn constant(&self, shape: &[usize], values: &[f32]) -> Result<Value<'_>> {
        self.op("constant", || self.known(DType::F32, shape, values.len(), bytemuck::cast_slice(values)))
    }

    /// These `i32` values, likewise.
    #[track_caller]
    pub fn indices(&self, shape: &[usize], values: &[i32]) -> Result<Value<'_>> {
        self.op("indices", || self.known(DType::I32, shape, values.len(), bytemuck::cast_slice(values)))
    }

    /// One value everywhere. It takes no memory for its size.
    #[track_caller]
    pub fn full(&self, shape: &[usize], value: f32) -> Result<Value<'_>> {
        self.op("full", || self.constant(&[], &[value])?.broadcast(shape))
    }

    /// `0, 1, .. len - 1` in `f32`, for a `len` of up to 2²⁴.
    #[track_caller]
    pub fn arange(&self, len: usize) -> Result<Value<'_>> {
        self.op("arange", || self.constant(&[len], &table(len, |index| index as f32)?))
    }

    fn known(&self, dtype: DType, shape: &[usize], len: usize, bytes: &[u8]) -> Result<Value<'_>> {
        let ty = TensorType::new(dtype, shape)?;
        ensure!(ty.shape.elements() == len, "{len} values do not fill {shape:?}");
        let index = self.body.borrow_mut().constants.index(ty, bytes.into());
        self.add(Kind::Constant(index), &[], ty)
    }
}
