//! The K-quants up to five bits: blocks of 256 values, with a small integer scale for each run.

use super::regrouped::{Pieces, Regrouped, joined, two_bits, whole};
use super::{Block, Held, MINIMUM, OVERFLOWS_WORDS, Quantized, RUN_SCALES, Runs};
use crate::simd::Simd;
use std::ops::Range;

formats! {
    Q2_K: 0..4, Q2_K::ORDERS;
    Q3_K: 0..2, Q3_K::ORDERS;
    Q4_K: 0..4, None;
    Q5_K: 0..4, Q5_K::ORDERS;
}

impl Regrouped for Q2_K {
    const SCALES: &[(Range<usize>, usize)] = &[(80..84, 0), (0..16, 4)];

    #[inline(always)]
    fn standard(run: usize, group: usize) -> Pieces {
        let (part, byte) = in_thirty_two(run, group);
        whole([16 + 32 * (part / 4) + byte, 2 * (part % 4), 2])
    }

    #[inline(always)]
    fn packed(run: usize, group: usize) -> Pieces {
        whole([20 + 4 * run, 2 * group, 2])
    }
}

impl Regrouped for Q3_K {
    const SCALES: &[(Range<usize>, usize)] = &[(108..110, 0), (96..108, 2)];

    #[inline(always)]
    fn standard(run: usize, group: usize) -> Pieces {
        let (part, byte) = in_thirty_two(run, group);
        [[32 + 32 * (part / 4) + byte, 2 * (part % 4), 2], [byte, part, 1], [0; 3]]
    }

    /// A run has a word of its own, and a nibble of each byte between that and its neighbour's.
    #[inline(always)]
    fn packed(run: usize, group: usize) -> Pieces {
        let (shared, nibble) = (18 + 12 * (run / 2), 4 * (run % 2));
        let own = shared + 2 * nibble - 4;
        match group {
            0 | 1 => whole([own, 3 * group, 3]),
            2 => whole([shared, nibble, 3]),
            _ => [[own, 6, 2], [shared, nibble + 3, 1], [0; 3]],
        }
    }
}

impl Regrouped for Q5_K {
    const SCALES: &[(Range<usize>, usize)] = &[(0..16, 0)];

    #[inline(always)]
    fn standard(run: usize, group: usize) -> Pieces {
        [[48 + 32 * (run / 2) + 4 * group, 4 * (run % 2), 4], [16 + 4 * group, run, 1], [0; 3]]
    }

    /// A run has five words.
    #[inline(always)]
    fn packed(run: usize, group: usize) -> Pieces {
        let word = |index: usize| 16 + 20 * run + 4 * index;
        match group {
            ..5 => whole([word(group), 0, 5]),
            5 | 6 => [[word(group - 5), 5, 3], [word(group - 2), 5, 2], [0; 3]],
            _ => [[word(2), 5, 3], [word(3), 7, 1], [word(4), 7, 1]],
        }
    }
}

/// Where a group of a run of 16 lies: which 32 values of the block, and which byte among 32.
#[inline(always)]
fn in_thirty_two(run: usize, group: usize) -> (usize, usize) {
    (run / 2, 16 * (run % 2) + 4 * group)
}

/// Q4_K's and Q5_K's 6-bit scales (`kind` 0) or minimums (1). The last four borrow the first four's top bits.
#[inline(always)]
fn six_bits<S: Simd>(block: Block<S>, kind: usize, quad: usize) -> S::Int {
    let first_four = 4 + 4 * kind;
    match quad {
        0 => block.bits(first_four, 0, 6, 0),
        _ => block.s.or(block.bits(12, 4 * kind, 4, 0), block.bits(first_four, 6, 2, 4)),
    }
}

/// A block stores its minimums as multiples of a second scale, to be subtracted.
#[inline(always)]
fn negated<S: Simd>(block: Block<S>, scale_offset: usize) -> S::Float {
    block.s.sub(block.s.zero(), block.half(scale_offset))
}

impl Quantized for Q2_K {
    type Kind = Runs<16, { RUN_SCALES | MINIMUM }>;
    const FOLDS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, held: &mut Held<S>) -> S::Int {
        two_bits(block, Self::packed(run, group), held)
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.bits(4 + run / 4 * 4, 0, 4, 0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>) -> S::Float {
        negated(block, 2)
    }

    #[inline(always)]
    fn run_minimums<S: Simd>(block: Block<S>, quad: usize) -> S::Int {
        block.bits(4 + 4 * quad, 4, 4, 0)
    }
}

impl Quantized for Q3_K {
    type Kind = Runs<16, RUN_SCALES>;
    const OFFSET: i32 = 4;
    const FOLDS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        joined(block, Self::packed(run, group))
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        let (s, quad) = (block.s, run / 4);
        let unsigned = s.or(block.bits(2 + 4 * (quad % 2), 4 * (quad / 2), 4, 0), block.bits(10, 2 * quad, 2, 4));
        s.add_bytes(unsigned, s.repeat([-32i8 as u8; 16]))
    }
}

impl Quantized for Q4_K {
    type Kind = Runs<32, { RUN_SCALES | MINIMUM }>;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        block.bits(16 + 32 * (run / 2) + 4 * group, 4 * (run % 2), 4, 0)
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        six_bits(block, 0, run / 4)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>) -> S::Float {
        negated(block, 2)
    }

    #[inline(always)]
    fn run_minimums<S: Simd>(block: Block<S>, quad: usize) -> S::Int {
        six_bits(block, 1, quad)
    }
}

impl Quantized for Q5_K {
    type Kind = Runs<32, { RUN_SCALES | MINIMUM | OVERFLOWS_WORDS }>;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        joined(block, Self::packed(run, group))
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        six_bits(block, 0, run / 4)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>) -> S::Float {
        negated(block, 2)
    }

    #[inline(always)]
    fn run_minimums<S: Simd>(block: Block<S>, quad: usize) -> S::Int {
        six_bits(block, 1, quad)
    }
}
