//! The two states in which the integer kernel reads a slab of quantized weights: as packed, or unpacked once.

use super::activations::Form;
use super::ahead::Ahead;
use super::formats::{Block, Held, Indices, Kind, NO_INDICES, Quantized};
use super::panel::SLAB;
use crate::simd::{Bytes, Floats, LANES, Simd, prefetch};
use bytemuck::{Pod, Zeroable, cast};
use std::marker::PhantomData;

/// How far ahead weights are fetched, in all streams together: a busy memory's latency times one core's bandwidth.
pub(super) const PREFETCH_BYTES: usize = 8192;

/// The form of activations that a format multiplies with. Without VNNI, a product of whole bytes saturates its
/// 16-bit sum, so signed codes widen to words. With it, they move up by 128 to be unsigned. Arm takes them as they are.
pub(super) const fn form<S: Simd, F: Quantized>() -> Form {
    let (block, run) = (if F::Kind::HAS_RUN_SCALES { SLAB } else { 32 }, F::Kind::RUN);
    match in_words::<S, F::Kind>() {
        true => Form::Words,
        // Its starts are then the runs' sums.
        false if widens_groups::<S, F::Kind>() => Form::Bytes { block, run, offset: -1 },
        false => Form::Bytes { block, run, offset: offset::<S, F>() },
    }
}

/// What a code exceeds its value by, as it is multiplied.
pub(super) const fn offset<S: Simd, F: Quantized>() -> i32 {
    if F::Kind::IS_SIGNED && !S::SIGNED_CODES { 128 } else { F::OFFSET }
}

/// Whether sums are widened within a run, since the whole run's would overflow a word.
pub(super) const fn widens_groups<S: Simd, K: Kind>() -> bool {
    K::GROUPS_IN_WORDS < K::RUN / 4 && !S::WIDE_SUMS
}

pub(super) const fn in_words<S: Simd, K: Kind>() -> bool {
    K::IS_SIGNED && !S::WIDE_SUMS
}

pub(super) const fn record_len<S: Simd, K: Kind>() -> usize {
    if in_words::<S, K>() { Form::Words } else { Form::Bytes { block: SLAB, run: K::RUN, offset: 0 } }.record_len()
}

/// A slab's parts, as vectors with one row in each lane.
pub(super) trait Slab<S: Simd>: Copy {
    /// What tells which slabs to ask for meanwhile.
    type Ahead;
    /// Whether its codes have an offset.
    const IS_OFFSET: bool;
    /// Whether each two groups are as [`Simd::pair_codes`] leaves them.
    const IS_PAIRED: bool = false;

    /// A group's codes, with their offset.
    fn bytes<K: Kind>(self, run: usize, group: usize, held: &mut Held<S>) -> S::Int;
    /// A group's signed codes: the first and third, then the second and fourth.
    fn words<K: Kind>(self, run: usize, group: usize, held: &mut Held<S>) -> [S::Int; 2];
    /// The scale of the run's block; with words, times the run's own.
    fn scale(self, run: usize) -> S::Float;
    /// The run's own scale: a float's bits where sums are wide, and otherwise in both words.
    fn run_scale(self, run: usize) -> S::Int;
    /// Of the run's block.
    fn minimum(self, run: usize) -> S::Float;
    /// Two runs' multiples of that, as words in the order of a record's sums.
    fn run_minimums(self, pair: usize) -> S::Int;
    /// Where sums are widened within a run: the codes' offset, negated, in both words.
    fn negated_offset(self) -> S::Int;
    /// Called as each run starts.
    fn prefetch<const P: usize>(slabs: [Self; P], run: usize, ahead: &mut Self::Ahead);
}

/// A slab as it lies in memory. Reading it unpacks in registers.
pub(super) struct Packed<'a, S, F> {
    s: S,
    bytes: &'a [u8],
    indices: &'a Indices,
    format: PhantomData<F>,
}

impl<S: Copy, F> Copy for Packed<'_, S, F> {}

impl<S: Copy, F> Clone for Packed<'_, S, F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, S: Simd, F: Quantized> Packed<'a, S, F> {
    const RUNS_PER_BLOCK: usize = F::LEN / F::Kind::RUN;

