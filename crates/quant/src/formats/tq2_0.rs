//! TQ2_0: 256 values in 66 bytes. `value = d * (code - 1)`. Code 3 is never written.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..64 | 2-bit codes: each run of 32 bytes holds 128, the first 32 in the lowest bits |
//! | 64..66 | `d`, an `f16` |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::quick;

const D: Half = Half(64);
const CODES: Plane<2, 32> = Plane { bytes: 0..64, shift: 0 };

pub(super) fn decode(block: &[u8; 66], values: &mut [f32; 256]) {
    let d = D.read(block);
    expand(&CODES.read(block, [0; 256]), values, |code| d * (f32::from(code) - 1.0));
}

pub(super) fn encode_quickly(values: &[f32; 256], block: &mut [u8; 66]) {
    let fit = quick::ternary(values);
    D.write(block, fit.d);
    CODES.write(block, &fit.codes);
}
