//! Rotary position embedding.
//!
//! Sines and cosines cost far more than the rotation, and every head and layer needs the same ones. So they are
//! computed once, in `f64` because positions reach the millions, into a table with one row for each token.

use super::layout::Layout;
use super::{VALUES_PER_TASK, for_each_piece};
use crate::memory::{Disjoint, Memory};
use crate::pool::Pool;
use tensorite_base::{Rope, RopeLayout, View};

/// The tables that one step needs, one after another.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Tables(Vec<Table>);

#[derive(Clone, PartialEq)]
struct Table {
    rope: Rope,
    positions: View,
    factors: Option<View>,
}

impl Table {
    /// A token's row has a cosine for each value of a head, and then a sine for each, negated for a pair's first.
    fn len(&self) -> usize {
        self.positions.shape[0] * 2 * self.rope.dims
    }

    fn fill(&self, memory: &Memory, pool: &mut Pool, table: &mut [f32]) {
        let Rope { layout, dims, base, scale, magnitude, .. } = self.rope;
        let (positions, factors) = (Layout::of(&self.positions), self.factors.as_ref().map(Layout::of));
        let factor = |factors: &Layout, pair| -> f32 {
            bytemuck::pod_read_unaligned(memory.read(factors.storage, factors.locate(memory, pair).0, 4))
        };
        let table = Disjoint::new(table);
        for_each_piece(pool, self.positions.shape[0], VALUES_PER_TASK.div_ceil(4 * dims), |tokens, _| {
            // SAFETY: each task has tokens of its own.
            let rows = unsafe { table.part(tokens.start * 2 * dims..tokens.end * 2 * dims) };
            for pair in 0..dims / 2 {
                let frequency = f64::from(scale) * f64::from(base).powf(-2.0 * pair as f64 / dims as f64)
                    / f64::from(factors.as_ref().map_or(1.0, |factors| factor(factors, pair)));
                let (a, b) =
                    if layout == RopeLayout::Interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + dims / 2) };
                for (token, row) in tokens.clone().zip(rows.chunks_exact_mut(2 * dims)) {
                    let index = if layout == RopeLayout::Sectioned { token * dims / 2 + pair } else { token };
                    let (sin, cos) = (positions.integer(memory, index) as f64 * frequency).sin_cos();
                    let (sin, cos) = (sin as f32 * magnitude, cos as f32 * magnitude);
                    (row[a], row[b], row[dims + a], row[dims + b]) = (cos, cos, -sin, sin);
                }
            }
        });
    }
}

impl Tables {
    /// The floats of all tables.
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(Table::len).sum()
    }

    /// Adds a table unless it is there, and gives its start.
    pub(super) fn find(&mut self, rope: Rope, positions: View, factors: Option<View>) -> usize {
        let wanted = Table { rope, positions, factors };
        let start = self.0.iter().take_while(|table| **table != wanted).map(Table::len).sum();
        if !self.0.contains(&wanted) {
            self.0.push(wanted);
        }
        start
    }

    /// Whether the tables are made from any of this view's bytes.
    pub(crate) fn depend_on(&self, view: &View) -> bool {
        let mut sources = self.0.iter().flat_map(|table| table.factors.into_iter().chain([table.positions]));
        sources.any(|source| source.overlaps(view))
    }

    pub(crate) fn fill(&self, memory: &Memory, pool: &mut Pool, mut floats: &mut [f32]) {
        for table in self.0.iter().filter(|table| table.len() > 0) {
            let (own, rest) = floats.split_at_mut(table.len());
            table.fill(memory, pool, own);
            floats = rest;
        }
    }
}

/// Rotates the start of a head by one row of a table.
#[inline(always)]
pub(super) fn rotate(layout: RopeLayout, row: &[f32], head: &mut [f32]) {
    let (cos, sin) = row.split_at(row.len() / 2);
    let head = &mut head[..cos.len()];
    if layout != RopeLayout::Interleaved {
        let (first, second) = head.split_at_mut(cos.len() / 2);
        for ((a, b), (cos, negated_sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
            (*a, *b) = (*a * cos + *b * negated_sin, *b * cos - *a * negated_sin);
        }
    } else {
        let angles = cos.as_chunks::<2>().0.iter().zip(sin.as_chunks::<2>().0);
        for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
            (*a, *b) = (*a * cos[0] + *b * sin[0], *b * cos[1] + *a * sin[1]);
        }
    }
}
