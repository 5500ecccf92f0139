//! Finds a codebook's nearest entry, exactly, under several scales at once.
//!
//! An entry's error is that of its lower half plus that of its upper half, and a half has at most 81 forms. So the errors
//! of all forms are tabulated first. Entries with the same upper half lie in a run, and each then costs one vector minimum.
//! Most runs are skipped: their upper half alone is worse than an entry that is already known.

use super::{Group, Line};
use std::array;

/// The most forms that half an entry has: four elements of three levels.
const FORMS: usize = 81;

/// How many scales a search tries: one vector of the narrowest kind.
pub(super) const SCALES: usize = 4;

pub(super) type Lanes = [f32; SCALES];

/// `LEN` entries of `WIDTH` elements, each of which is one of `LEVELS` levels.
pub(crate) struct Book<const LEVELS: usize, const WIDTH: usize, const LEN: usize> {
    levels: [f32; LEVELS],
    pub(crate) entries: [[i8; WIDTH]; LEN],
    /// The form of each entry's lower half.
    lower: [u8; LEN],
    /// Where the run of each form of the upper half starts.
    runs: [u16; FORMS + 1],
    /// The mean square of the entries' elements.
    pub(super) power: f32,
}

impl<const LEVELS: usize, const WIDTH: usize, const LEN: usize> Book<LEVELS, WIDTH, LEN> {
    const FORMS: usize = LEVELS.pow(WIDTH as u32 / 2);

    pub(crate) const fn of_magnitudes(magnitudes: &[[u8; WIDTH]; LEN]) -> Self {
        let (mut entries, mut index) = ([[0; WIDTH]; LEN], 0);
        while index < LEN * WIDTH {
            entries[index / WIDTH][index % WIDTH] = magnitudes[index / WIDTH][index % WIDTH] as i8;
            index += 1;
        }
        Self::new(entries)
    }

    /// The entries must be in the order that [`codebooks`](crate::codebooks) describes.
    pub(crate) const fn new(entries: [[i8; WIDTH]; LEN]) -> Self {
        let mut book = Self { levels: [0.0; LEVELS], entries, lower: [0; LEN], runs: [0; FORMS + 1], power: 0.0 };
        // The last elements rise through all the levels, which numbers them.
        let (mut digits, mut count, mut index) = ([0; 256], 0, 0);
        while index < LEN {
            let level = entries[index][WIDTH - 1];
            if index == 0 || level != entries[index - 1][WIDTH - 1] {
                (digits[level as u8 as usize], book.levels[count]) = (count, level as f32);
                count += 1;
            }
            index += 1;
        }
        assert!(count == LEVELS);
        let mut run = Self::FORMS;
        book.runs[run] = LEN as u16;
        while index > 0 {
            index -= 1;
            let (mut pattern, mut element) = (0, WIDTH);
            while element > 0 {
                element -= 1;
                let level = entries[index][element];
                pattern = pattern * LEVELS + digits[level as u8 as usize];
                book.power += level as f32 * level as f32 / (LEN * WIDTH) as f32;
            }
            while run > pattern / Self::FORMS {
                book.runs[run - 1] = book.runs[run];
                run -= 1;
            }
            (book.lower[index], book.runs[run]) = ((pattern % Self::FORMS) as u8, index as u16);
        }
        book
    }

    /// For each line, the least error of `WIDTH` values, and the run whose entry gives it. Fills `lower` on the way.
    #[inline(always)]
    pub(super) fn search(
        &self,
        piece: Group<'_>,
        lines: &[Line; SCALES],
        lower: &mut Table,
        upper: &mut Table,
    ) -> Found {
        let (floor, _) = self.tabulate(piece, 0, lines, lower);
        let (_, likely) = self.tabulate(piece, WIDTH / 2, lines, upper);
        let mut found = Found { errors: [f32::INFINITY; SCALES], runs: [0; SCALES] };
        self.improve(&mut found, likely, lower, upper);

        // Listed without a branch, which could not be predicted.
        let room: Lanes = array::from_fn(|lane| found.errors[lane] - floor[lane]);
        let (mut hopeful, mut count) = ([0; 128], 0);
        for (run, upper) in (0..).zip(&upper.0[..Self::FORMS]) {
            hopeful[count % 128] = run;
            count += usize::from((0..SCALES).fold(false, |any, lane| any | (upper[lane] < room[lane])));
        }
        for &run in &hopeful[..count] {
            self.improve(&mut found, run, lower, upper);
        }
        found
    }

    #[inline(always)]
    fn improve(&self, found: &mut Found, run: u8, lower: &Table, upper: &Table) {
        let mut least = [f32::INFINITY; SCALES];
        for &form in &self.lower[self.run(run.into())] {
            least = min(least, lower.0[usize::from(form)]);
        }
        let errors: Lanes = array::from_fn(|lane| least[lane] + upper.0[usize::from(run)][lane]);
        found.runs =
            array::from_fn(|lane| if errors[lane] < found.errors[lane] { run.into() } else { found.runs[lane] });
        found.errors = min(errors, found.errors);
    }

