//! The gradient of a gather: a sum of rows by their ids.
//!
//! Adding rows as they come would take atomic sums, whose order changes from run to run. So the rows are sorted by id,
//! each run of equal ids is summed in rounds that double their reach, and the last row of each run is stored.

use crate::{Padding, Value, layout::Layout};
use tensorite_base::{DType, Dims, Result, ensure};

/// Ids are compared as `f32`, which counts exactly this far.
const MOST_ROWS: usize = 1 << 24;

/// The gradient of a table of this shape.
pub(super) fn table<'g>(shape: Dims, ids: Value<'g>, gradient: Value<'g>) -> Result<Value<'g>> {
    let (graph, axis, count) = (ids.graph, ids.rank() - 1, ids.shape().row_len());
    let (rows, width) = (shape[axis], shape[axis + 1..].iter().product());
    ensure!(rows <= MOST_ROWS, "get_rows has a gradient for at most {MOST_ROWS} rows, and the table has {rows}");
    let gradient = gradient.regroup(axis + 1..shape.len(), &[width])?;
    let keys = match ids.rearrangement() {
        // Ids that all batches share are sorted once.
        Some((Layout::Broadcast, shared)) if shared.shape()[..] == [count] => shared.regroup(0..0, &vec![1; axis])?,
        _ => ids,
    };
    let keys = keys.cast(DType::F32)?;
    if count == 1 {
        return gradient.keep(graph.arange(rows)?.equal(keys)?.unsqueeze(axis + 1)?)?.reshape(&shape);
    }
    let order = keys.top_k(count)?;
    let keys = keys.unsqueeze(axis + 1)?.get_rows(order)?;
    let are_equal = |apart: usize| keys.slice(axis, apart..)?.equal(keys.slice(axis, ..count - apart)?);
    let mut sums = gradient.get_rows(order.broadcast(&ids.shape())?)?;
    for reach in (0..count.next_power_of_two().ilog2()).map(|round| 1 << round) {
        let earlier = sums.slice(axis, ..count - reach)?.keep(are_equal(reach)?)?;
        sums = (sums + earlier.pad(axis, reach, 0, Padding::ZEROS))?;
    }
    // The unfinished sums go to a spare row.
    let spare = graph.full(&[], rows as f32)?;
    let places = are_equal(1)?.pad(axis, 0, 1, Padding::ZEROS)?.select(spare, keys)?.squeeze(axis + 1)?;
    let zeros = graph.full(&[&shape[..axis], &[rows + 1, width]].concat(), 0.0)?;
    zeros.with_rows(sums, places.cast(DType::I32)?.broadcast(&ids.shape())?)?.slice(axis, ..rows)?.reshape(&shape)
}
