//! Scales that take only a pass or two over the values, and no importance: a first guess, and least squares for the
//! levels that it gives. This gains less than a search, at a tenth of the time.

use super::lanes::{map, peak, range, sums};
use super::{Grid, Integers, Target, reciprocal, scaled, scaled::Block, shifted, storable, storable_scale};
use half::f16;
use std::array;

/// Between these, rounding a scale to `f16` hardly moves the levels.
const PRECISE: std::ops::Range<f32> = f16::MIN_POSITIVE.to_f32_const()..f16::MAX.to_f32_const() / 64.0;

/// The value of largest magnitude takes the lowest level.
#[inline(always)]
pub(crate) fn scaled<G: Grid>(values: &[f32; 32]) -> Block<32> {
    let (low, high) = range(values);
    if low > 0.0 || high < 0.0 {
        // Values on one side of zero may all fall on a level or two, and then the guess matters. It is rare in weights.
        return scaled::block::<G>(&Target::new(values, None));
    }
    let peak = if -low > high { low } else { high };
    let d = if G::LOW == -G::HIGH { peak.abs() / G::HIGH } else { peak / G::LOW };
    if !PRECISE.contains(&d.abs()) {
        return with_scale::<G, 32>(values, storable_scale(d));
    }
    let [along, norm] = moments::<G, 32>(values, 1.0 / d);
    Block { d: along / norm, ..with_scale::<G, 32>(values, d) }
}

/// The levels span the values.
#[inline(always)]
pub(crate) fn shifted<G: Grid>(values: &[f32; 32]) -> shifted::Block {
    let (low, high) = range(values);
    // The outermost levels serve values on one side only, so they do best a little inside the range.
    let overhang = 2.5 / G::HIGH;
    let d = (high - low) * (1.0 / (G::HIGH + 2.0 * overhang));
    let m = low + overhang * d;
    // Usually the codes need not wait for the rounding.
    let precise = PRECISE.contains(&d) && m.abs() <= G::HIGH * d;
    let (d, m) = if precise { (d, m) } else { (storable_scale(d), storable(m)) };
    let inverse = reciprocal(d);
    shifted::Block { d, m, codes: map(values, |value| G::code((value - m) * inverse)) }
}

/// Groups of 16, each with the best of a few `landings` for its value of largest magnitude.
pub(crate) fn super_block<G: Grid, Scales: Grid>(values: &[f32; 256], landings: &[f32]) -> scaled::SuperBlock<16> {
    let groups = values.as_chunks::<16>().0;
    // With so few levels a plain fit clips the large values, which the weights prevent.
    let target = Target::new(values, None);
    let wanted: [f32; 16] = array::from_fn(|index| {
        let (inverse, mut best) = (reciprocal(peak(&groups[index])), (0.0, 0.0));
        for landing in landings {
            let Target { values, weights } = target.part::<16>(index);
            let levels = map(&values, |value| G::nearest(value * (landing * inverse)));
            let [along, norm] =
                sums(16, |at| [weights[at] * levels[at] * values[at], weights[at] * levels[at] * levels[at]]);
            let scale = along * reciprocal(norm);
            // Least squares takes this much off the error.
            best = if scale * along > best.0 { (scale * along, scale) } else { best };
        }
        best.1
    });
    let d = storable_scale(peak(&wanted) / Scales::LOW);
    let positions = map(&wanted, |scale| scale * reciprocal(d));
    let mut block = scaled::SuperBlock { d, scales: map(&positions, Scales::code), codes: [0; 256] };
    for ((codes, values), position) in block.codes.as_chunks_mut().0.iter_mut().zip(groups).zip(positions) {
        *codes = with_scale::<G, 16>(values, d * Scales::nearest(position)).codes;
    }
    block
}

/// The levels -1 and 1.
pub(crate) fn binary<const N: usize>(values: &[f32; N]) -> Block<N> {
    Block { d: storable(mean_magnitude(values)), codes: map(values, |value| u8::from(value >= 0.0)) }
}

/// The levels -1, 0 and 1. Values that were trained to be ternary are kept exactly.
pub(crate) fn ternary<const N: usize>(values: &[f32; N]) -> Block<N> {
    with_scale::<Integers<-1, 1>, N>(values, storable(ternary_scale(values)))
}

/// The levels -1 to 2, with the last on the side that has more use for it. Ternary values are kept exactly here too.
pub(crate) fn quaternary<const N: usize>(values: &[f32; N]) -> Block<N> {
    let [skew] = sums(N, |at| [values[at] * values[at] * values[at]]);
    let [along, norm] = moments::<Integers<-1, 2>, N>(values, 1.2 * reciprocal(ternary_scale(values).copysign(skew)));
    with_scale::<Integers<-1, 2>, N>(values, storable(along * reciprocal(norm)))
}

#[inline(always)]
fn ternary_scale<const N: usize>(values: &[f32; N]) -> f32 {
    // For normal values, the best line between zero and the rest lies at three quarters of the mean magnitude.
    let [along, norm] = moments::<Integers<-1, 1>, N>(values, reciprocal(1.5 * mean_magnitude(values)));
    along * reciprocal(norm)
}

#[inline(always)]
fn mean_magnitude<const N: usize>(values: &[f32; N]) -> f32 {
    sums(N, |at| [values[at].abs()])[0] / N as f32
}

/// The sums of level times value and of level times level, whose ratio is the best scale for those levels.
#[inline(always)]
fn moments<G: Grid, const N: usize>(values: &[f32; N], inverse: f32) -> [f32; 2] {
    let levels = map(values, |value| G::nearest(value * inverse));
    sums(N, |at| [levels[at] * values[at], levels[at] * levels[at]])
}

#[inline(always)]
pub(super) fn with_scale<G: Grid, const N: usize>(values: &[f32; N], d: f32) -> Block<N> {
    let inverse = reciprocal(d);
    Block { d, codes: map(values, |value| G::code(value * inverse)) }
}
