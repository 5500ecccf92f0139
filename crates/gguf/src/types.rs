//! Every tensor type of ggml 1.0, so that a file can be listed and checked even if it cannot be run.

use std::borrow::Cow;
use tensorite_base::{DType, Error, Result};

/// The types that [`DType`] lacks: number, name, values in a block, and its bytes.
const OTHERS: &[(u32, &str, usize, usize)] =
    &[(9, "q8_1", 32, 36), (15, "q8_k", 256, 292), (24, "i8", 1, 1), (25, "i16", 1, 2), (28, "f64", 1, 8)];

/// Types that ggml once had.
const WITHDRAWN: &[(u32, &str)] = &[
    (4, "q4_2"),
    (5, "q4_3"),
    (31, "q4_0_4_4"),
    (32, "q4_0_4_8"),
    (33, "q4_0_8_8"),
    (36, "iq4_nl_4_4"),
    (37, "iq4_nl_4_8"),
    (38, "iq4_nl_8_8"),
];

/// A current type's name, values in a block, and its bytes.
fn current(id: u32) -> Option<(&'static str, usize, usize)> {
    let ours = DType::from_id(id).map(|dtype| (dtype.name(), dtype.block_len(), dtype.block_bytes()));
    ours.or_else(|| OTHERS.iter().find(|other| other.0 == id).map(|&(_, name, len, bytes)| (name, len, bytes)))
}

fn withdrawn(id: u32) -> Option<&'static str> {
    WITHDRAWN.iter().find(|old| old.0 == id).map(|old| old.1)
}

pub(crate) fn name(id: u32) -> Cow<'static, str> {
    current(id)
        .map(|known| known.0)
        .or_else(|| withdrawn(id))
        .map_or_else(|| format!("unknown({id})").into(), Cow::from)
}

/// The type with this number, or why tensors of it cannot be used.
pub(crate) fn dtype(id: u32, tensor: &str) -> Result<DType> {
    DType::from_id(id).ok_or_else(|| {
        let why = match (current(id), withdrawn(id)) {
            (Some(_), _) => "which Tensorite does not support",
            (_, Some(_)) => "which ggml has withdrawn",
            _ => "which is newer than this release, or not ggml's",
        };
        Error::unsupported(format!("the tensor {tensor:?} has type {}, {why}; use a file of another type", name(id)))
    })
}

/// The size of a tensor, if its type's is known.
pub(crate) fn tensor_bytes(id: u32, shape: &[usize]) -> Result<Option<usize>> {
    let Some((name, block_len, block_bytes)) = current(id) else { return Ok(None) };
    let (&row, outer) = shape.split_last().unwrap_or((&1, &[]));
    if !row.is_multiple_of(block_len) {
        return Err(Error::malformed(format!("a row of {row} is not a whole number of {name} blocks of {block_len}")));
    }
    // An empty axis must not hide an overflow among the others.
    let bytes =
        outer.iter().chain(&[row / block_len]).try_fold(block_bytes, |bytes, &len| bytes.checked_mul(len.max(1)));
    match bytes.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(bytes) => Ok(Some(if shape.contains(&0) { 0 } else { bytes })),
        None => Err(Error::malformed(format!("the shape {shape:?} is larger than any file"))),
    }
}
