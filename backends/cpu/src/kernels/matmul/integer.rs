//! Products with quantized weights, on every instruction set.
//!
//! One body, [`multiply`], takes `P` panels and `R` tokens through a slab, with all sums in registers. It reads
//! either packed weights, which it unpacks in registers, or weights that were unpacked for many tokens.

use super::activations::{Form, SCALES, STARTS, SUMS, VALUES};
use super::formats::Quantized;
use super::panel::SLAB;
use super::slab::{Packed, Slab, Unpacked, form, in_words};
use super::strip::{Strip, Sums, Tokens};
use super::walk::{Multiply, gemm, stream};
use crate::region::Scratch;
use crate::simd::Simd;
use bytemuck::cast;
use std::array::from_fn;

/// Up to this many tokens, unpacking again for each tile costs less than a trip through the cache.
const FEW_TOKENS: usize = 16;

pub(super) fn run<S: Simd, F: Quantized>(s: S, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    let walk = match tokens.count {
        1 if const { S::REGISTERS < 8 } => stream::<S, Integers<F>, 1, 1>,
        _ if const { S::REGISTERS < 8 } => gemm::<S, Integers<F>, 2, 1>,
        // The processor's own prefetcher, following four streams, reads a quarter faster than hints can make one.
        1 => stream::<S, Integers<F>, 4, 1>,
        2 => stream::<S, Integers<F>, 1, 2>,
        3..=FEW_TOKENS => stream::<S, Integers<F>, 1, 4>,
        // The largest tiles that fit the registers.
        _ if const { S::REGISTERS >= 32 } => gemm::<S, Integers<F>, 2, 6>,
        _ if const { S::WIDE_SUMS } => gemm::<S, Integers<F>, 1, 6>,
        _ if const { in_words::<S, F>() } => gemm::<S, Integers<F>, 1, 4>,
        _ => gemm::<S, Integers<F>, 1, 3>,
    };
    walk(s, strip, tokens, tile, scratch);
}

struct Integers<F>(F);

impl<S: Simd, F: Quantized> Multiply<S> for Integers<F> {
    type Format = F;
    type Unpacked = Unpacked;
    const RECORD: usize = form::<S, F>().record_len();

    #[inline(always)]
    fn unpack(s: S, slab: &[u8], into: &mut Unpacked) {
        Packed::<S, F>::new(s, slab).unpack(into);
    }

    #[inline(always)]
    fn packed<const P: usize, const R: usize>(s: S, slabs: [&[u8]; P], records: &[i32]) -> [[S::Float; P]; R] {
        let weights: [_; P] = from_fn(|p| Packed::<S, F>::new(s, slabs[p]));
        multiply::<S, F, _, P, R>(s, weights, records, weights[0].runs())
    }

    #[inline(always)]
    fn unpacked<const P: usize, const R: usize>(
        s: S,
        slabs: [&[u8]; P],
        unpacked: &[Unpacked; P],
        records: &[i32],
    ) -> [[S::Float; P]; R] {
        multiply::<S, F, _, P, R>(s, from_fn(|p| (s, &unpacked[p])), records, Packed::<S, F>::new(s, slabs[0]).runs())
    }
}

/// Writes a loop over a tile's tokens and panels. Both counts are constants, so the compiler unrolls it.
macro_rules! each {
    ($r:ident < $tokens:ident, $p:ident < $panels:ident => $body:expr) => {
        for $r in 0..$tokens {
            for $p in 0..$panels {
                $body;
            }
        }
    };
}

