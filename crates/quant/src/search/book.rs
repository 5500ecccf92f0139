//! Finds a codebook's nearest entry, exactly, under several scales at once.
//!
//! An entry's error is that of its lower half plus that of its upper half, and a half has at most 81 forms. So the errors
//! of all forms are tabulated first. Entries with the same upper half lie in a run, and each then costs one vector minimum.

use super::{Group, Line, PASS};
use std::array;

/// The most forms that half an entry has: four elements of three levels.
const FORMS: usize = 81;

type Lanes = [f32; PASS];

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

    /// For each line, the least error of `WIDTH` values, and the run whose entry gives it.
    #[inline(always)]
    pub(super) fn search(&self, piece: Group<'_>, lines: &[Line; PASS], scratch: &mut Scratch) -> (Lanes, [u32; PASS]) {
        let Scratch { lower, upper } = scratch;
        self.tabulate(piece, 0, lines, lower);
        self.tabulate(piece, WIDTH / 2, lines, upper);
        let (mut errors, mut runs) = ([f32::INFINITY; PASS], [0; PASS]);
        for (run, upper) in (0..).zip(&upper[..Self::FORMS]) {
            let mut least = [f32::INFINITY; PASS];
            for &form in &self.lower[self.run(run)] {
                let error = &lower[usize::from(form)];
                least = array::from_fn(|lane| if least[lane] < error[lane] { least[lane] } else { error[lane] });
            }
            for lane in 0..PASS {
                let error = least[lane] + upper[lane];
                runs[lane] = if error < errors[lane] { run } else { runs[lane] };
                errors[lane] = if error < errors[lane] { error } else { errors[lane] };
            }
        }
        (errors, runs)
    }

    /// The nearest entry of a run.
    pub(super) fn nearest(&self, piece: Group<'_>, line: Line, run: u32) -> usize {
        let mut best = (f32::INFINITY, 0);
        for index in self.run(run) {
            let misses = piece.pairs().zip(&self.entries[index][..WIDTH / 2]).map(|((value, weight), &level)| {
                weight * (value - line.offset - line.scale * f32::from(level)).powi(2)
            });
            let error = misses.sum();
            best = if error < best.0 { (error, index) } else { best };
        }
        best.1
    }

    #[inline(always)]
    fn run(&self, run: u32) -> std::ops::Range<usize> {
        self.runs[run as usize].into()..self.runs[run as usize + 1].into()
    }

    /// The error of each form, for the half that begins at `start`.
    #[inline(always)]
    fn tabulate(&self, piece: Group<'_>, start: usize, lines: &[Line; PASS], table: &mut [Lanes; 256]) {
        table[0] = [0.0; PASS];
        let mut known = 1;
        for element in start..start + WIDTH / 2 {
            let (value, weight) = (piece.values[element], piece.weights[element]);
            // Downwards, because the first level's forms replace those that all are made from.
            for (digit, level) in self.levels.iter().enumerate().rev() {
                let error: Lanes =
                    array::from_fn(|lane| weight * (value - lines[lane].offset - lines[lane].scale * level).powi(2));
                for form in 0..known {
                    table[digit * known + form] = array::from_fn(|lane| table[form][lane] + error[lane]);
                }
            }
            known *= LEVELS;
        }
    }
}

/// The tables of a search. Any byte is a valid index, which spares the inner loop a check.
#[repr(align(32))]
pub(super) struct Scratch {
    lower: [Lanes; 256],
    upper: [Lanes; 256],
}

impl Scratch {
    pub(super) fn new() -> Self {
        Self { lower: [[0.0; PASS]; 256], upper: [[0.0; PASS]; 256] }
    }
}
