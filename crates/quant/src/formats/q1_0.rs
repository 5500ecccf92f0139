//! Q1_0: 128 values in 18 bytes. `value = d` if its bit is set, and otherwise `-d`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..18 | A bit for each value, in order |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::quick;

const D: Half = Half(0);
const CODES: Plane<1, 1> = Plane { bytes: 2..18, shift: 0 };

pub(super) fn decode(block: &[u8; 18], values: &mut [f32; 128]) {
    let d = D.read(block);
    expand(&CODES.read(block, [0; 128]), values, |code| if code == 1 { d } else { -d });
}

pub(super) fn encode_quickly(values: &[f32; 128], block: &mut [u8; 18]) {
    let fit = quick::binary(values);
    D.write(block, fit.d);
    CODES.write(block, &fit.codes);
}
