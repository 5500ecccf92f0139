//! Q2_0: 64 values in 18 bytes. `value = d * (code - 1)`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..18 | 2-bit codes, in order |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::quick;

const D: Half = Half(0);
const CODES: Plane<2, 1> = Plane { bytes: 2..18, shift: 0 };

pub(super) fn decode(block: &[u8; 18], values: &mut [f32; 64]) {
    let d = D.read(block);
    expand(&CODES.read(block, [0; 64]), values, |code| d * (f32::from(code) - 1.0));
}

pub(super) fn encode_quickly(values: &[f32; 64], block: &mut [u8; 18]) {
    let fit = quick::quaternary(values);
    D.write(block, fit.d);
    CODES.write(block, &fit.codes);
}
