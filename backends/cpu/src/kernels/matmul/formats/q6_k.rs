//! Q6_K, rearranged so that a block is read from start to end, and three codes in four need only a mask.
//!
//! The standard block keeps a code's low four bits, its high two and its scale far apart, which costs eight
//! instructions for each vector and defeats the processor's prefetcher. The packed block is:
//!
//! | Bytes | Hold |
//! |---|---|
//! | 0..2 | The block's scale |
//! | 2..18 | The runs' scales |
//! | 12 for each run | Its first 12 codes. The top two bits of bytes `i`, `4 + i` and `8 + i` make up code `12 + i` |

use super::{Block, Held, Quantized, RUN_SCALES, Runs};
use crate::simd::Simd;
use std::ops::Range;

const SCALES: usize = 2;
const CODES: usize = 18;
const RUN_BYTES: usize = 12;

// The standard block.
const HIGH_BITS: usize = 128;
const STANDARD_SCALES: Range<usize> = 192..208;

formats! {
    Q6_K: 0..SCALES, Some([rearrange, restore]);
}

/// Where a standard block has the low and the high bits of a run's codes: 16 bytes' offset, and the shift within them.
fn standard_places(run: usize) -> [(usize, usize); 2] {
    let (half, part, byte) = (run / 8, run / 2 % 4, 16 * (run % 2));
    [(64 * half + 32 * (part % 2) + byte, 4 * (part / 2)), (HIGH_BITS + 32 * half + byte, 2 * part)]
}

/// The same byte four times.
const fn each_byte(byte: u32) -> u32 {
    byte * 0x0101_0101
}

fn rearrange(from: &[u8], to: &mut [u8]) {
    to[..SCALES].copy_from_slice(&from[STANDARD_SCALES.end..]);
    to[SCALES..CODES].copy_from_slice(&from[STANDARD_SCALES]);
    for (run, to) in to[CODES..].as_chunks_mut::<RUN_BYTES>().0.iter_mut().enumerate() {
        let [(low_at, low_shift), (high_at, high_shift)] = standard_places(run);
        let [low, high] = [low_at, high_at].map(|at| bytemuck::pod_read_unaligned::<[u32; 4]>(&from[at..][..16]));
        let codes: [u32; 4] = std::array::from_fn(|group| {
            low[group] >> low_shift & each_byte(0xf) | (high[group] >> high_shift & each_byte(3)) << 4
        });
        *to = bytemuck::cast([0, 1, 2].map(|group| codes[group] | (codes[3] >> (2 * group) & each_byte(3)) << 6));
    }
}

fn restore(from: &[u8], to: &mut [u8]) {
    to.fill(0);
    to[STANDARD_SCALES.end..].copy_from_slice(&from[..SCALES]);
    to[STANDARD_SCALES].copy_from_slice(&from[SCALES..CODES]);
    for (run, bytes) in from[CODES..].as_chunks::<RUN_BYTES>().0.iter().enumerate() {
        let [(low_at, low_shift), (high_at, high_shift)] = standard_places(run);
        for index in 0..16 {
            let spread = || (0..3).map(|group| bytes[4 * group + index % 4] >> 6 << (2 * group)).sum();
            let code: u8 = bytes.get(index).map_or_else(spread, |byte| byte & 0x3f);
            to[low_at + index] |= (code & 0xf) << low_shift;
            to[high_at + index] |= code >> 4 << high_shift;
        }
    }
}

impl Quantized for Q6_K {
    type Kind = Runs<16, RUN_SCALES>;
    const OFFSET: i32 = 32;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        let (s, at) = (block.s, CODES + RUN_BYTES * run);
        if group < 3 {
            return block.bits(at + 4 * group, 0, 6, 0);
        }
        s.or(s.or(block.bits(at, 6, 2, 0), block.bits(at + 4, 6, 2, 2)), block.bits(at + 8, 6, 2, 4))
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.word(SCALES + run / 4 * 4)
    }
}
