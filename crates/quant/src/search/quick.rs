//! Formats whose scale takes only a pass or two to find: those of two to four levels, and those with few scales to
//! choose from. Here the values sit in the lanes, and the lanes are added up in a fixed order.

use super::{Grid, Integers, PASS, Target, reciprocal, storable};

/// `N` values with an `f16` scale.
pub(crate) struct Block<const N: usize> {
    pub(crate) d: f32,
    pub(crate) codes: [u8; N],
}

/// The levels -1 and 1.
pub(crate) fn binary<const N: usize>(target: &Target<N>) -> Block<N> {
    Block { d: storable(mean_above(target, -1.0)), codes: target.values.map(|value| u8::from(value >= 0.0)) }
}

/// The levels -1, 0 and 1. Values that were trained to be ternary are kept exactly.
pub(crate) fn ternary<const N: usize>(target: &Target<N>) -> Block<N> {
    let d = storable(ternary_scale(target));
    Block { d, codes: codes::<Integers<-1, 1>, N>(&target.values, d) }
}

/// The levels -1 to 2, with the last on the side that has more use for it. Ternary values are kept exactly here too.
pub(crate) fn quaternary<const N: usize>(target: &Target<N>) -> Block<N> {
    type Levels = Integers<-1, 2>;
    let [skew] = sums(target, |value| [value * value * value]);
    let inverse = reciprocal(ternary_scale(target).copysign(skew));
    let [along, norm] = sums(target, |value| {
        let level = Levels::nearest(1.2 * value * inverse);
        [level * value, level * level]
    });
    let d = storable(along * reciprocal(norm));
    Block { d, codes: codes::<Levels, N>(&target.values, d) }
}

/// The best of a few scales. `candidates` gives their codes, from the greatest magnitude; `scale` decodes one.
#[inline(always)]
pub(crate) fn among<G: Grid, const N: usize, const COUNT: usize>(
    target: &Target<N>,
    candidates: impl Fn(f32) -> [u8; COUNT],
    scale: impl Fn(u8) -> f32,
) -> (u8, [u8; N]) {
    let (low, high) = super::range(&target.values);
    let mut best = (f32::INFINITY, 0);
    for candidate in candidates(high.max(-low)) {
        let (scale, inverse) = (scale(candidate), reciprocal(scale(candidate)));
        let [error] = sums(target, |value| [(value - scale * G::nearest(value * inverse)).powi(2)]);
        best = if error < best.0 { (error, candidate) } else { best };
    }
    (best.1, codes::<G, N>(&target.values, scale(best.1)))
}

fn ternary_scale<const N: usize>(target: &Target<N>) -> f32 {
    // For normal values, the best line between zero and the rest lies at three quarters of the mean magnitude.
    mean_above(target, 0.75 * mean_above(target, -1.0))
}

/// The weighted mean of the magnitudes above `floor`.
#[inline(always)]
fn mean_above<const N: usize>(target: &Target<N>, floor: f32) -> f32 {
    let [sum, count] = sums(target, |value| {
        let counts = if value.abs() > floor { 1.0 } else { 0.0 };
        [counts * value.abs(), counts]
    });
    sum * reciprocal(count)
}

#[inline(always)]
fn codes<G: Grid, const N: usize>(values: &[f32; N], scale: f32) -> [u8; N] {
    let (mut codes, inverse) = ([0; N], reciprocal(scale));
    for (code, value) in codes.iter_mut().zip(values) {
        *code = G::code(value * inverse);
    }
    codes
}

/// The weighted sums of each value's `terms`.
#[inline(always)]
fn sums<const N: usize, const TERMS: usize>(target: &Target<N>, terms: impl Fn(f32) -> [f32; TERMS]) -> [f32; TERMS] {
    let mut sums = [[0.0; PASS]; TERMS];
    for (values, weights) in target.values.as_chunks::<PASS>().0.iter().zip(target.weights.as_chunks::<PASS>().0) {
        for lane in 0..PASS {
            let terms = terms(values[lane]);
            for term in 0..TERMS {
                sums[term][lane] += weights[lane] * terms[term];
            }
        }
    }
    sums.map(|lanes| lanes.iter().sum())
}
