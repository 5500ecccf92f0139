//! Instruction sets by name, and which of them this machine has.

use crate::simd::{self, Token};
use std::{fmt, str::FromStr};
use tensorite_base::{Error, Result};

/// An instruction set. As a cap it also allows those before it in its family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Isa {
    /// Plain Rust, for any processor.
    Scalar,
    /// Arm NEON.
    Neon,
    /// NEON with dot products.
    Dotprod,
    /// NEON with dot products and 8-bit matrix products.
    I8mm,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2 with 256-bit VNNI.
    AvxVnni,
    /// AVX-512 with VNNI, and with BF16 where that is faster.
    Avx512,
    /// AVX-512 with Intel's AMX, on Linux.
    Amx,
}

const NAMES: [(Isa, &str); 8] = [
    (Isa::Scalar, "scalar"),
    (Isa::Neon, "neon"),
    (Isa::Dotprod, "dotprod"),
    (Isa::I8mm, "i8mm"),
    (Isa::Avx2, "avx2"),
    (Isa::AvxVnni, "avx-vnni"),
    (Isa::Avx512, "avx512"),
    (Isa::Amx, "amx"),
];

impl Isa {
    /// The instruction sets that the processor and the operating system both support.
    pub fn available() -> Vec<Self> {
        NAMES.iter().map(|&(isa, _)| isa).filter(|isa| isa.token().is_some()).collect()
    }

    pub(crate) fn best(cap: Option<Self>) -> (Self, Token) {
        let mut allowed = NAMES.iter().rev().filter(|&&(isa, _)| cap.is_none_or(|cap| isa <= cap));
        let found = allowed.find_map(|&(isa, _)| Some((isa, isa.token()?)));
        found.unwrap_or((Self::Scalar, Token::Portable(simd::Portable)))
    }

    fn token(self) -> Option<Token> {
        match self {
            Self::Scalar => Some(Token::Portable(simd::Portable)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => simd::Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => simd::Avx2::detect().map(Token::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => simd::Avx512::detect()
                .map(|plain| simd::Avx512Bf16::detect(plain).map_or(Token::Avx512(plain), Token::Avx512Bf16)),
            #[cfg(target_arch = "x86_64")]
            Self::Amx => simd::Avx512::detect().and_then(simd::Amx::detect).map(Token::Amx),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => simd::Neon::detect().map(Token::Neon),
            #[cfg(target_arch = "aarch64")]
            Self::Dotprod => simd::Neon::detect().map(Token::Dotprod),
            #[cfg(target_arch = "aarch64")]
            Self::I8mm => simd::Neon::detect().map(Token::I8mm),
            _ => None,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Isa {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        NAMES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|&(isa, _)| isa).ok_or_else(|| {
            let known = NAMES.map(|(_, name)| name).join(", ");
            Error::invalid(format!("unknown instruction set {name:?}; the names are {known}"))
        })
    }
}

/// The name that the processor gives itself, or else its architecture's.
pub(crate) fn processor_name() -> String {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        const BRAND: std::ops::RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
        if __cpuid(0x8000_0000).eax >= *BRAND.end() {
            let words: Vec<u32> =
                BRAND.map(__cpuid).flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).collect();
            return String::from_utf8_lossy(bytemuck::cast_slice(&words)).trim_matches([' ', '\0']).to_owned();
        }
    }
    std::env::consts::ARCH.to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        for (isa, name) in NAMES {
            assert_eq!((isa.to_string().as_str(), name.parse()), (name, Ok(isa)));
        }
        assert!("sse9".parse::<Isa>().unwrap_err().to_string().contains("avx-vnni"));
    }

    #[test]
    fn a_cap_gives_the_best_available_set_at_or_below_it() {
        let available = Isa::available();
        assert_eq!(Some(&Isa::best(None).0), available.last());
        for (cap, _) in NAMES {
            assert_eq!(Some(&Isa::best(Some(cap)).0), available.iter().rfind(|&&isa| isa <= cap));
        }
    }
}
