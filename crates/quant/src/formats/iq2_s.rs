//! IQ2_S: 256 values in 82 bytes, in 16 groups of 16. The formula is in [`signed`], with a `unit` of 0.125.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..34 | Bits 0 to 7 of the entry of every 8 values |
//! | 34..66 | Signs |
//! | 66..74 | Bits 8 and 9 of each entry, in order |
//! | 74..82 | Each group's 4-bit `scale`, in order |

use super::signed;
use crate::bits::{Half, Plane};
use crate::codebooks::IQ2_S;
use crate::search::patterned::{self, Block, Rules, Signs};
use crate::search::{Target, book::Book};

static BOOK: Book<3, 8, 1024> = Book::of_magnitudes(&IQ2_S);
const RULES: Rules = Rules { group: 16, top: 15, unit: 0.125, signs: Signs::Free };

const D: Half = Half(0);
const SIGNS: std::ops::Range<usize> = 34..66;
const HIGH: Plane<2, 1> = Plane { bytes: 66..74, shift: 0 };
const SCALES: Plane<4, 1> = Plane { bytes: 74..82, shift: 0 };

pub(super) fn decode(block: &[u8; 82], values: &mut [f32; 256]) {
    let mut fields = Block::new(D.read(block));
    for (piece, high) in HIGH.read(block, [0; 32]).into_iter().enumerate() {
        fields.entries[piece] = u16::from_le_bytes([block[2 + piece], high]);
    }
    fields.signs.copy_from_slice(&block[SIGNS]);
    fields.scales = SCALES.read(block, [0; 16]);
    signed::apply(&fields, &IQ2_S, &RULES, values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 82]) {
    let fit = patterned::block(target, &BOOK, &RULES);
    D.write(block, fit.d);
    block[2..34].copy_from_slice(&fit.entries.map(|entry| entry as u8)[..32]);
    HIGH.write(block, &fit.entries.map(|entry| (entry >> 8) as u8));
    block[SIGNS].copy_from_slice(&fit.signs);
    SCALES.write(block, &fit.scales);
}
