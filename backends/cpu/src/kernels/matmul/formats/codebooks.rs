//! The formats whose indices name four or eight values at once in a codebook, with the signs kept apart.
//!
//! An entry is kept as one word of levels, so each lane looks up two neighbouring entries at a time: a *pair*. Vectors
//! of indices and of signs likewise hold a pair in each lane's two words.

use super::{Block, Fields, Kind, Quantized, RUN_SCALES, Runs, SIGNED};
use crate::simd::{Halves, Simd};
use bytemuck::{cast, must_cast};
use tensorite_quant::codebooks;

formats! {
    IQ1_S: 0..2, None;
    IQ1_M: 0..0, None;
    IQ2_XXS: 0..2, None;
    IQ2_XS: 0..2, None;
    IQ2_S: 0..2, None;
    IQ3_XXS: 0..2, None;
    IQ3_S: 0..2, None;
}

/// A codebook of `N` entries. Nibble 0, 2, 1, 3 of a word has the level of value 0, 1, 2, 3; or in an entry of eight,
/// that in its lower half and the level of the value four further on in its upper.
struct Book<const N: usize> {
    words: [u16; N],
    /// What a nibble stands for, among the first four values and among the second.
    levels: [[u8; 16]; 2],
    width: usize,
}

impl<const N: usize> Book<N> {
    const fn new<const WIDTH: usize>(entries: &[[u8; WIDTH]; N]) -> Self {
        let (mut book, mut known, mut count) = (Self { words: [0; N], levels: [[0; 16]; 2], width: WIDTH }, [0; 16], 0);
        let mut index = 0;
        while index < N * WIDTH {
            let (value, place, mut level) = (entries[index / WIDTH][index % WIDTH], index % WIDTH, 0);
            while level < count && known[level] != value {
                level += 1;
            }
            (known[level], count) = (value, if level == count { count + 1 } else { count });
            book.words[index / WIDTH] |= (level as u16) << (place % 2 * 8 + place % 4 / 2 * 4 + place / 4 * 2);
            index += 1;
        }
        let mut nibble = 0;
        while nibble < 16 {
            book.levels[0][nibble] = known[if WIDTH == 8 { nibble % 4 } else { nibble }];
            book.levels[1][nibble] = known[nibble / 4];
            nibble += 1;
        }
        book
    }

    /// The four groups of 16 values, from one pair of eight or two pairs of four.
    #[inline(always)]
    fn look_up<S: Simd>(&self, s: S, pairs: [S::Int; 2]) -> [S::Int; 4] {
        let [a, b] = split(s, s.look_up(&self.words, pairs[0]));
        let [first, second] = [s.repeat(self.levels[0]), s.repeat(self.levels[1])];
        if self.width == 8 {
            return [s.shuffle(first, a), s.shuffle(second, a), s.shuffle(first, b), s.shuffle(second, b)];
        }
        let [c, d] = split(s, s.look_up(&self.words, pairs[1]));
        [s.shuffle(first, a), s.shuffle(first, b), s.shuffle(first, c), s.shuffle(first, d)]
    }
}

/// Each word's nibbles, as four bytes.
#[inline(always)]
fn split<S: Simd>(s: S, words: S::Int) -> [S::Int; 2] {
    let [lower, upper] = [s.splat_int(0x0f0f), s.splat_int(0x0f0f_0000)];
    [
        s.or(s.and(words, lower), s.and(s.shift_left(words, 12), upper)),
        s.or(s.and(s.shift_right(words, 16), lower), s.and(s.shift_right(words, 4), upper)),
    ]
}

/// A pair of fields of `width` bits, `stride` apart, from `bit` bits after the word at `offset`.
#[inline(always)]
fn pair<S: Simd>(block: Block<S>, offset: usize, bit: usize, [width, stride]: [usize; 2]) -> S::Int {
    let (s, both) = (block.s, block.number(offset, bit, stride + width));
    s.and(s.or(both, s.shift_left(both, 16 - stride)), s.splat_int(((1 << width) - 1) * 0x0001_0001))
}

