//! Integer operands, which go by way of the host: ggml aborts on an id out of range, and has no causal mask.

use super::lower::places;
use tensorite_base::{Buffer, DType, Error, Result, View, ensure};

/// `f16` zero and `-inf`.
const SEEN: [u8; 2] = [0, 0];
const MASKED: [u8; 2] = 0xfc00u16.to_ne_bytes();

/// An integer operand, and what ggml is given for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Indices {
    pub view: View,
    pub form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    /// The values in order as `i32`, each from `least` to just below `end`.
    Checked { least: i64, end: i64 },
    /// For each sequence, an `f16` mask of its queries by its keys, with room for so many keys.
    Mask { keys: usize },
}

impl Indices {
    /// The room for what ggml is given.
    pub(super) fn bytes(&self) -> usize {
        match self.form {
            Form::Checked { .. } => self.view.shape.elements().saturating_mul(4),
            Form::Mask { keys } => self.view.shape.elements().saturating_mul(keys).saturating_mul(2),
        }
    }

    /// The values in order, from a storage that starts at `start`.
    pub(super) fn read(&self, buffer: &dyn Buffer, start: usize) -> Result<Vec<i64>> {
        let mut bytes = vec![0; self.view.span().len()];
        buffer.read(start + self.view.offset, &mut bytes)?;
        let value = |place: usize| match self.view.dtype {
            DType::I32 => bytes[place..].first_chunk().map(|&bytes| i32::from_ne_bytes(bytes).into()),
            _ => bytes[place..].first_chunk().map(|&bytes| i64::from_ne_bytes(bytes)),
        };
        let values: Option<_> = places(&self.view.shape, &self.view.strides).map(value).collect();
        values.ok_or_else(|| Error::invalid(format!("{} does not hold integers", self.view)))
    }

    /// For a mask, how many keys of each sequence any query sees.
    pub(super) fn keys_in_use(&self, values: &[i64]) -> Option<Vec<usize>> {
        let Form::Mask { keys } = self.form else { return None };
        let in_use = |last: &[i64]| last.iter().map(|&last| seen(last, keys)).fold(0, usize::max);
        Some(values.chunks(self.view.shape.row_len()).map(in_use).collect())
    }

    /// Writes what ggml is given. A mask has `lengths` keys for each sequence, or else all.
    pub(super) fn write(&self, values: &[i64], lengths: Option<&[usize]>, to: &dyn Buffer, at: usize) -> Result<()> {
        match self.form {
            Form::Checked { least, end } => {
                let mut bytes = Vec::with_capacity(self.bytes());
                for &value in values {
                    ensure!((least..end).contains(&value), "the index {value} is not in {least}..{end}");
                    bytes.extend((value as i32).to_ne_bytes());
                }
                to.write(at, &bytes)
            }
            Form::Mask { keys } => {
                values.chunks(self.view.shape.row_len()).enumerate().try_for_each(|(index, lasts)| {
                    let len = lengths.map_or(keys, |lengths| lengths[index]);
                    let mut mask = vec![MASKED; lasts.len() * len];
                    for (query, &last) in lasts.iter().enumerate() {
                        mask[query * len..][..seen(last, len)].fill(SEEN);
                    }
                    to.write(at + index * lasts.len() * keys * 2, mask.as_flattened())
                })
            }
        }
    }
}

/// How many of the keys a query sees, given its last.
fn seen(last: i64, keys: usize) -> usize {
    last.saturating_add(1).clamp(0, keys as i64) as usize
}
