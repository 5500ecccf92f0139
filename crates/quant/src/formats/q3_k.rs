//! Q3_K: 256 values in 110 bytes, in 16 groups of 16. `value = (d * (scale - 32)) * (code - 4)`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..32 | Bit 2 of each code: the first 32 in the lowest bits |
//! | 32..96 | Bits 0 and 1: each run of 32 bytes holds 128 codes, the first 32 in the lowest bits |
//! | 96..104 | Bits 0 to 3 of each group's `scale`: the first 8 in the low halves |
//! | 104..108 | Bits 4 and 5 of each `scale`: the first 4 in the lowest bits |
//! | 108..110 | `d`, an `f16` |

use super::{expand, groups};
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, quick, scaled};

type Levels = Integers<-4, 3>;
type Scales = Integers<-32, 31>;

const HIGH: Plane<1, 32> = Plane { bytes: 0..32, shift: 2 };
const LOW: Plane<2, 32> = Plane { bytes: 32..96, shift: 0 };
const SCALES_LOW: Plane<4, 8> = Plane { bytes: 96..104, shift: 0 };
const SCALES_HIGH: Plane<2, 4> = Plane { bytes: 104..108, shift: 4 };
const D: Half = Half(108);

pub(super) fn decode(block: &[u8; 110], values: &mut [f32; 256]) {
    let (d, codes) = (D.read(block), HIGH.read(block, LOW.read(block, [0; 256])));
    let scales = SCALES_HIGH.read(block, SCALES_LOW.read(block, [0; 16]));
    for (group, span) in groups(16) {
        let scale = d * (f32::from(scales[group]) - 32.0);
        expand(&codes[span.clone()], &mut values[span], |code| scale * (f32::from(code) - 4.0));
    }
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 110]) {
    write(&scaled::super_block::<Levels, Scales, 16, 16>(target), block);
}

pub(super) fn encode_quickly(values: &[f32; 256], block: &mut [u8; 110]) {
    write(&quick::super_block::<Levels, Scales>(values, &[-4.2, -3.6, 3.1]), block);
}

fn write(fit: &scaled::SuperBlock<16>, block: &mut [u8; 110]) {
    HIGH.write(block, &fit.codes);
    LOW.write(block, &fit.codes);
    SCALES_LOW.write(block, &fit.scales);
    SCALES_HIGH.write(block, &fit.scales);
    D.write(block, fit.d);
}
