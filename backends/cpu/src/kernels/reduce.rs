//! Ops that shorten an axis: sums, maxima and top-k.

use super::layout::Layout;
use super::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece, pieces};
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::math;
use std::ops::Range;
use tensorite_base::{ReduceOp, Result, View};

/// The input is seen as `[outer, len, inner]`, and `len` is folded.
pub(crate) struct Reduce {
    op: ReduceOp,
    input: Layout,
    output: Layout,
    len: usize,
    inner: usize,
}

impl Reduce {
    pub(crate) fn new(op: ReduceOp, axis: usize, input: &View, output: &View) -> Self {
        let (len, inner) = (input.shape[axis], input.shape[axis + 1..].iter().product());
        Self { op, input: Layout::of(input), output: Layout::of(output), len, inner }
    }

    fn identity(&self) -> f64 {
        if self.op == ReduceOp::Sum { 0.0 } else { f64::NEG_INFINITY }
    }

    /// With `inner` of 1, an output's inputs are neighbours.
    fn fold_row(&self, context: Context, row: usize, spare: &mut [f32]) -> f64 {
        pieces(row * self.len..(row + 1) * self.len, spare.len()).fold(self.identity(), |total, piece| {
            let values = self.input.fetch(context, piece.start, &mut spare[..piece.len()]);
            with_simd!(context.token, |s| vectorized!(
                s,
                match self.op {
                    ReduceOp::Sum => total + math::sum_of(s, values, |x| x),
                    _ => total.max(math::greatest(s, values).into()),
                }
            ))
        })
    }

    /// Otherwise neighbouring outputs have neighbouring inputs. `outputs` lie within one `inner`.
    fn fold_columns(&self, context: Context, outputs: Range<usize>, totals: &mut [f64], spare: &mut [f32]) {
        let first = outputs.start / self.inner * self.len * self.inner + outputs.start % self.inner;
        totals.fill(self.identity());
        for step in 0..self.len {
            let values = self.input.fetch(context, first + step * self.inner, &mut spare[..outputs.len()]);
            let pairs = totals.iter_mut().zip(values);
            match self.op {
                ReduceOp::Sum => pairs.for_each(|(total, &value)| *total += f64::from(value)),
                _ => pairs.for_each(|(total, &value)| *total = total.max(value.into())),
            }
        }
    }
}

impl CpuKernel for Reduce {
    fn needs(&self) -> Needs {
        Needs { shared: 0, per_thread: Scratch::size::<f64>(VALUES_PER_TASK) + Scratch::size::<f32>(VALUES_PER_TASK) }
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        let per_task = (4 * VALUES_PER_TASK / self.len.max(1)).max(self.inner.min(256)).min(VALUES_PER_TASK);
        for_each_piece(pool, self.output.len, per_task, |outputs, mut scratch| {
            let totals: &mut [f64] = &mut scratch.take(VALUES_PER_TASK)[..outputs.len()];
            let spare = scratch.take(VALUES_PER_TASK);
            let mut next = outputs.start;
            while next < outputs.end {
                let end = outputs.end.min((next + 1).next_multiple_of(self.inner));
                let totals = &mut totals[next - outputs.start..end - outputs.start];
                match self.inner {
                    1 => totals[0] = self.fold_row(context, next, spare),
                    _ => self.fold_columns(context, next..end, totals, spare),
                }
                next = end;
            }
            spare.iter_mut().zip(&*totals).for_each(|(value, &total)| *value = total as f32);
            // SAFETY: each task has outputs of its own.
            unsafe { self.output.store(context, outputs.start, &spare[..outputs.len()]) };
        });
        Ok(())
    }
}

pub(crate) struct TopK {
    input: Layout,
    output: Layout,
    width: usize,
    k: usize,
}

impl TopK {
    pub(crate) fn new(input: &View, output: &View) -> Self {
        let (width, k) = (input.shape.row_len(), output.shape.row_len());
        Self { input: Layout::of(input), output: Layout::of(output), width, k }
    }
}

impl CpuKernel for TopK {
    fn needs(&self) -> Needs {
        Needs { shared: 0, per_thread: 2 * Scratch::size::<f32>(self.width) }
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        let Self { ref input, ref output, width, k } = *self;
        for_each_piece(pool, output.len / k, VALUES_PER_TASK.div_ceil(4 * width), |rows, mut scratch| {
            let (spare, order) = (scratch.take(width), scratch.take::<u32>(width));
            for row in rows {
                let values = input.fetch(context, row * width, spare);
                let descending = |a: &u32, b: &u32| values[*b as usize].total_cmp(&values[*a as usize]).then(a.cmp(b));
                order.iter_mut().zip(0..).for_each(|(slot, index)| *slot = index);
                order.select_nth_unstable_by(k - 1, descending);
                order[..k].sort_unstable_by(descending);
                for (rank, index) in order[..k].iter().enumerate() {
                    let (offset, _) = output.locate(context.memory, row * k + rank);
                    // SAFETY: each task has rows of its own.
                    unsafe { context.memory.write(output.storage, offset, 4) }.copy_from_slice(&index.to_le_bytes());
                }
            }
        });
        Ok(())
    }
}
