//! The two states in which the integer kernel reads a slab of quantized weights: as packed, or unpacked once.

use super::activations::Form;
use super::formats::{Block, Quantized};
use super::panel::SLAB;
use crate::simd::{Bytes, Floats, LANES, Simd, prefetch};
use bytemuck::{Pod, Zeroable};
use std::marker::PhantomData;

/// How far ahead a single stream of weights is fetched: memory's latency times one core's bandwidth, and a margin.
pub(super) const PREFETCH_BYTES: usize = 2048;

/// The form of activations that a format multiplies with. Without VNNI, a product of whole bytes saturates its
/// 16-bit sum, so signed codes widen to words. With it, they move up by 128 to be unsigned.
pub(super) const fn form<S: Simd, F: Quantized>() -> Form {
    match (F::SIGNED, S::WIDE_SUMS) {
        (true, false) => Form::Words,
        (true, true) => Form::Bytes { block: F::LEN, run: F::RUN, offset: 128 },
        (false, _) => Form::Bytes { block: F::LEN, run: F::RUN, offset: F::OFFSET },
    }
}

pub(super) const fn in_words<S: Simd, F: Quantized>() -> bool {
    matches!(form::<S, F>(), Form::Words)
}

/// A slab's parts, as vectors with one row in each lane.
pub(super) trait Slab<S: Simd>: Copy {
    /// A group's unsigned codes.
    fn bytes(self, run: usize, group: usize) -> S::Int;
    /// A group's signed codes: the first and third, then the second and fourth.
    fn words(self, run: usize, group: usize) -> [S::Int; 2];
    /// The scale of the run's block.
    fn scale(self, run: usize) -> S::Float;
    /// The run's own scale: a float's bits where sums are wide, and otherwise in both words.
    fn run_scale(self, run: usize) -> S::Int;
    fn minimum(self, run: usize) -> S::Float;
    /// Called as each run starts.
    #[inline(always)]
    fn prefetch(self, _run: usize) {}
}

/// A slab as it lies in memory. Reading it unpacks in registers.
pub(super) struct Packed<'a, S, F> {
    s: S,
    bytes: &'a [u8],
    format: PhantomData<F>,
}

impl<S: Copy, F> Copy for Packed<'_, S, F> {}

impl<S: Copy, F> Clone for Packed<'_, S, F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, S: Simd, F: Quantized> Packed<'a, S, F> {
    const RUNS_PER_BLOCK: usize = F::LEN / F::RUN;

    #[inline(always)]
    pub(super) fn new(s: S, bytes: &'a [u8]) -> Self {
        Self { s, bytes, format: PhantomData }
    }

    /// Fewer than a whole slab's where a row ends.
    #[inline(always)]
    pub(super) fn runs(self) -> usize {
        if F::LEN == SLAB { Self::RUNS_PER_BLOCK } else { (self.bytes.len() / (LANES * F::BYTES)).min(SLAB / F::RUN) }
    }

    #[inline(always)]
    fn block(self, run: usize) -> Block<'a, S> {
        Block { s: self.s, bytes: &self.bytes[run / Self::RUNS_PER_BLOCK * LANES * F::BYTES..][..LANES * F::BYTES] }
    }

    #[inline(always)]
    fn codes(self, run: usize, group: usize) -> S::Int {
        F::codes(self.block(run), run % Self::RUNS_PER_BLOCK, group)
    }

    #[inline(always)]
    pub(super) fn unpack(self, into: &mut Unpacked) {
        let s = self.s;
        for run in 0..self.runs() {
            if const { in_words::<S, F>() } {
                unroll!(group < 8 => {
                    let [even, odd] = self.words(run, group);
                    into.codes.as_flattened_mut()[16 * run + 2 * group] = s.store_int(even);
                    into.codes.as_flattened_mut()[16 * run + 2 * group + 1] = s.store_int(odd);
                });
            } else {
                unroll!(group < F::RUN / 4 => {
                    into.codes[run][group] = s.store_int(self.bytes(run, group));
                });
            }
            if F::LEN == SLAB {
                into.run_scales[run] = s.store_int(self.run_scale(run));
            }
            if F::LEN != SLAB || run == 0 {
                into.scales[run] = s.store(self.scale(run));
            }
            if F::HAS_MINIMUM {
                into.minimums[run] = s.store(self.minimum(run));
            }
        }
    }
}

impl<S: Simd, F: Quantized> Slab<S> for Packed<'_, S, F> {
    #[inline(always)]
    fn bytes(self, run: usize, group: usize) -> S::Int {
        let codes = self.codes(run, group);
        if F::SIGNED { self.s.add_bytes(codes, self.s.repeat([128; 16])) } else { codes }
    }

    #[inline(always)]
    fn words(self, run: usize, group: usize) -> [S::Int; 2] {
        let (s, codes) = (self.s, self.codes(run, group));
        [s.upper_bytes(s.shift_left(codes, 8)), s.upper_bytes(codes)]
    }

    #[inline(always)]
    fn scale(self, run: usize) -> S::Float {
        F::scale(self.block(run))
    }

    #[inline(always)]
    fn run_scale(self, run: usize) -> S::Int {
        let (s, four) = (self.s, F::run_scales(self.block(run), run / 4));
        if S::WIDE_SUMS {
            return s.to_bits(s.byte_to_float(four, run % 4));
        }
        let lowest_byte = s.repeat([0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]);
        s.upper_bytes(s.shuffle(s.shift_right(four, 8 * (run % 4)), lowest_byte))
    }

    #[inline(always)]
    fn minimum(self, run: usize) -> S::Float {
        F::minimum(self.block(run), run % Self::RUNS_PER_BLOCK)
    }

    #[inline(always)]
    fn prefetch(self, run: usize) {
        let run_bytes = LANES * F::BYTES / Self::RUNS_PER_BLOCK;
        for line in 0..run_bytes.div_ceil(64) {
            prefetch(self.bytes.as_ptr().wrapping_add(PREFETCH_BYTES + run * run_bytes + 64 * line));
        }
    }
}

/// A slab with one byte or word for each code, the same for every format. It stays in the first-level cache.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Unpacked {
    /// Words take two rows for each run.
    codes: [[Bytes; 8]; 16],
    scales: [Floats; 16],
    run_scales: [Bytes; 16],
    minimums: [Floats; 16],
}

// SAFETY: it is arrays of bytes and floats whose sizes are multiples of 64, so it has no padding.
unsafe impl Zeroable for Unpacked {}
// SAFETY: likewise.
unsafe impl Pod for Unpacked {}

impl<S: Simd> Slab<S> for (S, &Unpacked) {
    #[inline(always)]
    fn bytes(self, run: usize, group: usize) -> S::Int {
        self.0.load_int(&self.1.codes[run][group])
    }

    #[inline(always)]
    fn words(self, run: usize, group: usize) -> [S::Int; 2] {
        let words = &self.1.codes[2 * run + group / 4][2 * (group % 4)..];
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
}
