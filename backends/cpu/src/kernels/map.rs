//! Load, apply stages, store: every op that maps values to as many others. Memory bounds its speed.

use super::layout::{Layout, decode};
use super::matmul::Packing;
use super::stages::{Piece, Stages, sink_layout};
use super::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece, least_common_multiple, pieces, rope};
use crate::pool::Pool;
use crate::region::Scratch;
use std::ops::Range;
use tensorite_base::{Result, View};
use tensorite_plan::Pass;

pub(crate) struct Map {
    source: Layout,
    stages: Stages,
    sink: Layout,
    tables: rope::Tables,
    /// A table to gather from that may be packed, as an embedding that is also the output's weights is.
    packed_table: Option<(View, Packing)>,
    piece_len: usize,
}

impl Map {
    fn new(source: Layout, stages: Stages, sink: Layout, tables: rope::Tables) -> Self {
        let edges = [source.dtype.block_len(), stages.granule, sink.dtype.block_len()];
        let piece_len = VALUES_PER_TASK.next_multiple_of(edges.into_iter().fold(1, least_common_multiple));
        Self { source, stages, sink, tables, packed_table: None, piece_len }
    }

    pub(crate) fn chain(Pass { input, rows, chain }: &Pass) -> Result<Self> {
        let mut tables = rope::Tables::default();
        let source = rows.map_or_else(|| Layout::of(input), |ids| Layout::of_rows(input, &ids));
        Ok(Self::new(source, Stages::new(&chain.stages, &mut tables)?, sink_layout(&chain.sink), tables))
    }

    pub(crate) fn convert(input: &View, output: &View) -> Self {
        Self::new(Layout::of(input), Stages::NONE, Layout::of(output), rope::Tables::default())
    }

    pub(crate) fn gather(table: &View, ids: &View, output: &View) -> Self {
        let mut map = Self::new(Layout::of_rows(table, ids), Stages::NONE, Layout::of(output), rope::Tables::default());
        if let Some(packing) = Packing::of_view(table).filter(|_| table.rank() == ids.rank() + 1) {
            map.packed_table = Some((*table, packing));
            map.piece_len = VALUES_PER_TASK.next_multiple_of(table.shape.row_len());
        }
        map
    }

    fn load(&self, context: Context, start: usize, values: &mut [f32], spare: &mut [f32]) {
        let Some((table, packing)) = self.packed_table else { return self.source.load(context, start, values) };
        let row_len = table.shape.row_len();
        for (index, row) in values.chunks_exact_mut(row_len).enumerate() {
            let (offset, _) = self.source.locate(context.memory, start + index * row_len);
            let bytes = packing.row(context.memory, table.storage, offset, bytemuck::cast_slice_mut(spare));
            decode(context.token, table.dtype, bytes, row);
        }
    }

    /// # Safety
    /// No other thread may touch these values of the sink.
    unsafe fn run_piece(&self, context: Context, start: usize, values: &mut [f32], spare: &mut [f32]) {
        self.load(context, start, values, spare);
        self.stages.apply(context, Piece { start, values, gate: &[], spare });
        // SAFETY: the caller's promise.
        unsafe { self.sink.store(context, start, values) };
    }
}

impl CpuKernel for Map {
    fn needs(&self) -> Needs {
        let shared = self.source.check_bytes() + self.sink.check_bytes();
        Needs { shared, per_thread: 2 * Scratch::size::<f32>(self.piece_len) }
    }

    fn packed_views(&self) -> Vec<(View, Packing)> {
        self.packed_table.into_iter().collect()
    }

    fn tables(&self) -> Option<&rope::Tables> {
        Some(&self.tables)
    }

    fn run(&self, context: Context, pool: &mut Pool, mut shared: Scratch) -> Result<()> {
        self.source.check_ids(context.memory, &mut shared)?;
        let distinct = self.sink.check_ids(context.memory, &mut shared)?;
        let task = |range: Range<usize>, mut scratch: Scratch| {
            let (values, spare) = (scratch.take(self.piece_len), scratch.take(self.piece_len));
            for piece in pieces(range, self.piece_len) {
                // SAFETY: each task has values of its own, and there is one task if two ids name the same row.
                unsafe { self.run_piece(context, piece.start, &mut values[..piece.len()], spare) };
            }
        };
        for_each_piece(pool, self.source.len, if distinct { self.piece_len } else { self.source.len }, task);
        Ok(())
    }
}

/// Maps that take turns on each piece, while it is in the cache.
pub(crate) struct Sweep(Vec<Map>);

impl Sweep {
    pub(crate) fn new(passes: &[Pass]) -> Result<Self> {
        passes.iter().map(Map::chain).collect::<Result<_>>().map(Self)
    }
}

impl CpuKernel for Sweep {
    fn needs(&self) -> Needs {
        Needs { shared: 0, per_thread: 2 * Scratch::size::<f32>(VALUES_PER_TASK) }
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        for_each_piece(pool, self.0[0].source.len, VALUES_PER_TASK, |range, mut scratch| {
            let (values, spare) = (scratch.take(VALUES_PER_TASK), scratch.take(VALUES_PER_TASK));
            for piece in pieces(range, VALUES_PER_TASK) {
                for map in &self.0 {
                    // SAFETY: each task has indices of its own, and in a sweep those have bytes of their own.
                    unsafe { map.run_piece(context, piece.start, &mut values[..piece.len()], spare) };
                }
            }
        });
        Ok(())
    }
}
