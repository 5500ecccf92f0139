//! IQ2_XXS: 256 values in 66 bytes, in 8 groups of 32. The formula is in [`signed`], with a `unit` of 0.125.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..66 | 8 bytes for each group: four entries, then a word of four times 7 signs and, on top, the 4-bit `scale` |

use super::signed;
use crate::bits::{Half, word};
use crate::codebooks::IQ2_XXS;
use crate::search::patterned::{self, Block, Rules, Signs};
use crate::search::{Target, book::Book};

static BOOK: Book<3, 8, 256> = Book::of_magnitudes(&IQ2_XXS);
const RULES: Rules = Rules { group: 32, top: 15, unit: 0.125, signs: Signs::Even };

const D: Half = Half(0);

pub(super) fn decode(block: &[u8; 66], values: &mut [f32; 256]) {
    let mut fields = Block::new(D.read(block));
    for (group, bytes) in block[2..].chunks_exact(8).enumerate() {
        for (entry, &byte) in fields.entries[4 * group..][..4].iter_mut().zip(bytes) {
            *entry = byte.into();
        }
        signed::read_word(word::<4>(bytes, 4), group, &mut fields);
    }
    signed::apply(&fields, &IQ2_XXS, &RULES, values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 66]) {
    let fit = patterned::block(target, &BOOK, &RULES);
    D.write(block, fit.d);
    for (group, bytes) in block[2..].chunks_exact_mut(8).enumerate() {
        bytes[..4].copy_from_slice(&[0, 1, 2, 3].map(|at| fit.entries[4 * group + at] as u8));
        bytes[4..].copy_from_slice(&signed::word_of(&fit, group));
    }
}
