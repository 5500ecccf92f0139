//! Attention for many rows, bound by arithmetic.
//!
//! A task takes 64 rows and keeps them in lanes throughout: queries `[value][row]`, scores `[key][row]` and sums
//! `[value][row]`. Both products then multiply a vector by one number of the cache, which is never transposed, and
//! the softmax needs no horizontal operation.

use super::{Problem, Sight, biased, capped};
use crate::kernels::{Context, CpuKernel, Needs, pieces};
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::{Floats, LANES, Simd, math};
use std::ops::Range;
use tensorite_base::Result;

/// Vectors of rows in a task.
const VECTORS: usize = 4;
const ROWS: usize = VECTORS * LANES;
/// Keys in a tile.
const KEYS: usize = 48;
/// Results that the inner loop computes for each vector of rows: with AVX2, twelve of the sixteen registers.
const STEP: usize = 6;
/// Values of a key in one round of the inner loop.
const ROUND: usize = 4;

/// One number for each row of a task.
type Line = [Floats; VECTORS];

pub(super) struct Prompt(pub Problem);

/// A task's state.
struct Tile<'a> {
    vectors: usize,
    soft_cap: f32,
    queries: &'a mut [Line],
    sums: &'a mut [Line],
    scores: &'a mut [Line],
    biases: &'a mut [Line],
    keys: &'a mut [f32],
    values: &'a mut [f32],
    row: &'a mut [f32],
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

impl CpuKernel for Prompt {
    fn needs(&self) -> Needs {
        let (d, e) = (self.0.keys.width, self.0.values.width);
        let lines = [d, e + STEP, KEYS, KEYS].map(Scratch::size::<Line>);
        let floats = [KEYS * d, KEYS * e + STEP, KEYS + d + e].map(Scratch::size::<f32>);
        Needs { shared: 0, per_thread: lines.iter().chain(&floats).sum() }
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        self.0.check_pages(context)?;
        let (heads, rows) = (self.0.all_heads, self.0.rows());
        let blocks = rows.div_ceil(ROWS);
        pool.run(heads * blocks, &|task, scratch| {
            // Later tokens see more keys, and the longest tasks should start first.
            let first = (blocks - 1 - task % blocks) * ROWS;
            self.attend(context, task / blocks, first..rows.min(first + ROWS), scratch);
        });
        Ok(())
    }
}

impl Prompt {
    fn attend(&self, context: Context, head: usize, rows: Range<usize>, mut scratch: Scratch) {
        let problem = &self.0;
        let (d, e) = (problem.keys.width, problem.values.width);
        let mut tile = Tile {
            vectors: rows.len().div_ceil(LANES),
            soft_cap: problem.soft_cap,
            queries: scratch.take(d),
            sums: &mut scratch.take(e + STEP)[..e.next_multiple_of(STEP)],
            scores: scratch.take(KEYS),
            biases: scratch.take(KEYS),
            keys: scratch.take(KEYS * d),
            values: scratch.take(KEYS * e + STEP),
            row: scratch.take(KEYS + d + e),
            peaks: [[f32::MIN; LANES]; VECTORS],
            totals: Line::default(),
        };
        tile.queries.fill(Line::default());
        tile.sums.fill(Line::default());
        let queries = || rows.clone().map(|row| problem.query(head, row));
        for (lane, query) in queries().enumerate() {
            problem.load_query(context, query, &mut tile.row[..d]);
            set_lane(tile.queries, lane, tile.row);
            (tile.peaks.as_flattened_mut()[lane], tile.totals.as_flattened_mut()[lane]) = problem.sink(context, query);
        }
        let mut sights = [Sight::default(); ROWS];
        problem.survey(context, queries(), &mut sights, tile.scores.as_flattened_mut().as_flattened_mut());
        let own = || sights[..rows.len()].iter();
        let firsts = || own().filter(|sight| sight.reach > 0).map(|sight| sight.first);
        let reaches = || own().map(|sight| sight.reach);
        let (unmasked, reach) = (reaches().min().unwrap_or(0), reaches().max().unwrap_or(0));
        // From this key on, rows differ only in where they stop.
        let unbiased = if own().any(|sight| sight.is_biased) { reach } else { firsts().max().unwrap_or(0) };

        for keys in pieces(firsts().min().unwrap_or(0)..reach, KEYS) {
            let padded = keys.len().next_multiple_of(STEP);
            let mut seen = (1 << keys.len()) - 1;
            let visible: Line;
            let masked = if keys.start < unbiased {
                seen = self.load_biases(context, queries(), keys.clone(), &mut tile);
                Masked::ByBiases
            } else if keys.start + padded > unmasked {
                visible = bytemuck::cast(sights.map(|own| own.reach.saturating_sub(keys.start).min(KEYS) as f32));
                Masked::After(&visible)
            } else {
                Masked::No
            };
            if seen == 0 {
                continue;
            }
            for (run, slot) in problem.runs(context, head, keys.clone()) {
                let (first, at) = (head * problem.slots + slot, run.start - keys.start);
                problem.keys.layout.load(context, first * d, &mut tile.keys[at * d..][..run.len() * d]);
                problem.values.layout.load(context, first * e, &mut tile.values[at * e..][..run.len() * e]);
            }
            // A weight of zero does not cancel a NaN in a slot that was never written.
            for key in (0..padded).filter(|key| seen >> key & 1 == 0) {
                tile.keys[key * d..][..d].fill(0.0);
                tile.values[key * e..][..e].fill(0.0);
            }
            with_simd!(context.token, |s| tile.absorb(s, padded, e, &masked));
        }

        for (lane, query) in queries().enumerate() {
            let total = tile.totals.as_flattened()[lane];
            let scale = if total == 0.0 { 0.0 } else { 1.0 / total };
            let row = &mut tile.row[..e];
            row.iter_mut().zip(&*tile.sums).for_each(|(value, sums)| *value = sums.as_flattened()[lane] * scale);
            // SAFETY: each task has queries of its own.
            unsafe { problem.output.store(context, query * e, row) };
        }
    }

