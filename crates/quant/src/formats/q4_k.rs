//! Q4_K: 256 values in 144 bytes, in 8 groups of 32. `value = (d * scale) * code - dmin * min`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..4 | `dmin`, an `f16` |
//! | 4..8 | The 6-bit `scale` of groups 0 to 3; above each, the top two bits of that of groups 4 to 7 |
//! | 8..12 | The same for `min` |
//! | 12..16 | For groups 4 to 7, the low four bits of `scale`, and above them those of `min` |
//! | 16..144 | 4-bit codes: each run of 32 bytes holds one group in the low halves, and the next in the high halves |
//!
//! Q5_K shares the first 16 bytes and the formula.

use super::{expand, groups};
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, shifted};

const D: Half = Half(0);
const DMIN: Half = Half(2);
const CODES: Plane<4, 32> = Plane { bytes: 16..144, shift: 0 };

pub(super) fn decode(block: &[u8; 144], values: &mut [f32; 256]) {
    apply_header(block, &CODES.read(block, [0; 256]), values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 144]) {
    let fit = shifted::super_block::<Integers<0, 15>, Integers<0, 63>, 8>(target);
    write_header(block, &fit);
    CODES.write(block, &fit.codes);
}

#[inline(always)]
pub(super) fn apply_header(block: &[u8], codes: &[u8; 256], values: &mut [f32; 256]) {
    let (d, dmin) = (D.read(block), DMIN.read(block));
    for (group, span) in groups(32) {
        let [scale, min, low] = [4, 8, 12].map(|field| block[field + group % 4]);
        let (scale, min) =
            if group < 4 { (scale & 63, min & 63) } else { (scale >> 6 << 4 | low & 15, min >> 6 << 4 | low >> 4) };
        let (scale, min) = (d * f32::from(scale), dmin * f32::from(min));
        expand(&codes[span.clone()], &mut values[span], |code| scale * f32::from(code) - min);
    }
}

pub(super) fn write_header(block: &mut [u8], fit: &shifted::SuperBlock<8>) {
    D.write(block, fit.d);
    DMIN.write(block, fit.dmin);
    for i in 0..4 {
        block[4 + i] = fit.scales[i] | fit.scales[4 + i] >> 4 << 6;
        block[8 + i] = fit.mins[i] | fit.mins[4 + i] >> 4 << 6;
        block[12 + i] = fit.scales[4 + i] & 15 | fit.mins[4 + i] << 4;
    }
}
