//! A matrix that is larger than its device's buffers lies there in pieces, each of some of its rows.

use crate::stored::read_runs;
use std::ops::Range;
use tensorite::{Device, Result, Source, TensorType};

/// Kernels work on tiles of rows, so pieces end with a whole one.
const TILE: usize = 64;

/// One buffer's worth of a weight.
pub(crate) struct Piece {
    /// In a graph: the weight's name, with the rows in brackets unless they are all.
    pub(crate) name: String,
    pub(crate) ty: TensorType,
    /// Its bytes among the `stride` of each matrix. Experts are a stack of them.
    bytes: Range<usize>,
    stride: usize,
}

/// The rows that a piece of this matrix, or stack of them, may have. `None` if it fits whole, or if no cut would help.
pub(crate) fn most_rows(ty: TensorType, device: &Device) -> Option<usize> {
    let ([.., rows, _], bytes) = (&ty.shape[..], ty.bytes().ok()?) else { return None };
    let most = device.info().largest_buffer().filter(|&largest| bytes > largest)? / (bytes / rows);
    [most - most % TILE, most].into_iter().find(|&rows| rows > 0)
}

/// A weight in pieces of `most` rows, or whole.
pub(crate) fn cut(name: &str, ty: TensorType, most: Option<usize>) -> Result<Vec<Piece>> {
    let Some(most) = most else {
        return Ok(vec![Piece { name: name.to_owned(), ty, bytes: 0..ty.bytes()?, stride: 0 }]);
    };
    let axis = ty.shape.len() - 2;
    let (rows, row) = (ty.shape[axis], TensorType::new(ty.dtype, &[ty.shape.row_len()])?.bytes()?);
    let pieces = (0..rows).step_by(most).map(|start| {
        let (end, mut ty) = (rows.min(start + most), ty);
        ty.shape[axis] = end - start;
        Piece { name: format!("{name}[{start}..{end}]"), ty, bytes: start * row..end * row, stride: rows * row }
    });
    Ok(pieces.collect())
}

/// The weight that a graph's input is, or is a piece of.
pub(crate) fn weight_of(input: &str) -> &str {
    input.split_once('[').map(|(weight, _)| weight).filter(|weight| weight.ends_with(".weight")).unwrap_or(input)
}

/// A piece's bytes, given those of its weight.
pub(crate) struct Within<'a>(pub(crate) &'a Piece, pub(crate) &'a dyn Source);

impl Source for Within<'_> {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let Self(Piece { bytes, stride, .. }, weight) = self;
        read_runs(bytes, offset, into, |matrix, start, run| weight.read_at(matrix * stride + start, run))
    }
}
