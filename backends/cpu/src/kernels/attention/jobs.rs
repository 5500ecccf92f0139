//! Cuts attention into tasks, and merges their results.
//!
//! A *job* is a block of neighbouring rows that see some of the same keys, so sequences that share a cache never meet.
//! If there are few queries, a job's keys are split too, and each split leaves a partial result for each row. The cuts
//! depend only on shapes and masks, so the order of the sums does not depend on the number of threads.

use super::{Problem, Sight, Softmax, Task, decode, prompt};
use crate::kernels::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece, pieces};
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::LANES;
use bytemuck::{Pod, Zeroable};
use std::ops::Range;
use tensorite_base::Result;

/// The most partial results: a few megabytes, and enough tasks for a big machine.
const PARTIALS: usize = 4096;
/// The products in a split of few rows, within these bounds on its keys.
const SPLIT_PRODUCTS: usize = 1 << 17;
const SPLIT_KEYS: Range<usize> = 64..256;
/// A split of many rows is longer, since it transposes them.
const PROMPT_SPLIT_KEYS: usize = 384;

/// The same rows of each key head of a batch.
#[derive(Clone, Copy)]
#[repr(C)]
struct Job {
    batch: usize,
    rows: [usize; 2],
    keys: [usize; 2],
    splits: usize,
    /// The splits of all earlier jobs.
    earlier: usize,
}

// SAFETY: it is integers of one size.
unsafe impl Zeroable for Job {}
// SAFETY: likewise.
unsafe impl Pod for Job {}

impl Problem {
    fn most_splits(&self) -> usize {
        (PARTIALS / self.query_count().max(1)).min(self.key_count.div_ceil(SPLIT_KEYS.start)).max(1)
    }

    fn most_jobs(&self) -> usize {
        self.query_count() / self.kv_heads / self.group * self.group.div_ceil(prompt::ROWS)
    }

    /// The floats in a partial result, which is a [`Softmax`] and a weighted sum, and those in all.
    fn partial_lengths(&self) -> (usize, usize) {
        let (len, splits) = ((2 + self.values.width).next_multiple_of(LANES), self.most_splits());
        (len, if splits > 1 { self.query_count() * splits * len } else { 0 })
    }

    fn list_jobs<'a>(&self, sights: &[Sight], jobs: &'a mut [Job]) -> &'a [Job] {
        let (heads, mut count, mut earlier) = (self.kv_heads * self.group, 0, 0);
        for (batch, sights) in sights.chunks(self.tokens * heads).enumerate() {
            let span = |tokens: Range<usize>| Sight::span(&sights[tokens.start * heads..tokens.end * heads]);
            let (mut start, mut keys) = (0, span(0..1));
            for end in 1..=self.tokens {
                let last = std::mem::replace(&mut keys, span(end..self.tokens.min(end + 1)));
                if last.start < keys.end && keys.start < last.end {
                    continue;
                }
                for rows in pieces(start * self.group..end * self.group, prompt::ROWS) {
                    let keys = span(rows.start / self.group..rows.end.div_ceil(self.group));
                    let splits = keys.len().div_ceil(self.split_len(rows.len())).clamp(1, self.most_splits());
                    jobs[count] =
                        Job { batch, rows: [rows.start, rows.end], keys: [keys.start, keys.end], splits, earlier };
                    (count, earlier) = (count + 1, earlier + splits);
                }
                start = end;
            }
        }
        &jobs[..count]
    }

    fn split_len(&self, rows: usize) -> usize {
        match decode::suits(self, rows) {
            true => {
                (SPLIT_PRODUCTS / rows / (self.keys.width + self.values.width)).clamp(SPLIT_KEYS.start, SPLIT_KEYS.end)
            }
            false => PROMPT_SPLIT_KEYS,
        }
    }

    /// Adds a query's sink to its softmax, and stores its result.
    ///
    /// # Safety
    /// No other task may finish this query.
    unsafe fn finish(&self, context: Context, query: usize, [peak, mut total]: Softmax, sums: &mut [f32]) {
        if let Some(sinks) = &self.sinks {
            let mut sink = [0.0];
            sinks.load(context, query % sinks.len, &mut sink);
            // This may overflow, and then the result is rightly zero.
            total += (sink[0] - peak).exp();
        }
        let scale = if total == 0.0 { 0.0 } else { 1.0 / total };
        sums.iter_mut().for_each(|sum| *sum *= scale);
        // SAFETY: the caller's promise.
        unsafe { self.output.store(context, query * sums.len(), sums) };
    }
}

