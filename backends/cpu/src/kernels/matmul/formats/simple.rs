//! The formats whose block is one run of 32 values.

use super::{Block, Quantized};
use crate::simd::Simd;

formats! {
    Q4_0: 0..2, None;
    Q4_1: 0..4, None;
    Q5_0: 0..2, Some([sort_fifth_bits::<2>, unsort_fifth_bits::<2>]);
    Q5_1: 0..4, Some([sort_fifth_bits::<4>, unsort_fifth_bits::<4>]);
    Q8_0: 0..2, None;
    IQ4_NL: 0..2, None;
}

/// Moves bit `4 * group + byte` of the 32 at `AT` to bit `group` of that byte, where the group's codes need it.
fn sort_fifth_bits<const AT: usize>(from: &[u8], to: &mut [u8]) {
    let bits: u32 = bytemuck::pod_read_unaligned(&from[AT..][..4]);
    // The product spreads four bits over four bytes.
    let spread = |group: u32| (((bits >> (4 * group) & 0xf) * 0x0020_4081) & 0x0101_0101) << group;
    to.copy_from_slice(from);
    to[AT..][..4].copy_from_slice(&(0..8).map(spread).sum::<u32>().to_le_bytes());
}

fn unsort_fifth_bits<const AT: usize>(from: &[u8], to: &mut [u8]) {
    let bits: u32 = (0..32).map(|bit| u32::from(from[AT + bit % 4] >> (bit / 4) & 1) << bit).sum();
    to.copy_from_slice(from);
    to[AT..][..4].copy_from_slice(&bits.to_le_bytes());
}

/// Of 16 bytes at `offset`, the low nibbles are the first 16 values and the high nibbles the rest.
#[inline(always)]
fn nibbles<S: Simd>(block: Block<S>, offset: usize, group: usize) -> S::Int {
    block.bits(offset + 4 * (group % 4), 4 * (group / 4), 4, 0)
}

/// Four bytes of fifth bits at `offset`, then the nibbles.
#[inline(always)]
fn five_bits<S: Simd>(block: Block<S>, offset: usize, group: usize) -> S::Int {
    block.s.or(nibbles(block, offset + 4, group), block.bits(offset, group, 1, 4))
}

impl Quantized for Q4_0 {
    const OFFSET: i32 = 8;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize) -> S::Int {
        nibbles(block, 2, group)
    }
}

impl Quantized for Q4_1 {
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize) -> S::Int {
        nibbles(block, 4, group)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, _: usize) -> S::Float {
        block.half(2)
    }
}

impl Quantized for Q5_0 {
    const OFFSET: i32 = 16;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize) -> S::Int {
        five_bits(block, 2, group)
    }
}

impl Quantized for Q5_1 {
    // The format has no offset, but uncentred codes would overflow a word. The minimum puts it back.
    const OFFSET: i32 = 16;
    const HAS_MINIMUM: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize) -> S::Int {
        five_bits(block, 4, group)
    }

    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>, _: usize) -> S::Float {
        block.s.mul_add(Self::scale(block), block.s.splat(Self::OFFSET as f32), block.half(2))
    }
}

impl Quantized for Q8_0 {
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize) -> S::Int {
        block.word(2 + 4 * group)
    }
}

impl Quantized for IQ4_NL {
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize) -> S::Int {
        let table = block.s.repeat(bytemuck::cast(tensorite_quant::IQ4_NL_VALUES));
        block.s.shuffle(table, nibbles(block, 2, group))
    }
}
