//! IQ4_XS: 256 values in 136 bytes, in 8 groups of 32. `value = (d * (scale - 32)) * IQ4_NL_VALUES[code]`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..4 | Bits 4 and 5 of each group's `scale`, in order |
//! | 4..8 | Bits 0 to 3 of each `scale`, in order |
//! | 8..136 | 4-bit codes: each run of 16 bytes holds a group, its first 16 in the low halves |

use super::iq4_nl::{IQ4_NL_VALUES, Table};
use super::{expand, groups};
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, scaled};

const D: Half = Half(0);
const SCALES_HIGH: Plane<2, 1> = Plane { bytes: 2..4, shift: 4 };
const SCALES_LOW: Plane<4, 1> = Plane { bytes: 4..8, shift: 0 };
const CODES: Plane<4, 16> = Plane { bytes: 8..136, shift: 0 };

pub(super) fn decode(block: &[u8; 136], values: &mut [f32; 256]) {
    let (d, codes) = (D.read(block), CODES.read(block, [0; 256]));
    let scales = SCALES_HIGH.read(block, SCALES_LOW.read(block, [0; 8]));
    for (group, span) in groups(32) {
        let scale = d * (f32::from(scales[group]) - 32.0);
        expand(&codes[span.clone()], &mut values[span], |code| {
            scale * f32::from(IQ4_NL_VALUES[usize::from(code & 15)])
        });
    }
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 136]) {
    let fit = scaled::super_block::<Table, Integers<-32, 31>, 8, 8>(target);
    D.write(block, fit.d);
    SCALES_HIGH.write(block, &fit.scales);
    SCALES_LOW.write(block, &fit.scales);
    CODES.write(block, &fit.codes);
}
