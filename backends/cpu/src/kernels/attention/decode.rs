//! Attention for a few rows over an `f16`, `q8_0` or `q4_0` cache, bound by reading the cache.
//!
//! A task goes through its keys a tile at a time, and converts each key and value in registers for four rows at once.
//! So a tile leaves memory once, and further rows find it in the second-level cache.

use super::{Cache, Finish, Problem, Rows, Softmax, Task, biased, capped};
use crate::kernels::cache_types::CacheType;
use crate::kernels::{Context, pieces};
use crate::region::Scratch;
use crate::simd::{Floats, LANES, Simd, math, prefetch};

/// Keys in a tile.
const KEYS: usize = 256;
/// Rows that share one reading of a tile.
const TOGETHER: usize = 4;
/// The most rows, and the most if heads are so narrow that summing across lanes costs as much as the products.
const ROWS: usize = 24;
const NARROW_ROWS: usize = 12;
const NARROW: usize = 128;
/// How many keys ahead the cache is fetched.
const AHEAD: usize = 20;

/// A number for each key of a tile.
type ByKey = [f32; KEYS];

/// Whether so many rows would leave too many of the other kernel's lanes idle.
pub(super) fn suits(problem: &Problem, rows: usize) -> bool {
    let streams = |cache: &Cache| {
        with_cache_type!(cache.view.dtype, |C| ()).is_some()
            && cache.view.has_dense_rows()
            && cache.width.is_multiple_of(LANES)
            && cache.width > 0
    };
    let is_few = rows <= NARROW_ROWS || problem.keys.width > NARROW && (LANES + 1..=ROWS).contains(&rows);
    is_few && streams(&problem.keys) && streams(&problem.values)
}

pub(super) fn scratch_bytes(problem: &Problem) -> usize {
    let vectors = [problem.keys.vectors(), problem.values.vectors(), KEYS / LANES];
    vectors.map(|vectors| Scratch::size::<Floats>(ROWS * vectors)).iter().sum()
}

/// The keys of a tile that some row sees.
#[derive(Clone, Copy)]
struct Tile<'a> {
    keys: Rows<'a>,
    values: Rows<'a>,
    slots: &'a [usize],
    /// Whether the keys, and the values, have yet to leave memory.
    fetches: [bool; 2],
    soft_cap: f32,
}

/// Up to four rows, one after another.
struct Group<'a> {
    queries: &'a [Floats],
    /// What the mask adds to their scores, if anything.
    biases: Option<&'a [ByKey]>,
    softmaxes: &'a mut [Softmax],
    sums: &'a mut [Floats],
}

pub(super) fn attend(problem: &Problem, context: Context, task: Task, finish: Finish, mut scratch: Scratch) {
    let (Task { head, rows, sights, .. }, d, e) = (&task, problem.keys.vectors(), problem.values.vectors());
    let [queries, sums] = [d, e].map(|vectors| scratch.take::<Floats>(rows.len() * vectors));
    let biases: &mut [ByKey] = scratch.take(rows.len());
    let (softmaxes, mut slots) = (&mut [[f32::MIN, 0.0]; ROWS][..rows.len()], [0; KEYS]);
    sums.fill(Floats::default());
    for (row, query) in rows.clone().zip(queries.chunks_mut(d)) {
        problem.load_query(context, problem.query(*head, row), query.as_flattened_mut());
    }
    for keys in pieces(task.keys.clone(), KEYS) {
        let mut count = keys.len();
        problem.find_slots(context, *head, keys.start, &mut slots[..count]);
        let is_masked = sights.iter().any(|sight| keys.start < sight.plain || sight.reach < keys.end);
        if is_masked {
            for (row, biases) in rows.clone().zip(&mut *biases) {
                problem.bias(context, problem.query(*head, row), keys.clone(), biases);
            }
            count = drop_unseen(&mut slots[..count], biases);
        }
        let [keys, values] = [&problem.keys, &problem.values].map(|cache| cache.of_head(context, *head));
        for own in pieces(0..rows.len(), TOGETHER).filter(|_| count > 0) {
            let fetches = [own.start == 0, own.start == 0 && !problem.is_latent()];
            let tile = Tile { keys, values, slots: &slots[..count], fetches, soft_cap: problem.soft_cap };
            let group = Group {
                queries: &queries[own.start * d..],
                biases: is_masked.then(|| &biases[own.clone()]),
                softmaxes: &mut softmaxes[own.clone()],
                sums: &mut sums[own.start * e..],
            };
            with_simd!(context.token, |s| match own.len() {
                1 => absorb::<_, 1>(s, &tile, group),
                2 => absorb::<_, 2>(s, &tile, group),
                3 => absorb::<_, 3>(s, &tile, group),
                _ => absorb::<_, 4>(s, &tile, group),
            });
        }
    }
    for ((row, &softmax), sums) in rows.clone().zip(&*softmaxes).zip(sums.chunks_mut(e)) {
        finish(row, softmax, sums.as_flattened_mut());
    }
}

