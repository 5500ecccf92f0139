//! The formats with two to four levels, from -1 on, and one scale for a block.

use super::regrouped::{Pieces, Regrouped, two_bits, whole};
use super::{Block, Held, Quantized, RUN_SCALES, Runs};
use crate::simd::Simd;
use std::ops::Range;

formats! {
    Q1_0: 0..2, Some([sort::<2, 18, 1>, unsort::<2, 18, 1>]);
    Q2_0: 0..2, Some([sort::<2, 18, 2>, unsort::<2, 18, 2>]);
    TQ1_0: 52..54, None;
    TQ2_0: 0..2, TQ2_0::ORDERS;
}

/// Rebuilds each word in bytes `START..END` of a block from its groups of four fields. `moved(word, group)` gives one.
#[inline(always)]
fn each_word<const START: usize, const END: usize, const BITS: u32>(
    from: &[u8],
    to: &mut [u8],
    moved: impl Fn(u32, u32) -> u32,
) {
    to.copy_from_slice(from);
    for word in to[START..END].as_chunks_mut().0 {
        let bits = u32::from_le_bytes(*word);
        *word = (0..8 / BITS).fold(0, |all, group| all | moved(bits, group)).to_le_bytes();
    }
}

/// In each word, moves field `4 * group + byte` to field `group` of that byte, where a shift and a mask find a group.
pub(super) fn sort<const START: usize, const END: usize, const BITS: u32>(from: &[u8], to: &mut [u8]) {
    let step = 8 - BITS;
    each_word::<START, END, BITS>(from, to, |bits, group| {
        let four = bits >> (4 * BITS * group) & ((1 << (4 * BITS)) - 1);
        let two = four | four << step;
        ((two | two << (2 * step)) & (((1 << BITS) - 1) * 0x0101_0101)) << (BITS * group)
    });
}

pub(super) fn unsort<const START: usize, const END: usize, const BITS: u32>(from: &[u8], to: &mut [u8]) {
    let step = 8 - BITS;
    each_word::<START, END, BITS>(from, to, |bits, group| {
        let four = bits >> (BITS * group) & (((1 << BITS) - 1) * 0x0101_0101);
        let two = four | four >> step;
        ((two | two >> (2 * step)) & ((1 << (4 * BITS)) - 1)) << (4 * BITS * group)
    });
}

impl Quantized for Q1_0 {
    type Kind = Runs<32>;
    const OFFSET: i32 = 1;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        block.bits(2 + 4 * run, group, 1, 1)
    }
}

impl Quantized for Q2_0 {
    type Kind = Runs<32>;
    const OFFSET: i32 = 1;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        block.bits(2 + 8 * run + group / 4 * 4, 2 * (group % 4), 2, 0)
    }
}

impl Quantized for TQ1_0 {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 1;
    const FOLDS: bool = true;
    const IS_COSTLY: bool = true;

    /// A byte is a fraction in base 3. Multiplying drops the digits before the wanted one, and then carries it out.
    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        /// For each group: its word, and the multipliers of each lower and each upper byte.
        const PLACES: [(u8, [i32; 2]); 64] = {
            let (mut places, mut group) = ([(0, [0; 2]); 64], 0);
            while group < 64 {
                let (word, digit) = match group {
                    ..40 => (group % 8, group / 8),
                    40..60 => (8 + group % 4, (group - 40) / 4),
                    _ => (12, group % 4),
                };
                let power = 3i32.pow(digit as u32) * 0x0001_0001;
                (places[group], group) = ((word as u8, [power << 8, power]), group + 1);
            }
            places
        };
        let (s, (word, [lower, upper])) = (block.s, const { &PLACES }[(8 * run + group) % 64]);
        let (word, three) = (block.word(4 * usize::from(word)), s.splat_int(0x0003_0003));
        let even = s.mul_words_upper(s.mul_words(word, s.splat_int(lower)), three);
        let odd = s.mul_words_upper(s.mul_words(s.and(word, s.splat_int(!0x00ff_00ff)), s.splat_int(upper)), three);
        s.or(even, s.shift_left(odd, 8))
    }
}

impl Quantized for TQ2_0 {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 1;
    const FOLDS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, held: &mut Held<S>) -> S::Int {
        two_bits(block, Self::packed(run, group), held)
    }
}

impl Regrouped for TQ2_0 {
    const SCALES: &[(Range<usize>, usize)] = &[(64..66, 0)];

    #[inline(always)]
    fn standard(run: usize, group: usize) -> Pieces {
        whole([32 * (run / 4) + 4 * group, 2 * (run % 4), 2])
    }

    #[inline(always)]
    fn packed(run: usize, group: usize) -> Pieces {
        whole([2 + 8 * run + group / 4 * 4, 2 * (group % 4), 2])
    }
}
