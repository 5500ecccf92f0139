//! The formats whose 4-bit codes choose from a table of 16 levels.

use super::floats::e4m3;
use super::simple::nibbles;
use super::{Block, Held, Quantized, RUN_SCALES, Runs, SIGNED};
use crate::simd::Simd;
use bytemuck::cast;
use tensorite_quant::{IQ4_NL_VALUES, codebooks::FP4_VALUES};

formats! {
    IQ4_NL: 0..2, None;
    IQ4_XS: 0..4, None;
    MXFP4: 0..1, None;
    NVFP4: 0..0, None;
}

/// The greatest magnitude among [`FP4_VALUES`].
const FP4_OFFSET: i32 = 12;

#[inline(always)]
fn fp4<S: Simd>(s: S, codes: S::Int) -> S::Int {
    s.shuffle(s.add_bytes(s.repeat(cast(FP4_VALUES)), s.repeat([FP4_OFFSET as u8; 16])), codes)
}

/// A format whose levels are [`IQ4_NL_VALUES`].
pub(in super::super) trait Iq4: Quantized {
    /// A group's places among them.
    #[inline(always)]
    fn places<S: Simd>(block: Block<S>, run: usize, group: usize) -> S::Int {
        // A block ends with its codes.
        nibbles(block, Self::BYTES - Self::LEN / 2 + 16 * (run % (Self::LEN / 32)), group)
    }
}

impl Iq4 for IQ4_NL {}
impl Iq4 for IQ4_XS {}

impl Quantized for IQ4_NL {
    type Kind = Runs<32, SIGNED>;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        block.s.shuffle(block.s.repeat(cast(IQ4_NL_VALUES)), Self::places(block, run, group))
    }
}

impl Quantized for IQ4_XS {
    type Kind = Runs<32, { RUN_SCALES | SIGNED }>;
    const SCALES_AT_ONCE: usize = 1;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        block.s.shuffle(block.s.repeat(cast(IQ4_NL_VALUES)), Self::places(block, run, group))
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        let s = block.s;
        let high = s.and(s.shift_right(s.to_bits(s.load_bf16(block.field(2))), 12 + 2 * run), s.splat_int(0x30));
        s.sub_lanes(s.or(block.number(4, 4 * run, 4), high), s.splat_int(32))
    }
}

impl Quantized for MXFP4 {
    type Kind = Runs<32>;
    const OFFSET: i32 = FP4_OFFSET;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, _: usize, group: usize, _: &mut Held<S>) -> S::Int {
        fp4(block.s, nibbles(block, 1, group))
    }

    /// 2^(exponent - 128). The second form is the greater for the two that are subnormal.
    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, _: usize) -> S::Float {
        let (s, exponent, one) = (block.s, block.s.widen_bytes(block.field(0)), block.s.splat_int(1));
        let normal = s.shift_left(s.sub_lanes(exponent, one), 23);
        s.as_float(s.max_lanes(normal, s.shift_left(s.add_lanes(exponent, one), 21)))
    }
}

impl Quantized for NVFP4 {
    type Kind = Runs<16>;
    const OFFSET: i32 = FP4_OFFSET;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        fp4(block.s, block.bits(4 + 8 * run + 4 * (group % 2), 4 * (group / 2), 4, 0))
    }

    /// The byte 127, which would be NaN, counts as zero.
    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, run: usize) -> S::Float {
        let (s, byte) = (block.s, block.number(0, 8 * run, 8));
        let (is_number, scale) = (s.to_float(s.xor(byte, s.splat_int(127))), s.mul(e4m3(s, byte), s.splat(0.5)));
        s.if_less(s.zero(), is_number, scale, s.zero())
    }
}
