//! Where a weight's bytes lie in a file, which may join several weights in one tensor or split one over several.

use std::ops::Range;
use tensorite::{Error, Result, Source, TensorType, gguf};

#[derive(Clone)]
pub(crate) struct Stored<'a> {
    /// Its name in a graph.
    pub(crate) name: String,
    pub(crate) ty: TensorType,
    place: Place<'a>,
}

#[derive(Clone)]
enum Place<'a> {
    Whole(gguf::Tensor<'a>),
    /// Others of one size, end to end.
    Stack(Vec<Stored<'a>>),
    /// These bytes of every `stride` of another.
    Part {
        whole: Box<Stored<'a>>,
        bytes: Range<usize>,
        stride: usize,
    },
}

impl<'a> Stored<'a> {
    /// A tensor, seen as this type of the same size.
    pub(crate) fn whole(tensor: gguf::Tensor<'a>, ty: TensorType) -> Self {
        Self { name: tensor.name().to_owned(), ty, place: Place::Whole(tensor) }
    }

    /// These `rows` of every `period` along an axis.
    pub(crate) fn rows(&self, name: String, axis: usize, rows: &Range<usize>, period: usize) -> Result<Self> {
        let (row, mut ty) = (self.ty.bytes()? / self.ty.shape[..=axis].iter().product::<usize>(), self.ty);
        ty.shape[axis] = ty.shape[axis] / period * rows.len();
        let (whole, bytes) = (Box::new(self.clone()), rows.start * row..rows.end * row);
        Ok(Self { name, ty, place: Place::Part { whole, bytes, stride: period * row } })
    }

    /// The same bytes, under another name.
    pub(crate) fn renamed(&self, name: String) -> Self {
        Self { name, ..self.clone() }
    }

    /// Tensors of one shape, on a new outer axis. There is at least one.
    pub(crate) fn stack(name: String, parts: Vec<Self>) -> Result<Self> {
        let Self { ty, name: first, .. } = &parts[0];
        if let Some(Self { name, .. }) = parts.iter().find(|part| part.ty != *ty) {
            return Err(Error::unsupported(format!("the tensors {first} and {name} are experts that differ in type")));
        }
        let ty = TensorType::new(ty.dtype, &[&[parts.len()], &ty.shape[..]].concat())?;
        Ok(Self { name, ty, place: Place::Stack(parts) })
    }
}

impl Source for Stored<'_> {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        match &self.place {
            Place::Whole(tensor) => tensor.read_at(offset, into),
            Place::Stack(parts) => read_runs(&(0..parts[0].ty.bytes()?), offset, into, |index, start, run| {
                parts[index].read_at(start, run)
            }),
            Place::Part { whole, bytes, stride } => {
                read_runs(bytes, offset, into, |index, start, run| whole.read_at(index * stride + start, run))
            }
        }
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
