//! F8_E4M3: a float in each byte, with no scale. The largest is 448, and the smallest above zero 1/512.
//!
//! | Bits | Field |
//! |---|---|
//! | 0..3 | The fraction |
//! | 3..7 | The exponent, plus 7. With all of these 7 bits set, the value is NaN |
//! | 7 | The sign |

use super::{Codec, float::map};
use crate::search::minifloat::E4M3;

pub(super) const CODEC: Codec =
    Codec { decode: |bytes, values| map(bytes, values, decode), encode: |values, _, bytes| map(values, bytes, encode) };

#[inline(always)]
fn decode(byte: u8) -> f32 {
    let value = f32::from_bits(E4M3::value(byte & 0x7f).to_bits() | u32::from(byte >> 7) << 31);
    if byte & 0x7f == 0x7f { f32::NAN } else { value }
}

#[inline(always)]
fn encode(value: f32) -> u8 {
    (E4M3::round(value.abs()).1 | value.to_bits() >> 31 << 7) as u8
}
