//! NVFP4: 64 values in 36 bytes, in 4 groups of 16. `value = (scale / 2) * FP4_VALUES[code]`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..4 | Each group's `scale`, an E4M3 float. The sign bit is ignored, `0x7f` is zero and `0xff` is 480 |
//! | 4..36 | 4-bit codes: each run of 8 bytes holds a group, its first 8 in the low halves |

use super::expand;
use crate::bits::Plane;
use crate::codebooks::FP4_VALUES;
use crate::search::minifloat::{E4M3, Fp4};
use crate::search::{Target, scaled};

const CODES: Plane<4, 8> = Plane { bytes: 4..36, shift: 0 };

pub(super) fn decode(block: &[u8; 36], values: &mut [f32; 64]) {
    let codes = CODES.read(block, [0; 64]);
    for ((codes, values), &byte) in codes.chunks_exact(16).zip(values.chunks_exact_mut(16)).zip(block) {
        expand(codes, values, |code| scale(byte) * f32::from(FP4_VALUES[usize::from(code & 15)]));
    }
}

pub(super) fn encode(target: &Target<64>, block: &mut [u8; 36]) {
    // Scales that put the peak on the last level, to either side of it, and on the level before.
    let candidates = |peak: f32| {
        let [last, before] = [6.0, 4.0].map(|level| E4M3::round(peak / level).1 as u8);
        [last, last.saturating_sub(1), (last + 1).min(0x7e), before]
    };
    let mut codes = [[0; 16]; 4];
    for (group, codes) in codes.iter_mut().enumerate() {
        (block[group], *codes) = scaled::among::<Fp4, 16, 4>(&target.part(group), candidates, scale);
    }
    CODES.write(block, codes.as_flattened());
}

#[inline(always)]
fn scale(byte: u8) -> f32 {
    if byte == 0x7f { 0.0 } else { 0.5 * E4M3::value(byte & 0x7f) }
}