/// The products of `P` slabs of weights with `R` tokens' records.
#[inline(always)]
fn multiply<S: Simd, F: Quantized, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    runs: usize,
) -> [[S::Float; P]; R] {
    let len = const { form::<S, F>().record_len() };
    let runs = if F::LEN == SLAB { SLAB / F::RUN } else { runs.min(SLAB / F::RUN) };
    let float = |token: usize, at: usize| cast::<i32, f32>(records[token * len + at]);
    let mut totals = [[s.zero(); P]; R];
    let mut exact = [[s.splat_int(0); P]; R];
    for run in 0..runs {
        add_run::<S, F, W, P, R>(s, weights, records, run, &mut totals, &mut exact);
    }
    if const { in_words::<S, F>() } {
        each!(r < R, p < P => totals[r][p] = s.mul(totals[r][p], s.splat(float(r, SCALES))));
    } else if F::LEN == SLAB {
        each!(r < R, p < P => {
            let total = if S::WIDE_SUMS { totals[r][p] } else { s.to_float(exact[r][p]) };
            totals[r][p] = s.mul(total, s.mul(weights[p].scale(0), s.splat(float(r, SCALES))));
        });
    }
    if F::HAS_MINIMUM {
        for run in 0..runs {
            each!(r < R, p < P => {
                totals[r][p] = s.mul_add(weights[p].minimum(run), s.splat(float(r, SUMS + run)), totals[r][p]);
            });
        }
    }
    totals
}

/// Adds one run to `totals`, or to `exact` where sums are words and the run's scale is an integer.
#[inline(always)]
fn add_run<S: Simd, F: Quantized, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
    totals: &mut [[S::Float; P]; R],
    exact: &mut [[S::Int; P]; R],
) {
    let len = const { form::<S, F>().record_len() };
    // With several streams, hints only disturb the processor's own prefetcher.
    if P == 1 {
        weights[0].prefetch(run);
    }
    let mut sums;
    if const { in_words::<S, F>() } {
        sums = dot_words::<S, W, P, R>(s, weights, records, run);
    } else {
        sums = dot_bytes::<S, F, W, P, R>(s, weights, records, run);
        if !S::WIDE_SUMS && F::LEN != SLAB {
            each!(r < R, p < P => sums[r][p] = s.dot_words(s.splat_int(0), sums[r][p], s.splat_int(0x0001_0001)));
        }
    }
    each!(r < R, p < P => if const { in_words::<S, F>() } {
        totals[r][p] = s.mul_add(s.to_float(sums[r][p]), weights[p].scale(run), totals[r][p]);
    } else if F::LEN != SLAB {
        let scale = s.mul(weights[p].scale(run), s.splat(cast(records[r * len + SCALES + run])));
        totals[r][p] = s.mul_add(s.to_float(sums[r][p]), scale, totals[r][p]);
    } else if S::WIDE_SUMS {
        totals[r][p] = s.mul_add(s.to_float(sums[r][p]), s.as_float(weights[p].run_scale(run)), totals[r][p]);
    } else {
        // One instruction both widens the sum and scales it.
        exact[r][p] = s.pin(s.dot_words(exact[r][p], sums[r][p], weights[p].run_scale(run)));
    });
}

/// One run's sums of centred codes times 8-bit values. In words they may wrap on the way, but the result fits.
#[inline(always)]
fn dot_bytes<S: Simd, F: Quantized, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
) -> [[S::Int; P]; R] {
    let len = const { form::<S, F>().record_len() };
    let mut sums = [[s.splat_int(0); P]; R];
    if F::OFFSET != 0 || F::SIGNED {
        each!(r < R, p < P => sums[r][p] = s.splat_int(records[r * len + STARTS + run]));
    }
    unroll!(group < F::RUN / 4 => {
        let mut codes = [s.splat_int(0); P];
        for p in 0..P {
            codes[p] = weights[p].bytes(run, group);
        }
        each!(r < R, p < P => {
            let values = s.splat_int(records[r * len + VALUES + run * (F::RUN / 4) + group]);
            sums[r][p] = s.pin(s.dot_bytes(sums[r][p], codes[p], values));
        });
    });
    sums
}

/// One run's sums of 16-bit codes times 16-bit values.
#[inline(always)]
fn dot_words<S: Simd, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
) -> [[S::Int; P]; R] {
    let mut sums = [[s.splat_int(0); P]; R];
    unroll!(group < 8 => {
        for p in 0..P {
            for (half, codes) in weights[p].words(run, group).into_iter().enumerate() {
                for r in 0..R {
                    let values = records[r * Form::Words.record_len() + VALUES + 16 * run + 2 * group + half];
                    sums[r][p] = s.pin(s.dot_words(sums[r][p], codes, s.splat_int(values)));
                }
            }
        }
    });
    sums
}
