//! Q2_K: 256 values in 84 bytes, in 16 groups of 16. `value = (d * scale) * code - dmin * min`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..16 | A byte for each group: `scale` in the low half, `min` in the high half |
//! | 16..80 | 2-bit codes: each run of 32 bytes holds 128, the first 32 in the lowest bits |
//! | 80..82 | `d`, an `f16` |
//! | 82..84 | `dmin`, an `f16` |

use super::{expand, groups};
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, shifted};

const CODES: Plane<2, 32> = Plane { bytes: 16..80, shift: 0 };
const D: Half = Half(80);
const DMIN: Half = Half(82);

pub(super) fn decode(block: &[u8; 84], values: &mut [f32; 256]) {
    let (d, dmin, codes) = (D.read(block), DMIN.read(block), CODES.read(block, [0; 256]));
    for (group, span) in groups(16) {
        let (scale, min) = (d * f32::from(block[group] & 15), dmin * f32::from(block[group] >> 4));
        expand(&codes[span.clone()], &mut values[span], |code| scale * f32::from(code) - min);
    }
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 84]) {
    let fit = shifted::super_block::<Integers<0, 3>, Integers<0, 15>, 16>(target);
    for (group, _) in groups(16) {
        block[group] = fit.scales[group] | fit.mins[group] << 4;
    }
    CODES.write(block, &fit.codes);
    D.write(block, fit.d);
    DMIN.write(block, fit.dmin);
}