/// Keeps the keys that some row sees, and counts them. The others are never read: they may hold NaN.
fn drop_unseen(slots: &mut [usize], biases: &mut [ByKey]) -> usize {
    let mut count = 0;
    for key in 0..slots.len() {
        if biases.iter().any(|row| row[key] != f32::NEG_INFINITY) {
            if count < key {
                slots[count] = slots[key];
                biases.iter_mut().for_each(|row| row[count] = row[key]);
            }
            count += 1;
        }
    }
    count
}

/// Adds a tile to the sums of `R` rows.
fn absorb<S: Simd, const R: usize>(s: S, tile: &Tile, Group { queries, biases, softmaxes, sums }: Group) {
    let (mut scores, mut shrinks) = ([[0.0; KEYS]; R], [0.0; R]);
    // Several keys at once load the queries less often, and give enough independent sums.
    with_cache_type!(tile.keys.dtype, |C| vectorized!(s, {
        if const { 4 * R + 4 <= S::REGISTERS } {
            score::<S, C, R, 4>(s, tile, queries, &mut scores);
        } else if const { 2 * R + 4 <= S::REGISTERS } {
            score::<S, C, R, 2>(s, tile, queries, &mut scores);
        } else {
            score::<S, C, R, 1>(s, tile, queries, &mut scores);
        }
    }));
    for row in 0..R {
        shrinks[row] = soften(s, tile, &mut scores[row], biases.map(|all| &all[row]), &mut softmaxes[row]);
    }
    with_cache_type!(tile.values.dtype, |C| vectorized!(s, weigh::<S, C, R>(s, tile, &scores, shrinks, sums)));
}

/// The products of `R` queries with `K` keys at a time.
#[inline(always)]
fn score<S: Simd, C: CacheType, const R: usize, const K: usize>(
    s: S,
    &Tile { keys, values, slots, fetches, .. }: &Tile,
    queries: &[Floats],
    scores: &mut [ByKey; R],
) {
    let queries = array!(row < R => &queries[row * keys.vectors..][..keys.vectors]);
    let slot = |key: usize| slots[key.min(slots.len() - 1)];
    // Hints are spread over the products, as a burst of them would wait for memory. A value arrives with its key.
    let value_step = values.row_bytes.div_ceil(keys.vectors.div_ceil(2));
    slots.iter().take(if fetches[0] { AHEAD } else { 0 }).for_each(|&slot| keys.prefetch(slot));
    for first in (0..slots.len()).step_by(K) {
        let upcoming = array!(key < K => [keys.start(slot(first + key + AHEAD)), values.start(slot(first + key))]);
        let (mut sums, bytes) = ([[s.zero(); K]; R], array!(key < K => keys.get(slot(first + key))));
        for vector in 0..keys.vectors {
            for key in 0..K {
                if fetches[0] && vector % 2 == 0 {
                    prefetch(upcoming[key][0].wrapping_add(vector / 2 * C::PAIR_BYTES));
                    if fetches[1] {
                        prefetch(upcoming[key][1].wrapping_add(vector / 2 * value_step));
                    }
                }
                let part = C::vector(s, bytes[key], vector);
                for row in 0..R {
                    sums[row][key] = s.mul_add(s.load(&queries[row][vector]), part, sums[row][key]);
                }
            }
        }
        let sums = sums.as_flattened();
        unroll!(four < (R * K).div_ceil(4) => {
            let products = s.sum_each(array!(index < 4 => sums[(4 * four + index).min(R * K - 1)]));
            for index in 4 * four..(4 * four + 4).min(R * K) {
                scores[index / K][first / K * K % KEYS + index % K] = products[index % 4];
            }
        });
    }
}

