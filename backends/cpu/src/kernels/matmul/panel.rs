//! Packing: 16 rows of weights become a *panel*, in which each row is one lane.
//!
//! A packed block is the standard block with every field, a scale or four bytes, replaced by that field of
//! all 16 rows. So the field at offset `o` lies at `16 * o`, the size is unchanged, and one load gives a vector that
//! needs no shuffle and whose sums need no horizontal addition. Rows that fill no panel keep the standard layout.

use super::formats::Fields;
use crate::memory::Memory;
use crate::simd::LANES;
use tensorite_base::{DType, StorageId, TensorType, View};

/// The columns that the kernels take at once. A panel's part of this depth is a *slab*.
pub(super) const SLAB: usize = 256;

/// The most bytes that a slab takes.
pub(super) const SLAB_BYTES: usize = LANES * SLAB * size_of::<f32>();

pub(super) const fn slab_bytes(dtype: DType) -> usize {
    LANES * SLAB / dtype.block_len() * dtype.block_bytes()
}

/// No format's block takes more bytes.
const LARGEST_BLOCK: usize = 256;

/// What one panel holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Packing {
    dtype: DType,
    row_bytes: usize,
}

impl Packing {
    fn of_rows(ty: TensorType) -> Option<Self> {
        let row_bytes = ty.dtype.row_bytes(ty.shape.row_len()).ok().filter(|&bytes| bytes > 0)?;
        with_format!(ty.dtype, |F| Self { dtype: ty.dtype, row_bytes }).filter(|_| ty.shape.len() >= 2)
    }

    /// How to pack a whole weight, unless it has no panel or one would straddle two matrices.
    pub(crate) fn of_weight(ty: TensorType) -> Option<Self> {
        let packing = Self::of_view(&View::contiguous(StorageId(0), ty))?;
        (ty.shape.elements() / ty.shape.row_len() >= LANES).then_some(packing)
    }

    /// The packing of its storage in which a view's matrices are runs of panels, if there is one.
    pub(crate) fn of_view(view: &View) -> Option<Self> {
        let packing = Self::of_rows(view.ty())?;
        let rows = view.rank() - 2;
        let moving = (0..rows).filter(|&axis| view.shape[axis] > 1);
        let mut starts = moving.map(|axis| view.strides[axis]).chain([view.offset]);
        let dense = view.has_dense_rows() && (view.shape[rows] <= 1 || view.strides[rows] == packing.row_bytes);
        (dense && starts.all(|bytes| bytes.is_multiple_of(packing.panel_bytes()))).then_some(packing)
    }

    pub(crate) fn panel_bytes(self) -> usize {
        LANES.saturating_mul(self.row_bytes)
    }

    pub(crate) fn pack(self, rows: &[u8], panel: &mut [u8]) {
        // Slab by slab, so that the 16 passes over it stay in the first-level cache.
        let piece = SLAB / self.dtype.block_len() * self.dtype.block_bytes();
        for (index, slab) in panel.chunks_mut(LANES * piece).enumerate() {
            for (lane, row) in rows.chunks_exact(self.row_bytes).enumerate() {
                pack_row(self.dtype, &row[index * piece..][..slab.len() / LANES], lane, slab);
            }
        }
    }

    pub(crate) fn unpack(self, panel: &[u8], rows: &mut [u8]) {
        for (lane, row) in rows.chunks_exact_mut(self.row_bytes).enumerate() {
            with_format!(self.dtype, |F| from_lane::<F>(panel, lane, row));
        }
    }

    /// The standard bytes of the row at `offset`, unpacked into `spare` if need be.
    pub(crate) fn row<'a>(
        self,
        memory: &'a Memory,
        storage: StorageId,
        offset: usize,
        spare: &'a mut [u8],
    ) -> &'a [u8] {
        if !memory.is_packed(storage, offset) {
            return memory.read(storage, offset, self.row_bytes);
        }
        let (within, row) = (offset % self.panel_bytes(), &mut spare[..self.row_bytes]);
        let panel = memory.read(storage, offset - within, self.panel_bytes());
        with_format!(self.dtype, |F| from_lane::<F>(panel, within / self.row_bytes, row));
        row
    }
}

/// Writes whole standard blocks into one lane of as many packed ones.
pub(super) fn pack_row(dtype: DType, row: &[u8], lane: usize, packed: &mut [u8]) {
    with_format!(dtype, |F| into_lane::<F>(row, lane, packed));
}

/// Calls `field` with the offset and the size of each of a block's fields.
#[inline(always)]
fn each_field<F: Fields>(mut field: impl FnMut(usize, usize)) {
    let words = if F::NARROW.start == 0 { F::NARROW.end..F::BYTES } else { 0..F::NARROW.start };
    let narrow = F::NARROW.len().clamp(1, 2);
    (0..F::NARROW.len() / narrow).for_each(|index| field(F::NARROW.start + narrow * index, narrow));
    (0..words.len() / 4).for_each(|index| field(words.start + 4 * index, 4));
}

fn into_lane<F: Fields>(row: &[u8], lane: usize, packed: &mut [u8]) {
    let (lane, spare) = (lane % LANES, &mut [0; LARGEST_BLOCK][..F::BYTES]);
    for (mut block, packed) in row.chunks_exact(F::BYTES).zip(packed.chunks_exact_mut(LANES * F::BYTES)) {
        if let Some([rearrange, _]) = F::REARRANGED {
            rearrange(block, spare);
            block = spare;
        }
        each_field::<F>(
            #[inline(always)]
            |at, size| packed[LANES * at + size * lane..][..size].copy_from_slice(&block[at..][..size]),
        );
    }
}

fn from_lane<F: Fields>(packed: &[u8], lane: usize, row: &mut [u8]) {
    let (lane, spare) = (lane % LANES, &mut [0; LARGEST_BLOCK][..F::BYTES]);
    for (block, packed) in row.chunks_exact_mut(F::BYTES).zip(packed.chunks_exact(LANES * F::BYTES)) {
        each_field::<F>(
            #[inline(always)]
            |at, size| spare[at..][..size].copy_from_slice(&packed[LANES * at + size * lane..][..size]),
        );
        match F::REARRANGED {
            Some([_, restore]) => restore(spare, block),
            None => block.copy_from_slice(spare),
        }
    }
}
