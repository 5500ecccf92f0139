//! Formats where every 4 or 8 values, a piece, are an entry of a codebook times their group's scale.
//!
//! A group's scale is an odd multiple of the block's `d`. A first search, with free scales, settles `d`; a second tries
//! the multiples near each group's wish; and least squares then corrects `d` for the entries that were chosen.

use super::book::{Book, Found, SCALES, Table};
use super::{Group, Line, Target, least, range, reciprocal, storable, storable_scale};
use std::array;

/// How far the shifted formats move their levels, up or down.
pub(crate) const SHIFT: f32 = 0.125;

/// What a format stores beside its entries.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Signs {
    /// The sign of each value.
    Free,
    /// The same, but an even number of every 8 must be negative.
    Even,
    /// The sign of a [`SHIFT`] for each group.
    GroupShift,
    /// The sign of a [`SHIFT`] for each piece.
    PieceShift,
}

/// What sets a format apart, besides its codebook.
pub(crate) struct Rules {
    /// How many values share a scale.
    pub(crate) group: usize,
    /// The greatest `scale`.
    pub(crate) top: u8,
    /// A group's scale is `d * unit * (2 * scale + 1)`.
    pub(crate) unit: f32,
    pub(crate) signs: Signs,
}

/// 256 values. A format with fewer groups or pieces uses the start of each array.
pub(crate) struct Block {
    pub(crate) d: f32,
    pub(crate) scales: [u8; 16],
    pub(crate) entries: [u16; 64],
    /// For every 8 values, a bit for each that is negative; or 1 if their shift is.
    pub(crate) signs: [u8; 32],
}

impl Block {
    pub(crate) fn new(d: f32) -> Self {
        Self { d, scales: [0; 16], entries: [0; 64], signs: [0; 32] }
    }
}

#[inline(always)]
pub(crate) fn block<const LEVELS: usize, const WIDTH: usize, const LEN: usize>(
    target: &Target<256>,
    book: &Book<LEVELS, WIDTH, LEN>,
    rules: &Rules,
) -> Block {
    let mut block = Block::new(0.0);
    let shifted = matches!(rules.signs, Signs::GroupShift | Signs::PieceShift);
    let target = if shifted { target } else { &magnitudes(target, rules.signs, &mut block.signs) };
    let (groups, pieces) = (256 / rules.group, rules.group / WIDTH);
    let mut search = Search { book, signs: rules.signs, lower: [Table::EMPTY; 8], upper: Table::EMPTY };
    // The two shifts of a scale take two lanes.
    let rank = |lane: usize| if shifted { lane / 2 } else { lane };

    // A codebook is made for varied values. Of the entries whose magnitudes are all alike, only the first is sure to be there.
    let (low, high) = range(&target.values);
    let power = if !shifted && high < 1.25 * low { f32::from(book.entries[0][0]).powi(2) } else { book.power };
    let mut wanted = [0.0; 16];
    for (index, wanted) in wanted[..groups].iter_mut().enumerate() {
        let group = target.group(index, groups);
        let (squares, total) = group.pairs().fold((0.0, 0.0), |sums, (x, w)| (sums.0 + w * x * x, sums.1 + w));
        let guess = (squares / total / power).sqrt();
        let factors: &[f32] = if shifted { &[0.95, 1.3] } else { &[0.8, 0.95, 1.1, 1.3] };
        let fit = search.best(group, array::from_fn(|lane| guess * factors[rank(lane)]));
        *wanted = (fit.along * reciprocal(fit.norm)).max(0.0);
    }

    let d = storable_scale(range(&wanted).1 / (rules.unit * f32::from(2 * rules.top + 1)));
    let (step, tried) = (d * rules.unit, rank(SCALES) as f32);
    let (mut along, mut norm) = (0.0, 0.0);
    for (index, wanted) in wanted[..groups].iter().enumerate() {
        let first = (0.5 * wanted * reciprocal(step) + 0.5 - tried / 2.0).min(f32::from(rules.top + 1) - tried) as u8;
        let multiple = |lane| f32::from(2 * (first + rank(lane) as u8) + 1);
        let fit = search.best(target.group(index, groups), array::from_fn(|lane| step * multiple(lane)));
        block.scales[index] = first + rank(fit.lane) as u8;
        block.entries[index * pieces..][..pieces].copy_from_slice(&fit.entries[..pieces]);
        if shifted {
            block.signs[index * pieces..][..pieces].copy_from_slice(&fit.shifts[..pieces]);
        }
        along += multiple(fit.lane) * fit.along;
        norm += multiple(fit.lane).powi(2) * fit.norm;
    }
    block.d = storable(along * reciprocal(norm) / rules.unit);
    block
}

