//! Where a weight's bytes lie in a file, which may join several weights in one tensor or split one over several.

use std::ops::Range;
use tensorite::{Error, Result, Source, TensorType, gguf};

pub(crate) struct Stored<'a> {
    /// Its name in a graph.
    pub(crate) name: String,
    pub(crate) ty: TensorType,
    /// It is these bytes of each of these tensors, one after another.
    bytes: Range<usize>,
    tensors: Vec<gguf::Tensor<'a>>,
}

impl<'a> Stored<'a> {
    pub(crate) fn whole(tensor: gguf::Tensor<'a>) -> Result<Self> {
        let ty = tensor.ty()?;
        Ok(Self { name: tensor.name().to_owned(), ty, bytes: 0..ty.bytes()?, tensors: vec![tensor] })
    }

    /// Part of a whole tensor, along its outer axis.
    pub(crate) fn rows(&self, name: String, rows: Range<usize>) -> Result<Self> {
        let (row, mut ty) = (self.ty.bytes()? / self.ty.shape[0], self.ty);
        ty.shape[0] = rows.len();
        Ok(Self { name, ty, bytes: rows.start * row..rows.end * row, tensors: self.tensors.clone() })
    }

    /// Whole tensors of one shape, on a new outer axis. There is at least one.
    pub(crate) fn stack(name: String, parts: Vec<Self>) -> Result<Self> {
        let Self { ty, bytes, name: first, .. } = &parts[0];
        if let Some(Self { name, .. }) = parts.iter().find(|part| part.ty != *ty) {
            return Err(Error::unsupported(format!("the tensors {first} and {name} are experts that differ in type")));
        }
        let (ty, bytes) = (TensorType::new(ty.dtype, &[&[parts.len()], &ty.shape[..]].concat())?, bytes.clone());
        Ok(Self { name, ty, bytes, tensors: parts.into_iter().flat_map(|part| part.tensors).collect() })
    }
}

impl Source for Stored<'_> {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        read_runs(&self.bytes, offset, into, |index, start, run| self.tensors[index].read_at(start, run))
    }
}

/// Reads from a sequence of runs, each of which is the same `bytes` of something else. `read` is given a run's number.
pub(crate) fn read_runs(
    bytes: &Range<usize>,
    mut offset: usize,
    mut into: &mut [u8],
    read: impl Fn(usize, usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    while !into.is_empty() {
        let (index, start) = (offset / bytes.len(), bytes.start + offset % bytes.len());
        let (run, rest) = into.split_at_mut(into.len().min(bytes.end - start));
        read(index, start, run)?;
        (offset, into) = (offset + run.len(), rest);
    }
    Ok(())
}
