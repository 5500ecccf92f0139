//! Arm's NEON, and its extensions for dot products and 8-bit matrices. A vector is four registers.
//!
//! Stable Rust has no intrinsics for the extensions, so those instructions are written out.

use super::{Bytes, Floats, Halves, Simd};
use bytemuck::cast;
use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

/// Proof of NEON, and of the extensions whose parameters are true. `I8MM` needs `DOTPROD`.
#[derive(Clone, Copy)]
pub(crate) struct Neon<const DOTPROD: bool, const I8MM: bool>(());

impl<const DOTPROD: bool, const I8MM: bool> Neon<DOTPROD, I8MM> {
    pub(crate) fn detect() -> Option<Self> {
        let found = is_aarch64_feature_detected!("neon")
            && (!DOTPROD || is_aarch64_feature_detected!("dotprod"))
            && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Self(()))
    }
}

type Float = [float32x4_t; 4];
type Int = [int32x4_t; 4];

/// Defines methods that do the same to each register of their operands, read as the type that the body wants.
macro_rules! by_register {
    ($(fn $name:ident($($operand:ident: $ty:ty),* $(; $other:ident: $other_ty:ty)?) -> $result:ty = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($operand: $ty,)* $($other: $other_ty)?) -> $result {
            let mut result: $result = cast([0u8; 64]);
            for register in 0..4 {
                $(let $operand = cast($operand[register]);)*
                // SAFETY: the token proves that the processor has the instructions, and none touches memory.
                result[register] = cast(unsafe { $body });
            }
            result
        }
    )+};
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

impl<const DOTPROD: bool, const I8MM: bool> Simd for Neon<DOTPROD, I8MM> {
    type Float = Float;
    type Int = Int;

