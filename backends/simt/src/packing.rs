//! Which weights can be kept as the tiles of `kernels/tile.cuh`, and their sizes there.

use crate::args::{CHUNK, PANEL, PackArgs, RingShape};
use crate::kernels::Function;
use crate::steps::layout::layout_of_axes;
use tensorite_base::{DType, DType::*, StorageId, TensorType, View};

pub(crate) const PACK: Function = Function("pack", c"pack");
pub(crate) const UNPACK: Function = Function("pack", c"unpack");
pub(crate) const PACK_THREADS: u32 = 256;
/// Weights are loaded and unpacked in pieces of whole panels, which this bounds.
pub(crate) const LARGEST_PANEL: usize = 2 << 20;

/// The types of `kernels/formats.cuh`: those that every product's kernel has, and the others.
const COMMON: [DType; 15] =
    [F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4];
const RARE: [DType; 13] =
    [F8_E4M3, Q1_0, Q2_0, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0, NVFP4];

/// What one panel holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Packing {
    pub dtype: DType,
    pub depth: usize,
}

impl Packing {
    /// For rows of any length: the last tile is filled up with zeros.
    pub(crate) fn padded(ty: TensorType) -> Option<Self> {
        let is_known = COMMON.contains(&ty.dtype) || RARE.contains(&ty.dtype);
        is_known.then(|| Self { dtype: ty.dtype, depth: ty.shape.row_len() })
    }

    pub(crate) fn is_rare(self) -> bool {
        RARE.contains(&self.dtype)
    }

    /// The packing of its storage in which a view's matrices are runs of panels, if there is one.
    pub(crate) fn of_view(view: &View) -> Option<Self> {
        let rows = view.rank().checked_sub(2)?;
        let fits = |own: &Self| {
            own.depth > 0 && own.depth.is_multiple_of(CHUNK as usize) && own.panel_bytes() <= LARGEST_PANEL
        };
        let packing = Self::padded(view.ty()).filter(fits)?;
        let moving = (0..rows).filter(|&axis| view.shape[axis] > 1);
        let mut starts = moving.map(|axis| view.strides[axis]).chain([view.offset]);
        let dense = view.has_dense_rows() && (view.shape[rows] <= 1 || view.strides[rows] == packing.row_bytes());
        (dense && starts.all(|bytes| bytes.is_multiple_of(packing.panel_bytes()))).then_some(packing)
    }

    /// How to pack a whole weight, if it is whole panels.
    pub(crate) fn of_weight(ty: TensorType) -> Option<Self> {
        let packing = Self::of_view(&View::contiguous(StorageId(0), ty))?;
        let rows = ty.shape.elements() / packing.depth;
        (rows > 0 && rows.is_multiple_of(PANEL as usize)).then_some(packing)
    }

    fn chunks(self) -> usize {
        self.depth.div_ceil(CHUNK as usize)
    }

    fn chunk_bytes(self) -> usize {
        (PANEL * CHUNK) as usize * self.dtype.block_bytes() / self.dtype.block_len()
    }

    pub(crate) fn panel_bytes(self) -> usize {
        self.chunks().saturating_mul(self.chunk_bytes())
    }

    pub(crate) fn row_bytes(self) -> usize {
        self.panel_bytes() / PANEL as usize
    }

    /// A ring with no stages yet. Its span follows `Tile::SPAN`.
    pub(crate) fn ring(self) -> RingShape {
        let span = match self.dtype {
            F16 | BF16 => 1,
            Q8_0 | F8_E4M3 => 2,
            _ => 4,
        };
        RingShape { chunks: self.chunks() as u32, span, chunk_bytes: self.chunk_bytes() as u32, stages: 0 }
    }

    /// The blocks of a launch that packs or unpacks this many bytes.
    pub(crate) fn blocks(self, bytes: usize) -> usize {
        let tile_bytes = self.chunk_bytes() * self.dtype.block_len().div_ceil(CHUNK as usize);
        (bytes / tile_bytes).div_ceil(PACK_THREADS as usize / 32).min(1 << 16)
    }

    /// For whole panels with no gaps.
    pub(crate) fn args(self, standard: u64, packed: u64, bytes: usize, fault: u64) -> PackArgs {
        PackArgs {
            matrices: layout_of_axes(standard, self.dtype, &[]),
            packed,
            count: 1,
            rows: (bytes / self.row_bytes()) as u64,
            depth: self.depth as u64,
            row_stride: self.row_bytes() as u64,
            block_stride: self.dtype.block_bytes() as u64,
            fault,
        }
    }
}
