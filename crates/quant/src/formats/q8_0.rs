//! Q8_0: 32 values in 34 bytes. `value = d * code`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..34 | Signed 8-bit codes, in order |

use super::expand;
use crate::bits::Half;
use crate::search::{Integers, direct, quick, scaled};

/// Never -128, which a kernel that moves signs between its operands cannot negate.
type Levels = Integers<-127, 127>;

const D: Half = Half(0);

pub(super) fn decode(block: &[u8; 34], values: &mut [f32; 32]) {
    let d = D.read(block);
    expand(&block[2..], values, |code| d * f32::from(code.cast_signed()));
}

#[inline(always)]
pub(super) fn encode_quickly(values: &[f32; 32], block: &mut [u8; 34]) {
    write(&quick::scaled::<Levels>(values), block);
}

pub(super) fn round(values: &[f32; 32], block: &mut [u8; 34]) {
    write(&direct::symmetric::<Levels>(values), block);
}

#[inline(always)]
fn write(fit: &scaled::Block, block: &mut [u8; 34]) {
    D.write(block, fit.d);
    block[2..].copy_from_slice(&fit.codes.map(|code| code.wrapping_sub(127)));
}