/// Moves the signs out of the values. Where one must be wrong, it is the cheapest, and that magnitude is negative.
fn magnitudes(target: &Target<256>, rule: Signs, signs: &mut [u8; 32]) -> Target<256> {
    let mut values = target.values.map(f32::abs);
    for (index, signs) in signs.iter_mut().enumerate() {
        let eight = target.group(index, 32);
        *signs = eight.values.iter().rev().fold(0, |signs, &value| signs << 1 | u8::from(value < 0.0));
        if rule == Signs::Even && signs.count_ones() % 2 == 1 {
            let cheapest = least::<8>(array::from_fn(|at| eight.weights[at] * eight.values[at].abs()));
            *signs ^= 1 << cheapest;
            values[8 * index + cheapest] *= -1.0;
        }
    }
    Target { values, weights: target.weights }
}

struct Search<'a, const LEVELS: usize, const WIDTH: usize, const LEN: usize> {
    book: &'a Book<LEVELS, WIDTH, LEN>,
    signs: Signs,
    /// One for each piece of a group.
    lower: [Table; 8],
    upper: Table,
}

/// A group's entries under its best scale.
#[derive(Default)]
struct Fit {
    lane: usize,
    entries: [u16; 8],
    shifts: [u8; 8],
    /// The weighted sums of level times value, and of level times level.
    along: f32,
    norm: f32,
}

impl<const LEVELS: usize, const WIDTH: usize, const LEN: usize> Search<'_, LEVELS, WIDTH, LEN> {
    fn best(&mut self, group: Group<'_>, scales: [f32; SCALES]) -> Fit {
        let shift = if matches!(self.signs, Signs::Free | Signs::Even) { [0.0; 2] } else { [SHIFT, -SHIFT] };
        let lines = array::from_fn(|lane| Line { scale: scales[lane], offset: scales[lane] * shift[lane % 2] });
        let pieces = || group.values.chunks_exact(WIDTH).zip(group.weights.chunks_exact(WIDTH));
        let pieces = || pieces().map(|(values, weights)| Group { values, weights }).enumerate();
        // A piece with a shift of its own may take the other lane of its pair.
        let choose = |errors: &[f32; SCALES], lane: usize| {
            lane ^ usize::from(self.signs == Signs::PieceShift && errors[lane ^ 1] < errors[lane])
        };
        let (mut found, mut totals) = ([Found::default(); 8], [0.0; SCALES]);
        for (index, piece) in pieces() {
            found[index] = self.book.search(piece, &lines, &mut self.lower[index], &mut self.upper);
            totals = array::from_fn(|lane| totals[lane] + found[index].errors[choose(&found[index].errors, lane)]);
        }
        let mut fit = Fit { lane: least(totals), ..Fit::default() };
        for (index, piece) in pieces() {
            let lane = choose(&found[index].errors, fit.lane);
            let entry = self.book.entry(&found[index], &self.lower[index], lane);
            (fit.entries[index], fit.shifts[index]) = (entry as u16, lane as u8 % 2);
            for ((value, weight), level) in piece.pairs().zip(self.book.entries[entry]) {
                let level = f32::from(level) + shift[lane % 2];
                fit.along += weight * level * value;
                fit.norm += weight * level * level;
            }
        }
        fit
    }
}
