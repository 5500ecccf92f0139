//! Q5_0: 32 values in 22 bytes. `value = d * (code - 16)`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..6 | Bit 4 of each code, in order |
//! | 6..22 | Bits 0 to 3: the first 16 codes in the low halves, the rest in the high halves |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, direct, quick, scaled};

type Levels = Integers<-16, 15>;

const D: Half = Half(0);
const HIGH: Plane<1, 1> = Plane { bytes: 2..6, shift: 4 };
const LOW: Plane<4, 16> = Plane { bytes: 6..22, shift: 0 };

pub(super) fn decode(block: &[u8; 22], values: &mut [f32; 32]) {
    let d = D.read(block);
    expand(&HIGH.read(block, LOW.read(block, [0; 32])), values, |code| d * (f32::from(code) - 16.0));
}

pub(super) fn encode(target: &Target<32>, block: &mut [u8; 22]) {
    write(&scaled::block::<Levels>(target), block);
}

#[inline(always)]
pub(super) fn encode_quickly(values: &[f32; 32], block: &mut [u8; 22]) {
    write(&quick::scaled::<Levels>(values), block);
}

pub(super) fn round(values: &[f32; 32], block: &mut [u8; 22]) {
    write(&direct::lopsided::<Levels>(values), block);
}

#[inline(always)]
fn write(fit: &scaled::Block, block: &mut [u8; 22]) {
    D.write(block, fit.d);
    HIGH.write(block, &fit.codes);
    LOW.write(block, &fit.codes);
}