/// Merges one row's partial results.
fn merge<'a>(partials: impl Iterator<Item = &'a [f32]> + Clone, sums: &mut [f32]) -> Softmax {
    let (peak, mut total) = (partials.clone().map(|partial| partial[0]).fold(f32::MIN, f32::max), 0.0);
    sums.fill(0.0);
    for partial in partials {
        let weight = (partial[0] - peak).exp();
        total += weight * partial[1];
        sums.iter_mut().zip(&partial[2..]).for_each(|(sum, value)| *sum += weight * value);
    }
    [peak, total]
}

impl CpuKernel for Problem {
    fn needs(&self) -> Needs {
        let lists = Scratch::size::<Sight>(self.query_count()) + Scratch::size::<Job>(self.most_jobs());
        Needs {
            shared: lists + Scratch::size::<f32>(self.partial_lengths().1),
            per_thread: decode::scratch_bytes(self).max(prompt::scratch_bytes(self))
                + Scratch::size::<f32>(VALUES_PER_TASK),
        }
    }

    fn run(&self, context: Context, pool: &mut Pool, mut shared: Scratch) -> Result<()> {
        self.check_pages(context)?;
        let sights: &mut [Sight] = shared.take(self.query_count());
        let (parts, tokens) = (Disjoint::new(sights), (4 * VALUES_PER_TASK).div_ceil(self.key_count.max(1)));
        for_each_piece(pool, self.query_count(), tokens * self.kv_heads * self.group, |queries, mut scratch| {
            // SAFETY: each task has queries of its own.
            self.survey(context, queries.clone(), unsafe { parts.part(queries) }, scratch.take(VALUES_PER_TASK));
        });
        let sights = &*sights;
        let jobs = self.list_jobs(sights, shared.take(self.most_jobs()));
        let all_splits = jobs.last().map_or(0, |job| job.earlier + job.splits);

        let ((partial_len, all), most_splits) = (self.partial_lengths(), self.most_splits());
        let place = |query: usize, split: usize| (query * most_splits + split) * partial_len;
        let partials: &mut [f32] = shared.take(all);
        let parts = Disjoint::new(partials);
        let streams = jobs.iter().all(|job| decode::suits(self, job.rows[1] - job.rows[0]));
        pool.run(self.kv_heads * all_splits, &|index, scratch| {
            let (kv_head, split) = match streams {
                // The heads of a key lie together in memory.
                true => (index % self.kv_heads, index / self.kv_heads),
                // One head's keys stay in the cache. Later tokens see more of them, and long tasks should start first.
                false => (index / all_splits, all_splits - 1 - index % all_splits),
            };
            let job = &jobs[jobs.partition_point(|job| job.earlier <= split) - 1];
            let (head, split) = (job.batch * self.kv_heads + kv_head, split - job.earlier);
            let (rows, mut own) = (job.rows[0]..job.rows[1], [Sight::default(); prompt::ROWS]);
            rows.clone().zip(&mut own).for_each(|(row, own)| *own = sights[self.query(head, row)]);
            let [start, end] = [split, split + 1].map(|at| job.keys[0] + (job.keys[1] - job.keys[0]) * at / job.splits);
            let finish = |row: usize, softmax: Softmax, sums: &mut [f32]| {
                let query = self.query(head, row);
                if job.splits == 1 {
                    // SAFETY: a job with one split has one task for each query.
                    return unsafe { self.finish(context, query, softmax, sums) };
                }
                // SAFETY: each query and split has one task.
                let partial = unsafe { parts.part(place(query, split)..place(query, split + 1)) };
                partial[..2].copy_from_slice(&softmax);
                partial[2..][..sums.len()].copy_from_slice(sums);
            };
            let attend = if decode::suits(self, rows.len()) { decode::attend } else { prompt::attend };
            attend(self, context, Task { head, sights: &own[..rows.len()], rows, keys: start..end }, &finish, scratch);
        });
        if all_splits == jobs.len() {
            return Ok(());
        }

        let (partials, rows, width) = (&*partials, self.tokens * self.group, self.values.width);
        let per_task = VALUES_PER_TASK.div_ceil(width * all_splits / jobs.len());
        for_each_piece(pool, self.query_count(), per_task, |all_rows, mut scratch| {
            let sums = scratch.take(width);
            for (head, row) in all_rows.map(|index| (index / rows, index % rows)) {
                let job =
                    &jobs[jobs.partition_point(|job| (job.batch, job.rows[0]) <= (head / self.kv_heads, row)) - 1];
                if job.splits > 1 {
                    let query = self.query(head, row);
                    let softmax =
                        merge((0..job.splits).map(|split| &partials[place(query, split)..][..partial_len]), sums);
                    // SAFETY: each task has queries of its own.
                    unsafe { self.finish(context, query, softmax, sums) };
                }
            }
        });
        Ok(())
    }
}
