//! Q5_1: 32 values in 24 bytes. `value = d * code + m`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..4 | `m`, an `f16` |
//! | 4..8 | Bit 4 of each code, in order |
//! | 8..24 | Bits 0 to 3: the first 16 codes in the low halves, the rest in the high halves |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::{Integers, Target, direct, quick, shifted};

type Levels = Integers<0, 31>;

const D: Half = Half(0);
const M: Half = Half(2);
const HIGH: Plane<1, 1> = Plane { bytes: 4..8, shift: 4 };
const LOW: Plane<4, 16> = Plane { bytes: 8..24, shift: 0 };

pub(super) fn decode(block: &[u8; 24], values: &mut [f32; 32]) {
    let (d, m) = (D.read(block), M.read(block));
    expand(&HIGH.read(block, LOW.read(block, [0; 32])), values, |code| d * f32::from(code) + m);
}

pub(super) fn encode(target: &Target<32>, block: &mut [u8; 24]) {
    write(&shifted::block::<Levels>(target), block);
}

#[inline(always)]
pub(super) fn encode_quickly(values: &[f32; 32], block: &mut [u8; 24]) {
    write(&quick::shifted::<Levels>(values), block);
}

pub(super) fn round(values: &[f32; 32], block: &mut [u8; 24]) {
    write(&direct::spanning::<Levels>(values), block);
}

#[inline(always)]
fn write(fit: &shifted::Block, block: &mut [u8; 24]) {
    D.write(block, fit.d);
    M.write(block, fit.m);
    HIGH.write(block, &fit.codes);
    LOW.write(block, &fit.codes);
}
