//! The formats whose indices name four or eight values at once in a codebook, with the signs kept apart.
//!
//! Looking up bounds their speed. Each lane looks up two neighbouring entries at a time, a *pair*, and an entry gives
//! each of its values the number of a level. With the value's sign as its fourth bit, one shuffle turns that into the code.
//!
//! Packing moves the signs of each 32 values so that one shift puts a group's in place: the sign of value `8e + 4h + i`
//! is bit `e + 4h` of byte `i`. Where the eighth of each eight follows from the others, its four bits hold another field.

use super::{Block, FILLS_WORDS, Fields, Held, Indices, Kind, Quantized, RUN_SCALES, Runs};
use crate::simd::{Halves, Pairs, Simd, Table};
use bytemuck::{cast, must_cast};
use tensorite_quant::codebooks;

formats! {
    IQ1_S: 0..2, None;
    IQ1_M: 0..0, None;
    IQ2_XXS: 0..2, Some([move_signs::<7, 6, 8, false>, move_signs::<7, 6, 8, true>]);
    IQ2_XS: 0..2, Some([separate_signs, join_signs]);
    IQ2_S: 0..2, Some([move_signs::<8, 34, 4, false>, move_signs::<8, 34, 4, true>]);
    IQ3_XXS: 0..2, Some([move_signs::<7, 66, 4, false>, move_signs::<7, 66, 4, true>]);
    IQ3_S: 0..2, Some([move_signs::<8, 74, 4, false>, move_signs::<8, 74, 4, true>]);
}

/// A word with four runs of `SIGNS` signs in the packed order, or back in the standard one.
fn moved<const SIGNS: usize, const BACK: bool>(word: u32) -> u32 {
    let by_byte = const {
        let (mut by_byte, mut bit) = ([[0u32; 256]; 4], 0);
        while bit < 32 {
            let (entry, value) = (bit / SIGNS, bit % SIGNS);
            let packed = if entry < 4 { value % 4 * 8 + value / 4 * 4 + entry } else { bit };
            let ((from, to), mut byte) = (if BACK { (packed, bit) } else { (bit, packed) }, 0);
            while byte < 256 {
                by_byte[from / 8][byte] |= (byte as u32 >> (from % 8) & 1) << to;
                byte += 1;
            }
            bit += 1;
        }
        &{ by_byte }
    };
    word.to_le_bytes().iter().zip(by_byte).fold(0, |all, (&byte, bits)| all | bits[usize::from(byte)])
}

/// Moves the signs in eight words, which lie `STEP` bytes apart from `START` on.
fn move_signs<const SIGNS: usize, const START: usize, const STEP: usize, const BACK: bool>(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
    for word in to[START..].as_chunks_mut().0.iter_mut().step_by(STEP / 4).take(8) {
        *word = moved::<SIGNS, BACK>(u32::from_le_bytes(*word)).to_le_bytes();
    }
}

/// IQ2_XS has nine bits of index and seven signs in each half of a word. They become as IQ2_XXS has them, with the
/// ninth bits as the other field.
fn separate_signs(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
    for part in to[2..66].as_chunks_mut::<8>().0 {
        let (mut low, mut rest) = (0, 0);
        for (entry, field) in cast::<_, [u16; 4]>(*part).map(u32::from).into_iter().enumerate() {
            low |= (field & 0xff) << (8 * entry);
            rest |= (field >> 8 & 1) << (28 + entry) | field >> 9 << (7 * entry);
        }
        *part = cast([low, moved::<7, false>(rest)]);
    }
}

fn join_signs(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
    for part in to[2..66].as_chunks_mut::<8>().0 {
        let [low, rest]: [u32; 2] = cast(*part);
        let rest = moved::<7, true>(rest);
        let field = |entry: u32| low >> (8 * entry) & 0xff | (rest >> (28 + entry) & 1) << 8 | rest >> (7 * entry) << 9;
        *part = cast([0, 1, 2, 3].map(|entry| field(entry) as u16));
    }
}

/// Byte `i` of an entry has the level of value `i`, and in an entry of eight its upper nibble has that of value `4 + i`.
pub(in super::super) struct Book<const N: usize, const FIELD: usize> {
    table: Table<N, FIELD>,
    /// What each level stands for, and then each with the sign.
    values: [u8; 16],
}

impl<const N: usize, const FIELD: usize> Book<N, FIELD> {
    const fn new<const WIDTH: usize>(entries: &[[u8; WIDTH]; N]) -> Self {
        assert!(WIDTH * FIELD == 16);
        let (mut levels, mut values, mut count, mut index) = ([0; N], [0; 16], 0, 0);
        while index < N * WIDTH {
            let (value, place, mut level) = (entries[index / WIDTH][index % WIDTH], index % WIDTH, 0);
            while level < count && values[level] != value {
                level += 1;
            }
            (values[level], values[8 + level]) = (value, value.wrapping_neg());
            count = if level == count { count + 1 } else { count };
            levels[index / WIDTH] |= (level as u32) << (place % 4 * 8 + place / 4 * 4);
            index += 1;
        }
        Self { table: Table::new(levels), values }
    }

