//! Formats where `value = scale * level + offset`, with levels that start at zero.

use super::{Grid, Group, LANES, Line, Target, least, range, reciprocal, storable, storable_scale};
use std::array;

/// 32 values with an `f16` scale and offset.
pub(crate) struct Block {
    pub(crate) d: f32,
    pub(crate) m: f32,
    pub(crate) codes: [u8; 32],
}

pub(crate) fn block<G: Grid>(target: &Target<32>) -> Block {
    let group = target.group(0, 1);
    let line = free_line::<G>(group, f32::INFINITY);
    let mut block = Block { d: storable_scale(line.scale), m: storable(line.offset), codes: [0; 32] };
    group.write_codes::<G>(Line { scale: block.d, offset: block.m }, &mut block.codes);
    block
}

/// 256 values in groups. A group's scale is `d * scale` and its offset `-dmin * min`, with levels of a second grid.
pub(crate) struct SuperBlock<const GROUPS: usize> {
    pub(crate) d: f32,
    pub(crate) dmin: f32,
    pub(crate) scales: [u8; GROUPS],
    pub(crate) mins: [u8; GROUPS],
    pub(crate) codes: [u8; 256],
}

pub(crate) fn super_block<G: Grid, Scales: Grid, const GROUPS: usize>(target: &Target<256>) -> SuperBlock<GROUPS> {
    let wanted: [Line; GROUPS] = array::from_fn(|index| free_line::<G>(target.group(index, GROUPS), 0.0));
    let d = storable_scale(range(&wanted.map(|line| line.scale)).1 / Scales::HIGH);
    let dmin = storable_scale(range(&wanted.map(|line| line.offset.abs())).1 / Scales::HIGH);
    let mut block = SuperBlock { d, dmin, scales: [0; GROUPS], mins: [0; GROUPS], codes: [0; 256] };
    for (index, codes) in block.codes.chunks_exact_mut(256 / GROUPS).enumerate() {
        // Rounding the scale and the offset moves every level, so try the two neighbours on each side of both.
        let (scale, min) = (wanted[index].scale * reciprocal(d), -wanted[index].offset * reciprocal(dmin));
        let levels =
            square([-0.5, 0.5, -1.5, 1.5]).map(|(a, b)| (Scales::nearest(scale + a), Scales::nearest(min + b)));
        let candidates = levels.map(|(scale, min)| Line { scale: d * scale, offset: -dmin * min });
        let group = target.group(index, GROUPS);
        let best = group.best::<G, LANES>(&candidates);
        (block.scales[index], block.mins[index]) = (Scales::code(levels[best].0), Scales::code(levels[best].1));
        group.write_codes::<G>(candidates[best], codes);
    }
    block
}

/// The best line whose offset is at most `max_offset`, if its scale and offset could be any numbers.
#[inline(always)]
fn free_line<G: Grid>(group: Group<'_>, max_offset: f32) -> Line {
    let (low, high) = range(group.values);
    let low = low.min(max_offset);
    if low == high {
        return Line { scale: 0.0, offset: low };
    }
    // Each candidate lets the least and the greatest value overhang the grid's ends by some share of a step.
    let overhangs = if G::HIGH < 8.0 { [0.0, 0.25, 0.5, 0.8] } else { [0.0, 0.25, 0.5, -0.3] };
    let candidates = square(overhangs).map(|(below, above)| {
        let scale = (high - low) / (G::HIGH + below + above);
        Line { scale, offset: (low + below * scale).min(max_offset) }
    });
    let total: f32 = group.weights.iter().sum();
    let [levels, misses, level_level, level_miss, miss_miss] =
        group.sums::<G, 5, LANES>(&candidates, |level, miss| [level, miss, level * level, level * miss, miss * miss]);
    let (mut fitted, mut errors) = (candidates, [0.0; LANES]);
    for (lane, line) in candidates.into_iter().enumerate() {
        // Least squares of the misses on the levels: `miss = stretch * level + shift`. Where every value took one
        // level there is no slope to find, and where the offset hits its bound the slope makes up for it.
        let spread = total * level_level[lane] - levels[lane] * levels[lane];
        let sloped = spread > 1e-5 * total * level_level[lane];
        let slope = if sloped { (total * level_miss[lane] - levels[lane] * misses[lane]) / spread } else { 0.0 };
        let shift = ((misses[lane] - slope * levels[lane]) / total).min((max_offset - line.offset) / line.scale);
        let stretch = ((level_miss[lane] - shift * levels[lane]) * reciprocal(level_level[lane])).max(-0.5);
        let left = miss_miss[lane]
            + stretch * (stretch * level_level[lane] + 2.0 * (shift * levels[lane] - level_miss[lane]))
            + shift * (shift * total - 2.0 * misses[lane]);
        errors[lane] = left * line.scale * line.scale;
        fitted[lane] = Line { scale: line.scale * (1.0 + stretch), offset: line.offset + line.scale * shift };
    }
    fitted[least(errors)]
}

/// Every pair of four numbers.
#[inline(always)]
fn square(side: [f32; 4]) -> [(f32, f32); LANES] {
    array::from_fn(|lane| (side[lane / 4], side[lane % 4]))
}
