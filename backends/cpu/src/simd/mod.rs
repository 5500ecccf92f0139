//! One vector interface over every instruction set.
//!
//! A vector always has [`LANES`] lanes of 32 bits: one AVX-512 register, two of AVX2's or four of NEON's. So weights
//! have one packed layout and each kernel has one body. An instruction set is a zero-sized token that exists only if
//! the processor and the operating system support it, which makes its methods safe.
//!
//! Code that takes a token must be `#[inline(always)]`, closures too, all the way up to a [`Simd::enter`]. One
//! helper that is not inlined silently turns each intrinsic in it into a call.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod math;
mod portable;
mod table;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
pub(crate) use table::{Pairs, Table};
#[cfg(target_arch = "x86_64")]
pub(crate) use {amx::Amx, avx2::Avx2, avx512::Avx512, avx512::Avx512Bf16};

/// Lanes in a vector.
pub(crate) const LANES: usize = 16;

/// A float vector in memory.
pub(crate) type Floats = [f32; LANES];
/// An integer vector in memory.
pub(crate) type Bytes = [u8; 4 * LANES];
/// A vector of 16-bit floats in memory.
pub(crate) type Halves = [u8; 2 * LANES];

/// The token of an instruction set that was chosen at run time.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Amx(Amx),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false, false>),
    #[cfg(target_arch = "aarch64")]
    Dotprod(Neon<true, false>),
    #[cfg(target_arch = "aarch64")]
    I8mm(Neon<true, true>),
}

impl Token {
    /// Whether it multiplies in `bf16`.
    pub(crate) fn has_bf16(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) | Self::Amx(_) => true,
            _ => false,
        }
    }
}

