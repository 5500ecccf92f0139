//! Floats of a few bits, with subnormals and without infinities.

use super::Grid;

/// Magnitudes up to `MAX`, with `FRACTION` bits after the point. Those below `2^LEAST` are subnormal.
pub(crate) struct Minifloat<const FRACTION: u32, const LEAST: i32, const MAX: u32>;

/// `f16`, less its sign. Unlike the conversions of `half`, these are inlined, and they saturate.
pub(crate) type F16 = Minifloat<10, -14, 65504>;
/// The 8-bit float of the Open Compute Project, less its sign.
pub(crate) type E4M3 = Minifloat<3, -6, 448>;
/// Twice the 4-bit float E2M1, less its sign.
type Doubled = Minifloat<1, 1, 12>;

impl<const FRACTION: u32, const LEAST: i32, const MAX: u32> Minifloat<FRACTION, LEAST, MAX> {
    const FIRST_NORMAL: f32 = f32::from_bits(((127 + LEAST) as u32) << 23);

    /// The nearest magnitude and its code. A tie goes to the even code, and NaN gives zero.
    #[inline(always)]
    pub(crate) fn round(magnitude: f32) -> (f32, u32) {
        let magnitude = if magnitude > 0.0 { magnitude } else { 0.0 };
        let magnitude = if magnitude < MAX as f32 { magnitude } else { MAX as f32 };
        let power = if magnitude > Self::FIRST_NORMAL { magnitude } else { Self::FIRST_NORMAL }.to_bits() & 0x7f80_0000;
        // Near this number an `f32` has the spacing that we want, so adding it rounds.
        let rounder = f32::from_bits(power.wrapping_add((23 - FRACTION) << 23));
        let sum = magnitude + rounder;
        let below = power.wrapping_sub(Self::FIRST_NORMAL.to_bits()) >> (23 - FRACTION);
        (sum - rounder, below.wrapping_add(sum.to_bits() & 0xffff))
    }

    /// The magnitude that a code stands for.
    #[inline(always)]
    pub(crate) fn value(code: u8) -> f32 {
        let normal = Self::FIRST_NORMAL.to_bits() - (1 << 23) + (u32::from(code) << (23 - FRACTION));
        let spacing = Self::FIRST_NORMAL / (1 << FRACTION) as f32;
        if code >> FRACTION == 0 { f32::from(code) * spacing } else { f32::from_bits(normal) }
    }
}

/// The levels of [`FP4_VALUES`](crate::codebooks::FP4_VALUES).
pub(crate) struct Fp4;

impl Grid for Fp4 {
    const LOW: f32 = -12.0;
    const HIGH: f32 = 12.0;
    const STEP: f32 = 4.0;

    #[inline(always)]
    fn nearest(position: f32) -> f32 {
        Doubled::round(position.abs()).0.copysign(position)
    }

    #[inline(always)]
    fn code(position: f32) -> u8 {
        (Doubled::round(position.abs()).1 | position.to_bits() >> 31 << 3) as u8
    }
}
