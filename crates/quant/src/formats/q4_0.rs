//! Q4_0: 32 values in 18 bytes. `value = d * (code - 8)`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..18 | 4-bit codes: the first 16 in the low halves, the rest in the high halves |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, scaled};

const D: Half = Half(0);
const CODES: Plane<4, 16> = Plane { bytes: 2..18, shift: 0 };

pub(super) fn decode(block: &[u8; 18], values: &mut [f32; 32]) {
    let d = D.read(block);
    expand(&CODES.read(block, [0; 32]), values, |code| d * (f32::from(code) - 8.0));
}

pub(super) fn encode(target: &Target<32>, block: &mut [u8; 18]) {
    let fit = scaled::block::<Integers<-8, 7>>(target);
    D.write(block, fit.d);
    CODES.write(block, &fit.codes);
}
