//! MXFP4: 32 values in 17 bytes. `value = 2^(exponent - 128) * FP4_VALUES[code]`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0 | `exponent` |
//! | 1..17 | 4-bit codes: the first 16 in the low halves, the rest in the high halves |

use super::expand;
use crate::bits::Plane;
use crate::codebooks::FP4_VALUES;
use crate::search::{Target, minifloat::Fp4, scaled};

const CODES: Plane<4, 16> = Plane { bytes: 1..17, shift: 0 };

pub(super) fn decode(block: &[u8; 17], values: &mut [f32; 32]) {
    let scale = scale(block[0]);
    expand(&CODES.read(block, [0; 32]), values, |code| scale * f32::from(FP4_VALUES[usize::from(code & 15)]));
}

pub(super) fn encode(target: &Target<32>, block: &mut [u8; 17]) {
    // The powers of two on either side of the scale that would put the peak on the last level.
    let candidates = |peak: f32| [1, 2].map(|up| ((peak / 12.0).to_bits() >> 23) as u8 + up);
    let (exponent, codes) = scaled::among::<Fp4, 32, 2>(target, candidates, scale);
    block[0] = exponent;
    CODES.write(block, &codes);
}

fn scale(exponent: u8) -> f32 {
    f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { u32::from(exponent - 1) << 23 })
}