/// Evaluates an expression with a [`Token`]'s own type. The expression is compiled once for each instruction set.
macro_rules! with_simd {
    ($token:expr, |$simd:ident| $body:expr) => {
        match $token {
            $crate::simd::Token::Portable($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::AvxVnni($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Token::Avx512($simd)
            | $crate::simd::Token::Avx512Bf16($crate::simd::Avx512Bf16 { simd: $simd, .. })
            | $crate::simd::Token::Amx($crate::simd::Amx { simd: $simd, .. }) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::Neon($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::Dotprod($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Token::I8mm($simd) => $body,
        }
    };
}

/// Compiles a block with a token's instruction set enabled.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $crate::simd::Simd::enter(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}

/// A loop of at most 8 rounds, written out, so that its counter is a constant in each.
macro_rules! unroll {
    ($index:ident < $count:expr => $body:block) => {
        unroll!($index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $count:expr, $body:block, $($round:literal)*) => {{
        const { assert!($count <= 8) };
        $(if const { $round < $count } {
            // The compiler checks indices even in the rounds that are left out.
            let $index: usize = const { if $round < $count { $round } else { 0 } };
            $body
        })*
    }};
}

/// Like `std::array::from_fn`, which the compiler may leave as a call within a kernel.
macro_rules! array {
    ($index:ident < $count:expr => $element:expr) => {{
        let $index: usize = 0;
        let mut elements = [$element; $count];
        for $index in 1..$count {
            elements[$index] = $element;
        }
        elements
    }};
}

/// Vector operations. Integer vectors are read as bytes, 16-bit words or 32-bit lanes, as each method says, and
/// their arithmetic wraps.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    type Float: Copy;
    type Int: Copy;

    /// Whether [`dot_bytes`](Self::dot_bytes) sums in 32 bits. If not, each lane holds two 16-bit sums.
    const WIDE_SUMS: bool;
    /// Whether it reads codes as signed bytes.
    const SIGNED_CODES: bool = false;
    /// Whether [`dot_pairs`](Self::dot_pairs) is faster than it.
    const PAIRS_TOKENS: bool = false;
    /// How many vectors the registers hold.
    const REGISTERS: usize;

    /// Calls `body` from a function that is compiled for this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Float;
    fn load(self, from: &Floats) -> Self::Float;
    fn load_f16(self, from: &Halves) -> Self::Float;
    fn load_bf16(self, from: &Halves) -> Self::Float;
    fn store(self, a: Self::Float) -> Floats;
    /// Rounds to nearest even.
    fn store_f16(self, a: Self::Float) -> Halves;

    fn add(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn sub(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn mul(self, a: Self::Float, b: Self::Float) -> Self::Float;
    fn div(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`, fused where the hardware can.
    fn mul_add(self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
    /// `if a > b { a } else { b }`, so `b` if either is NaN.
    fn max(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `if a < b { a } else { b }`, so `b` if either is NaN.
    fn min(self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `if a < b { then } else { otherwise }`
    fn if_less(self, a: Self::Float, b: Self::Float, then: Self::Float, otherwise: Self::Float) -> Self::Float;
    /// The sum of each vector's lanes.
    fn sum_each(self, vectors: [Self::Float; 4]) -> [f32; 4];

    /// Turns the rows of a square into its columns.
    #[inline(always)]
    fn transpose(self, rows: [Self::Float; LANES]) -> [Self::Float; LANES] {
        let rows = array!(row < LANES => self.store(rows[row]));
        array!(column < LANES => self.load(&array!(row < LANES => rows[row][column])))
    }

    fn to_bits(self, a: Self::Float) -> Self::Int;
    fn as_float(self, bits: Self::Int) -> Self::Float;
    /// Each lane's signed value.
    fn to_float(self, a: Self::Int) -> Self::Float;

    fn splat_int(self, value: i32) -> Self::Int;
    fn load_int(self, from: &Bytes) -> Self::Int;
    fn store_int(self, a: Self::Int) -> Bytes;
    /// An unsigned byte for each lane.
    fn widen_bytes(self, from: &[u8; LANES]) -> Self::Int;

    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn add_bytes(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn add_words(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn mul_words(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// The upper halves of the products of unsigned words.
    fn mul_words_upper(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn add_lanes(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn sub_lanes(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn max_lanes(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// The lanes of both, in order, as words. They must fit.
    fn narrow_lanes(self, a: Self::Int, b: Self::Int) -> Self::Int;
    /// The words, in order, as bytes. They must fit.
    fn narrow_words(self, a: Self::Int) -> Halves;
    fn shift_left(self, a: Self::Int, bits: usize) -> Self::Int;
    /// Shifts zeros into each lane.
    fn shift_right(self, a: Self::Int, bits: usize) -> Self::Int;
    /// Shifts the sign into each lane.
    fn shift_right_signed(self, a: Self::Int, bits: usize) -> Self::Int;
    /// Each word's upper byte, signed.
    fn upper_bytes(self, a: Self::Int) -> Self::Int;
    /// Replaces each byte of `indices`, which is below 16, by that byte of the same 16 in `table`.
    fn shuffle(self, table: Self::Int, indices: Self::Int) -> Self::Int;

    /// The entries that each lane's two indices name. Those are below `N`.
    #[inline(always)]
    fn look_up<const N: usize, const FIELD: usize>(self, table: &Table<N, FIELD>, pairs: &Pairs) -> [Self::Int; 2] {
        [table.one_by_one(self, pairs, 0), table.one_by_one(self, pairs, 1)]
    }

    /// Adds to each lane of `sum` the products of its four `codes` with its four signed `values`, from -127 on.
    ///
    /// Codes are unsigned, unless the set has [`SIGNED_CODES`](Self::SIGNED_CODES). Without
    /// [`WIDE_SUMS`](Self::WIDE_SUMS), each word takes two products, and codes must be below 128.
    fn dot_bytes(self, sum: Self::Int, codes: Self::Int, values: Self::Int) -> Self::Int;
    /// Adds to each lane of `sum` the products of its two signed words in `a` and in `b`.
    fn dot_words(self, sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int;

    /// Adds to two tokens' sums the products of two groups of codes with each token's eight values.
    ///
    /// Matrix instructions have their own order of lanes, which the next two methods give.
    #[inline(always)]
    fn dot_pairs(self, sums: [Self::Int; 2], codes: [Self::Int; 2], values: [[i32; 2]; 2]) -> [Self::Int; 2] {
        dot_each_of_pairs(self, sums, codes, values)
    }

    #[inline(always)]
    fn pair_codes(self, groups: [Self::Int; 2]) -> [Self::Int; 2] {
        groups
    }

    /// It is also the way back.
    #[inline(always)]
    fn pair_sums(self, sums: [Self::Int; 2]) -> [Self::Int; 2] {
        sums
    }

    /// Makes the compiler finish a sum here. Left alone, it regroups and delays an unrolled loop's operations
    /// until they need more registers than there are.
    #[inline(always)]
    fn pin(self, a: Self::Int) -> Self::Int {
        a
    }

    #[inline(always)]
    fn pin_float(self, a: Self::Float) -> Self::Float {
        self.as_float(self.pin(self.to_bits(a)))
    }

    #[inline(always)]
    fn zero(self) -> Self::Float {
        self.splat(0.0)
    }

    /// A vector with these 16 bytes in each quarter, as [`shuffle`](Self::shuffle) wants.
    #[inline(always)]
    fn repeat(self, bytes: [u8; 16]) -> Self::Int {
        self.load_int(&bytemuck::cast([bytes; 4]))
    }

    /// Bits `from..from + width` of each byte, moved to bit `to`.
    #[inline(always)]
    fn bit_field(self, a: Self::Int, from: usize, width: usize, to: usize) -> Self::Int {
        let mask = self.splat_int(((1 << width) - 1) * 0x0101_0101);
        self.shift_left(self.and(self.shift_right(a, from), mask), to)
    }

    /// Byte `index` of each lane, signed.
    #[inline(always)]
    fn byte_to_float(self, a: Self::Int, index: usize) -> Self::Float {
        self.to_float(self.shift_right_signed(self.shift_left(a, 24 - 8 * index), 24))
    }
}

#[inline(always)]
fn dot_each_of_pairs<S: Simd>(s: S, mut sums: [S::Int; 2], codes: [S::Int; 2], values: [[i32; 2]; 2]) -> [S::Int; 2] {
    for (token, group) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        sums[token] = s.dot_bytes(sums[token], codes[group], s.splat_int(values[token][group]));
    }
    sums
}

/// Transposes a matrix of so many rows, square by square. Both of its sides are multiples of 16.
pub(crate) fn transpose(token: Token, from: &[Floats], rows: usize, into: &mut [Floats]) {
    let (down, across) = (rows / LANES, from.len() / rows.max(1));
    with_simd!(token, |s| vectorized!(s, {
        for (band, from) in from.chunks_exact((LANES * across).max(1)).enumerate() {
            for (square, into) in into.chunks_exact_mut(rows).take(across).enumerate() {
                let columns = s.transpose(array!(row < LANES => s.load(&from[row * across + square])));
                for column in 0..LANES {
                    into[column * down + band] = s.store(columns[column]);
                }
            }
        }
    }))
}

/// Asks for the cache line that holds an address, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and cannot fault, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch reads nothing and cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

// Declared last, to see the macros above.
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(test)]
mod tests;
