//! Rearranges tensors as they are read.

use super::shards::Stored;
use tensorite_base::{Result, Source};

/// Tensors of one size, one after another: GGUF keeps a layer's experts in one tensor.
pub(super) struct Stacked {
    pub(super) parts: Vec<Stored>,
    pub(super) part_bytes: usize,
}

impl Source for Stacked {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        for_each_unit(self.part_bytes, offset, into, |part, offset, into| self.parts[part].read_at(offset, into))
    }
}

/// A query or key projection, with the rows of each head's two halves dealt alternately: 0, n/2, 1, n/2 + 1, ...
///
/// Rope then finds its pairs side by side. Scores do not change, since queries and keys are reordered alike.
pub(super) struct Interleaved {
    pub(super) stored: Stored,
    pub(super) row_bytes: usize,
    pub(super) head_size: usize,
}

impl Source for Interleaved {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        for_each_unit(self.row_bytes, offset, into, |row, offset, into| {
            let place = row % self.head_size;
            let from = row - place + place / 2 + place % 2 * self.head_size / 2;
            self.stored.read_at(from * self.row_bytes + offset, into)
        })
    }
}

/// Cuts a read at multiples of `unit`, and gives each piece with its unit's number and its offset there.
fn for_each_unit(
    unit: usize,
    mut offset: usize,
    mut into: &mut [u8],
    read: impl Fn(usize, usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    while !into.is_empty() {
        let piece;
        (piece, into) = into.split_at_mut(into.len().min(unit - offset % unit));
        read(offset / unit, offset % unit, piece)?;
        offset += piece.len();
    }
    Ok(())
}
