//! The types of attention caches, whose rows are read as vectors of floats at full speed.

use crate::simd::{LANES, Simd};
use bytemuck::cast;

/// Evaluates an expression with a type named after a cache's, if that is one of these.
macro_rules! with_cache_type {
    ($dtype:expr, |$type:ident| $body:expr) => {
        with_cache_type!($dtype, $type, $body, F16 Q8_0 Q4_0)
    };
    ($dtype:expr, $type:ident, $body:expr, $($name:ident)+) => {
        match $dtype {
            $(tensorite_base::DType::$name => {
                #[allow(dead_code)]
                type $type = $crate::kernels::cache_types::$name;
                Some($body)
            })+
            _ => None,
        }
    };
}

pub(super) trait CacheType {
    /// The bytes that hold 32 values.
    const PAIR_BYTES: usize;

    /// The values of a dense row from `16 * index` on.
    fn vector<S: Simd>(s: S, row: &[u8], index: usize) -> S::Float;
}

pub(super) struct F16;
pub(super) struct Q8_0;
pub(super) struct Q4_0;

#[inline(always)]
fn part<const N: usize>(row: &[u8], start: usize) -> &[u8; N] {
    row[start..].first_chunk().expect("a vector lies within its row")
}

/// A block's scale times its codes, less their offset.
#[inline(always)]
fn scaled<S: Simd>(s: S, block: &[u8], codes: S::Int, offset: i32) -> S::Float {
    let scale = s.load_f16(&cast([u16::from_le_bytes(*part(block, 0)); LANES]));
    s.mul(scale, s.to_float(s.sub_lanes(codes, s.splat_int(offset))))
}

impl CacheType for F16 {
    const PAIR_BYTES: usize = 64;

    #[inline(always)]
    fn vector<S: Simd>(s: S, row: &[u8], index: usize) -> S::Float {
        s.load_f16(&row.as_chunks().0[index])
    }
}

impl CacheType for Q8_0 {
    const PAIR_BYTES: usize = 34;

    #[inline(always)]
    fn vector<S: Simd>(s: S, row: &[u8], index: usize) -> S::Float {
        let block: &[u8; 34] = part(row, index / 2 * Self::PAIR_BYTES);
        scaled(s, block, s.xor(s.widen_bytes(part(block, 2 + index % 2 * LANES)), s.splat_int(128)), 128)
    }
}

impl CacheType for Q4_0 {
    const PAIR_BYTES: usize = 18;

    #[inline(always)]
    fn vector<S: Simd>(s: S, row: &[u8], index: usize) -> S::Float {
        let block: &[u8; 18] = part(row, index / 2 * Self::PAIR_BYTES);
        scaled(s, block, s.and(s.shift_right(s.widen_bytes(part(block, 2)), index % 2 * 4), s.splat_int(15)), 8)
    }
}