/// Turns a row's products into weights, and gives the factor by which its earlier sums shrink.
fn soften<S: Simd>(s: S, tile: &Tile, scores: &mut ByKey, biases: Option<&ByKey>, [peak, total]: &mut Softmax) -> f32 {
    vectorized!(s, {
        let scores = &mut scores[..tile.slots.len().next_multiple_of(LANES)];
        for (index, vector) in scores.as_chunks_mut().0.iter_mut().enumerate() {
            let mut score = capped(s, s.load(vector), tile.soft_cap);
            if let Some(biases) = biases {
                score = biased(s, score, s.load(&biases.as_chunks().0[index]));
            }
            *vector = s.store(score);
        }
        scores[tile.slots.len()..].fill(f32::NEG_INFINITY);
        let new_peak = math::greatest(s, scores).max(*peak);
        math::map(
            s,
            scores,
            #[inline(always)]
            |score| math::exp(s, s.sub(score, s.splat(new_peak))),
        );
        let shrink = s.store(math::exp(s, s.splat(*peak - new_peak)))[0];
        (*peak, *total) = (new_peak, *total * shrink + math::sum_of(s, scores, |x| x) as f32);
        shrink
    })
}

/// Sums the values by their weights, as many vectors at a time as the registers hold.
#[inline(always)]
fn weigh<S: Simd, C: CacheType, const R: usize>(
    s: S,
    tile: &Tile,
    weights: &[ByKey; R],
    shrinks: [f32; R],
    sums: &mut [Floats],
) {
    let (mut first, vectors) = (0, tile.values.vectors);
    while const { 4 * R + 4 <= S::REGISTERS } && first + 4 <= vectors {
        weigh_vectors::<S, C, R, 4>(s, tile, first, weights, shrinks, sums);
        first += 4;
    }
    while const { 2 * R + 2 <= S::REGISTERS } && first + 2 <= vectors {
        weigh_vectors::<S, C, R, 2>(s, tile, first, weights, shrinks, sums);
        first += 2;
    }
    for first in first..vectors {
        weigh_vectors::<S, C, R, 1>(s, tile, first, weights, shrinks, sums);
    }
}

#[inline(always)]
fn weigh_vectors<S: Simd, C: CacheType, const R: usize, const V: usize>(
    s: S,
    &Tile { values, slots, .. }: &Tile,
    first: usize,
    weights: &[ByKey; R],
    shrinks: [f32; R],
    results: &mut [Floats],
) {
    let mut sums = [[s.zero(); V]; R];
    let from_pair = &values.bytes[first / 2 * C::PAIR_BYTES..];
    for (key, slot) in slots[..slots.len().min(KEYS)].iter().enumerate() {
        let bytes = &from_pair[slot * values.stride..];
        for vector in 0..V {
            let value = C::vector(s, bytes, if V == 1 { first % 2 } else { vector });
            for row in 0..R {
                sums[row][vector] = s.mul_add(s.splat(weights[row][key]), value, sums[row][vector]);
            }
        }
    }
    for row in 0..R {
        for (vector, result) in results[row * values.vectors + first..][..V].iter_mut().enumerate() {
            *result = s.store(s.mul_add(s.load(result), s.splat(shrinks[row]), sums[row][vector]));
        }
    }
}