/// The pair of indices with their low bytes from `offset` on, and these further bits.
#[inline(always)]
fn indices<S: Simd>(block: Block<S>, offset: usize, index: usize, high: S::Int) -> S::Int {
    block.s.or(pair(block, offset, 16 * index, [8, 8]), block.s.shift_left(high, 8))
}

/// Adds to a pair of seven signs the eighth, which makes their number even.
#[inline(always)]
fn with_parity<S: Simd>(s: S, signs: S::Int) -> S::Int {
    let odd = s.repeat([0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0]);
    s.or(signs, s.shuffle(odd, s.and(s.xor(signs, s.shift_right(signs, 4)), s.splat_int(0x000f_000f))))
}

/// The lower byte of one word of each lane, four times.
#[inline(always)]
fn spread<S: Simd>(s: S, pair: S::Int, word: u8) -> S::Int {
    let lanes = s.repeat([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]);
    s.shuffle(pair, s.add_bytes(lanes, s.repeat([2 * word; 16])))
}

/// Applies a pair of eight signs.
#[inline(always)]
fn signed<S: Simd>(s: S, mut groups: [S::Int; 4], signs: S::Int) -> [S::Int; 4] {
    for (index, group) in groups.iter_mut().enumerate() {
        let bits = s.splat_int(0x0804_0201 << (index % 2 * 4));
        *group = s.negate_bytes(*group, spread(s, signs, index as u8 / 2), bits);
    }
    groups
}

/// The 1-bit formats' values in eighths: a level, and one more, or for a pair's flags one less.
#[inline(always)]
fn shifted<S: Simd>(s: S, indices: S::Int, flags: S::Int) -> [S::Int; 4] {
    const BOOK: Book<2048> = {
        let mut book = Book::new::<8>(&must_cast(codebooks::IQ1));
        let mut index = 0;
        while index < 32 {
            book.levels[index / 16][index % 16] <<= 3;
            index += 1;
        }
        book
    };
    let (mut groups, ones) = (const { &BOOK }.look_up(s, [indices; 2]), s.repeat([1; 16]));
    for (index, group) in groups.iter_mut().enumerate() {
        *group = s.add_bytes(*group, s.negate_bytes(ones, spread(s, flags, index as u8 / 2), ones));
    }
    groups
}

/// What sets one of these formats apart.
pub(in super::super) trait Codebook: Fields {
    type Kind: Kind;
    /// For a kind that is not signed: the greatest magnitude.
    const OFFSET: i32 = 0;
    /// What the block's scale is multiplied by.
    const UNIT: f32;

    /// The signed groups of values `16 * part..`.
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4];
    /// The run's scale is one more than twice this.
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int;

    #[inline(always)]
    fn d<S: Simd>(block: Block<S>) -> S::Float {
        block.half(0)
    }
}

impl<F: Codebook> Quantized for F {
    type Kind = <F as Codebook>::Kind;
    const OFFSET: i32 = <F as Codebook>::OFFSET;
    const STREAMS: bool = false;

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize) -> S::Int {
        Self::run_codes(block, run)[group]
    }

    #[inline(always)]
    fn run_codes<S: Simd>(block: Block<S>, run: usize) -> [S::Int; 8] {
        let (s, parts) = (block.s, <F as Codebook>::Kind::RUN / 16);
        let mut codes = [s.repeat([<F as Codebook>::OFFSET as u8; 16]); 8];
        unroll!(part < <F as Codebook>::Kind::RUN / 16 => {
            let groups = F::sixteen(block, run * parts + part);
            for group in 0..4 {
                codes[4 * part + group] = s.add_bytes(codes[4 * part + group], groups[group]);
            }
        });
        codes
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, _: usize) -> S::Float {
        block.s.mul(F::d(block), block.s.splat(F::UNIT))
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        let s = block.s;
        s.shift_left(s.or(s.shift_left(F::step(block, run), 1), s.splat_int(1)), 8 * (run % 4))
    }
}

impl Codebook for IQ1_S {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 9;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4] {
        let (s, run) = (block.s, 16 * (part / 2));
        let (high, flag) = (pair(block, 34, run + 6 * (part % 2), [3, 3]), block.number(34, run + 15, 1));
        shifted(s, indices(block, 2, part, high), s.or(flag, s.shift_left(flag, 16)))
    }

    #[inline(always)]
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.number(34, 16 * run + 12, 3)
    }
}