    const fn pairs(&self) -> usize {
        FIELD
    }

    /// The codes of group `group` among the eight of `part`.
    #[inline(always)]
    fn codes<S: Simd, F: Codebook>(&self, block: Block<S>, part: usize, group: usize, held: &mut Held<S>) -> S::Int {
        let (s, entry) = (block.s, group * FIELD / 4);
        if group.is_multiple_of(F::Kind::RUN / 4) {
            held[2] = F::signs(block, part);
        }
        if group.is_multiple_of(8 / FIELD) {
            [held[0], held[1]] = s.look_up(&self.table, &block.indices[part % 8][entry / 2 % 4]);
        }
        let (levels, signs) = (held[entry % 2], s.shift_left(held[2], 3 - group / 2));
        let nibbles = if FIELD == 2 {
            s.bit_field(s.or(levels, s.and(signs, s.repeat([0x88; 16]))), group % 2 * 4, 4, 0)
        } else {
            s.or(levels, s.and(s.shift_right(signs, group % 2 * 4), s.repeat([8; 16])))
        };
        s.shuffle(s.add_bytes(s.repeat(self.values), s.repeat([F::OFFSET as u8; 16])), nibbles)
    }
}

/// The 1-bit formats' values in eighths: a level and one more, or with the sign one less.
const IQ1: &Book<2048, 2> = &{
    let (mut book, mut level) = (Book::new::<8>(&must_cast(codebooks::IQ1)), 0);
    while level < 8 {
        let eighths = book.values[level] << 3;
        (book.values[level], book.values[8 + level]) = (eighths.wrapping_add(1), eighths.wrapping_sub(1));
        level += 1;
    }
    book
};

/// Pair `pair` of the bytes from `offset` on.
#[inline(always)]
fn low_bits<S: Simd>(block: Block<S>, offset: usize, pair: usize) -> S::Int {
    let (s, first) = (block.s, block.s.repeat([0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13]));
    let order = s.add_bytes(first, s.repeat([pair as u8 % 2 * 2; 16]));
    s.and(s.shuffle(block.word(offset + pair / 2 * 4), order), s.splat_int(0x00ff_00ff))
}

/// Pair `pair` of indices, each a byte from `offset` on below `width` bits of `high`. Those lie `stride` apart.
#[inline(always)]
fn indices<S: Simd>(block: Block<S>, offset: usize, high: S::Int, [width, stride]: [usize; 2], pair: usize) -> S::Int {
    let (s, start) = (block.s, 2 * stride * pair);
    let both = s.shift_left(s.or(high, s.shift_left(high, 16 - stride)), 8 - start);
    s.or(low_bits(block, offset, pair), s.and(both, s.splat_int(((1 << width) - 1) * 0x0100_0100)))
}

/// Replaces the other field by the eighth signs, which make each entry's number of signs even.
#[inline(always)]
fn with_parity<S: Simd>(s: S, word: S::Int) -> S::Int {
    let signs = s.and(word, s.splat_int(0x0fff_ffff));
    let mut parity = signs;
    for distance in [16, 8, 4] {
        parity = s.xor(parity, s.shift_left(parity, distance));
    }
    s.or(signs, s.and(parity, s.splat_int(!0x0fff_ffff)))
}

/// What sets one of these formats apart. A *part* is 32 values of a block.
pub(in super::super) trait Codebook: Fields {
    type Kind: Kind;
    /// The greatest magnitude.
    const OFFSET: i32;
    /// The pairs in a part.
    const PAIRS: usize;
    /// What the block's scale is multiplied by.
    const UNIT: f32;

    /// [`Book::codes`], with its book.
    fn look_up<S: Simd>(block: Block<S>, part: usize, group: usize, held: &mut Held<S>) -> S::Int;
    /// A pair of indices, as each lane's two words.
    fn indices<S: Simd>(block: Block<S>, part: usize, pair: usize) -> S::Int;
    /// All 32, in the packed order.
    fn signs<S: Simd>(block: Block<S>, part: usize) -> S::Int;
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
    const IS_COSTLY: bool = true;
    const SCALES_AT_ONCE: usize = 1;

    #[inline(always)]
    fn find_indices<S: Simd>(block: Block<S>, into: &mut Indices) {
        unroll!(part < 8 => {
            unroll!(pair < F::PAIRS => {
                into[part][pair] = Pairs::new(block.s, F::indices(block, part, pair));
            });
        });
    }

    #[inline(always)]
    fn codes<S: Simd>(block: Block<S>, run: usize, group: usize, held: &mut Held<S>) -> S::Int {
        let in_part = 32 / <F as Codebook>::Kind::RUN;
        F::look_up(block, run / in_part, run % in_part * 4 + group, held)
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<S>, _: usize) -> S::Float {
        block.s.mul(F::d(block), block.s.splat(F::UNIT))
    }

    #[inline(always)]
    fn run_scale<S: Simd>(block: Block<S>, run: usize) -> S::Int {
        let s = block.s;
        s.or(s.shift_left(F::step(block, run), 1), s.splat_int(1))
    }
}