    /// Loads the mask for a tile, and gives a bit for each key that some row sees.
    fn load_biases(
        &self,
        context: Context,
        queries: impl Iterator<Item = usize>,
        keys: Range<usize>,
        tile: &mut Tile,
    ) -> u64 {
        let mut seen = 0;
        tile.biases.fill([[f32::NEG_INFINITY; LANES]; VECTORS]);
        for (lane, query) in queries.enumerate() {
            let row = &mut tile.row[..KEYS];
            self.0.bias(context, query, keys.clone(), row);
            let own = row.iter().rev().fold(0, |bits, &bias| bits << 1 | u64::from(bias != f32::NEG_INFINITY));
            if own != 0 {
                set_lane(tile.biases, lane, row);
            }
            seen |= own;
        }
        seen
    }
}

fn set_lane(lines: &mut [Line], lane: usize, values: &[f32]) {
    lines.iter_mut().zip(values).for_each(|(line, &value)| line.as_flattened_mut()[lane] = value);
}

impl Tile<'_> {
    /// Adds the first `count` keys of the tile to the sums.
    fn absorb<S: Simd>(&mut self, s: S, count: usize, e: usize, masked: &Masked) {
        // More vectors at once load less for each product, if there are registers for their sums.
        if S::REGISTERS >= 32 && self.vectors == VECTORS {
            return vectorized!(s, self.absorb_vectors::<S, VECTORS>(s, 0, count, e, masked));
        }
        let mut vector = 0;
        while S::REGISTERS >= 32 && vector + 2 <= self.vectors {
            vectorized!(s, self.absorb_vectors::<S, 2>(s, vector, count, e, masked));
            vector += 2;
        }
        for vector in vector..self.vectors {
            vectorized!(s, self.absorb_vectors::<S, 1>(s, vector, count, e, masked));
        }
    }

    #[inline(always)]
    fn absorb_vectors<S: Simd, const V: usize>(&mut self, s: S, first: usize, count: usize, e: usize, masked: &Masked) {
        assert!(first + V <= VECTORS);
        let d = self.queries.len();
        for (step, scores) in self.scores[..count].as_chunks_mut::<STEP>().0.iter_mut().enumerate() {
            let keys = array!(key < STEP => &self.keys[(step * STEP + key) * d..][..d]);
            let mut sums = [[s.zero(); V]; STEP];
            let (rounds, rest) = self.queries.as_chunks::<ROUND>();
            let key_rounds = array!(key < STEP => &keys[key].as_chunks::<ROUND>().0[..rounds.len()]);
            for round in 0..rounds.len() {
                unroll!(value < ROUND => {
                    let numbers = array!(key < STEP => &key_rounds[key][round][value]);
                    add_products(s, &mut sums, &rounds[round][value][first..], numbers);
                });
            }
            for (value, line) in (d - rest.len()..).zip(rest) {
                add_products(s, &mut sums, &line[first..], array!(key < STEP => &keys[key][value]));
            }
            store(s, sums, scores, first);
        }

        let mut shrinks = [s.zero(); V];
        for vector in 0..V {
            shrinks[vector] = self.soften(s, first + vector, count, masked);
        }

        for (step, results) in self.sums.as_chunks_mut::<STEP>().0.iter_mut().enumerate() {
            let mut sums = [[s.zero(); V]; STEP];
            for value in 0..STEP {
                for vector in 0..V {
                    sums[value][vector] = s.mul(s.load(&results[value][first + vector]), shrinks[vector]);
                }
            }
            for (round, weights) in self.scores[..count].as_chunks::<STEP>().0.iter().enumerate() {
                let values = array!(key < STEP => &self.values[(round * STEP + key) * e + step * STEP..][..STEP]);
                unroll!(key < STEP => {
                    add_products(s, &mut sums, &weights[key][first..], array!(value < STEP => &values[key][value]));
                });
            }
            store(s, sums, results, first);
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
    line: &[Floats],
    numbers: [&f32; STEP],
) {
    let mut vectors = [s.zero(); V];
    for vector in 0..V {
        vectors[vector] = s.load(&line[vector]);
    }
    for index in 0..STEP {
        let number = s.splat(*numbers[index]);
        for vector in 0..V {
            sums[index][vector] = s.pin_float(s.mul_add(vectors[vector], number, sums[index][vector]));
        }
    }
}

#[inline(always)]
fn store<S: Simd, const V: usize>(s: S, sums: [[S::Float; V]; STEP], lines: &mut [Line; STEP], first: usize) {
    for index in 0..STEP {
        for vector in 0..V {
            lines[index][first + vector] = s.store(sums[index][vector]);
        }
    }
}