impl Codebook for IQ1_M {
    type Kind = Runs<16, RUN_SCALES>;
    const OFFSET: i32 = 9;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4] {
        let (high, flags) = (pair(block, 32, 8 * part, [3, 4]), pair(block, 32, 8 * part + 3, [1, 4]));
        shifted(block.s, indices(block, 0, part, high), flags)
    }

    #[inline(always)]
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.number(48, 16 * (run / 4) + 3 * (run % 4), 3)
    }

    /// Its nibbles lie above each four steps.
    #[inline(always)]
    fn d<S: Simd>(block: Block<S>) -> S::Float {
        let (s, mut bits) = (block.s, block.s.splat_int(0));
        for nibble in 0..4 {
            bits = s.or(bits, s.shift_left(block.number(48, 16 * nibble + 12, 4), 16 + 4 * nibble));
        }
        let bits = s.shift_right_signed(bits, 16);
        s.load_f16(&cast::<_, [Halves; 2]>(s.store_int(s.narrow_lanes(bits, bits)))[0])
    }
}

impl Codebook for IQ2_XXS {
    type Kind = Runs<32, { RUN_SCALES | SIGNED }>;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4] {
        let (s, run) = (block.s, 2 + 8 * (part / 2));
        let groups =
            const { &Book::new(&codebooks::IQ2_XXS) }.look_up(s, [pair(block, run, 16 * (part % 2), [8, 8]); 2]);
        signed(s, groups, with_parity(s, pair(block, run + 4, 14 * (part % 2), [7, 7])))
    }

    #[inline(always)]
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.number(6 + 8 * run, 28, 4)
    }
}

impl Codebook for IQ2_XS {
    type Kind = Runs<16, { RUN_SCALES | SIGNED }>;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4] {
        let (s, word) = (block.s, block.word(2 + 4 * part));
        let groups = const { &Book::new(&codebooks::IQ2_XS) }.look_up(s, [s.and(word, s.splat_int(0x01ff_01ff)); 2]);
        signed(s, groups, with_parity(s, s.and(s.shift_right(word, 9), s.splat_int(0x007f_007f))))
    }

    #[inline(always)]
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.number(66, 4 * run, 4)
    }
}

impl Codebook for IQ2_S {
    type Kind = Runs<16, { RUN_SCALES | SIGNED }>;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4] {
        let own = indices(block, 2, part, pair(block, 66, 4 * part, [2, 2]));
        let groups = const { &Book::new(&codebooks::IQ2_S) }.look_up(block.s, [own; 2]);
        signed(block.s, groups, pair(block, 34, 16 * part, [8, 8]))
    }

    #[inline(always)]
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.number(74, 4 * run, 4)
    }
}

impl Codebook for IQ3_XXS {
    type Kind = Runs<32, { RUN_SCALES | SIGNED }>;
    const UNIT: f32 = 0.25;

    #[inline(always)]
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4] {
        let (s, pairs) = (block.s, [pair(block, 2, 32 * part, [8, 8]), pair(block, 2, 32 * part + 16, [8, 8])]);
        let signs = with_parity(s, pair(block, 66 + 4 * (part / 2), 14 * (part % 2), [7, 7]));
        signed(s, const { &Book::new(&codebooks::IQ3_XXS) }.look_up(s, pairs), signs)
    }

    #[inline(always)]
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.number(66 + 4 * run, 28, 4)
    }
}

impl Codebook for IQ3_S {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 15;
    const UNIT: f32 = 1.0;

    #[inline(always)]
    fn sixteen<S: Simd>(block: Block<S>, part: usize) -> [S::Int; 4] {
        let first = indices(block, 2, 2 * part, pair(block, 66, 4 * part, [1, 1]));
        let second = indices(block, 2, 2 * part + 1, pair(block, 66, 4 * part + 2, [1, 1]));
        let groups = const { &Book::new(&codebooks::IQ3_S) }.look_up(block.s, [first, second]);
        signed(block.s, groups, pair(block, 74, 16 * part, [8, 8]))
    }

    #[inline(always)]
    fn step<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        block.number(106, 4 * run, 4)
    }
}
