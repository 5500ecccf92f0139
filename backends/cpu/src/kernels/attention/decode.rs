//! Attention for a few rows over an `f16`, `q8_0` or `q4_0` cache, bound by reading the cache.
//!
//! A task takes one key head and one split of the keys, and reads each key and value once for up to four rows. It
//! leaves a partial result for each row, and a second pass merges them. Splits have a fixed length, so the order of
//! the sums does not depend on the number of threads.

use super::{Cache, Problem, biased, capped};
use crate::kernels::cache_types::CacheType;
use crate::kernels::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece, pieces};
use crate::memory::Disjoint;
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::{Floats, LANES, Simd, math, prefetch};
use std::ops::Range;
use tensorite_base::{DType, Result};

/// Keys in a split.
const SPLIT: usize = 256;
/// Rows that share one reading of the cache.
const TOGETHER: usize = 4;
/// From this many rows on, they fill a vector well enough for the other kernel.
const MANY_ROWS: usize = 13;
/// How many keys ahead the cache is fetched.
const AHEAD: usize = 12;

pub(super) struct Decode(pub Problem);

/// One head's keys or values within a split.
#[derive(Clone, Copy)]
struct Rows<'a> {
    bytes: &'a [u8],
    /// Where each key of the split lies.
    slots: &'a [usize; SPLIT],
    dtype: DType,
    stride: usize,
    row_bytes: usize,
    vectors: usize,
}

impl<'a> Rows<'a> {
    fn new(context: Context<'a>, cache: &Cache, head: usize, count: usize, slots: &'a [usize; SPLIT]) -> Self {
        let stride = cache.view.strides[cache.view.rank() - 3];
        let (offset, _) = cache.layout.locate(context.memory, head * count * cache.width);
        let dtype = cache.view.dtype;
        let row_bytes = cache.width / dtype.block_len() * dtype.block_bytes();
        let bytes = context.memory.read(cache.view.storage, offset, (count - 1) * stride + row_bytes);
        Self { bytes, slots, dtype, stride, row_bytes, vectors: cache.width / LANES }
    }

    #[inline(always)]
    fn get(&self, key: usize) -> &'a [u8] {
        &self.bytes[self.slots[key % SPLIT] * self.stride..][..self.row_bytes]
    }

    #[inline(always)]
    fn prefetch(&self, key: usize) {
        for line in 0..self.row_bytes.div_ceil(64) {
            prefetch(self.bytes.as_ptr().wrapping_add(self.slots[key % SPLIT] * self.stride + 64 * line));
        }
    }
}

impl Decode {
    pub(super) fn suits(problem: &Problem) -> bool {
        let streams = |cache: &Cache| {
            with_cache_type!(cache.view.dtype, |C| ()).is_some()
                && cache.view.has_dense_rows()
                && cache.width.is_multiple_of(LANES)
                && cache.width > 0
        };
        problem.rows() < MANY_ROWS && streams(&problem.keys) && streams(&problem.values)
    }

    /// A partial result is the weighted sum of values, then one vector that holds the peak score and the weights' sum.
    fn partial_len(&self) -> usize {
        self.0.values.width / LANES + 1
    }

    fn attend(&self, context: Context, head: usize, keys: Range<usize>, partials: &mut [Floats], mut scratch: Scratch) {
        let problem = &self.0;
        let vectors = problem.keys.width / LANES;
        let queries: &mut [Floats] = scratch.take(TOGETHER * vectors);
        let scores: &mut [[f32; SPLIT]] = bytemuck::cast_slice_mut(scratch.take::<f32>(TOGETHER * SPLIT));
        let seen: &mut [u16] = scratch.take(SPLIT);
        let mut slots = [0; SPLIT];
        for (run, first) in problem.runs(context, head, keys.clone()) {
            (first..).zip(&mut slots[run.start - keys.start..][..run.len()]).for_each(|(slot, own)| *own = slot);
        }
        let caches =
            [&problem.keys, &problem.values].map(|cache| Rows::new(context, cache, head, problem.slots, &slots));
        for (rows, partials) in
            pieces(0..problem.rows(), TOGETHER).zip(partials.chunks_mut(TOGETHER * self.partial_len()))
        {
            for (index, row) in rows.clone().enumerate() {
                let query = problem.query(head, row);
                problem.load_query(context, query, queries[index * vectors..][..vectors].as_flattened_mut());
                problem.bias(context, query, keys.clone(), &mut scores[index]);
            }
            // Keys that no row sees are never read: they may hold NaN.
            let mut count = 0;
            for key in 0..keys.len() {
                seen[count] = key as u16;
                count += usize::from(scores[..rows.len()].iter().any(|biases| biases[key] != f32::NEG_INFINITY));
            }
            let seen = &seen[..count];
            with_simd!(context.token, |s| match rows.len() {
                1 => attend_rows::<_, 1>(s, problem.soft_cap, queries, caches, seen, scores, partials),
                2 => attend_rows::<_, 2>(s, problem.soft_cap, queries, caches, seen, scores, partials),
                3 => attend_rows::<_, 3>(s, problem.soft_cap, queries, caches, seen, scores, partials),
                _ => attend_rows::<_, 4>(s, problem.soft_cap, queries, caches, seen, scores, partials),
            });
        }
    }

