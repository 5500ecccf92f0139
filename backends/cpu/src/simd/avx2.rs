//! AVX2, with or without AVX-VNNI. A vector is a pair of 256-bit registers.

use super::{Bytes, Floats, Halves, Simd};
use bytemuck::cast;
use std::arch::x86_64::*;

/// Proof of AVX2, FMA and F16C, and of AVX-VNNI if `VNNI`.
#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    /// The standard library also asks whether the operating system saves the registers.
    pub(crate) fn detect() -> Option<Self> {
        let base =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (base && (!VNNI || is_x86_feature_detected!("avxvnni"))).then_some(Self(()))
    }
}

/// Packing works within each half of a register, and this permutation puts the quarters back in order.
const IN_ORDER: i32 = 0b11_01_10_00;

/// Applies an intrinsic to both registers of its operands.
macro_rules! both {
    ($intrinsic:expr, $($operand:expr),+) => {{
        // SAFETY: the token proves that the processor has the instruction, and it touches no memory.
        unsafe { [$intrinsic($($operand[0]),+), $intrinsic($($operand[1]),+)] }
    }};
}

/// Defines methods that are one intrinsic on two operands.
macro_rules! binary {
    ($vector:ident: $($method:ident = $intrinsic:ident),+) => {$(
        #[inline(always)]
        fn $method(self, a: Self::$vector, b: Self::$vector) -> Self::$vector {
            both!($intrinsic, a, b)
        }
    )+};
}

