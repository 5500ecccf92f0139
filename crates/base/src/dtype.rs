//! Element types and block formats. The ids and block sizes are those of GGUF, as ggml defines them.

use crate::{Error, Result, ensure};
use std::{fmt, str::FromStr};

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $id:literal, $name:literal, $values:literal in $bytes:literal;)*) => {
        /// How a tensor's values are stored: one by one, or quantized in blocks along the innermost axis.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every type that this release knows.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The type's number in a GGUF file.
            pub const fn id(self) -> u32 {
                match self { $(Self::$variant => $id),* }
            }

            /// The lower-case name, such as `q4_k`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// How many values one block holds: 1 for the plain types.
            pub const fn block_len(self) -> usize {
                match self { $(Self::$variant => $values),* }
            }

            /// How many bytes one block takes.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$variant => $bytes),* }
            }
        }
    };
}

dtypes! {
    /// IEEE single precision.
    F32 = 0, "f32", 1 in 4;
    /// IEEE half precision.
    F16 = 1, "f16", 1 in 2;
    /// The upper half of an `f32`.
    BF16 = 30, "bf16", 1 in 2;
    /// Signed 32-bit integers: indices and positions.
    I32 = 26, "i32", 1 in 4;
    /// Signed 64-bit integers: indices.
    I64 = 27, "i64", 1 in 8;
    /// 4-bit codes with a scale.
    Q4_0 = 2, "q4_0", 32 in 18;
    /// 4-bit codes with a scale and a minimum.
    Q4_1 = 3, "q4_1", 32 in 20;
    /// 5-bit codes with a scale.
    Q5_0 = 6, "q5_0", 32 in 22;
    /// 5-bit codes with a scale and a minimum.
    Q5_1 = 7, "q5_1", 32 in 24;
    /// 8-bit codes with a scale.
    Q8_0 = 8, "q8_0", 32 in 34;
    /// 2-bit codes, with a 4-bit scale and minimum for every 16.
    Q2_K = 10, "q2_k", 256 in 84;
    /// 3-bit codes, with a 6-bit scale for every 16.
    Q3_K = 11, "q3_k", 256 in 110;
    /// 4-bit codes, with a 6-bit scale and minimum for every 32.
    Q4_K = 12, "q4_k", 256 in 144;
    /// 5-bit codes, with a 6-bit scale and minimum for every 32.
    Q5_K = 13, "q5_k", 256 in 176;
    /// 6-bit codes, with an 8-bit scale for every 16.
    Q6_K = 14, "q6_k", 256 in 210;
    /// 4-bit indices into a fixed table, with a scale.
    IQ4_NL = 20, "iq4_nl", 32 in 18;
    /// 4-bit indices into the same table, with a 6-bit scale for every 32.
    IQ4_XS = 23, "iq4_xs", 256 in 136;
    /// Signs, and a choice among 512 patterns for every 4 magnitudes.
    IQ3_S = 21, "iq3_s", 256 in 110;
    /// Signs, and a choice among 256 patterns for every 4 magnitudes.
    IQ3_XXS = 18, "iq3_xxs", 256 in 98;
    /// Signs, and a choice among 1,024 patterns for every 8 magnitudes.
    IQ2_S = 22, "iq2_s", 256 in 82;
    /// Signs, and a choice among 512 patterns for every 8 magnitudes.
    IQ2_XS = 17, "iq2_xs", 256 in 74;
    /// Signs, and a choice among 256 patterns for every 8 magnitudes.
    IQ2_XXS = 16, "iq2_xxs", 256 in 66;
    /// A choice among 2,048 ternary patterns for every 8 values, with a scale for every 16.
    IQ1_M = 29, "iq1_m", 256 in 56;
    /// A choice among 2,048 ternary patterns for every 8 values, with a scale for every 32.
    IQ1_S = 19, "iq1_s", 256 in 50;
    /// Ternary codes, five to a byte, with a scale.
    TQ1_0 = 34, "tq1_0", 256 in 54;
    /// Ternary codes, four to a byte, with a scale.
    TQ2_0 = 35, "tq2_0", 256 in 66;
    /// Signs with a scale.
    Q1_0 = 41, "q1_0", 128 in 18;
    /// 2-bit codes with a scale.
    Q2_0 = 42, "q2_0", 64 in 18;
    /// 4-bit floats with a scale that is a power of two.
    MXFP4 = 39, "mxfp4", 32 in 17;
    /// 4-bit floats, with an 8-bit float as the scale of every 16.
    NVFP4 = 40, "nvfp4", 64 in 36;
    /// 8-bit floats. They count as quantized: a format for weights, not for arithmetic.
    F8_E4M3 = 43, "f8_e4m3", 1 in 1;
}

impl DType {
    /// The type with this number in a GGUF file, if this release knows it.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.id() == id)
    }

    /// Whether this is a format for weights: one with blocks, or `f8_e4m3`.
    pub const fn is_quantized(self) -> bool {
        !self.is_float() && !self.is_integer()
    }

    /// Whether a copy quantizes to this format by a fixed rule, with no search. Every device can then write it, so it
    /// can serve as an attention cache.
    pub const fn has_rounding_rule(self) -> bool {
        matches!(self, Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 | Self::IQ4_NL)
    }

    /// Whether this is `f32`, `f16` or `bf16`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether this is `i32` or `i64`.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    /// The bytes that a row of `len` values takes. Fails unless `len` is a whole number of blocks.
    pub fn row_bytes(self, len: usize) -> Result<usize> {
        let block = self.block_len();
        ensure!(len.is_multiple_of(block), "a row of {len} values is not a whole number of {self} blocks of {block}");
        (len / block)
            .checked_mul(self.block_bytes())
            .ok_or_else(|| Error::invalid(format!("a row of {len} {self} values is larger than memory")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|dtype| dtype.name()).collect();
            Error::invalid(format!("unknown type {name:?}; the types are {}", known.join(", ")))
        })
    }
}
