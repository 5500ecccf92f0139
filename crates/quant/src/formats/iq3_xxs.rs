//! IQ3_XXS: 256 values in 98 bytes, in 8 groups of 32. The formula is in [`signed`], with a `unit` of 0.25.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..66 | The entry of every 4 values |
//! | 66..98 | A word for each group: four times 7 signs and, on top, the 4-bit `scale` |

use super::signed;
use crate::bits::{Half, word};
use crate::codebooks::IQ3_XXS;
use crate::search::patterned::{self, Block, Rules, Signs};
use crate::search::{Target, book::Book};

static BOOK: Book<8, 4, 256> = Book::of_magnitudes(&IQ3_XXS);
const RULES: Rules = Rules { group: 32, top: 15, unit: 0.25, signs: Signs::Even };

const D: Half = Half(0);
const WORDS: usize = 66;

pub(super) fn decode(block: &[u8; 98], values: &mut [f32; 256]) {
    let mut fields = Block::new(D.read(block));
    fields.entries = std::array::from_fn(|piece| block[2 + piece].into());
    for group in 0..8 {
        signed::read_word(word::<4>(block, WORDS + 4 * group), group, &mut fields);
    }
    signed::apply(&fields, &IQ3_XXS, &RULES, values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 98]) {
    let fit = patterned::block(target, &BOOK, &RULES);
    D.write(block, fit.d);
    block[2..WORDS].copy_from_slice(&fit.entries.map(|entry| entry as u8));
    for (group, bytes) in block[WORDS..].as_chunks_mut().0.iter_mut().enumerate() {
        *bytes = signed::word_of(&fit, group);
    }
}
