//! IQ3_S: 256 values in 110 bytes, in 8 groups of 32. The formula is in [`signed`], with a `unit` of 1.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..66 | Bits 0 to 7 of the entry of every 4 values |
//! | 66..74 | Bit 8 of each entry, in order |
//! | 74..106 | Signs |
//! | 106..110 | Each group's 4-bit `scale`, in order |

use super::signed;
use crate::bits::{Half, Plane};
use crate::codebooks::IQ3_S;
use crate::search::patterned::{self, Block, Rules, Signs};
use crate::search::{Target, book::Book};

static BOOK: Book<8, 4, 512> = Book::of_magnitudes(&IQ3_S);
const RULES: Rules = Rules { group: 32, top: 15, unit: 1.0, signs: Signs::Free };

const D: Half = Half(0);
const HIGH: Plane<1, 1> = Plane { bytes: 66..74, shift: 0 };
const SIGNS: std::ops::Range<usize> = 74..106;
const SCALES: Plane<4, 1> = Plane { bytes: 106..110, shift: 0 };

pub(super) fn decode(block: &[u8; 110], values: &mut [f32; 256]) {
    let mut fields = Block::new(D.read(block));
    for (piece, high) in HIGH.read(block, [0; 64]).into_iter().enumerate() {
        fields.entries[piece] = u16::from_le_bytes([block[2 + piece], high]);
    }
    fields.signs.copy_from_slice(&block[SIGNS]);
    fields.scales = SCALES.read(block, [0; 16]);
    signed::apply(&fields, &IQ3_S, &RULES, values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 110]) {
    let fit = patterned::block(target, &BOOK, &RULES);
    D.write(block, fit.d);
    block[2..66].copy_from_slice(&fit.entries.map(|entry| entry as u8));
    HIGH.write(block, &fit.entries.map(|entry| (entry >> 8) as u8));
    block[SIGNS].copy_from_slice(&fit.signs);
    SCALES.write(block, &fit.scales);
}