    #[inline(always)]
    pub(super) fn new(s: S, bytes: &'a [u8], indices: &'a mut Indices) -> Self {
        F::find_indices(Block { s, bytes: &bytes[..LANES * F::BYTES], indices: NO_INDICES }, indices);
        Self { s, bytes, indices, format: PhantomData }
    }

    #[inline(always)]
    pub(super) fn with_bytes(self, bytes: &'a [u8]) -> Self {
        Self { bytes, ..self }
    }

    /// Fewer than a whole slab's where a row ends.
    #[inline(always)]
    pub(super) fn runs(self) -> usize {
        let blocks = if F::LEN == SLAB { 1 } else { (self.bytes.len() / (LANES * F::BYTES)).min(SLAB / F::LEN) };
        blocks * Self::RUNS_PER_BLOCK
    }

    #[inline(always)]
    pub(super) fn block(self, run: usize) -> Block<'a, S> {
        Block {
            s: self.s,
            bytes: &self.bytes[run / Self::RUNS_PER_BLOCK * LANES * F::BYTES..][..LANES * F::BYTES],
            indices: self.indices,
        }
    }

    #[inline(always)]
    fn codes(self, run: usize, group: usize, held: &mut Held<S>) -> S::Int {
        F::codes(self.block(run), run % Self::RUNS_PER_BLOCK, group, held)
    }

    #[inline(always)]
    fn with_offset(self, codes: S::Int) -> S::Int {
        if F::Kind::IS_SIGNED && !S::SIGNED_CODES { self.s.add_bytes(codes, self.s.repeat([128; 16])) } else { codes }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn run_codes(self, run: usize) -> [S::Int; 8] {
        let (mut codes, mut held) = ([self.s.splat_int(0); 8], [self.s.splat_int(0); 3]);
        unroll!(group < F::Kind::RUN / 4 => {
            codes[group] = self.codes(run, group, &mut held);
        });
        codes
    }

    /// Signed bytes as words: the first and third, then the second and fourth.
    #[inline(always)]
    pub(super) fn widened(self, codes: S::Int) -> [S::Int; 2] {
        [self.s.upper_bytes(self.s.shift_left(codes, 8)), self.s.upper_bytes(codes)]
    }

    /// The run's own scale, in both words.
    #[inline(always)]
    pub(super) fn run_scale_words(self, run: usize) -> S::Int {
        let (s, four) = (self.s, F::run_scale(self.block(run), run));
        let lowest_byte = s.repeat([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]);
        s.upper_bytes(s.shuffle(s.shift_right(four, 8 * (run % F::SCALES_AT_ONCE)), lowest_byte))
    }

    /// Stores all but the codes and the runs' own scales.
    #[inline(always)]
    pub(super) fn unpack_scales(self, into: &mut Unpacked) {
        let s = self.s;
        for run in 0..if F::Kind::HAS_RUN_SCALES && !in_words::<S, F::Kind>() { 1 } else { self.runs() } {
            into.scales[run] = s.store(self.scale(run));
            if F::Kind::HAS_MINIMUM {
                into.minimums[run] = s.store(self.minimum(run));
            }
        }
        if widens_groups::<S, F::Kind>() {
            into.negated_offset = s.store_int(self.negated_offset());
        }
        if F::Kind::HAS_RUN_SCALES && F::Kind::HAS_MINIMUM {
            unroll!(pair < SLAB / 2 / F::Kind::RUN => {
                into.run_minimums[pair] = s.store_int(self.run_minimums(pair));
            });
        }
    }
}

