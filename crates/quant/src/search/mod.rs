//! Chooses a block's scales and codes, so that the weighted squared error is small.
//!
//! Once a scale is fixed, each value takes its nearest level; once the levels are fixed, least squares gives the best
//! scale. The error between the two has many local minima, so a search tries up to [`LANES`] candidates. They sit in the
//! lanes of a vector while the loop runs over the values: there is no horizontal sum, so the compiler vectorises it
//! without reordering any addition, and the result is the same on every machine.

pub(crate) mod book;
pub(crate) mod direct;
mod grid;
mod lanes;
pub(crate) mod minifloat;
pub(crate) mod patterned;
pub(crate) mod quick;
pub(crate) mod scaled;
pub(crate) mod shifted;

pub(crate) use grid::{Grid, Integers};

use half::f16;
use lanes::range;
use std::array;

/// How many candidates a search tries.
const LANES: usize = 16;
/// How many are summed in one pass, so that the sums stay in the registers of the narrowest vector units.
const PASS: usize = 8;

/// Beyond what any format can hold, yet sums of its square stay far from overflow.
const LARGEST: f32 = 1e9;
/// Every format holds only multiples of the smallest `f16`, so what is below half of that is best taken as zero.
const SMALLEST: f32 = f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() / 2.0;
/// The importance of a column that has none, as a share of its block's largest. It keeps every fit well posed.
const LEAST_IMPORTANCE: f32 = 1e-6;
/// How much more a value of its block's root mean square counts than a zero does. On SmolLM2, 0 and 1 both gave 4-bit
/// models further from the original.
const EMPHASIS: f32 = 0.25;

/// The values as the searches need them: finite, and zero if too small to store.
#[inline(always)]
pub(crate) fn tame<const N: usize>(values: &[f32; N]) -> [f32; N] {
    lanes::map(values, |value| {
        let value = if value.abs() >= SMALLEST { value } else { 0.0 };
        let value = if value > -LARGEST { value } else { -LARGEST };
        if value < LARGEST { value } else { LARGEST }
    })
}

/// A block to approximate: finite values, and for each a positive weight on its squared error.
pub(crate) struct Target<const N: usize> {
    values: [f32; N],
    weights: [f32; N],
}

impl<const N: usize> Target<N> {
    pub(crate) fn new(values: &[f32; N], importance: Option<&[f32; N]>) -> Self {
        let values = tame(values);
        // Plain least squares clips a block's largest weights, and a model misses those more than their share of the
        // error says. So a value counts for more the further it stands out.
        let mean_square = lanes::sums(N, |at| [values[at] * values[at]])[0] / N as f32;
        let emphasis = EMPHASIS / mean_square.max(SMALLEST * SMALLEST);
        let mut weights = lanes::map(&values, |value| 1.0 + emphasis * value * value);
        if let Some(importance) = importance {
            let inverse = 1.0 / range(importance).1.max(f32::MIN_POSITIVE);
            for (weight, importance) in weights.iter_mut().zip(importance) {
                let share = importance * inverse;
                *weight *= if share > LEAST_IMPORTANCE { share } else { LEAST_IMPORTANCE };
            }
        }
        Self { values, weights }
    }

    /// One of the parts of `LEN` values, as a block of its own.
    #[inline(always)]
    pub(crate) fn part<const LEN: usize>(&self, index: usize) -> Target<LEN> {
        Target { values: self.values.as_chunks().0[index], weights: self.weights.as_chunks().0[index] }
    }

    /// One of `count` equal parts.
    #[inline(always)]
    fn group(&self, index: usize, count: usize) -> Group<'_> {
        let span = index * N / count..(index + 1) * N / count;
        Group { values: &self.values[span.clone()], weights: &self.weights[span] }
    }
}

/// Values that share a scale.
#[derive(Clone, Copy)]
struct Group<'a> {
    values: &'a [f32],
    weights: &'a [f32],
}

/// A way to decode: `value = scale * level + offset`.
#[derive(Clone, Copy, Default)]
struct Line {
    scale: f32,
    offset: f32,
}

impl Line {
    /// Where a value falls among the levels.
    #[inline(always)]
    fn position(self, value: f32) -> f32 {
        (value - self.offset) * reciprocal(self.scale)
    }
}

impl Group<'_> {
    /// For each candidate, rounds every value to its nearest level and sums `terms(level, miss)`, weighted.
    /// The miss is in levels, and small: sums of it lose no precision to cancellation, as sums of the values would.
    #[inline(always)]
    fn sums<G: Grid, const TERMS: usize, const TRIED: usize>(
        self,
        candidates: &[Line; TRIED],
        terms: impl Fn(f32, f32) -> [f32; TERMS],
    ) -> [[f32; TRIED]; TERMS] {
        let mut all = [[0.0; TRIED]; TERMS];
        for (pass, candidates) in candidates.as_chunks::<PASS>().0.iter().enumerate() {
            let offsets: [f32; PASS] = array::from_fn(|lane| candidates[lane].offset);
            let inverses: [f32; PASS] = array::from_fn(|lane| reciprocal(candidates[lane].scale));
            let mut sums = [[0.0; PASS]; TERMS];
            for (value, weight) in self.values.iter().zip(self.weights) {
                for lane in 0..PASS {
                    let position = (value - offsets[lane]) * inverses[lane];
                    let level = G::nearest(position);
                    let terms = terms(level, position - level);
                    for term in 0..TERMS {
                        sums[term][lane] += weight * terms[term];
                    }
                }
            }
            for (all, sums) in all.iter_mut().zip(&sums) {
                all[pass * PASS..][..PASS].copy_from_slice(sums);
            }
        }
        all
    }

    /// Which of these lines, taken as they are, gives the least error.
    fn best<G: Grid, const TRIED: usize>(self, candidates: &[Line; TRIED]) -> usize {
        let [misses] = self.sums::<G, 1, TRIED>(candidates, |_, miss| [miss * miss]);
        least::<TRIED>(array::from_fn(|lane| match candidates[lane] {
            Line { scale: 0.0, offset } => self.pairs().map(|(value, weight)| weight * (value - offset).powi(2)).sum(),
            Line { scale, .. } => misses[lane] * scale * scale,
        }))
    }

    fn write_codes<G: Grid>(self, line: Line, codes: &mut [u8]) {
        for (code, &value) in codes.iter_mut().zip(self.values) {
            *code = G::code(line.position(value));
        }
    }

    fn pairs(self) -> impl Iterator<Item = (f32, f32)> {
        self.values.iter().copied().zip(self.weights.iter().copied())
    }
}

/// The first lane with the least error.
#[inline(always)]
fn least<const N: usize>(errors: [f32; N]) -> usize {
    (1..N).fold(0, |best, lane| if errors[lane] < errors[best] { lane } else { best })
}

/// Zero for zero: with no scale, every value takes the level nearest to zero.
#[inline(always)]
fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// The nearest finite `f16`.
#[inline(always)]
fn storable(value: f32) -> f32 {
    minifloat::F16::round(value.abs()).0.copysign(value)
}

/// A finite `f16` for a scale. The tiniest ones are far apart, and rounding down to one would clip the block: round up.
#[inline(always)]
fn storable_scale(scale: f32) -> f32 {
    let (spacing, first_normal) = (f16::MIN_POSITIVE_SUBNORMAL.to_f32_const(), f16::MIN_POSITIVE.to_f32_const());
    if scale.abs() < first_normal {
        ((scale.abs() / spacing).ceil() * spacing).copysign(scale)
    } else {
        storable(scale)
    }
}
