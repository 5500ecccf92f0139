//! The formats whose block is one run of 32 values.

use super::low_bits::{sort, unsort};
use super::{Block, Held, MINIMUM, Quantized, Runs, SIGNED};
use crate::simd::Simd;

formats! {
    Q4_0: 0..2, None;
    Q4_1: 0..4, None;
    Q5_0: 0..2, Some([sort::<2, 6, 1>, unsort::<2, 6, 1>]);
    Q5_1: 0..4, Some([sort::<4, 8, 1>, unsort::<4, 8, 1>]);
    Q8_0: 0..2, None;
}

/// Of 16 bytes at `offset`, the low nibbles are the first 16 values and the high nibbles the rest.
#[inline(always)]
pub(super) fn nibbles<S: Simd>(block: Block<S>, offset: usize, group: usize) -> S::Int {
    block.bits(offset + 4 * (group % 4), 4 * (group / 4), 4, 0)
}

/// Four bytes of fifth bits at `offset`, then the nibbles.
#[inline(always)]
fn five_bits<S: Simd>(block: Block<S>, offset: usize, group: usize) -> S::Int {
    block.s.or(nibbles(block, offset + 4, group), block.bits(offset, group, 1, 4))
}

impl Quantized for Q4_0 {
    type Kind = Runs<32>;
    const OFFSET: i32 = 8;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize, _: &mut Held<S>) -> S::Int {
        nibbles(block, 2, group)
    }
}

impl Quantized for Q4_1 {
    type Kind = Runs<32, MINIMUM>;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize, _: &mut Held<S>) -> S::Int {
        nibbles(block, 4, group)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>) -> S::Float {
        block.half(2)
    }
}

impl Quantized for Q5_0 {
    type Kind = Runs<32>;
    const OFFSET: i32 = 16;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize, _: &mut Held<S>) -> S::Int {
        five_bits(block, 2, group)
    }
}

impl Quantized for Q5_1 {
    type Kind = Runs<32, MINIMUM>;
    // The format has no offset, but uncentred codes would overflow a word. The minimum puts it back.
    const OFFSET: i32 = 16;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize, _: &mut Held<S>) -> S::Int {
        five_bits(block, 4, group)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>) -> S::Float {
        block.s.mul_add(Self::scale(block, 0), block.s.splat(Self::OFFSET as f32), block.half(2))
    }
}

impl Quantized for Q8_0 {
    type Kind = Runs<32, SIGNED>;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize, _: &mut Held<S>) -> S::Int {
        block.word(2 + 4 * group)
    }
}