/// All that a format without kernels of its own adds to the library.
pub(super) fn unpack<S: Simd, F: Quantized>(s: S, slab: &[u8], into: &mut Unpacked) {
    vectorized!(s, {
        let mut indices = *NO_INDICES;
        let (packed, in_words) = (Packed::<S, F>::new(s, slab, &mut indices), in_words::<S, F::Kind>());
        packed.unpack_scales(into);
        if const { F::Kind::HAS_RUN_SCALES && !folds::<S, F>() } && !in_words {
            // Four runs' scales are often found together.
            for (quad, into) in into.run_scales[..SLAB / F::Kind::RUN].as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let mut four = [s.splat_int(0); 4];
                unroll!(run < 4 => { four[run] = packed.run_scale(4 * quad + run) });
                unroll!(run < 4 => { into[run] = s.store_int(four[run]) });
            }
        }
        if const { F::Kind::HAS_RUN_SCALES && !F::IS_COSTLY } {
            // Of two runs, each knows which half of a byte it has.
            for pair in 0..SLAB / F::Kind::RUN / 2 {
                unroll!(run < 2 => { unpack_run(packed, 2 * pair + run, &mut into.codes) });
            }
        } else {
            for run in 0..packed.runs() {
                unpack_run(packed, run, &mut into.codes);
            }
        }
    })
}

/// Stores each group as soon as it has it, since a whole run would not fit AVX2's registers.
#[inline(always)]
fn unpack_run<S: Simd, F: Quantized>(packed: Packed<S, F>, run: usize, all: &mut [Bytes; SLAB / 2]) {
    let (s, mut held, mut both) = (packed.s, [packed.s.splat_int(0); 3], [packed.s.splat_int(0); 2]);
    let scale = if const { folds::<S, F>() } { packed.run_scale_words(run) } else { s.splat_int(0) };
    unroll!(group < F::Kind::RUN / 4 => {
        let (mut codes, at) = (packed.codes(run, group, &mut held), F::Kind::RUN / 4 * run + group);
        if const { folds::<S, F>() } {
            codes = fold::<S, F>(s, codes, scale);
        }
        if const { in_words::<S, F::Kind>() } {
            let [even, odd] = packed.widened(codes);
            [all[2 * at], all[2 * at + 1]] = [s.store_int(even), s.store_int(odd)];
        } else if const { !S::PAIRS_TOKENS } {
            all[at] = s.store_int(packed.with_offset(codes));
        } else {
            both[group % 2] = packed.with_offset(codes);
            if group % 2 == 1 {
                let [first, second] = s.pair_codes(both);
                [all[at - 1], all[at]] = [s.store_int(first), s.store_int(second)];
            }
        }
    });
}

/// Whether [`unpack`] multiplies the codes by their runs' scales, so that a whole slab is one integer sum.
pub(super) const fn folds<S: Simd, F: Quantized>() -> bool {
    F::FOLDS && S::WIDE_SUMS
}

/// The products are negated, so that they fit a signed byte, and have an offset of 128 where codes are unsigned.
#[inline(always)]
fn fold<S: Simd, F: Quantized>(s: S, codes: S::Int, scale: S::Int) -> S::Int {
    // Each byte's result fits, so whatever one byte of a word borrows from the other is given back.
    let start = s.add_words(s.repeat([128; 16]), s.mul_words(scale, s.repeat([F::OFFSET as u8; 16])));
    let product = s.add_words(start, s.mul_words(codes, s.mul_words(scale, s.splat_int(-1))));
    if S::SIGNED_CODES { s.xor(product, s.repeat([128; 16])) } else { product }
}

/// The even or the odd of four unsigned bytes, as words.
#[inline(always)]
fn pair_of<S: Simd>(s: S, four: S::Int, pair: usize) -> S::Int {
    s.and(s.shift_right(four, 8 * (pair % 2)), s.splat_int(0x00ff_00ff))
}