    /// The entry behind one lane of a search.
    #[inline(always)]
    pub(super) fn entry(&self, found: &Found, lower: &Table, lane: usize) -> usize {
        // Errors are not negative, so their bits have their order.
        let key =
            |index: usize| u64::from(lower.0[usize::from(self.lower[index])][lane].to_bits()) << 32 | index as u64;
        self.run(found.runs[lane] as usize).map(key).min().unwrap_or(0) as u32 as usize
    }

    #[inline(always)]
    fn run(&self, run: usize) -> std::ops::Range<usize> {
        self.runs[run].into()..self.runs[run + 1].into()
    }

    /// Finds each form's error, for the half that begins at `start`. Returns the least, and a middle lane's best form.
    #[inline(always)]
    fn tabulate(&self, piece: Group<'_>, start: usize, lines: &[Line; SCALES], table: &mut Table) -> (Lanes, u8) {
        table.0[0] = [0.0; SCALES];
        let (mut known, mut floor, mut likely) = (1, [0.0; SCALES], 0);
        for element in start..start + WIDTH / 2 {
            let (value, weight) = (piece.values[element], piece.weights[element]);
            let errors: [Lanes; LEVELS] = array::from_fn(|digit| {
                array::from_fn(|lane| {
                    weight * (value - lines[lane].offset - lines[lane].scale * self.levels[digit]).powi(2)
                })
            });
            for form in 0..known {
                let before = table.0[form];
                for (digit, error) in errors.iter().enumerate() {
                    table.0[digit * known + form] = array::from_fn(|lane| before[lane] + error[lane]);
                }
            }
            let least = errors.into_iter().fold([f32::INFINITY; SCALES], min);
            floor = array::from_fn(|lane| floor[lane] + least[lane]);
            // The error falls until the best level, and then rises.
            likely += known * (1..LEVELS).filter(|&digit| errors[digit][1] < errors[digit - 1][1]).count();
            known *= LEVELS;
        }
        (floor, likely as u8)
    }
}

/// The outcome of a search, for each lane.
#[derive(Clone, Copy, Default)]
pub(super) struct Found {
    pub(super) errors: Lanes,
    runs: [u32; SCALES],
}

/// The error of each form. Any byte is a valid index, which spares the inner loop a check.
#[derive(Clone, Copy)]
#[repr(align(16))]
pub(super) struct Table([Lanes; 256]);

impl Table {
    pub(super) const EMPTY: Self = Self([[0.0; SCALES]; 256]);
}

#[inline(always)]
fn min(a: Lanes, b: Lanes) -> Lanes {
    array::from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codebooks;

    fn check<const LEVELS: usize, const WIDTH: usize, const LEN: usize>(book: &Book<LEVELS, WIDTH, LEN>) {
        let lines = [0.5, 0.9, 1.2, 3.0].map(|scale| Line { scale: scale / book.power.sqrt(), offset: 0.05 });
        let (mut lower, mut upper) = (Table::EMPTY, Table::EMPTY);
        for case in 0..200 {
            let noise = |at: usize, rate: f32| (((case * WIDTH + at) as f32).powi(2) * rate).sin();
            let values: [f32; WIDTH] = array::from_fn(|at| 0.5 + 2.0 * noise(at, 0.37));
            let weights: [f32; WIDTH] = array::from_fn(|at| (3.0 * noise(at, 0.11)).exp());
            let piece = Group { values: &values, weights: &weights };
            let found = book.search(piece, &lines, &mut lower, &mut upper);
            for (lane, line) in lines.iter().enumerate() {
                let error = |entry: &[i8; WIDTH]| -> f32 {
                    let misses = piece.pairs().zip(entry);
                    misses.map(|((x, w), &level)| w * (x - line.offset - line.scale * f32::from(level)).powi(2)).sum()
                };
                let least = book.entries.iter().map(error).fold(f32::INFINITY, f32::min);
                assert!(error(&book.entries[book.entry(&found, &lower, lane)]) <= least * 1.00001, "{LEN}: {case}");
            }
        }
    }

    #[test]
    fn the_search_finds_what_trying_every_entry_does() {
        check(&Book::<3, 8, _>::new(codebooks::IQ1));
        check(&Book::<3, 8, _>::of_magnitudes(&codebooks::IQ2_XXS));
        check(&Book::<3, 8, _>::of_magnitudes(&codebooks::IQ2_XS));
        check(&Book::<3, 8, _>::of_magnitudes(&codebooks::IQ2_S));
        check(&Book::<8, 4, _>::of_magnitudes(&codebooks::IQ3_XXS));
        check(&Book::<8, 4, _>::of_magnitudes(&codebooks::IQ3_S));
    }
}
