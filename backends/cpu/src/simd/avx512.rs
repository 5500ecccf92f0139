//! AVX-512 with VNNI. A vector is one register.

use super::{Bytes, Floats, Halves, Pairs, Simd, Table, avx2};
use bytemuck::cast;
use std::arch::x86_64::*;

/// Proof of AVX-512 F, BW, VL and VNNI.
#[derive(Clone, Copy)]
pub(crate) struct Avx512(());

impl Avx512 {
    /// The standard library also asks whether the operating system saves the registers.
    pub(crate) fn detect() -> Option<Self> {
        let found = avx2::Avx2::<false>::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }
}

/// Proof of AVX-512 BF16 too, on a processor where it pays.
#[derive(Clone, Copy)]
pub(crate) struct Avx512Bf16 {
    pub simd: Avx512,
    _proof: (),
}

impl Avx512Bf16 {
    /// AMD's cores take as long for two `bf16` products as for one in `f32`. Intel's gain nothing.
    pub(crate) fn detect(simd: Avx512) -> Option<Self> {
        let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
        (is_amd && is_x86_feature_detected!("avx512bf16")).then_some(Self { simd, _proof: () })
    }

    /// Adds to each lane of `sum` the products of its two `bf16` in `a` and in `b`. Subnormal numbers count as zero.
    #[inline(always)]
    pub(crate) fn dot(self, sum: __m512, a: __m512i, b: __m512i) -> __m512 {
        // The intrinsic would be inlined only into a second copy of each walk, compiled with this feature.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn dot(mut sum: __m512, a: __m512i, b: __m512i) -> __m512 {
            // SAFETY: the caller has the instruction, which touches no memory.
            unsafe {
                std::arch::asm!(
                    "vdpbf16ps {}, {}, {}",
                    inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sum
        }
        // SAFETY: the token proves these features.
        unsafe { dot(sum, a, b) }
    }
}

/// Defines methods whose bodies are intrinsics that touch no memory.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty = $body:expr;)+) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $ty),*) -> $result {
            // SAFETY: the token proves that the processor has the instructions.
            unsafe { $body }
        }
    )+};
}

impl Simd for Avx512 {
    type Float = __m512;
    type Int = __m512i;

    const WIDE_SUMS: bool = true;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves these features.
        unsafe { avx512(body) }
    }

    methods! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(from: &Floats) -> __m512 = cast(*from);
        fn load_f16(from: &Halves) -> __m512 = _mm512_cvtph_ps(cast(*from));
        fn load_bf16(from: &Halves) -> __m512 = cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(cast(*from))));
        fn store(a: __m512) -> Floats = cast(a);
        fn store_f16(a: __m512) -> Halves = cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));

        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        fn sum_each(all: [__m512; 4]) -> [f32; 4] =
            avx2::sum_eights([fold(all[0]), fold(all[1]), fold(all[2]), fold(all[3])]);

        fn to_bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn as_float(bits: __m512i) -> __m512 = _mm512_castsi512_ps(bits);
        fn to_float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);

        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn load_int(from: &Bytes) -> __m512i = cast(*from);
        fn store_int(a: __m512i) -> Bytes = cast(a);
        fn widen_bytes(from: &[u8; 16]) -> __m512i = _mm512_cvtepu8_epi32(cast(*from));

        fn and(a: __m512i, b: __m512i) -> __m512i = _mm512_and_si512(a, b);
        fn or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        fn add_bytes(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi8(a, b);
        fn xor(a: __m512i, b: __m512i) -> __m512i = _mm512_xor_si512(a, b);
        fn add_words(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi16(a, b);
        fn mul_words(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi16(a, b);
        fn mul_words_upper(a: __m512i, b: __m512i) -> __m512i = _mm512_mulhi_epu16(a, b);
        fn add_lanes(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn sub_lanes(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        fn max_lanes(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epi32(a, b);
        fn narrow_lanes(a: __m512i, b: __m512i) -> __m512i =
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(_mm512_cvtepi32_epi16(a)), _mm512_cvtepi32_epi16(b));
        fn narrow_words(a: __m512i) -> Halves = cast(_mm512_cvtepi16_epi8(a));
        fn shift_left(a: __m512i, bits: usize) -> __m512i = _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32));
        fn shift_right(a: __m512i, bits: usize) -> __m512i = _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32));
        fn shift_right_signed(a: __m512i, bits: usize) -> __m512i =
            _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32));
        fn upper_bytes(a: __m512i) -> __m512i = _mm512_srai_epi16::<8>(a);
        fn shuffle(table: __m512i, indices: __m512i) -> __m512i = _mm512_shuffle_epi8(table, indices);

        fn dot_bytes(sum: __m512i, codes: __m512i, values: __m512i) -> __m512i =
            _mm512_dpbusd_epi32(sum, codes, values);
        fn pin(a: __m512i) -> __m512i = opaque(a);
        fn dot_words(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_dpwssd_epi32(sum, a, b);
    }

    /// Interleaving the first half of the rows with the second rotates the bits of a value's place by one.
    #[inline(always)]
    fn transpose(self, mut rows: [__m512; 16]) -> [__m512; 16] {
        let lower = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
        let orders = [lower, self.add_lanes(lower, self.splat_int(8))];
        for _ in 0..4 {
            let old = rows;
            for row in 0..16 {
                // SAFETY: the token proves that the processor has the instruction.
                rows[row] = unsafe { _mm512_permutex2var_ps(old[row / 2], orders[row % 2], old[8 + row / 2]) };
            }
        }
        rows
    }

    /// One permutation looks among 64 words. Making all of them and choosing is several times faster than gathering.
    #[inline(always)]
    fn look_up<const N: usize, const FIELD: usize>(self, table: &Table<N, FIELD>, pairs: &Pairs) -> [__m512i; 2] {
        let indices = pairs.words(self);
        let mut found = indices;
        for (page, words) in table.folded.as_chunks::<256>().0.iter().enumerate() {
            let [a, b, c, d, e, f, g, h]: [__m512i; 8] = cast(*words);
            // SAFETY: the token proves that the processor has the instructions.
            unsafe {
                let odd = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
                let upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128));
                let [ab, cd] = [_mm512_permutex2var_epi16(a, indices, b), _mm512_permutex2var_epi16(c, indices, d)];
                let [ef, gh] = [_mm512_permutex2var_epi16(e, indices, f), _mm512_permutex2var_epi16(g, indices, h)];
                let [low, high] = [_mm512_mask_blend_epi16(odd, ab, cd), _mm512_mask_blend_epi16(odd, ef, gh)];
                let is_here = _mm512_cmpge_epu16_mask(indices, _mm512_set1_epi16(256 * page as i16));
                found = _mm512_mask_blend_epi16(is_here, found, _mm512_mask_blend_epi16(upper, low, high));
            }
        }
        Table::<N, FIELD>::unfold(self, found)
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut a: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(zmm_reg) a, options(nostack, preserves_flags)) };
    a
}

/// The sum of a register's two halves.
#[inline]
#[target_feature(enable = "avx512f")]
fn fold(a: __m512) -> __m256 {
    let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(a)));
    _mm256_add_ps(_mm512_castps512_ps256(a), upper)
}
