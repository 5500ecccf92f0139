//! What the kernels need to know of each weight format: how to get its codes and scales out of a packed block.
//!
//! Every quantized format is `scale · run scale · (code - OFFSET) + minimum`. A *run* is the 16 or 32 values that
//! share all but their code, and a *group* is four values of a run: the bytes of one lane. The layouts themselves
//! are described in `tensorite-quant`.

/// Declares formats, each with its [`Fields::NARROW`] and [`Fields::REARRANGED`].
macro_rules! formats {
    ($($name:ident: $narrow:expr, $rearranged:expr;)+) => {$(
        #[allow(non_camel_case_types)]
        pub(in super::super) struct $name;

        impl super::Fields for $name {
            const DTYPE: tensorite_base::DType = tensorite_base::DType::$name;
            const NARROW: std::ops::Range<usize> = $narrow;
            const REARRANGED: Option<[super::Rearrange; 2]> = $rearranged;
        }
    )+};
}

pub(super) mod codebooks;
pub(super) mod floats;
pub(super) mod k_quants;
pub(super) mod low_bits;
pub(super) mod q6_k;
mod regrouped;
pub(super) mod simple;
pub(super) mod tables;

use crate::simd::{LANES, Pairs, Simd};
use std::ops::Range;
use tensorite_base::DType;

/// Evaluates an expression with a type named after a weight's format: the first for floats, the second for the rest.
macro_rules! with_format {
    ($dtype:expr, |$format:ident| $body:expr) => {
        with_format!($dtype, |$format| $body, $body)
    };
    ($dtype:expr, |$format:ident| $float:expr, $quantized:expr) => {
        with_format!(@ $dtype, $format,
            $float => floats: F32 F16 BF16 F8_E4M3;
            $quantized => simple: Q4_0 Q4_1 Q5_0 Q5_1 Q8_0;
            $quantized => tables: IQ4_NL IQ4_XS MXFP4 NVFP4;
            $quantized => low_bits: Q1_0 Q2_0 TQ1_0 TQ2_0;
            $quantized => codebooks: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S;
            $quantized => k_quants: Q2_K Q3_K Q4_K Q5_K;
            $quantized => q6_k: Q6_K;)
    };
    (@ $dtype:expr, $format:ident, $($body:expr => $module:ident: $($name:ident)+;)+) => {
        match $dtype {
            $($(tensorite_base::DType::$name => {
                #[allow(dead_code)]
                type $format = $crate::kernels::matmul::formats::$module::$name;
                Some($body)
            })+)+
            _ => None,
        }
    };
}

/// Writes one block's bits in another order.
pub(super) type Rearrange = fn(&[u8], &mut [u8]);

/// How a format's blocks are cut into fields for packing.
pub(super) trait Fields {
    const DTYPE: DType;
    /// The bytes that are 16-bit fields or a lone byte, at a block's start or end. The others are taken four at a time.
    const NARROW: Range<usize>;

    const LEN: usize = Self::DTYPE.block_len();
    const BYTES: usize = Self::DTYPE.block_bytes();

    /// For a format whose standard order of bits is slow to unpack: a better one of the same size, and the way back.
    /// All offsets then refer to the better one.
    const REARRANGED: Option<[Rearrange; 2]>;
}

/// How a format's runs are multiplied. Formats that agree in this share their kernels for many tokens.
pub(super) trait Kind {
    /// Values in a run.
    const RUN: usize;
    const HAS_RUN_SCALES: bool;
    const IS_SIGNED: bool;
    const HAS_MINIMUM: bool;
    /// How many groups' products can be summed in words.
    const GROUPS_IN_WORDS: usize;
}

/// The runs of a block of 256 share one scale, and each has a small integer one too.
const RUN_SCALES: u8 = 1;
/// Codes are signed, and use their whole byte.
const SIGNED: u8 = 2;
/// With [`RUN_SCALES`], each run's is a small integer times one float for the block.
const MINIMUM: u8 = 4;
/// With [`RUN_SCALES`]: codes take five bits and have no offset, so where sums are words each half of a run is widened.
const OVERFLOWS_WORDS: u8 = 8;
/// With [`RUN_SCALES`]: codes take seven bits, so where sums are words each group's must be widened at once.
const FILLS_WORDS: u8 = 16;

pub(super) struct Runs<const RUN: usize, const FLAGS: u8 = 0>;

