//! The float types. Their "blocks" are single values, so a panel is one vector for each column.

use super::{Block, Fields};
use crate::simd::Simd;

pub(in super::super) trait Float: Fields {
    fn value<S: Simd>(block: Block<S>) -> S::Float;
}

macro_rules! float {
    ($name:ident, $halves:expr, |$block:ident| $value:expr) => {
        formats!($name: $halves, None;);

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
