//! The formats with two to four levels, from -1 on, and one scale for a block.

use super::{Block, Quantized, RUN_SCALES, Runs};
use crate::simd::Simd;

formats! {
    Q1_0: 0..2, Some([sort::<2, 18, 1>, unsort::<2, 18, 1>]);
    Q2_0: 0..2, Some([sort::<2, 18, 2>, unsort::<2, 18, 2>]);
    TQ1_0: 52..54, None;
    TQ2_0: 64..66, None;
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
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize) -> S::Int {
        block.bits(2 + 4 * run, group, 1, 1)
    }
}

impl Quantized for Q2_0 {
    type Kind = Runs<32>;
    const OFFSET: i32 = 1;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize) -> S::Int {
        block.bits(2 + 8 * run + group / 4 * 4, 2 * (group % 4), 2, 0)
    }
}

impl Quantized for TQ1_0 {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 1;
    const FOLDS: bool = true;
    const STREAMS: bool = false;

    /// A byte is a fraction in base 3. Multiplying drops the digits before the wanted one, and then carries it out.
    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize) -> S::Int {
        const POWERS: [i32; 5] = [1, 3, 9, 27, 81];
        let (offset, digit) = match 32 * run + 4 * group {
            index @ ..160 => (index % 32, index / 32),
            index @ ..240 => (32 + index % 16, (index - 160) / 16),
            index => (48, index % 16 / 4),
        };
        let (s, word) = (block.s, block.word(offset));
        let (power, three) = (s.splat_int(POWERS[digit] * 0x0001_0001), s.splat_int(0x0003_0003));
        let (low_bytes, carries) = (s.splat_int(0x00ff_00ff), s.splat_int(0x0300_0300));
        let even = s.mul_words(s.and(s.mul_words(word, power), low_bytes), three);
        let odd = s.mul_words(s.and(s.mul_words(s.shift_right(word, 8), power), low_bytes), three);
        s.or(s.shift_right(s.and(even, carries), 8), s.and(odd, carries))
    }
}

impl Quantized for TQ2_0 {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 1;
    const FOLDS: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize) -> S::Int {
        block.bits(32 * (run / 4) + 4 * group, 2 * (run % 4), 2, 0)
    }
}
