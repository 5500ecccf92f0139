//! Views, as `shaders/common/layout.glsl` reads them.

use super::call::{Call, Use};
use super::narrow;
use crate::codes::{ACCESS_QUAD, ACCESS_SINGLE, ACCESS_SPLAT, FIELD_ACCESS, FIELD_RANK, FIELD_TYPE};
use tensorite_base::{Result, View};
pub(super) use tensorite_plan::{Axis, axes_of};
use tensorite_plan::{Sink, merge_axes};

/// The same walk with the fewest axes, innermost first. There is at least one.
pub(super) fn merge(outermost_first: &[Axis]) -> Vec<Axis> {
    let merged = merge_axes(outermost_first);
    if merged.is_empty() { vec![(1, 0)] } else { merged }
}

/// Whether every step on these axes, from the view's start, keeps an alignment. Storages have one of 16.
pub(super) fn is_aligned(view: &View, axes: &[Axis], alignment: usize) -> bool {
    let strides = axes.iter().filter(|axis| axis.0 > 1).map(|axis| axis.1);
    strides.chain([view.offset]).all(|bytes| bytes.is_multiple_of(alignment))
}

/// Whether each innermost row is dense, and starts and ends at a multiple of this many bytes.
pub(super) fn has_aligned_rows(view: &View, alignment: usize) -> bool {
    axes_of(view).split_last().is_some_and(|(inner, outer)| {
        let is_whole = inner.0.saturating_mul(view.dtype.block_bytes()).is_multiple_of(alignment);
        view.has_dense_rows() && is_whole && is_aligned(view, outer, alignment)
    })
}

/// How four neighbouring floats can be reached at once, from any multiple of four.
fn wide_access(view: &View) -> Option<usize> {
    let (axes, size) = (merge(&axes_of(view)), view.dtype.block_bytes());
    match axes[0] {
        (len, _) if !len.is_multiple_of(4) || !view.dtype.is_float() => None,
        (_, 0) => Some(ACCESS_SPLAT),
        (_, stride) => (stride == size && is_aligned(view, &axes[1..], 4 * size)).then_some(ACCESS_QUAD),
    }
}

pub(super) fn has_quads(view: &View) -> bool {
    wide_access(view).is_some()
}

/// A view, and the ids that choose its rows if any do.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub table: View,
    pub ids: Option<View>,
}

impl Rows {
    pub(super) fn all(view: &View) -> Self {
        Self { table: *view, ids: None }
    }

    pub(super) fn of_sink(sink: &Sink) -> Self {
        Self { table: sink.view, ids: sink.rows }
    }

    /// The rows as if every id were 0.
    pub(super) fn chosen(&self) -> View {
        let mut view = self.table;
        if let Some(ids) = self.ids {
            let axis = ids.rank() - 1;
            (view.shape[axis], view.strides[axis]) = (ids.shape[axis], 0);
        }
        view
    }

    pub(super) fn has_quads(&self) -> bool {
        let keeps_quads = |ids: View| {
            let (axis, table) = (ids.rank() - 1, &self.table);
            table.shape[axis + 1..].iter().product::<usize>().is_multiple_of(4)
                && table.strides[axis].is_multiple_of(4 * table.dtype.block_bytes())
        };
        has_quads(&self.chosen()) && self.ids.is_none_or(keeps_quads)
    }
}

impl Call<'_> {
    /// Adds the arguments of a walk from a view's start along these axes, and gives the constant that describes it.
    pub(super) fn walk(&mut self, view: &View, how: Use, axes: &[Axis], access: usize) -> Result<usize> {
        let (at, axes) = (self.args.len(), merge(axes));
        narrow(axes.iter().fold(1, |count: usize, axis| count.saturating_mul(axis.0)))?;
        self.address(view, how);
        for (index, &(len, stride)) in axes.iter().enumerate() {
            self.number(stride)?;
            if index + 1 < axes.len() {
                self.divisor(len)?;
            }
        }
        Ok(at | axes.len() << FIELD_RANK | (view.dtype.id() as usize) << FIELD_TYPE | access << FIELD_ACCESS)
    }

    /// The layout of a view's values or blocks. With `quads`, it must have them.
    pub(super) fn layout(&mut self, view: &View, how: Use, quads: bool) -> Result<usize> {
        self.walk(view, how, &axes_of(view), wide_access(view).filter(|_| quads).unwrap_or(ACCESS_SINGLE))
    }

    /// Gives a constant that layout.
    pub(super) fn view(&mut self, name: &'static str, view: &View, how: Use, quads: bool) -> Result<&mut Self> {
        let layout = self.layout(view, how, quads)?;
        Ok(self.set(name, layout))
    }

    /// Ids that each name one of `count` things.
    pub(super) fn ids(&mut self, name: &'static str, ids: &View, count: usize) -> Result<&mut Self> {
        self.fault().number(count)?.view(name, ids, Use::Read, false)
    }

    /// For `locate_chosen`, by values or blocks. `names` are the constants of the table and of the ids.
    pub(super) fn rows(&mut self, names: [&'static str; 2], rows: Rows, how: Use, quads: bool) -> Result<&mut Self> {
        let chosen = rows.chosen();
        self.rows_along(
            names,
            rows,
            how,
            &axes_of(&chosen),
            wide_access(&chosen).filter(|_| quads).unwrap_or(ACCESS_SINGLE),
        )
    }

    /// The same for a walk along the outermost few of the chosen rows' axes.
    pub(super) fn rows_along(
        &mut self,
        names: [&'static str; 2],
        Rows { table, ids }: Rows,
        how: Use,
        axes: &[Axis],
        access: usize,
    ) -> Result<&mut Self> {
        if let Some(ids) = ids {
            let axis = ids.rank() - 1;
            self.ids(names[1], &ids, table.shape[axis])?;
            self.number(if table.shape[axis] > 1 { table.strides[axis] } else { 0 })?;
            self.divisor(axes[axis + 1..].iter().map(|axis| axis.0).product())?;
        }
        let layout = self.walk(&table, how, axes, access)?;
        Ok(self.set(names[0], layout))
    }
}
