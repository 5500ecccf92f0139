//! How loaded weights are kept: in panels of 16 rows, each piece of a row next to the same piece of the others.
//!
//! Threads that take neighbouring rows then read neighbouring, aligned bytes. `shaders/common/formats.glsl` reads them.

use crate::codes::PANEL;
use crate::transfer::PIECE;
use tensorite_base::{DType, DType::*, StorageId, TensorType, View};

/// The sizes of the pieces of a block, or of 16 bytes of floats. `None` is for types that the shaders do not know.
pub(crate) fn pieces(dtype: DType) -> Option<&'static [usize]> {
    Some(match dtype {
        F32 | F16 | BF16 | F8_E4M3 => &[16],
        Q4_0 | IQ4_NL => &[2, 16],
        Q4_1 => &[4, 16],
        Q5_0 => &[2, 4, 16],
        Q5_1 => &[4, 4, 16],
        Q8_0 => &[2, 16, 16],
        Q2_K => &[4, 4, 4, 4, 16, 16, 16, 16, 4],
        Q3_K => &[16, 16, 16, 16, 16, 16, 4, 4, 4, 2],
        Q4_K => &[16; 9],
        Q5_K => &[16; 11],
        Q6_K => &[16, 16, 16, 16, 16, 16, 16, 16, 16, 16, 16, 16, 4, 4, 4, 4, 2],
        IQ1_S => &const { scale_and_words::<13>() },
        IQ1_M => &[4; 14],
        IQ2_XXS => &const { scale_and_words::<17>() },
        IQ2_XS => &const { scale_and_words::<19>() },
        IQ2_S => &const { scale_and_words::<21>() },
        IQ3_XXS => &const { scale_and_words::<25>() },
        IQ3_S => &const { scale_and_words::<28>() },
        IQ4_XS => &[4, 4, 16, 16, 16, 16, 16, 16, 16, 16],
        TQ1_0 => &[16, 16, 16, 4, 2],
        TQ2_0 => &[16, 16, 16, 16, 2],
        Q1_0 | Q2_0 => &[2, 4, 4, 4, 4],
        MXFP4 => &[1, 16],
        NVFP4 => &[4; 9],
        _ => return None,
    })
}

const fn scale_and_words<const PIECES: usize>() -> [usize; PIECES] {
    let mut pieces = [4; PIECES];
    pieces[0] = 2;
    pieces
}

/// Whether shaders read a weight's values as floats, and not as codes with scales.
pub(crate) fn holds_floats(dtype: DType) -> bool {
    dtype.block_len() == 1
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Packing {
    pieces: &'static [usize],
    row_bytes: usize,
}

impl Packing {
    /// The packing of its storage in which a view's matrices start with panels, if there is one.
    pub(crate) fn of_view(view: &View) -> Option<Self> {
        let (rows, pieces) = (view.rank().checked_sub(2)?, pieces(view.dtype)?);
        let row_bytes = view.dtype.row_bytes(view.shape.row_len()).ok()?;
        let is_whole = (1..=PIECE / PANEL).contains(&row_bytes) && row_bytes.is_multiple_of(pieces.iter().sum());
        let is_dense = view.has_dense_rows() && (view.shape[rows] <= 1 || view.strides[rows] == row_bytes);
        let mut starts =
            (0..rows).filter(|&axis| view.shape[axis] > 1).map(|axis| view.strides[axis]).chain([view.offset]);
        (is_whole && is_dense && starts.all(|start| start.is_multiple_of(PANEL * row_bytes)))
            .then_some(Self { pieces, row_bytes })
    }

    /// How to pack a whole weight, if it is whole panels.
    pub(crate) fn of_weight(ty: TensorType) -> Option<Self> {
        let bytes = ty.bytes().ok().filter(|&bytes| bytes > 0)?;
        Self::of_view(&View::contiguous(StorageId(0), ty)).filter(|own| bytes.is_multiple_of(own.panel_bytes()))
    }

    pub(crate) fn panel_bytes(self) -> usize {
        PANEL * self.row_bytes
    }

    /// The most whole panels that one transfer takes.
    pub(crate) fn batch_bytes(self) -> usize {
        PIECE - PIECE % self.panel_bytes()
    }

    pub(crate) fn pack(self, standard: &[u8], packed: &mut [u8]) {
        self.for_each_piece(standard.len(), |from, to, size| copy(&standard[from..], &mut packed[to..], size));
    }

    pub(crate) fn unpack(self, packed: &[u8], standard: &mut [u8]) {
        self.for_each_piece(packed.len(), |to, from, size| copy(&packed[from..], &mut standard[to..], size));
    }

    /// Visits the pieces of whole panels in the packed order, with their standard and packed offsets and their size.
    fn for_each_piece(self, bytes: usize, mut visit: impl FnMut(usize, usize, usize)) {
        for panel in (0..bytes).step_by(self.panel_bytes()) {
            let mut offset = 0;
            while offset < self.row_bytes {
                for &size in self.pieces {
                    for row in 0..PANEL {
                        visit(panel + row * self.row_bytes + offset, panel + offset * PANEL + row * size, size);
                    }
                    offset += size;
                }
            }
        }
    }
}

/// Constant sizes make each copy one load and one store.
#[inline]
fn copy(from: &[u8], to: &mut [u8], size: usize) {
    match size {
        16 => to[..16].copy_from_slice(&from[..16]),
        4 => to[..4].copy_from_slice(&from[..4]),
        2 => to[..2].copy_from_slice(&from[..2]),
        _ => to[0] = from[0],
    }
}
