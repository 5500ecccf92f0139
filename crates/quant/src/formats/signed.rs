//! What the IQ2 and IQ3 formats share. `value = (d * unit * (2 * scale + 1)) * magnitude`, negated if its sign bit is set.
//!
//! The magnitudes of every 4 or 8 values are an entry of the format's codebook. Signs come in a byte for every 8 values,
//! the first in the lowest bit. Some formats store only 7 of them: the last is whatever makes their count even.

use crate::search::patterned::{Block, Rules};

#[inline(always)]
pub(super) fn apply<const WIDTH: usize, const LEN: usize>(
    fields: &Block,
    book: &[[u8; WIDTH]; LEN],
    rules: &Rules,
    values: &mut [f32; 256],
) {
    for (piece, values) in values.as_chunks_mut::<WIDTH>().0.iter_mut().enumerate() {
        let start = piece * WIDTH;
        let scale = fields.d * rules.unit * f32::from(2 * fields.scales[start / rules.group] + 1);
        let (entry, signs) = (book[usize::from(fields.entries[piece]) % LEN], fields.signs[start / 8] >> (start % 8));
        for (at, value) in values.iter_mut().enumerate() {
            *value = scale * f32::from(entry[at]) * if signs & 1 << at == 0 { 1.0 } else { -1.0 };
        }
    }
}

/// All 8 signs, from the 7 in the lowest bits.
#[inline(always)]
pub(super) fn complete(seven: u32) -> u8 {
    let seven = seven as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

/// Takes in a group's word: four times 7 signs from the lowest bit up, then its 4-bit `scale`.
#[inline(always)]
pub(super) fn read_word(word: u32, group: usize, fields: &mut Block) {
    fields.scales[group] = (word >> 28) as u8;
    for at in 0..4 {
        fields.signs[4 * group + at] = complete(word >> (7 * at));
    }
}

/// The word that [`read_word`] reads.
pub(super) fn word_of(fields: &Block, group: usize) -> [u8; 4] {
    let signs = fields.signs[4 * group..][..4].iter().rev();
    signs.fold(u32::from(fields.scales[group]), |word, signs| word << 7 | u32::from(signs & 127)).to_le_bytes()
}
