//! IQ1_S: 256 values in 50 bytes, in 8 groups of 32. `value = (d * (2 * scale + 1)) * (level ± 0.125)`.
//! The levels of every 8 values are an entry of [`IQ1`]. IQ1_M shares the formula.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0..2 | `d`, an `f16` |
//! | 2..34 | Bits 0 to 7 of each entry |
//! | 34..50 | 16 bits for each group: bits 8 to 10 of its four entries, the 3-bit `scale`, and a bit that is set for minus |

use crate::bits::{Half, word};
use crate::codebooks::IQ1;
use crate::search::patterned::{self, Block, Rules, SHIFT, Signs};
use crate::search::{Target, book::Book};

pub(super) static BOOK: Book<3, 8, 2048> = Book::new(IQ1);
const RULES: Rules = Rules { group: 32, top: 7, unit: 1.0, signs: Signs::GroupShift };

const D: Half = Half(0);
const WORDS: usize = 34;

pub(super) fn decode(block: &[u8; 50], values: &mut [f32; 256]) {
    let mut fields = Block::new(D.read(block));
    for piece in 0..32 {
        let word = word::<2>(block, WORDS + piece / 4 * 2);
        fields.entries[piece] = u16::from_le_bytes([block[2 + piece], (word >> (piece % 4 * 3)) as u8 & 7]);
        (fields.scales[piece / 4], fields.signs[piece]) = ((word >> 12) as u8 & 7, (word >> 15) as u8);
    }
    apply(&fields, &RULES, values);
}

pub(super) fn encode(target: &Target<256>, block: &mut [u8; 50]) {
    let fit = patterned::block(target, &BOOK, &RULES);
    D.write(block, fit.d);
    block[2..WORDS].copy_from_slice(&fit.entries.map(|entry| entry as u8)[..32]);
    for (group, bytes) in block[WORDS..].as_chunks_mut().0.iter_mut().enumerate() {
        let top = u16::from(fit.signs[4 * group] << 3 | fit.scales[group]);
        *bytes =
            fit.entries[4 * group..][..4].iter().rev().fold(top, |word, entry| word << 3 | entry >> 8).to_le_bytes();
    }
}

#[inline(always)]
pub(super) fn apply(fields: &Block, rules: &Rules, values: &mut [f32; 256]) {
    for (piece, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        let scale = fields.d * f32::from(2 * fields.scales[8 * piece / rules.group] + 1);
        let shift = if fields.signs[piece] == 0 { SHIFT } else { -SHIFT };
        *values = BOOK.entries[usize::from(fields.entries[piece])].map(|level| scale * (f32::from(level) + shift));
    }
}