    /// Merges one row's partial results.
    fn merge<'a>(
        partials: impl Iterator<Item = &'a [Floats]> + Clone,
        (sink, sink_total): (f32, f32),
        into: &mut [f32],
    ) {
        let peak_and_total = |partial: &[Floats]| (partial[partial.len() - 1][0], partial[partial.len() - 1][1]);
        let peak = partials.clone().map(|partial| peak_and_total(partial).0).fold(sink, f32::max);
        let mut total = sink_total * (sink - peak).exp();
        into.fill(0.0);
        for partial in partials {
            let (own_peak, own_total) = peak_and_total(partial);
            let weight = (own_peak - peak).exp();
            total += weight * own_total;
            into.iter_mut().zip(partial.as_flattened()).for_each(|(sum, value)| *sum += weight * value);
        }
        let scale = if total == 0.0 { 0.0 } else { 1.0 / total };
        into.iter_mut().for_each(|value| *value *= scale);
    }
}

/// `scores` arrive holding the biases.
fn attend_rows<S: Simd, const R: usize>(
    s: S,
    soft_cap: f32,
    queries: &[Floats],
    caches @ [keys, values]: [Rows; 2],
    seen: &[u16],
    scores: &mut [[f32; SPLIT]],
    partials: &mut [Floats],
) {
    let scores = scores.first_chunk_mut::<R>().expect("there is room for the most rows");
    let mut products = [[0.0; SPLIT]; R];
    with_cache_type!(keys.dtype, |C| vectorized!(s, score::<S, C, R>(s, queries, caches, seen, &mut products)));
    let used = seen.last().map_or(0, |&key| (usize::from(key) + 1).next_multiple_of(LANES));
    for ((scores, products), partial) in scores.iter_mut().zip(&products).zip(partials.chunks_mut(values.vectors + 1)) {
        partial[values.vectors][..2].copy_from_slice(&soften(s, soft_cap, products, &mut scores[..used]));
    }
    with_cache_type!(values.dtype, |C| vectorized!(s, weigh::<S, C, R>(s, values, seen, scores, partials)));
}

#[inline(always)]
fn score<S: Simd, C: CacheType, const R: usize>(
    s: S,
    queries: &[Floats],
    [keys, values]: [Rows; 2],
    seen: &[u16],
    scores: &mut [[f32; SPLIT]; R],
) {
    let queries = array!(row < R => &queries[row * keys.vectors..][..keys.vectors]);
    for key in seen.iter().map(|&key| usize::from(key) % SPLIT) {
        keys.prefetch(key + AHEAD);
        values.prefetch(key);
        let (mut sums, bytes) = ([s.zero(); TOGETHER], keys.get(key));
        for vector in 0..keys.vectors {
            let part = C::vector(s, bytes, vector);
            for row in 0..R {
                sums[row] = s.mul_add(s.load(&queries[row][vector]), part, sums[row]);
            }
        }
        let products = s.sum_each(sums);
        for row in 0..R {
            scores[row][key] = products[row];
        }
    }
}

/// Turns products and biases into weights, and gives the peak score and the weights' sum.
fn soften<S: Simd>(s: S, soft_cap: f32, products: &[f32], scores: &mut [f32]) -> [f32; 2] {
    vectorized!(s, {
        for (score, product) in scores.as_chunks_mut().0.iter_mut().zip(products.as_chunks().0) {
            *score = s.store(biased(s, capped(s, s.load(product), soft_cap), s.load(score)));
        }
        let peak = math::greatest(s, scores).max(f32::MIN);
        math::map(
            s,
            scores,
            #[inline(always)]
            |score| math::exp(s, s.sub(score, s.splat(peak))),
        );
        [peak, math::sum_of(s, scores, |x| x) as f32]
    })
}

