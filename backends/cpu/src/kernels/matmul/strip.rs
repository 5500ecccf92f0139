//! What a product kernel is given: some rows of one weight matrix, some tokens, and a tile to add their products to.

use super::panel::{SLAB, pack_row};
use crate::memory::Memory;
use crate::simd::{Floats, LANES};
use tensorite_base::View;

/// Rows of one weight matrix.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub memory: &'a Memory<'a>,
    pub view: &'a View,
    /// Of the first row, which starts a panel.
    pub offset: usize,
    pub rows: usize,
}

/// Tokens, prepared for the weights' format.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    /// From the first token's record for the first slab. Readable for a whole tile past the last token.
    pub records: &'a [i32],
    /// From one slab's records to the next's.
    pub slab_stride: usize,
    pub count: usize,
}

/// Sums, one row for each token and one vector for each panel, with spare rows to fill the kernels' last tile.
pub(super) struct Tile<'a> {
    pub sums: &'a mut [Floats],
    /// Vectors in a row.
    pub stride: usize,
}

impl<'a> Strip<'a> {
    #[inline(always)]
    pub(super) fn panels(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    #[inline(always)]
    pub(super) fn slabs(&self) -> usize {
        self.view.shape.row_len().div_ceil(SLAB)
    }

    /// One packed slab: from memory if the weight is packed, and otherwise packed into `spare`.
    #[inline]
    pub(super) fn slab<'b>(&self, panel: usize, slab: usize, spare: &'b mut [u8]) -> &'b [u8]
    where
        'a: 'b,
    {
        let View { storage, dtype, shape, strides, .. } = self.view;
        let bytes = |values: usize| (values >> dtype.block_len().trailing_zeros()) * dtype.block_bytes();
        let depth = SLAB.min(shape.row_len() - slab * SLAB);
        let offset = self.offset + panel * LANES * strides[shape.len() - 2];
        if self.memory.is_packed(*storage, offset) {
            return self.memory.read(*storage, offset + LANES * bytes(slab * SLAB), LANES * bytes(depth));
        }
        let packed = &mut spare[..LANES * bytes(depth)];
        self.pack(offset, LANES.min(self.rows - panel * LANES), slab * SLAB / dtype.block_len(), packed);
        packed
    }

    #[inline(never)]
    fn pack(&self, offset: usize, rows: usize, first_block: usize, packed: &mut [u8]) {
        let View { storage, dtype, strides, .. } = *self.view;
        let (row_stride, stride) = (strides[strides.len() - 2], strides[strides.len() - 1]);
        let together = if self.view.has_dense_rows() { packed.len() / LANES } else { dtype.block_bytes() };
        if rows < LANES {
            packed.fill(0);
        }
        for lane in 0..rows {
            for (index, packed) in packed.chunks_exact_mut(LANES * together).enumerate() {
                let start = offset + lane * row_stride + (first_block + index) * stride;
                pack_row(dtype, self.memory.read(storage, start, together), lane, packed);
            }
        }
    }
}

impl<'a> Tokens<'a> {
    /// The records of `count` tokens from `first`, each of `len`.
    #[inline(always)]
    pub(super) fn records(&self, slab: usize, first: usize, count: usize, len: usize) -> &'a [i32] {
        &self.records[slab * self.slab_stride + first * len..][..count * len]
    }
}

impl Tile<'_> {
    /// `P` panels' sums of one token.
    #[inline(always)]
    pub(super) fn at<const P: usize>(&mut self, token: usize, panel: usize) -> &mut [Floats; P] {
        self.sums[token * self.stride + panel..].first_chunk_mut().expect("the tile has room for whole groups")
    }
}