impl<const RUN: usize, const FLAGS: u8> Kind for Runs<RUN, FLAGS> {
    const RUN: usize = RUN;
    const HAS_RUN_SCALES: bool = FLAGS & RUN_SCALES != 0;
    const IS_SIGNED: bool = FLAGS & SIGNED != 0;
    const HAS_MINIMUM: bool = FLAGS & MINIMUM != 0;
    const GROUPS_IN_WORDS: usize = match FLAGS & (FILLS_WORDS | OVERFLOWS_WORDS) {
        0 => RUN / 4,
        OVERFLOWS_WORDS => RUN / 8,
        _ => 1,
    };
}

/// What one group of a run leaves for the next, in a format whose groups share work.
pub(super) type Held<S> = [<S as Simd>::Int; 3];

/// A block's indices into a codebook: up to four pairs for each 32 values.
pub(super) type Indices = [[Pairs; 4]; 8];

pub(super) const NO_INDICES: &Indices = &[[Pairs::ZEROS; 4]; 8];

/// A format whose products are computed in integers.
pub(super) trait Quantized: Fields {
    type Kind: Kind;
    /// Subtracted from each unsigned code. Unless its kind says otherwise, a run's centred codes, times 127, must
    /// sum to less than 2¹⁶ in magnitude, as AVX2 keeps half of that sum in each of two words.
    const OFFSET: i32 = 0;
    /// Whether unpacking costs more than a trip through the cache, so that only a lone token unpacks in registers.
    const IS_COSTLY: bool = false;
    /// With [`RUN_SCALES`]: whether every centred code times its run's scale lies within `-127..=128`.
    const FOLDS: bool = false;
    /// How many runs share what [`run_scale`](Self::run_scale) gives.
    const SCALES_AT_ONCE: usize = 4;

    /// Finds what [`Block::indices`] holds. Finding each just before its use would stall the loads that follow.
    #[inline(always)]
    fn find_indices<S: Simd>(_block: Block<S>, _into: &mut Indices) {}

    /// A run's groups are asked for in order.
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, held: &mut Held<S>) -> S::Int;

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, _run: usize) -> S::Float {
        block.half(Self::NARROW.start)
    }

    /// With [`RUN_SCALES`]: the run's, as signed byte `run % SCALES_AT_ONCE` of each lane.
    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, _run: usize) -> S::Int {
        block.s.splat_int(0x0101_0101)
    }

    /// The block's minimum, or with [`RUN_SCALES`] what the runs' are multiples of.
    #[inline(always)]
    fn minimum<S: Simd>(block: Block<S>) -> S::Float {
        block.s.zero()
    }

    /// Those multiples for four runs, as unsigned bytes.
    #[inline(always)]
    fn run_minimums<S: Simd>(block: Block<S>, _quad: usize) -> S::Int {
        block.s.splat_int(0)
    }
}

/// One block of each row of a panel. Fields are named by their offset in one row's block.
#[derive(Clone, Copy)]
pub(super) struct Block<'a, S> {
    pub s: S,
    pub bytes: &'a [u8],
    pub indices: &'a Indices,
}

impl<S: Simd> Block<'_, S> {
    #[inline(always)]
    pub(super) fn field<const N: usize>(&self, offset: usize) -> &[u8; N] {
        self.bytes[LANES * offset..].first_chunk().expect("a field lies within its block")
    }

    #[inline(always)]
    pub(super) fn half(self, offset: usize) -> S::Float {
        self.s.load_f16(self.field(offset))
    }

    #[inline(always)]
    pub(super) fn word(self, offset: usize) -> S::Int {
        self.s.load_int(self.field(offset))
    }

    /// The field of `width` bits that starts `bit` bits after the word at `offset`, and lies within one word.
    #[inline(always)]
    pub(super) fn number(self, offset: usize, bit: usize, width: usize) -> S::Int {
        let s = self.s;
        s.and(s.shift_right(self.word(offset + bit / 32 * 4), bit % 32), s.splat_int((1 << width) - 1))
    }

    /// Bits `from..from + width` of each of the four bytes at `offset`, moved to bit `to`.
    #[inline(always)]
    pub(super) fn bits(self, offset: usize, from: usize, width: usize, to: usize) -> S::Int {
        self.s.bit_field(self.word(offset), from, width, to)
    }
}
