//! IQ2_XS: 256 values in 74 bytes, in 16 groups of 16. The formula is in [`signed`], with a `unit` of 0.125.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..66 | 16 bits for every 8 values: a 9-bit entry, and above it 7 signs |
//! | 66..74 | Each group's 4-bit `scale`, in order |

use super::signed;
use crate::bits::{Half, Plane, word};
use crate::codebooks::IQ2_XS;
use crate::search::patterned::{self, Block, Rules, Signs};
use crate::search::{Target, book::Book};

static BOOK: Book<3, 8, 512> = Book::of_magnitudes(&IQ2_XS);
const RULES: Rules = Rules { group: 16, top: 15, unit: 0.125, signs: Signs::Even };

const D: Half = Half(0);
const SCALES: Plane<4, 1> = Plane { bytes: 66..74, shift: 0 };

pub(super) fn decode(block: &[u8; 74], values: &mut [f32; 256]) {
    let mut fields = Block::new(D.read(block));
    fields.scales = SCALES.read(block, [0; 16]);
    for piece in 0..32 {
        let word = word::<2>(block, 2 + 2 * piece);
        (fields.entries[piece], fields.signs[piece]) = (word as u16 & 511, signed::complete(word >> 9));
    }
    signed::apply(&fields, &IQ2_XS, &RULES, values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 74]) {
    let fit = patterned::block(target, &BOOK, &RULES);
    D.write(block, fit.d);
    for (piece, bytes) in block[2..66].as_chunks_mut().0.iter_mut().enumerate() {
        *bytes = (fit.entries[piece] | u16::from(fit.signs[piece]) << 9).to_le_bytes();
    }
    SCALES.write(block, &fit.scales);
}