/// Implements [`Codebook`]: its book, and expressions for its indices, its signs and its step.
macro_rules! codebook {
    ($book:expr, |$block:ident, $part:ident, $pair:ident| $indices:expr, $signs:expr, |$run:ident| $step:expr) => {
        const PAIRS: usize = $book.pairs();

        #[inline(always)]
        fn look_up<S: Simd>(block: Block<S>, part: usize, group: usize, held: &mut Held<S>) -> S::Int {
            const { $book }.codes::<S, Self>(block, part, group, held)
        }

        #[inline(always)]
        fn indices<S: Simd>($block: Block<S>, $part: usize, $pair: usize) -> S::Int {
            $indices
        }

        #[inline(always)]
        fn signs<S: Simd>($block: Block<S>, $part: usize) -> S::Int {
            $signs
        }

        #[inline(always)]
        fn step<S: Simd>($block: Block<S>, $run: usize) -> S::Int {
            $step
        }
    };
}

impl Codebook for IQ1_S {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 9;
    const UNIT: f32 = 0.125;

    codebook! {
        IQ1,
        |block, part, pair| indices(block, 2 + 4 * part, block.number(34, 16 * part, 12), [3, 3], pair),
        block.s.sub_lanes(block.s.splat_int(0), block.number(34, 16 * part + 15, 1)),
        |run| block.number(34, 16 * run + 12, 3)
    }
}

/// The top bit of each of four nibbles, as the signs of all eight values of its entry.
#[inline(always)]
fn shared_signs<S: Simd>(s: S, nibbles: S::Int) -> S::Int {
    // The product moves bits 0, 4, 8 and 12 to the top nibble.
    let four =
        s.shift_right(s.mul_words(s.and(s.shift_right(nibbles, 3), s.splat_int(0x1111)), s.splat_int(0x1248)), 12);
    s.mul_words(s.or(four, s.shift_left(four, 16)), s.splat_int(0x1111_1111))
}

impl Codebook for IQ1_M {
    type Kind = Runs<16, RUN_SCALES>;
    const OFFSET: i32 = 9;
    const UNIT: f32 = 0.125;

    codebook! {
        IQ1,
        |block, part, pair| indices(block, 4 * part, block.number(32, 16 * part, 16), [3, 4], pair),
        shared_signs(block.s, block.number(32, 16 * part, 16)),
        |run| block.number(48, 16 * (run / 4) + 3 * (run % 4), 3)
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
    type Kind = Runs<32, { RUN_SCALES | FILLS_WORDS }>;
    const OFFSET: i32 = 43;
    const UNIT: f32 = 0.125;

    codebook! {
        &Book::<256, 2>::new(&codebooks::IQ2_XXS),
        |block, part, pair| low_bits(block, 2 + 8 * part, pair),
        with_parity(block.s, block.word(6 + 8 * part)),
        |run| block.number(6 + 8 * run, 28, 4)
    }
}

impl Codebook for IQ2_XS {
    type Kind = Runs<16, { RUN_SCALES | FILLS_WORDS }>;
    const OFFSET: i32 = 43;
    const UNIT: f32 = 0.125;

    codebook! {
        &Book::<512, 2>::new(&codebooks::IQ2_XS),
        |block, part, pair| indices(block, 2 + 8 * part, block.number(6 + 8 * part, 28, 4), [1, 1], pair),
        with_parity(block.s, block.word(6 + 8 * part)),
        |run| block.number(66, 4 * run, 4)
    }
}

impl Codebook for IQ2_S {
    type Kind = Runs<16, { RUN_SCALES | FILLS_WORDS }>;
    const OFFSET: i32 = 43;
    const UNIT: f32 = 0.125;

    codebook! {
        &Book::<1024, 2>::new(&codebooks::IQ2_S),
        |block, part, pair| indices(block, 2 + 4 * part, block.number(66, 8 * part, 8), [2, 2], pair),
        block.word(34 + 4 * part),
        |run| block.number(74, 4 * run, 4)
    }
}

impl Codebook for IQ3_XXS {
    type Kind = Runs<32, { RUN_SCALES | FILLS_WORDS }>;
    const OFFSET: i32 = 62;
    const UNIT: f32 = 0.25;

    codebook! {
        &Book::<256, 4>::new(&codebooks::IQ3_XXS),
        |block, part, pair| low_bits(block, 2 + 8 * part, pair),
        with_parity(block.s, block.word(66 + 4 * part)),
        |run| block.number(66 + 4 * run, 28, 4)
    }
}

impl Codebook for IQ3_S {
    type Kind = Runs<32, RUN_SCALES>;
    const OFFSET: i32 = 15;
    const UNIT: f32 = 1.0;

    codebook! {
        &Book::<512, 4>::new(&codebooks::IQ3_S),
        |block, part, pair| indices(block, 2 + 8 * part, block.number(66, 8 * part, 8), [1, 1], pair),
        block.word(74 + 4 * part),
        |run| block.number(106, 4 * run, 4)
    }
}