macro_rules! shifts {
    ($($method:ident = $intrinsic:ident),+) => {$(
        #[inline(always)]
        fn $method(self, a: Self::Int, bits: usize) -> Self::Int {
            let bits = self.splat_int(bits as i32);
            both!($intrinsic, a, bits)
        }
    )+};
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Float = [__m256; 2];
    type Int = [__m256i; 2];

    const WIDE_SUMS: bool = VNNI;
    const REGISTERS: usize = 8;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn avx_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves these features.
        unsafe { if const { VNNI } { avx_vnni(body) } else { avx2(body) } }
    }

    binary!(Float: add = _mm256_add_ps, sub = _mm256_sub_ps, mul = _mm256_mul_ps, div = _mm256_div_ps);
    binary!(Float: max = _mm256_max_ps, min = _mm256_min_ps);
    binary!(Int: and = _mm256_and_si256, or = _mm256_or_si256, shuffle = _mm256_shuffle_epi8);
    binary!(Int: xor = _mm256_xor_si256, add_words = _mm256_add_epi16, mul_words = _mm256_mullo_epi16);
    binary!(Int: add_bytes = _mm256_add_epi8, add_lanes = _mm256_add_epi32, mul_words_upper = _mm256_mulhi_epu16);
    binary!(Int: sub_lanes = _mm256_sub_epi32, max_lanes = _mm256_max_epi32);
    shifts!(shift_left = _mm256_sllv_epi32, shift_right = _mm256_srlv_epi32, shift_right_signed = _mm256_srav_epi32);

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Float {
        both!(_mm256_set1_ps, [value; 2])
    }

    #[inline(always)]
    fn load(self, from: &Floats) -> Self::Float {
        cast(*from)
    }

    #[inline(always)]
    fn load_f16(self, from: &Halves) -> Self::Float {
        let halves: [__m128i; 2] = cast(*from);
        both!(_mm256_cvtph_ps, halves)
    }

    #[inline(always)]
    fn load_bf16(self, from: &Halves) -> Self::Float {
        let halves: [__m128i; 2] = cast(*from);
        self.as_float(self.shift_left(both!(_mm256_cvtepu16_epi32, halves), 16))
    }

    #[inline(always)]
    fn store(self, a: Self::Float) -> Floats {
        cast(a)
    }

    #[inline(always)]
    fn store_f16(self, a: Self::Float) -> Halves {
        cast(both!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>, a))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float {
        both!(_mm256_fmadd_ps, a, b, c)
    }

    #[inline(always)]
    fn if_less(self, a: Self::Float, b: Self::Float, then: Self::Float, otherwise: Self::Float) -> Self::Float {
        let less = both!(_mm256_cmp_ps::<_CMP_LT_OQ>, a, b);
        both!(_mm256_blendv_ps, otherwise, then, less)
    }

    #[inline(always)]
    fn sum_each(self, [a, b, c, d]: [Self::Float; 4]) -> [f32; 4] {
        let [ab, cd] = [self.add([a[0], b[0]], [a[1], b[1]]), self.add([c[0], d[0]], [c[1], d[1]])];
        // SAFETY: the token proves AVX.
        unsafe { sum_eights([ab[0], ab[1], cd[0], cd[1]]) }
    }

    #[inline(always)]
    fn transpose(self, rows: [Self::Float; 16]) -> [Self::Float; 16] {
        let mut columns = rows;
        for (down, across) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let mut eight = [rows[0][0]; 8];
            for row in 0..8 {
                eight[row] = rows[8 * down + row][across];
            }
            // SAFETY: the token proves AVX.
            let eight = unsafe { transpose_eights(eight) };
            for column in 0..8 {
                columns[8 * across + column][down] = eight[column];
            }
        }
        columns
    }

    #[inline(always)]
    fn to_bits(self, a: Self::Float) -> Self::Int {
        both!(_mm256_castps_si256, a)
    }

    #[inline(always)]
    fn as_float(self, bits: Self::Int) -> Self::Float {
        both!(_mm256_castsi256_ps, bits)
    }

    #[inline(always)]
    fn to_float(self, a: Self::Int) -> Self::Float {
        both!(_mm256_cvtepi32_ps, a)
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Self::Int {
        both!(_mm256_set1_epi32, [value; 2])
    }

    #[inline(always)]
    fn load_int(self, from: &Bytes) -> Self::Int {
        cast(*from)
    }

    #[inline(always)]
    fn store_int(self, a: Self::Int) -> Bytes {
        cast(a)
    }

    #[inline(always)]
    fn widen_bytes(self, from: &[u8; 16]) -> Self::Int {
        let halves: [__m128i; 2] = cast(cast::<_, [u64; 2]>(*from).map(|eight| [eight, 0]));
        both!(_mm256_cvtepu8_epi32, halves)
    }

    #[inline(always)]
    fn narrow_lanes(self, a: Self::Int, b: Self::Int) -> Self::Int {
        let packed = both!(_mm256_packs_epi32, [a[0], b[0]], [a[1], b[1]]);
        both!(_mm256_permute4x64_epi64::<IN_ORDER>, packed)
    }

    #[inline(always)]
    fn narrow_words(self, a: Self::Int) -> Halves {
        // SAFETY: the token proves AVX2.
        cast(unsafe { _mm256_permute4x64_epi64::<IN_ORDER>(_mm256_packs_epi16(a[0], a[1])) })
    }

    #[inline(always)]
    fn upper_bytes(self, a: Self::Int) -> Self::Int {
        both!(_mm256_srai_epi16::<8>, a)
    }

    #[inline(always)]
    fn dot_bytes(self, sum: Self::Int, codes: Self::Int, values: Self::Int) -> Self::Int {
        if const { VNNI } {
            both!(_mm256_dpbusd_avx_epi32, sum, codes, values)
        } else {
            let pairs = both!(_mm256_maddubs_epi16, codes, values);
            both!(_mm256_add_epi16, sum, pairs)
        }
    }

    #[inline(always)]
    fn dot_words(self, sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int {
        if const { VNNI } {
            both!(_mm256_dpwssd_avx_epi32, sum, a, b)
        } else {
            self.add_lanes(sum, both!(_mm256_madd_epi16, a, b))
        }
    }

    #[inline(always)]
    fn pin(self, a: Self::Int) -> Self::Int {
        #[inline]
        #[target_feature(enable = "avx")]
        fn opaque(mut a: __m256i) -> __m256i {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) a, options(nostack, preserves_flags)) };
            a
        }
        both!(opaque, a)
    }
}

/// Swaps the two far quarters of the square, and then transposes all four within the halves of their registers.
#[inline]
#[target_feature(enable = "avx")]
fn transpose_eights(rows: [__m256; 8]) -> [__m256; 8] {
    let mut all = rows;
    for row in 0..4 {
        all[row] = _mm256_permute2f128_ps::<0x20>(rows[row], rows[4 + row]);
        all[4 + row] = _mm256_permute2f128_ps::<0x31>(rows[row], rows[4 + row]);
    }
    for four in all.as_chunks_mut::<4>().0 {
        for _ in 0..2 {
            let [a, b, c, d] = *four;
            *four = [
                _mm256_unpacklo_ps(a, c),
                _mm256_unpackhi_ps(a, c),
                _mm256_unpacklo_ps(b, d),
                _mm256_unpackhi_ps(b, d),
            ];
        }
    }
    all
}

/// The sum of each register's eight lanes.
#[inline]
#[target_feature(enable = "avx")]
pub(super) fn sum_eights([a, b, c, d]: [__m256; 4]) -> [f32; 4] {
    let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    let all = _mm256_add_ps(_mm256_shuffle_ps::<0b01_00_01_00>(ab, cd), _mm256_shuffle_ps::<0b11_10_11_10>(ab, cd));
    cast(_mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps::<1>(all)))
}
