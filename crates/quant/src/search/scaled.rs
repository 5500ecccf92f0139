//! Formats where `value = scale * level`, with levels on both sides of zero.

use super::lanes::{self, peak};
use super::{Grid, Group, LANES, Line, Target, least, quick, reciprocal, storable_scale};
use std::array;

/// `N` values with an `f16` scale.
pub(crate) struct Block<const N: usize = 32> {
    pub(crate) d: f32,
    pub(crate) codes: [u8; N],
}

pub(crate) fn block<G: Grid>(target: &Target<32>) -> Block {
    let group = target.group(0, 1);
    let mut block = Block { d: storable_scale(free_scale::<G, LANES>(group)), codes: [0; 32] };
    group.write_codes::<G>(through_zero(block.d), &mut block.codes);
    block
}

/// For formats with few scales to choose from: the code of the best one, and the values' codes. `candidates` gives the
/// codes to try, from the greatest magnitude, and `scale` decodes one.
#[inline(always)]
pub(crate) fn among<G: Grid, const N: usize, const TRIED: usize>(
    target: &Target<N>,
    candidates: impl Fn(f32) -> [u8; TRIED],
    scale: impl Fn(u8) -> f32,
) -> (u8, [u8; N]) {
    let Target { values, weights } = target;
    let candidates = candidates(peak(values).abs());
    let best = candidates[least::<TRIED>(array::from_fn(|index| {
        let scale = scale(candidates[index]);
        let inverse = reciprocal(scale);
        // The levels are symmetric.
        let misses = lanes::map(values, |value| value.abs() - scale * G::nearest((value * inverse).abs()));
        lanes::sums(N, |at| [weights[at] * misses[at] * misses[at]])[0]
    }))];
    (best, quick::with_scale::<G, N>(values, scale(best)).codes)
}

/// 256 values in groups. A group's scale is `d` times a level of a second grid, whose code is in `scales`.
pub(crate) struct SuperBlock<const GROUPS: usize> {
    pub(crate) d: f32,
    pub(crate) scales: [u8; GROUPS],
    pub(crate) codes: [u8; 256],
}

pub(crate) fn super_block<G: Grid, Scales: Grid, const GROUPS: usize, const TRIED: usize>(
    target: &Target<256>,
) -> SuperBlock<GROUPS> {
    let wanted: [f32; GROUPS] = array::from_fn(|index| free_scale::<G, TRIED>(target.group(index, GROUPS)));
    let mut block = SuperBlock { d: storable_scale(peak(&wanted) / Scales::LOW), scales: [0; GROUPS], codes: [0; 256] };
    for (index, codes) in block.codes.chunks_exact_mut(256 / GROUPS).enumerate() {
        // Rounding a scale moves every level, so the nearest scale is often not the best. Try those around it, and
        // their negatives, which mirror the grid.
        let centre = Scales::nearest(wanted[index] * reciprocal(block.d));
        let levels: [f32; TRIED] = array::from_fn(|lane| Scales::nearest(AROUND[lane].0 * (centre + AROUND[lane].1)));
        let candidates = levels.map(|level| through_zero(block.d * level));
        let group = target.group(index, GROUPS);
        let best = group.best::<G, TRIED>(&candidates);
        block.scales[index] = Scales::code(levels[best]);
        group.write_codes::<G>(candidates[best], codes);
    }
    block
}

#[rustfmt::skip]
const AROUND: [(f32, f32); LANES] = [
    (1.0, 0.0), (1.0, -1.0), (1.0, 1.0), (1.0, -2.0), (1.0, 2.0), (1.0, -3.0), (1.0, 3.0), (1.0, -4.0),
    (1.0, 4.0), (1.0, -5.0), (1.0, 5.0), (-1.0, 0.0), (-1.0, -1.0), (-1.0, 1.0), (-1.0, -2.0), (-1.0, 2.0),
];

/// The best scale, if it could be any number.
#[inline(always)]
fn free_scale<G: Grid, const TRIED: usize>(group: Group<'_>) -> f32 {
    let peak = peak(group.values);
    if peak == 0.0 {
        return 0.0;
    }
    let landings = const { landings::<G>() };
    let candidates: [Line; TRIED] = array::from_fn(|lane| through_zero(peak / landings[lane * LANES / TRIED]));
    let [level_level, level_miss, miss_miss] =
        group.sums::<G, 3, TRIED>(&candidates, |level, miss| [level * level, level * miss, miss * miss]);
    // Least squares: stretching a candidate by this much removes the part of the misses that follows the levels.
    let stretch: [f32; TRIED] = array::from_fn(|lane| level_miss[lane] / level_level[lane]);
    let best = least::<TRIED>(array::from_fn(|lane| {
        (miss_miss[lane] - stretch[lane] * level_miss[lane]) * candidates[lane].scale * candidates[lane].scale
    }));
    candidates[best].scale * (1.0 + stretch[best])
}

/// The candidates, as where each puts the value of largest magnitude: near one end of the grid or the other.
const fn landings<G: Grid>() -> [f32; LANES] {
    // A coarse grid gains by clipping that value. A fine one has levels to spare, and gains by looking further inside
    // for a scale that happens to suit the other values.
    let steps = -G::LOW / G::STEP;
    let spacing = G::STEP * if steps > 12.0 { 0.4 } else { 0.25 };
    // On a symmetric grid, the other end offers nothing new.
    let (low_end, clipping) = if G::LOW == -G::HIGH { (LANES, 0) } else { (10, if steps > 12.0 { 1 } else { 4 }) };
    let mut landings = [0.0; LANES];
    let mut lane = 0;
    while lane < LANES {
        landings[lane] = if lane < low_end {
            G::LOW + (lane as f32 - clipping as f32) * spacing
        } else {
            G::HIGH - ((lane - low_end) as f32 - clipping as f32) * spacing
        };
        lane += 1;
    }
    landings
}

fn through_zero(scale: f32) -> Line {
    Line { scale, offset: 0.0 }
}
