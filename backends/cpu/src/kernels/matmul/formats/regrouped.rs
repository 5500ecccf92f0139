//! Formats whose codes are regrouped as they are packed.
//!
//! Their standard blocks share each word among runs that lie far apart, keep a code's top bit elsewhere, or end with
//! their scales. A packed one is read from start to end, and most codes need only a mask and a fixed shift.

use super::{Block, Held, Kind, Quantized, Rearrange};
use crate::simd::Simd;
use std::ops::Range;

/// Where a group's codes lie, from their lowest bits up: a word's offset, the first bit in each of its bytes, and how
/// many bits, which may be none.
pub(super) type Pieces = [[usize; 3]; 3];

#[inline(always)]
pub(super) fn whole(piece: [usize; 3]) -> Pieces {
    [piece, [0; 3], [0; 3]]
}

pub(super) trait Regrouped: Quantized + Sized {
    /// The ranges of bytes that hold no codes, each with its offset in the packed block.
    const SCALES: &[(Range<usize>, usize)];
    /// Its [`REARRANGED`](super::Fields::REARRANGED).
    const ORDERS: Option<[Rearrange; 2]> = Some([rearrange::<Self, false>, rearrange::<Self, true>]);

    fn standard(run: usize, group: usize) -> Pieces;
    fn packed(run: usize, group: usize) -> Pieces;
}

/// Writes a standard block in the packed order, or `BACK`.
fn rearrange<F: Regrouped, const BACK: bool>(from: &[u8], to: &mut [u8]) {
    let (from, to) = (&from[..F::BYTES], &mut to[..F::BYTES]);
    to.fill(0);
    for (standard, packed) in F::SCALES {
        let [source, target] = if BACK { [*packed, standard.start] } else { [standard.start, *packed] };
        to[target..][..standard.len()].copy_from_slice(&from[source..][..standard.len()]);
    }
    let word = |bytes: &[u8], at: usize| bytemuck::pod_read_unaligned::<u32>(&bytes[at..][..4]);
    let mask = |width: usize| ((1u32 << width) - 1) * 0x0101_0101;
    for run in 0..F::LEN / F::Kind::RUN {
        unroll!(group < F::Kind::RUN / 4 => {
            let (standard, packed) = (F::standard(run, group), F::packed(run, group));
            let ([source, target], mut codes) = (if BACK { [packed, standard] } else { [standard, packed] }, 0);
            for [at, first, width] in source.into_iter().rev() {
                codes = codes << width | word(from, at) >> first & mask(width);
            }
            for [at, first, width] in target {
                let more = word(to, at) | (codes & mask(width)) << first;
                to[at..][..4].copy_from_slice(&more.to_ne_bytes());
                codes >>= width;
            }
        });
    }
}

#[inline(always)]
pub(super) fn joined<S: Simd>(block: Block<S>, pieces: Pieces) -> S::Int {
    let (s, [low, middle, high]) = (block.s, pieces);
    let lower = s.or(block.bits(low[0], low[1], low[2], 0), block.bits(middle[0], middle[1], middle[2], low[2]));
    s.or(lower, block.bits(high[0], high[1], high[2], low[2] + middle[2]))
}

/// The codes of a format with four groups in each word, which is loaded once: loads would bound so cheap a format.
#[inline(always)]
pub(super) fn two_bits<S: Simd>(block: Block<S>, [[at, first, _], ..]: Pieces, held: &mut Held<S>) -> S::Int {
    let s = block.s;
    held[0] = s.pin(if first == 0 { block.word(at) } else { s.shift_right(held[0], 2) });
    s.bit_field(held[0], 0, 2, 0)
}
