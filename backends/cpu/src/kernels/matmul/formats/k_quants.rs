//! The K-quants up to five bits: blocks of 256 values, with a small integer scale for each run.

use super::{Block, Held, MINIMUM, OVERFLOWS_WORDS, Quantized, RUN_SCALES, Runs};
use crate::simd::Simd;

formats! {
    Q2_K: 80..84, None;
    Q3_K: 0..2, Some([scales_first, scales_last]);
    Q4_K: 0..4, None;
    Q5_K: 0..4, None;
}

/// Q3_K ends with its run scales and its scale. Reading them from there would defeat the processor's prefetcher.
fn scales_first(from: &[u8], to: &mut [u8]) {
    to[..2].copy_from_slice(&from[108..]);
    to[2..14].copy_from_slice(&from[96..108]);
    to[14..].copy_from_slice(&from[..96]);
}

fn scales_last(from: &[u8], to: &mut [u8]) {
    to[108..].copy_from_slice(&from[..2]);
    to[96..108].copy_from_slice(&from[2..14]);
    to[..96].copy_from_slice(&from[14..]);
}

/// Where a group of a run of 16 lies: which 32 values of the block, and which byte among 32.
#[inline(always)]
fn in_thirty_two(run: usize, group: usize) -> (usize, usize) {
    (run / 2, 16 * (run % 2) + 4 * group)
}

/// Of 64 bytes at `offset`, each 32 hold two bits of four times 32 values.
#[inline(always)]
fn two_bits<S: Simd>(block: Block<S>, offset: usize, run: usize, group: usize) -> S::Int {
    let (part, byte) = in_thirty_two(run, group);
    block.bits(offset + 32 * (part / 4) + byte, 2 * (part % 4), 2, 0)
}

/// Of 128 bytes at `offset`, each 32 hold the nibbles of two runs of 32.
#[inline(always)]
fn nibbles<S: Simd>(block: Block<S>, offset: usize, run: usize, group: usize) -> S::Int {
    block.bits(offset + 32 * (run / 2) + 4 * group, 4 * (run % 2), 4, 0)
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
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        two_bits(block, 16, run, group)
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.bits(run / 4 * 4, 0, 4, 0)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>) -> S::Float {
        negated(block, 82)
    }

    #[inline(always)]
    fn run_minimums<S: Simd>(block: Block<S>, quad: usize) -> S::Int {
        block.bits(4 * quad, 4, 4, 0)
    }
}

impl Quantized for Q3_K {
    type Kind = Runs<16, RUN_SCALES>;
    const OFFSET: i32 = 4;
    const FOLDS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        let (part, byte) = in_thirty_two(run, group);
        block.s.or(two_bits(block, 46, run, group), block.bits(14 + byte, part, 1, 2))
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
        nibbles(block, 16, run, group)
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
        block.s.or(nibbles(block, 48, run, group), block.bits(16 + 4 * group, run, 1, 4))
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
