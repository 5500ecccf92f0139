//! Q5_K: 256 values in 176 bytes, in 8 groups of 32. `value = (d * scale) * code - dmin * min`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..16 | `d`, `dmin`, and each group's `scale` and `min`, as in Q4_K |
//! | 16..48 | Bit 4 of each code: group 0 in the lowest bits |
//! | 48..176 | Bits 0 to 3: each run of 32 bytes holds one group in the low halves, and the next in the high halves |

use super::q4_k::{apply_header, write_header};
use crate::bits::Plane;
use crate::search::{Integers, Target, shifted};

const HIGH: Plane<1, 32> = Plane { bytes: 16..48, shift: 4 };
const LOW: Plane<4, 32> = Plane { bytes: 48..176, shift: 0 };

pub(super) fn decode(block: &[u8; 176], values: &mut [f32; 256]) {
    apply_header(block, &HIGH.read(block, LOW.read(block, [0; 256])), values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 176]) {
    let fit = shifted::super_block::<Integers<0, 31>, Integers<0, 63>, 8>(target);
    write_header(block, &fit);
    HIGH.write(block, &fit.codes);
    LOW.write(block, &fit.codes);
}
