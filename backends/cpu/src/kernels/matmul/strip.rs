//! What a product kernel is given: some rows of one weight matrix, some tokens, and a tile to add their products to.

use super::panel::{SLAB, pack_row};
use crate::memory::Memory;
use crate::simd::{Floats, LANES, Simd};
use tensorite_base::View;

/// The most panels in a strip. It is a multiple of what any kernel takes at once.
pub(super) const PANELS: usize = 8;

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

/// One token's sums, with a vector for each panel.
pub(super) type Sums = [Floats; PANELS];

/// Up to 16 rows of a strip.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    strip: &'a Strip<'a>,
    index: usize,
    /// Where its sums go in the tile.
    column: usize,
    /// Empty unless the weight is packed.
    packed: &'a [u8],
}

impl<'a> Strip<'a> {
    #[inline(always)]
    pub(super) fn slabs(&self) -> usize {
        self.view.shape.row_len().div_ceil(SLAB)
    }

    /// Fewer than a whole slab's where a row ends.
    #[inline(always)]
    pub(super) fn columns(&self, slab: usize) -> usize {
        SLAB.min(self.view.shape.row_len() - slab * SLAB)
    }

    /// The panels, `P` at a time. Each place in the groups goes through neighbouring panels, so it reads one long
    /// stream. Places left over repeat the last panel, into the tile's spare columns.
    #[inline(always)]
    pub(super) fn groups<const P: usize>(&'a self) -> impl Iterator<Item = [Panel<'a>; P]> {
        let groups = self.rows.div_ceil(LANES * P);
        (0..groups).map(move |group| std::array::from_fn(|place| self.panel(place * groups + group)))
    }

    fn panel(&'a self, column: usize) -> Panel<'a> {
        let index = column.min((self.rows - 1) / LANES);
        let (storage, offset, bytes) = (&self.view.storage, self.row_offset(index * LANES), self.panel_bytes());
        let packed =
            if self.memory.is_packed(*storage, offset) { self.memory.read(*storage, offset, bytes) } else { &[] };
        Panel { strip: self, index, column, packed }
    }

    pub(super) fn panel_bytes(&self) -> usize {
        let View { dtype, shape, .. } = self.view;
        LANES * (shape.row_len() >> dtype.block_len().trailing_zeros()) * dtype.block_bytes()
    }

    fn row_offset(&self, row: usize) -> usize {
        self.offset + row * self.view.strides[self.view.rank() - 2]
    }
}

impl<'a> Panel<'a> {
    /// One packed slab, which takes `bytes` if it is whole: from memory if the weight is packed, and otherwise packed into `spare`.
    #[inline(always)]
    pub(super) fn slab<'b>(&self, slab: usize, bytes: usize, spare: &'b mut [u8]) -> &'b [u8]
    where
        'a: 'b,
    {
        match self.packed.get(slab * bytes..) {
            Some(rest) if !rest.is_empty() => &rest[..bytes.min(rest.len())],
            _ => self.pack(slab, spare),
        }
    }

    /// Where a slab lies, and its length, for hints alone. After the last comes the first of this panel's place in the
    /// next strip.
    #[inline(always)]
    pub(super) fn upcoming(&self, slab: usize, bytes: usize) -> (*const u8, usize) {
        let (len, start) = (self.packed.len(), slab * bytes);
        let (start, left) =
            if start < len { (start, len - start) } else { (self.strip.rows.div_ceil(LANES) * len, len) };
        (self.packed.as_ptr().wrapping_add(start), left.min(bytes))
    }

    #[cold]
    fn pack<'b>(&self, slab: usize, spare: &'b mut [u8]) -> &'b [u8] {
        let Strip { memory, view, rows, .. } = *self.strip;
        let (dtype, stride) = (view.dtype, view.strides[view.rank() - 1]);
        let blocks = self.strip.columns(slab) / dtype.block_len();
        let packed = &mut spare[..LANES * blocks * dtype.block_bytes()];
        let together = if view.has_dense_rows() { packed.len() / LANES } else { dtype.block_bytes() };
        let lanes = LANES.min(rows - self.index * LANES);
        if lanes < LANES {
            packed.fill(0);
        }
        if dtype.is_float() && !view.has_dense_rows() && view.strides[view.rank() - 2] == dtype.block_bytes() {
            // In a transposed matrix, each column's lanes already lie together.
            let start = self.strip.row_offset(self.index * LANES) + slab * SLAB * stride;
            let column = |index: usize, bytes: usize| memory.read(view.storage, start + index * stride, bytes);
            match lanes * together {
                64 => copy_columns(packed, 64, |index| column(index, 64)),
                32 if together == 2 => copy_columns(packed, 32, |index| column(index, 32)),
                bytes => copy_columns(packed, LANES * together, |index| column(index, bytes)),
            }
            return packed;
        }
        for lane in 0..lanes {
            let start = self.strip.row_offset(self.index * LANES + lane) + slab * SLAB / dtype.block_len() * stride;
            for (index, packed) in packed.chunks_exact_mut(LANES * together).enumerate() {
                pack_row(dtype, memory.read(view.storage, start + index * stride, together), lane, packed);
            }
        }
        packed
    }
}

/// Inlined, so that a copy of a known size is one load and one store.
#[inline(always)]
fn copy_columns<'a>(packed: &mut [u8], size: usize, column: impl Fn(usize) -> &'a [u8]) {
    for (index, packed) in packed.chunks_exact_mut(size).enumerate() {
        let column = column(index);
        packed[..column.len()].copy_from_slice(column);
    }
}

impl<'a> Tokens<'a> {
    /// The records of `count` tokens from `first`, each of `len`.
    #[inline(always)]
    pub(super) fn records(&self, slab: usize, first: usize, count: usize, len: usize) -> &'a [i32] {
        &self.records[slab * self.slab_stride + first * len..][..count * len]
    }
}

/// Where a kernel adds the products of `R` tokens and `P` panels.
///
/// Making it checks all bounds. A check between the sums and their stores would have the compiler move each
/// token's last operations behind it, and spill their operands.
pub(super) struct Target<'a, const P: usize, const R: usize> {
    rows: &'a mut [Sums; R],
    panels: [usize; P],
}

impl<'a, const P: usize, const R: usize> Target<'a, P, R> {
    #[inline(always)]
    pub(super) fn new(tile: &'a mut [Sums], token: usize, panels: &[Panel; P]) -> Self {
        let rows = tile[token..].first_chunk_mut().expect("a tile has spare rows to fill the last group of tokens");
        Self { rows, panels: array!(p < P => panels[p].column % PANELS) }
    }

    #[inline(always)]
    pub(super) fn add<S: Simd>(mut self, s: S, products: [[S::Float; P]; R]) {
        for r in 0..R {
            for p in 0..P {
                self.add_one(s, r, p, products[r][p]);
            }
        }
    }

    #[inline(always)]
    pub(super) fn add_one<S: Simd>(&mut self, s: S, token: usize, panel: usize, products: S::Float) {
        let sum = &mut self.rows[token][self.panels[panel]];
        *sum = s.store(s.add(s.load(sum), products));
    }
}
