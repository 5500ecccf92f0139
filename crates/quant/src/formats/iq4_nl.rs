//! IQ4_NL: 32 values in 18 bytes. `value = d * IQ4_NL_VALUES[code]`.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..18 | 4-bit codes: the first 16 in the low halves, the rest in the high halves |

use super::expand;
use crate::bits::{Half, Plane};
use crate::search::{Grid, Integers, Target, direct, scaled};

/// The levels that IQ4_NL's codes stand for, as ggml defines them. They are densest near zero, as weights are.
pub const IQ4_NL_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

const D: Half = Half(0);
const CODES: Plane<4, 16> = Plane { bytes: 2..18, shift: 0 };

pub(super) fn decode(block: &[u8; 18], values: &mut [f32; 32]) {
    let d = D.read(block);
    expand(&CODES.read(block, [0; 32]), values, |code| d * f32::from(IQ4_NL_VALUES[usize::from(code & 15)]));
}

pub(super) fn encode(target: &Target<32>, block: &mut [u8; 18]) {
    write(&scaled::block::<Table>(target), block);
}

pub(super) fn round(values: &[f32; 32], block: &mut [u8; 18]) {
    write(&direct::refitted::<Table>(values), block);
}

fn write(fit: &scaled::Block, block: &mut [u8; 18]) {
    D.write(block, fit.d);
    CODES.write(block, &fit.codes);
}

pub(super) struct Table;

/// The nearest level and its code, for each interval of a half from -128. Levels are whole numbers, so the midpoints
/// between them fall on the intervals' ends.
static NEAREST: [(f32, u8); 512] = {
    let mut table = [(0.0, 0); 512];
    let (mut halves, mut code) = (0, 0);
    while halves < 512 {
        if code < 15 && halves as i32 - 256 >= IQ4_NL_VALUES[code] as i32 + IQ4_NL_VALUES[code + 1] as i32 {
            code += 1;
        }
        table[halves] = (IQ4_NL_VALUES[code] as f32, code as u8);
        halves += 1;
    }
    table
};

impl Table {
    #[inline(always)]
    fn look_up(position: f32) -> (f32, u8) {
        NEAREST[usize::from(Integers::<0, 511>::index(2.0 * position + 255.5)) % NEAREST.len()]
    }
}

impl Grid for Table {
    const LOW: f32 = -127.0;
    const HIGH: f32 = 113.0;
    const STEP: f32 = 20.0;

    #[inline(always)]
    fn nearest(position: f32) -> f32 {
        Self::look_up(position).0
    }

    #[inline(always)]
    fn code(position: f32) -> u8 {
        Self::look_up(position).1
    }
}
