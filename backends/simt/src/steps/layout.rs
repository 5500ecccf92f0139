//! Views, as `kernels/layout.cuh` reads them.

use super::encoder::Encoder;
use crate::args::{Divisor, Ids, Input, Layout, QUADS_FLAT, QUADS_SCATTERED, QUADS_WHOLE, Table};
use bytemuck::Zeroable;
use tensorite_base::{DType, MAX_RANK, View};
use tensorite_plan::axes_of;
pub(super) use tensorite_plan::merge_axes;

/// A view, and the ids that choose its rows if any do.
pub(super) type Rows<'a> = (&'a View, Option<&'a View>);

impl From<usize> for Divisor {
    fn from(value: usize) -> Self {
        Self { value: value as u64, reciprocal: u64::MAX.checked_div(value as u64).unwrap_or(0) }
    }
}

/// From at most [`MAX_RANK`] merged axes.
pub(crate) fn layout_of_axes(address: u64, dtype: DType, axes: &[(usize, usize)]) -> Layout {
    let (block, rank) = (dtype.block_len() as u32, axes.len().clamp(1, MAX_RANK) as u32);
    let mut layout = Layout { address, dtype: dtype.id(), rank, block, ..Layout::zeroed() };
    for (axis, &(len, stride)) in axes.iter().take(MAX_RANK).enumerate() {
        (layout.lengths[axis], layout.strides[axis]) = (len.into(), stride as u64);
    }
    layout
}

/// The layout of a view that starts at `address`, for a kernel that cuts it into runs of `run` values.
pub(super) fn layout_at(address: u64, view: &View, run: usize) -> Layout {
    let (axes, size) = (merge_axes(&axes_of(view)), view.dtype.block_bytes());
    let has_quads = axes.split_first().is_some_and(|(&(len, stride), outer)| {
        let is_aligned =
            outer.iter().map(|axis| axis.1).chain([view.offset]).all(|bytes| bytes.is_multiple_of(4 * size));
        len.is_multiple_of(4) && (stride == 0 || stride == size && is_aligned)
    });
    let quads = match axes[..] {
        _ if !(has_quads && run.is_multiple_of(4) && view.dtype.is_float()) => QUADS_SCATTERED,
        [(_, stride)] if stride > 0 && view.dtype == DType::F32 => QUADS_FLAT,
        _ => QUADS_WHOLE,
    };
    Layout { quads, ..layout_of_axes(address, view.dtype, &axes) }
}

impl Input {
    pub(super) fn has_plain_rows(&self, length: usize) -> bool {
        self.x.has_plain_rows(length) && (self.factor.rank == 0 || self.factor.has_plain_rows(length))
    }
}

impl Layout {
    pub(super) fn has_quads_of(&self, dtypes: &[DType]) -> bool {
        self.quads != QUADS_SCATTERED && dtypes.iter().any(|dtype| dtype.id() == self.dtype)
    }

    /// Whether all runs of `length` values are laid out alike.
    pub(super) fn separates(&self, mut length: u64) -> bool {
        for axis in &self.lengths[..self.rank as usize - 1] {
            if !length.is_multiple_of(axis.value) {
                return axis.value.is_multiple_of(length);
            }
            length /= axis.value;
        }
        true
    }

    /// Whether each run of `length` values is an aligned array of `f32`.
    pub(super) fn has_plain_rows(&self, length: usize) -> bool {
        let is_dense = self.quads != QUADS_SCATTERED && self.dtype == DType::F32.id() && self.strides[0] != 0;
        is_dense && self.lengths[0].value.is_multiple_of(length as u64)
    }

    /// Whether all such runs are the same one.
    pub(super) fn repeats_row(&self, length: usize) -> bool {
        self.has_plain_rows(length)
            && self.lengths[0].value == length as u64
            && self.strides[1..].iter().all(|&own| own == 0)
    }
}

/// The values that ids select.
pub(super) fn selected((view, ids): Rows) -> View {
    let mut chosen = *view;
    if let Some(ids) = ids {
        let axis = ids.rank() - 1;
        (chosen.shape[axis], chosen.strides[axis]) = (ids.shape[axis], 0);
    }
    chosen
}

impl Encoder<'_> {
    pub(super) fn layout(&mut self, view: &View, run: usize) -> Layout {
        layout_at(self.address(view), view, run)
    }

    pub(super) fn ids(&mut self, ids: &View, count: usize) -> Ids {
        Ids { layout: self.layout(ids, 1), count: count as u64, fault: self.fault() }
    }

    pub(super) fn table(&mut self, rows: Rows, run: usize) -> Table {
        let address = self.address(rows.0);
        self.table_at(address, rows, run)
    }

    pub(super) fn table_at(&mut self, address: u64, (view, ids): Rows, run: usize) -> Table {
        let mut table = Table { values: layout_at(address, &selected((view, ids)), run), ..Table::zeroed() };
        if let Some(ids) = ids {
            let axis = ids.rank() - 1;
            let (row_len, stride) = (view.shape[axis + 1..].iter().product::<usize>(), view.strides[axis]);
            table.ids = self.ids(ids, view.shape[axis]);
            (table.row_length, table.row_stride) = ((row_len / view.dtype.block_len()).into(), stride as u64);
            let keeps_quads = row_len.is_multiple_of(4) && stride.is_multiple_of(4 * view.dtype.block_bytes());
            table.values.quads = table.values.quads.min(if keeps_quads { QUADS_WHOLE } else { QUADS_SCATTERED });
        }
        table
    }
}
