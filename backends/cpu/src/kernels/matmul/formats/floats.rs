//! The float types. Their "blocks" are single values, so a panel is one vector for each column.

use super::{Block, Fields};
use crate::simd::Simd;

pub(in super::super) trait Float: Fields {
    fn value<S: Simd>(block: Block<S>) -> S::Float;
}

macro_rules! float {
    ($name:ident, $narrow:expr, |$block:ident| $value:expr) => {
        formats!($name: $narrow, None;);

        impl Float for $name {
            #[inline(always)]
            fn value<S: Simd>($block: Block<S>) -> S::Float {
                $value
            }
        }
    };
}

float!(F32, 0..0, |block| block.s.as_float(block.word(0)));
float!(F16, 0..2, |block| block.half(0));
float!(BF16, 0..2, |block| block.s.load_bf16(block.field(0)));
float!(F8_E4M3, 0..1, |block| {
    let (s, bits) = (block.s, block.s.widen_bytes(block.field(0)));
    let size = e4m3(s, bits);
    let size = s.if_less(s.splat(448.0), size, s.splat(f32::NAN), size);
    s.as_float(s.or(s.to_bits(size), s.shift_left(s.shift_right(bits, 7), 31)))
});

/// The number that each lane's lowest seven bits make, as four of exponent and three of mantissa.
#[inline(always)]
pub(super) fn e4m3<S: Simd>(s: S, bits: S::Int) -> S::Float {
    let normal = s.as_float(s.add_lanes(s.shift_left(s.and(bits, s.splat_int(0x7f)), 20), s.splat_int(120 << 23)));
    // The second is less only with an exponent of 0, and then takes off the leading 1.
    s.min(normal, s.mul_add(normal, s.splat(2.0), s.splat(-1.0 / 64.0)))
}
