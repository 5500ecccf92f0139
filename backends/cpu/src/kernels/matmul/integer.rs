//! Products with quantized weights, on every instruction set.
//!
//! One body, [`multiply`], takes `P` panels and `R` tokens through a slab, with all sums in registers. Few tokens
//! are bound by memory, so [`stream`] gives it the packed weights and it unpacks in registers. Many are bound by
//! arithmetic, so [`gemm`] unpacks each slab once and every tile of tokens reads that from the cache.

use super::activations::{Form, SCALES, STARTS, SUMS, VALUES};
use super::formats::Quantized;
use super::panel::{SLAB, SLAB_BYTES};
use super::slab::{Packed, Slab, Unpacked, form};
use super::strip::{Strip, Sums, Target, Tokens, prefetch_after};
use crate::region::Scratch;
use crate::simd::Simd;
use bytemuck::cast;
use std::array::from_fn;

/// Up to this many tokens, unpacking again for each tile costs less than a trip through the cache.
const FEW_TOKENS: usize = 16;

pub(super) fn run<S: Simd, F: Quantized>(s: S, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    let kernel = match tokens.count {
        1 if const { S::REGISTERS < 8 } => stream::<S, F, 1, 1>,
        _ if const { S::REGISTERS < 8 } => gemm::<S, F, 2, 1>,
        // The processor's own prefetcher, following four streams, reads a quarter faster than any hints can make one.
        1 => stream::<S, F, 4, 1>,
        2 => stream::<S, F, 1, 2>,
        3..=FEW_TOKENS => stream::<S, F, 1, 4>,
        // The largest tiles that fit the registers.
        _ if const { S::REGISTERS >= 32 } => gemm::<S, F, 2, 6>,
        _ if const { S::WIDE_SUMS } => gemm::<S, F, 1, 6>,
        _ if const { matches!(form::<S, F>(), Form::Words) } => gemm::<S, F, 1, 4>,
        _ => gemm::<S, F, 1, 3>,
    };
    kernel(s, strip, tokens, tile, scratch);
}

fn stream<S: Simd, F: Quantized, const P: usize, const R: usize>(
    s: S,
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    mut scratch: Scratch,
) {
    let mut spares: [&mut [u8]; P] = from_fn(|_| scratch.take(SLAB_BYTES));
    vectorized!(s, {
        for panels in strip.groups::<P>() {
            for slab in 0..strip.slabs() {
                let mut weights = [Packed::<S, F>::new(s, &[]); P];
                for (p, spare) in spares.iter_mut().enumerate() {
                    weights[p] = Packed::new(s, panels[p].slab::<F>(slab, spare));
                }
                for first in (0..if R < 4 { R } else { tokens.count }).step_by(R) {
                    let records = tokens.records(slab, first, R, const { form::<S, F>().record_len() });
                    Target::<P, R>::new(tile, first, &panels)
                        .add(s, multiply::<S, F, _, P, R>(s, weights, records, weights[0].runs()));
                }
            }
        }
    });
}

fn gemm<S: Simd, F: Quantized, const P: usize, const R: usize>(
    s: S,
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    mut scratch: Scratch,
) {
    let spare = scratch.take(SLAB_BYTES);
    let unpacked: &mut [Unpacked] = scratch.take(P);
    let tiles = tokens.count.div_ceil(R);
    vectorized!(s, {
        for slab in 0..strip.slabs() {
            for (group, panels) in strip.groups::<P>().enumerate() {
                let mut runs = 0;
                for p in 0..P {
                    let packed = Packed::<S, F>::new(s, panels[p].slab::<F>(slab, spare));
                    packed.unpack(&mut unpacked[p]);
                    runs = packed.runs();
                }
                let weights: [_; P] = from_fn(|p| (s, &unpacked[p]));
                for index in 0..tiles {
                    panels.iter().for_each(|panel| panel.prefetch::<F>(slab + 1, index, tiles));
                    let records = tokens.records(slab, index * R, R, const { form::<S, F>().record_len() });
                    if group == 0 {
                        prefetch_after(records, 0..size_of_val(records) / 64);
                    }
                    Target::<P, R>::new(tile, index * R, &panels)
                        .add(s, multiply::<S, F, _, P, R>(s, weights, records, runs));
                }
            }
        }
    });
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
    // Runs alternate between the halves of a byte, or of 32 bytes. Taken in pairs, each knows which is its own.
    if const { W::PACKED && F::LEN == SLAB && R <= 2 && S::REGISTERS >= 8 } {
        for pair in 0..runs / 2 {
            unroll!(run < 2 => { add_run::<S, F, W, P, R>(s, weights, records, 2 * pair + run, &mut totals, &mut exact); });
        }
    } else {
        for run in 0..runs {
            add_run::<S, F, W, P, R>(s, weights, records, run, &mut totals, &mut exact);
        }
    }
    if const { matches!(form::<S, F>(), Form::Words) } {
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
    if P == 1 {
        weights[0].prefetch(run);
    }
    let mut sums;
    if const { matches!(form::<S, F>(), Form::Words) } {
        sums = dot_words::<S, W, P, R>(s, weights, records, run);
    } else {
        sums = dot_bytes::<S, F, W, P, R>(s, weights, records, run);
        if !S::WIDE_SUMS && F::LEN != SLAB {
            each!(r < R, p < P => sums[r][p] = s.dot_words(s.splat_int(0), sums[r][p], s.splat_int(0x0001_0001)));
        }
    }
    each!(r < R, p < P => if const { matches!(form::<S, F>(), Form::Words) } {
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
                    let values = s.splat_int(records[r * Form::Words.record_len() + VALUES + 16 * run + 2 * group + half]);
                    sums[r][p] = s.pin(s.dot_words(sums[r][p], codes, values));
                }
            }
        }
    });
    sums
}