impl<S: Simd, F: Quantized> Slab<S> for Packed<'_, S, F> {
    /// How many bytes ahead they lie.
    type Ahead = usize;
    const IS_OFFSET: bool = offset::<S, F>() != 0;

    #[inline(always)]
    fn bytes<K: Kind>(self, run: usize, group: usize, held: &mut Held<S>) -> S::Int {
        self.with_offset(self.codes(run, group, held))
    }

    #[inline(always)]
    fn words<K: Kind>(self, run: usize, group: usize, held: &mut Held<S>) -> [S::Int; 2] {
        self.widened(self.codes(run, group, held))
    }

    #[inline(always)]
    fn scale(self, run: usize) -> S::Float {
        let (s, scale) = (self.s, F::scale(self.block(run), run % Self::RUNS_PER_BLOCK));
        if const { F::Kind::HAS_RUN_SCALES && in_words::<S, F::Kind>() } {
            return s.mul(scale, s.byte_to_float(F::run_scale(self.block(run), run), run % F::SCALES_AT_ONCE));
        }
        scale
    }

    #[inline(always)]
    fn run_scale(self, run: usize) -> S::Int {
        if S::WIDE_SUMS {
            return self.s.to_bits(self.s.byte_to_float(F::run_scale(self.block(run), run), run % F::SCALES_AT_ONCE));
        }
        self.run_scale_words(run)
    }

    #[inline(always)]
    fn minimum(self, run: usize) -> S::Float {
        F::minimum(self.block(run))
    }

    #[inline(always)]
    fn run_minimums(self, pair: usize) -> S::Int {
        pair_of(self.s, F::run_minimums(self.block(0), pair / 2), pair)
    }

    #[inline(always)]
    fn negated_offset(self) -> S::Int {
        self.s.splat_int(cast([-F::OFFSET as i16; 2]))
    }

    #[inline(always)]
    fn prefetch<const P: usize>(slabs: [Self; P], run: usize, ahead: &mut usize) {
        let run_bytes = LANES * F::BYTES / Self::RUNS_PER_BLOCK;
        for slab in slabs {
            for line in 0..run_bytes.div_ceil(64) {
                prefetch(slab.bytes.as_ptr().wrapping_add(*ahead + run * run_bytes + 64 * line));
            }
        }
    }
}

/// A slab with one byte or word for each code, the same for every format. It stays in the first-level cache.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Unpacked {
    /// One vector for each group, or two.
    pub codes: [Bytes; SLAB / 2],
    scales: [Floats; 16],
    run_scales: [Bytes; 16],
    minimums: [Floats; 8],
    run_minimums: [Bytes; 8],
    negated_offset: Bytes,
}

// SAFETY: it is arrays of bytes and floats whose sizes are multiples of 64, so it has no padding.
unsafe impl Zeroable for Unpacked {}
// SAFETY: likewise.
unsafe impl Pod for Unpacked {}

/// An unpacked slab, whose codes have an offset or not.
#[derive(Clone, Copy)]
pub(super) struct InCache<'a, S, const IS_OFFSET: bool>(pub S, pub &'a Unpacked);

impl<S: Simd, const IS_OFFSET: bool> Slab<S> for InCache<'_, S, IS_OFFSET> {
    type Ahead = Ahead;
    const IS_OFFSET: bool = IS_OFFSET;
    const IS_PAIRED: bool = S::PAIRS_TOKENS;

    #[inline(always)]
    fn bytes<K: Kind>(self, run: usize, group: usize, _: &mut Held<S>) -> S::Int {
        self.0.load_int(&self.1.codes[K::RUN / 4 * run + group])
    }

    #[inline(always)]
    fn words<K: Kind>(self, run: usize, group: usize, _: &mut Held<S>) -> [S::Int; 2] {
        let words = &self.1.codes[K::RUN / 2 * run + 2 * group..];
        [self.0.load_int(&words[0]), self.0.load_int(&words[1])]
    }

    #[inline(always)]
    fn scale(self, run: usize) -> S::Float {
        self.0.load(&self.1.scales[run])
    }

    #[inline(always)]
    fn run_scale(self, run: usize) -> S::Int {
        self.0.load_int(&self.1.run_scales[run])
    }

    #[inline(always)]
    fn minimum(self, run: usize) -> S::Float {
        self.0.load(&self.1.minimums[run])
    }

    #[inline(always)]
    fn run_minimums(self, pair: usize) -> S::Int {
        self.0.load_int(&self.1.run_minimums[pair])
    }

    #[inline(always)]
    fn negated_offset(self) -> S::Int {
        self.0.load_int(&self.1.negated_offset)
    }

    #[inline(always)]
    fn prefetch<const P: usize>(_: [Self; P], _: usize, ahead: &mut Ahead) {
        ahead.step::<P>();
    }
}
