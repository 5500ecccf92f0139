//! Attention for many rows, bound by arithmetic.
//!
//! A task takes 64 rows and keeps them in lanes throughout: scores `[key][row]`, and for each 16 rows queries and
//! sums `[value][row]`. Both products then multiply a vector by one number of the cache, which is never transposed, and
//! the softmax needs no horizontal operation.

use super::{Finish, Problem, Task, biased, capped};
use crate::kernels::{Context, pieces};
use crate::region::Scratch;
use crate::simd::{Floats, LANES, Simd, math, transpose};
use std::ops::Range;

/// Vectors of rows in a task.
const VECTORS: usize = 4;
pub(super) const ROWS: usize = VECTORS * LANES;
/// Keys in a tile.
const KEYS: usize = 48;
/// Results that the inner loop computes for each vector of rows: with AVX2, twelve of the sixteen registers.
const STEP: usize = 6;
/// Values of a key in one round of the inner loop.
const ROUND: usize = 4;

/// One number for each row of a task.
type Line = [Floats; VECTORS];

/// A task's state.
struct Tile<'a> {
    vectors: usize,
    soft_cap: f32,
    /// Of a key, and of a value.
    widths: [usize; 2],
    queries: [&'a mut [Floats]; VECTORS],
    sums: [&'a mut [Floats]; VECTORS],
    scores: &'a mut [Line],
    biases: &'a mut [Line],
    /// The tile's keys and values as floats, each row `stride` vectors after the last.
    keys: &'a mut [Floats],
    /// None if they are the keys.
    values: Option<&'a mut [Floats]>,
    stride: usize,
    /// Each row's greatest score so far, which its `sums` and `totals` are relative to.
    peaks: Line,
    totals: Line,
}

/// What stands between a tile's scores and its softmax.
#[derive(Clone, Copy)]
enum Masked<'a> {
    No,
    /// Each row sees this many of the tile's keys.
    After(&'a Line),
    ByBiases,
}

/// The vectors from one row of scratch to the next: room for the last step's overshoot, and odd, so that the rows do
/// not compete for a few sets of the cache.
fn stride(problem: &Problem) -> usize {
    problem.keys.width.max(problem.values.width.next_multiple_of(STEP)).div_ceil(LANES) | 1
}

pub(super) fn scratch_bytes(problem: &Problem) -> usize {
    Scratch::size::<Floats>(2 * (ROWS + KEYS) * stride(problem)) + 2 * Scratch::size::<Line>(KEYS)
}

pub(super) fn attend(problem: &Problem, context: Context, task: Task, finish: Finish, mut scratch: Scratch) {
    let (&Task { head, ref rows, sights, .. }, stride) = (&task, stride(problem));
    let (d, e) = (problem.keys.width, problem.values.width);
    let mut tile = Tile {
        vectors: rows.len().div_ceil(LANES),
        soft_cap: problem.soft_cap,
        widths: [d, e],
        queries: [(); VECTORS].map(|()| scratch.take(LANES * stride)),
        sums: [(); VECTORS].map(|()| scratch.take(LANES * stride)),
        scores: scratch.take(KEYS),
        biases: scratch.take(KEYS),
        keys: scratch.take(KEYS * stride),
        values: (!problem.is_latent()).then(|| scratch.take(KEYS * stride)),
        stride,
        peaks: [[f32::MIN; LANES]; VECTORS],
        totals: Line::default(),
    };
    // Stale values in the padding could be subnormal, and so slow.
    tile.keys.fill(Floats::default());
    tile.values.iter_mut().for_each(|values| values.fill(Floats::default()));
    for (vector, own) in pieces(rows.clone(), LANES).enumerate() {
        let by_rows = &mut tile.keys[..LANES * stride];
        for (row, into) in own.zip(by_rows.chunks_mut(stride)) {
            problem.load_query(context, problem.query(head, row), &mut into.as_flattened_mut()[..d]);
        }
        transpose(context.token, by_rows, LANES, tile.queries[vector]);
        tile.sums[vector].fill(Floats::default());
    }
    // From the first of these keys on, rows differ only in where they stop. Before the second, none stops.
    let plain = sights.iter().map(|sight| sight.plain).max().unwrap_or(0);
    let unmasked = sights.iter().map(|sight| sight.reach).min().unwrap_or(0);
    let reach = sights.iter().map(|sight| sight.reach).max().unwrap_or(0);

    for keys in pieces(task.keys.start..task.keys.end.min(reach), KEYS) {
        let padded = keys.len().next_multiple_of(STEP);
        let (mut seen, mut visible) = ((1 << keys.len()) - 1, Line::default());
        let masked = if keys.start < plain {
            seen = tile.load_biases(problem, context, &task, keys.clone());
            Masked::ByBiases
        } else if keys.end > unmasked || keys.len() < padded {
            for (count, sight) in visible.as_flattened_mut().iter_mut().zip(sights) {
                *count = sight.reach.min(keys.end).saturating_sub(keys.start) as f32;
            }
            Masked::After(&visible)
        } else {
            Masked::No
        };
        if seen == 0 {
            continue;
        }
        let slots = &mut [0; KEYS][..keys.len()];
        problem.find_slots(context, head, keys.start, slots);
        for (cache, floats) in
            [&problem.keys, &problem.values].into_iter().zip([&mut tile.keys].into_iter().chain(&mut tile.values))
        {
            cache.load(context, head, slots, floats, stride);
            // A weight of zero does not cancel a NaN in a slot that was never written.
            for key in (0..padded).filter(|key| seen >> key & 1 == 0) {
                floats[key * stride..][..stride].fill(Floats::default());
            }
        }
        with_simd!(context.token, |s| tile.absorb(s, padded, &masked));
    }

    for (vector, own) in pieces(rows.clone(), LANES).enumerate() {
        transpose(context.token, tile.sums[vector], LANES * stride, tile.keys);
        for ((lane, row), sums) in own.enumerate().zip(tile.keys.chunks_mut(stride)) {
            finish(row, [tile.peaks[vector][lane], tile.totals[vector][lane]], &mut sums.as_flattened_mut()[..e]);
        }
    }
}

impl Tile<'_> {
    /// Loads the mask for some keys, and gives a bit for each that some row sees.
    fn load_biases(&mut self, problem: &Problem, context: Context, task: &Task, keys: Range<usize>) -> u64 {
        let (by_rows, mut seen) = (self.scores.as_flattened_mut(), [false; KEYS]);
        by_rows.fill([f32::NEG_INFINITY; LANES]);
        for (row, biases) in task.rows.clone().zip(by_rows.as_flattened_mut().as_chunks_mut::<KEYS>().0) {
            problem.bias(context, problem.query(task.head, row), keys.clone(), biases);
            for (seen, &bias) in seen.iter_mut().zip(&*biases) {
                *seen |= bias != f32::NEG_INFINITY;
            }
        }
        transpose(context.token, by_rows, ROWS, self.biases.as_flattened_mut());
        seen.iter().rev().fold(0, |bits, &own| bits << 1 | u64::from(own))
    }

    /// Adds the first `count` keys of the tile to the sums.
    fn absorb<S: Simd>(&mut self, s: S, count: usize, masked: &Masked) {
        // More vectors at once load less for each product, if there are registers for their sums.
        if S::REGISTERS >= 32 && self.vectors == VECTORS {
            return vectorized!(s, self.absorb_vectors::<S, VECTORS>(s, 0, count, masked));
        }
        let mut vector = 0;
        while S::REGISTERS >= 32 && vector + 2 <= self.vectors {
            vectorized!(s, self.absorb_vectors::<S, 2>(s, vector, count, masked));
            vector += 2;
        }
        for vector in vector..self.vectors {
            vectorized!(s, self.absorb_vectors::<S, 1>(s, vector, count, masked));
        }
    }

    #[inline(always)]
    fn absorb_vectors<S: Simd, const V: usize>(&mut self, s: S, first: usize, count: usize, masked: &Masked) {
        assert!(first + V <= VECTORS);
        let ([d, e], stride) = (self.widths, self.stride * LANES);
        let queries = array!(vector < V => &self.queries[first + vector][..d]);
        for (step, scores) in self.scores[..count].as_chunks_mut::<STEP>().0.iter_mut().enumerate() {
            let keys = array!(key < STEP => &self.keys.as_flattened()[(step * STEP + key) * stride..][..d]);
            let mut sums = [[s.zero(); V]; STEP];
            let rounds = array!(vector < V => &queries[vector].as_chunks::<ROUND>().0[..d / ROUND]);
            let key_rounds = array!(key < STEP => &keys[key].as_chunks::<ROUND>().0[..d / ROUND]);
            for round in 0..d / ROUND {
                unroll!(value < ROUND => {
                    let numbers = array!(key < STEP => &key_rounds[key][round][value]);
                    add_products(s, &mut sums, array!(vector < V => &rounds[vector][round][value]), numbers);
                });
            }
            for value in d / ROUND * ROUND..d {
                let numbers = array!(key < STEP => &keys[key][value]);
                add_products(s, &mut sums, array!(vector < V => &queries[vector][value]), numbers);
            }
            for key in 0..STEP {
                for vector in 0..V {
                    scores[key][first + vector] = s.store(sums[key][vector]);
                }
            }
        }

        let mut shrinks = [Floats::default(); V];
        for vector in 0..V {
            shrinks[vector] = s.store(self.soften(s, first + vector, count, masked));
        }

        let values = self.values.as_deref().unwrap_or(self.keys).as_flattened();
        let results = self.sums[first..].first_chunk_mut::<V>().expect("these vectors are the task's");
        for start in (0..e).step_by(STEP) {
            let results =
                results.each_mut().map(|own| own[start..].first_chunk_mut::<STEP>().expect("sums are padded"));
            let mut sums = [[s.zero(); V]; STEP];
            for value in 0..STEP {
                for vector in 0..V {
                    sums[value][vector] = s.mul(s.load(&results[vector][value]), s.load(&shrinks[vector]));
                }
            }
            for (round, weights) in self.scores[..count].as_chunks::<STEP>().0.iter().enumerate() {
                let values = array!(key < STEP => &values[(round * STEP + key) * stride + start..][..STEP]);
                unroll!(key < STEP => {
                    let numbers = array!(value < STEP => &values[key][value]);
                    add_products(s, &mut sums, array!(vector < V => &weights[key][first + vector]), numbers);
                });
            }
            for value in 0..STEP {
                for vector in 0..V {
                    results[vector][value] = s.store(sums[value][vector]);
                }
            }
        }
    }

    /// Turns one vector's scores into weights, and gives the factor by which its earlier sums shrink.
    #[inline(always)]
    fn soften<S: Simd>(&mut self, s: S, vector: usize, count: usize, masked: &Masked) -> S::Float {
        let old_peak = s.load(&self.peaks[vector]);
        let mut peak = old_peak;
        for (key, (scores, biases)) in self.scores[..count].iter_mut().zip(&*self.biases).enumerate() {
            let score = capped(s, s.load(&scores[vector]), self.soft_cap);
            let score = match masked {
                Masked::No => score,
                Masked::After(keys) => {
                    s.if_less(s.splat(key as f32), s.load(&keys[vector]), score, s.splat(f32::NEG_INFINITY))
                }
                Masked::ByBiases => biased(s, score, s.load(&biases[vector])),
            };
            scores[vector] = s.store(score);
            peak = s.max(score, peak);
        }
        let shrink = math::exp(s, s.sub(old_peak, peak));
        let mut total = s.zero();
        for scores in &mut self.scores[..count] {
            let weight = math::exp(s, s.sub(s.load(&scores[vector]), peak));
            scores[vector] = s.store(weight);
            total = s.add(total, weight);
        }
        self.peaks[vector] = s.store(peak);
        self.totals[vector] = s.store(s.mul_add(s.load(&self.totals[vector]), shrink, total));
        shrink
    }
}

#[inline(always)]
fn add_products<S: Simd, const V: usize>(
    s: S,
    sums: &mut [[S::Float; V]; STEP],
    lines: [&Floats; V],
    numbers: [&f32; STEP],
) {
    let mut vectors = [s.zero(); V];
    for vector in 0..V {
        vectors[vector] = s.load(lines[vector]);
    }
    for index in 0..STEP {
        let number = s.splat(*numbers[index]);
        for vector in 0..V {
            sums[index][vector] = s.pin_float(s.mul_add(vectors[vector], number, sums[index][vector]));
        }
    }
}
