//! Q6_K: 256 values in 210 bytes, in 16 groups of 16. `value = (d * scale) * (code - 32)`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..128 | Bits 0 to 3 of each code: each run of 64 bytes holds 128, the first 64 in the low halves |
//! | 128..192 | Bits 4 and 5: each run of 32 bytes holds 128, the first 32 in the lowest bits |
//! | 192..208 | Each group's `scale`, a signed byte |
//! | 208..210 | `d`, an `f16` |

use super::{expand, groups};
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, scaled};

const LOW: Plane<4, 64> = Plane { bytes: 0..128, shift: 0 };
const HIGH: Plane<2, 32> = Plane { bytes: 128..192, shift: 4 };
const SCALES: usize = 192;
const D: Half = Half(208);

pub(super) fn decode(block: &[u8; 210], values: &mut [f32; 256]) {
    let (d, codes) = (D.read(block), HIGH.read(block, LOW.read(block, [0; 256])));
    for (group, span) in groups(16) {
        let scale = d * f32::from(block[SCALES + group].cast_signed());
        expand(&codes[span.clone()], &mut values[span], |code| scale * (f32::from(code) - 32.0));
    }
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 210]) {
    let fit = scaled::super_block::<Integers<-32, 31>, Integers<-128, 127>, 16, 16>(target);
    LOW.write(block, &fit.codes);
    HIGH.write(block, &fit.codes);
    block[SCALES..][..16].copy_from_slice(&fit.scales.map(|code| code.wrapping_sub(128)));
    D.write(block, fit.d);
}
