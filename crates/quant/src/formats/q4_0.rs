//! Q4_0: 32 values in 18 bytes. `value = d * (code - 8)`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..18 | 4-bit codes: the first 16 in the low halves, the rest in the high halves |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, direct, quick, scaled};

type Levels = Integers<-8, 7>;

const D: Half = Half(0);
const CODES: Plane<4, 16> = Plane { bytes: 2..18, shift: 0 };

pub(super) fn decode(block: &[u8; 18], values: &mut [f32; 32]) {
    let d = D.read(block);
    expand(&CODES.read(block, [0; 32]), values, |code| d * (f32::from(code) - 8.0));
}

pub(super) fn encode(target: &Target<32>, block: &mut [u8; 18]) {
    write(&scaled::block::<Levels>(target), block);
}

#[inline(always)]
pub(super) fn encode_quickly(values: &[f32; 32], block: &mut [u8; 18]) {
    write(&quick::scaled::<Levels>(values), block);
}

pub(super) fn round(values: &[f32; 32], block: &mut [u8; 18]) {
    write(&direct::lopsided::<Levels>(values), block);
}

#[inline(always)]
fn write(fit: &scaled::Block, block: &mut [u8; 18]) {
    D.write(block, fit.d);
    CODES.write(block, &fit.codes);
}