/// Sums the values by their weights, as many vectors at a time as the registers hold.
#[inline(always)]
fn weigh<S: Simd, C: CacheType, const R: usize>(
    s: S,
    values: Rows,
    seen: &[u16],
    weights: &[[f32; SPLIT]; R],
    partials: &mut [Floats],
) {
    let mut first = 0;
    while const { 4 * R + 8 <= S::REGISTERS } && first + 4 <= values.vectors {
        weigh_vectors::<S, C, R, 4>(s, values, first, seen, weights, partials);
        first += 4;
    }
    while const { 2 * R + 2 <= S::REGISTERS } && first + 2 <= values.vectors {
        weigh_vectors::<S, C, R, 2>(s, values, first, seen, weights, partials);
        first += 2;
    }
    for first in first..values.vectors {
        weigh_vectors::<S, C, R, 1>(s, values, first, seen, weights, partials);
    }
}

#[inline(always)]
fn weigh_vectors<S: Simd, C: CacheType, const R: usize, const V: usize>(
    s: S,
    values: Rows,
    first: usize,
    seen: &[u16],
    weights: &[[f32; SPLIT]; R],
    partials: &mut [Floats],
) {
    let mut sums = [[s.zero(); V]; R];
    for key in seen.iter().map(|&key| usize::from(key) % SPLIT) {
        let bytes = &values.get(key)[first / 2 * C::PAIR_BYTES..];
        for vector in 0..V {
            let value = C::vector(s, bytes, if V == 1 { first % 2 } else { vector });
            for row in 0..R {
                sums[row][vector] = s.mul_add(s.splat(weights[row][key]), value, sums[row][vector]);
            }
        }
    }
    for row in 0..R {
        for vector in 0..V {
            partials[row * (values.vectors + 1) + first + vector] = s.store(sums[row][vector]);
        }
    }
}

impl CpuKernel for Decode {
    fn needs(&self) -> Needs {
        let problem = &self.0;
        let partials = problem.all_heads * problem.rows() * self.partial_len();
        let floats = [TOGETHER * problem.keys.width, TOGETHER * SPLIT, SPLIT, problem.values.width];
        Needs {
            shared: Scratch::size::<Floats>(partials.saturating_mul(problem.key_count.div_ceil(SPLIT))),
            per_thread: floats.map(Scratch::size::<f32>).iter().sum(),
        }
    }

    fn run(&self, context: Context, pool: &mut Pool, mut shared: Scratch) -> Result<()> {
        let problem = &self.0;
        problem.check_pages(context)?;
        let (heads, rows, width) = (problem.all_heads, problem.rows(), problem.values.width);
        let tokens = (0..heads * rows).step_by(problem.kv_heads * problem.group);
        let reach = tokens.map(|query| problem.range(context, query).end).max().unwrap_or(0);
        let (splits, task_len) = (reach.div_ceil(SPLIT), rows * self.partial_len());
        let partials: &mut [Floats] = shared.take(heads * splits * task_len);
        let parts = Disjoint::new(partials);
        pool.run(heads * splits, &|task, scratch| {
            let first = task % splits * SPLIT;
            // SAFETY: each task has a part of its own.
            let own = unsafe { parts.part(task * task_len..(task + 1) * task_len) };
            self.attend(context, task / splits, first..reach.min(first + SPLIT), own, scratch);
        });

        let partials = &*partials;
        for_each_piece(pool, heads * rows, VALUES_PER_TASK.div_ceil(width * splits.max(1)), |all_rows, mut scratch| {
            let merged = scratch.take(width);
            for (head, row) in all_rows.map(|index| (index / rows, index % rows)) {
                let start = |split| (head * splits + split) * task_len + row * self.partial_len();
                let sink = problem.sink(context, problem.query(head, row));
                Self::merge((0..splits).map(|split| &partials[start(split)..][..self.partial_len()]), sink, merged);
                // SAFETY: each task has queries of its own.
                unsafe { problem.output.store(context, problem.query(head, row) * width, merged) };
            }
        });
        Ok(())
    }
}
