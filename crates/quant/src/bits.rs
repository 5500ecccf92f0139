//! The two things that blocks are made of: `f16` numbers and planes of narrow fields.
//!
//! A plane holds `BITS` bits of each code, in runs of `RUN` bytes. The lowest field of a run's bytes belongs to `RUN`
//! consecutive codes, the next field to the next `RUN` codes, and so on: a shift and a mask unpack a whole vector.
//! With `BITS` 4 and `RUN` 16, byte `i` holds code `i` in its low half and code `16 + i` in its high half.

use crate::search::minifloat::F16;
use half::f16;
use std::ops::Range;

/// Where a block keeps bits `shift..shift + BITS` of its codes.
pub(crate) struct Plane<const BITS: usize, const RUN: usize> {
    pub(crate) bytes: Range<usize>,
    pub(crate) shift: usize,
}

impl<const BITS: usize, const RUN: usize> Plane<BITS, RUN> {
    const MASK: u8 = u8::MAX >> (8 - BITS);

    /// Adds this plane's bits to `codes`.
    #[inline(always)]
    pub(crate) fn read<const N: usize>(self, block: &[u8], mut codes: [u8; N]) -> [u8; N] {
        for (run, codes) in block[self.bytes].chunks_exact(RUN).zip(codes.chunks_exact_mut(RUN * 8 / BITS)) {
            for (field, codes) in codes.chunks_exact_mut(RUN).enumerate() {
                for (code, byte) in codes.iter_mut().zip(run) {
                    *code |= (byte >> (field * BITS) & Self::MASK) << self.shift;
                }
            }
        }
        codes
    }

    /// Stores this plane's bits of `codes` in a block that began as zeros.
    #[inline(always)]
    pub(crate) fn write(self, block: &mut [u8], codes: &[u8]) {
        if RUN == 1 && BITS == 1 {
            for (byte, codes) in block[self.bytes].iter_mut().zip(codes.as_chunks().0) {
                // The product gathers a bit of each byte in its top byte.
                let bits = u64::from_le_bytes(*codes) >> self.shift & 0x0101_0101_0101_0101;
                *byte = (bits.wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
            }
            return;
        }
        for (run, codes) in block[self.bytes].chunks_exact_mut(RUN).zip(codes.chunks_exact(RUN * 8 / BITS)) {
            for (field, codes) in codes.chunks_exact(RUN).enumerate() {
                for (byte, code) in run.iter_mut().zip(codes) {
                    *byte |= (code >> self.shift & Self::MASK) << (field * BITS);
                }
            }
        }
    }
}

/// Where a block keeps an `f16`.
pub(crate) struct Half(pub(crate) usize);

impl Half {
    #[inline(always)]
    pub(crate) fn read(self, block: &[u8]) -> f32 {
        f16::from_le_bytes([block[self.0], block[self.0 + 1]]).to_f32()
    }

    #[inline(always)]
    pub(crate) fn write(self, block: &mut [u8], value: f32) {
        let bits = F16::round(value.abs()).1 | value.to_bits() >> 31 << 15;
        block[self.0..self.0 + 2].copy_from_slice(&(bits as u16).to_le_bytes());
    }
}

/// The little-endian number in `LEN` bytes from `start`.
#[inline(always)]
pub(crate) fn word<const LEN: usize>(block: &[u8], start: usize) -> u32 {
    let mut bytes = [0; 4];
    bytes[..LEN].copy_from_slice(&block[start..start + LEN]);
    u32::from_le_bytes(bytes)
}
