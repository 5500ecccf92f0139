//! IQ1_M: 256 values in 56 bytes, in 16 groups of 16. The formula and the codebook are those of IQ1_S.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..32 | Bits 0 to 7 of the entry of every 8 values |
//! | 32..48 | 4 bits for each entry, in order: its bits 8 to 10, and a bit that is set for minus |
//! | 48..56 | Four times 16 bits: the 3-bit `scale` of four groups, then 4 bits of the `f16` `d`, its lowest first |

use super::iq1_s::{BOOK, apply};
use crate::bits::{Plane, word};
use crate::search::Target;
use crate::search::patterned::{self, Block, Rules, Signs};
use half::f16;
use std::array;

const RULES: Rules = Rules { group: 16, top: 7, unit: 1.0, signs: Signs::PieceShift };

const HIGH: Plane<4, 1> = Plane { bytes: 32..48, shift: 0 };
const WORDS: usize = 48;

pub(super) fn decode(block: &[u8; 56], values: &mut [f32; 256]) {
    let words: [u16; 4] = array::from_fn(|index| word::<2>(block, WORDS + 2 * index) as u16);
    let mut fields = Block::new(f16::from_bits(words.iter().rev().fold(0, |d, word| d << 4 | word >> 12)).to_f32());
    fields.scales = array::from_fn(|group| (words[group / 4] >> (group % 4 * 3)) as u8 & 7);
    for (piece, high) in HIGH.read(block, [0; 32]).into_iter().enumerate() {
        (fields.entries[piece], fields.signs[piece]) = (u16::from_le_bytes([block[piece], high & 7]), high >> 3);
    }
    apply(&fields, &RULES, values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 56]) {
    let fit = patterned::block(target, &BOOK, &RULES);
    block[..32].copy_from_slice(&fit.entries.map(|entry| entry as u8)[..32]);
    HIGH.write(block, &array::from_fn::<_, 32, _>(|piece| (fit.entries[piece] >> 8) as u8 | fit.signs[piece] << 3));
    for (index, bytes) in block[WORDS..].as_chunks_mut().0.iter_mut().enumerate() {
        let top = f16::from_f32(fit.d).to_bits() >> (4 * index) & 15;
        let scales = fit.scales[4 * index..][..4].iter().rev();
        *bytes = scales.fold(top, |word, &scale| word << 3 | u16::from(scale)).to_le_bytes();
    }
}