    const WIDE_SUMS: bool = true;
    const SIGNED_CODES: bool = true;
    const PAIRS_TOKENS: bool = I8MM;
    const REGISTERS: usize = 8;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn neon<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod")]
        fn dotprod<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        fn i8mm<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves these features.
        unsafe {
            if const { I8MM } {
                i8mm(body)
            } else if const { DOTPROD } {
                dotprod(body)
            } else {
                neon(body)
            }
        }
    }

    by_register! {
        fn splat(; value: f32) -> Float = vdupq_n_f32(value);
        fn add(a: Float, b: Float) -> Float = vaddq_f32(a, b);
        fn sub(a: Float, b: Float) -> Float = vsubq_f32(a, b);
        fn mul(a: Float, b: Float) -> Float = vmulq_f32(a, b);
        fn div(a: Float, b: Float) -> Float = vdivq_f32(a, b);
        fn mul_add(a: Float, b: Float, c: Float) -> Float = vfmaq_f32(c, a, b);
        fn max(a: Float, b: Float) -> Float = vbslq_f32(vcgtq_f32(a, b), a, b);
        fn min(a: Float, b: Float) -> Float = vbslq_f32(vcltq_f32(a, b), a, b);
        fn if_less(a: Float, b: Float, then: Float, otherwise: Float) -> Float =
            vbslq_f32(vcltq_f32(a, b), then, otherwise);
        fn to_float(a: Int) -> Float = vcvtq_f32_s32(a);

        fn splat_int(; value: i32) -> Int = vdupq_n_s32(value);
        fn and(a: Int, b: Int) -> Int = vandq_s32(a, b);
        fn or(a: Int, b: Int) -> Int = vorrq_s32(a, b);
        fn xor(a: Int, b: Int) -> Int = veorq_s32(a, b);
        fn add_bytes(a: Int, b: Int) -> Int = vaddq_s8(a, b);
        fn add_words(a: Int, b: Int) -> Int = vaddq_s16(a, b);
        fn mul_words(a: Int, b: Int) -> Int = vmulq_s16(a, b);
        fn mul_words_upper(a: Int, b: Int) -> Int =
            vuzp2q_u16(cast(vmull_u16(vget_low_u16(a), vget_low_u16(b))), cast(vmull_high_u16(a, b)));
        fn add_lanes(a: Int, b: Int) -> Int = vaddq_s32(a, b);
        fn sub_lanes(a: Int, b: Int) -> Int = vsubq_s32(a, b);
        fn max_lanes(a: Int, b: Int) -> Int = vmaxq_s32(a, b);
        fn shift_left(a: Int; bits: usize) -> Int = vshlq_u32(a, vdupq_n_s32(bits as i32));
        fn shift_right(a: Int; bits: usize) -> Int = vshlq_u32(a, vdupq_n_s32(-(bits as i32)));
        fn shift_right_signed(a: Int; bits: usize) -> Int = vshlq_s32(a, vdupq_n_s32(-(bits as i32)));
        fn upper_bytes(a: Int) -> Int = vshrq_n_s16::<8>(a);
        fn shuffle(table: Int, indices: Int) -> Int = vqtbl1q_u8(table, indices);

        // Two products fit a word, since no value is -128.
        fn dot_bytes(sum: Int, codes: Int, values: Int) -> Int = if DOTPROD {
            sdot(sum, codes, values)
        } else {
            let low = vmull_s8(vget_low_s8(codes), vget_low_s8(values));
            vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(codes, values)))
        };
        fn dot_words(sum: Int, a: Int, b: Int) -> Int =
            vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
        fn pin(a: Int) -> Int = opaque(a);
    }

    methods! {
        fn load(from: &Floats) -> Float = cast(*from);
        fn store(a: Float) -> Floats = cast(a);
        fn to_bits(a: Float) -> Int = cast(a);
        fn as_float(bits: Int) -> Float = cast(bits);
        fn load_int(from: &Bytes) -> Int = cast(*from);
        fn store_int(a: Int) -> Bytes = cast(a);

        fn load_f16(from: &Halves) -> Float = {
            let [a, b]: [uint16x8_t; 2] = cast(*from);
            cast([from_halves(a), from_halves(b)])
        };
        fn load_bf16(from: &Halves) -> Float = {
            let ([a, b], zero): ([uint16x8_t; 2], _) = (cast(*from), vdupq_n_u16(0));
            cast([vzip1q_u16(zero, a), vzip2q_u16(zero, a), vzip1q_u16(zero, b), vzip2q_u16(zero, b)])
        };
        fn store_f16(a: Float) -> Halves = cast([to_halves(a[0], a[1]), to_halves(a[2], a[3])]);
        fn sum_each(all: [Float; 4]) -> [f32; 4] =
            cast(vpaddq_f32(vpaddq_f32(fold(all[0]), fold(all[1])), vpaddq_f32(fold(all[2]), fold(all[3]))));

        fn widen_bytes(from: &[u8; 16]) -> Int = {
            let [a, b] = [vmovl_u8(vget_low_u8(cast(*from))), vmovl_high_u8(cast(*from))];
            cast([vmovl_u16(vget_low_u16(a)), vmovl_high_u16(a), vmovl_u16(vget_low_u16(b)), vmovl_high_u16(b)])
        };
        fn narrow_lanes(a: Int, b: Int) -> Int = {
            let [a, b]: [[int16x8_t; 4]; 2] = cast([a, b]);
            cast([vuzp1q_s16(a[0], a[1]), vuzp1q_s16(a[2], a[3]), vuzp1q_s16(b[0], b[1]), vuzp1q_s16(b[2], b[3])])
        };
        fn narrow_words(a: Int) -> Halves = {
            let a: [int8x16_t; 4] = cast(a);
            cast([vuzp1q_s8(a[0], a[1]), vuzp1q_s8(a[2], a[3])])
        };
    }

    /// A register of the first has the eight codes of two rows, and that of the second those of the next two.
    #[inline(always)]
    fn pair_codes(self, [a, b]: [Int; 2]) -> [Int; 2] {
        let mut pairs = [a, b];
        for register in 0..4 {
            // SAFETY: the token proves NEON.
            (pairs[0][register], pairs[1][register]) =
                unsafe { (vzip1q_s32(a[register], b[register]), vzip2q_s32(a[register], b[register])) };
        }
        if I8MM { pairs } else { [a, b] }
    }

    /// A register then has two rows' sums for one token, and the same rows' for the other.
    #[inline(always)]
    fn pair_sums(self, sums: [Int; 2]) -> [Int; 2] {
        let ([a, b], mut pairs): ([[int64x2_t; 4]; 2], _) = (cast(sums), sums);
        for register in 0..4 {
            // SAFETY: the token proves NEON.
            [pairs[0][register], pairs[1][register]] =
                cast(unsafe { [vzip1q_s64(a[register], b[register]), vzip2q_s64(a[register], b[register])] });
        }
        if I8MM { pairs } else { sums }
    }

    #[inline(always)]
    fn dot_pairs(self, mut sums: [Int; 2], codes: [Int; 2], values: [[i32; 2]; 2]) -> [Int; 2] {
        if const { !I8MM } {
            return super::dot_each_of_pairs(self, sums, codes, values);
        }
        for index in 0..8 {
            let sum = &mut sums[index / 4][index % 4];
            // SAFETY: the token proves the extension.
            *sum = unsafe { smmla(*sum, cast(values), codes[index / 4][index % 4]) };
        }
        sums
    }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it uses only its operands.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sum
}

/// Adds the products of each eight bytes of `a` with each eight of `b`.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: it uses only its operands.
    unsafe {
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sum
}

#[inline(always)]
fn from_halves(halves: uint16x8_t) -> [float32x4_t; 2] {
    let (low, high);
    // SAFETY: both are part of NEON, and use only their operands.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) low, in(vreg) halves, options(pure, nomem, nostack));
        asm!("fcvtl2 {:v}.4s, {:v}.8h", lateout(vreg) high, in(vreg) halves, options(pure, nomem, nostack));
    }
    [low, high]
}

#[inline(always)]
fn to_halves(low: float32x4_t, high: float32x4_t) -> uint16x8_t {
    let mut halves;
    // SAFETY: both are part of NEON, and use only their operands.
    unsafe {
        asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) low, options(pure, nomem, nostack));
        asm!("fcvtn2 {:v}.8h, {:v}.4s", inout(vreg) halves, in(vreg) high, options(pure, nomem, nostack));
    }
    halves
}

#[inline(always)]
unsafe fn opaque(mut a: int32x4_t) -> int32x4_t {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0:v} */", inout(vreg) a, options(nostack, preserves_flags)) };
    a
}

/// The sum of a vector's registers.
#[inline]
#[target_feature(enable = "neon")]
fn fold([a, b, c, d]: Float) -> float32x4_t {
    vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d))
}
