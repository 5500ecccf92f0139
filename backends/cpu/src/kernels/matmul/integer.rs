//! Products with quantized weights, on every instruction set.
//!
//! One body, [`multiply`], takes `P` panels and `R` tokens through a slab, with all sums in registers. It reads
//! either packed weights, which it unpacks in registers, or weights that were unpacked for many tokens.

use super::activations::{Form, SCALES, SLAB_START, STARTS, SUMS, VALUES};
use super::formats::{Kind, NO_INDICES, Quantized};
use super::panel::SLAB;
use super::slab::{InCache, Packed, Slab, Unpacked, folds, in_words, offset, record_len, unpack, widens_groups};
use super::strip::{Strip, Sums, Target, Tokens};
use super::walk::{Cached, Round, Streamed, gemm, stream};
use crate::region::Scratch;
use crate::simd::Simd;
use bytemuck::cast;
use std::marker::PhantomData;

/// Up to this many tokens, unpacking again for each tile costs less than a trip through the cache. Byte products that
/// are summed in words take the same units as unpacking does, so there it pays sooner.
const fn streamed_tokens<S: Simd, K: Kind>() -> usize {
    if S::WIDE_SUMS || in_words::<S, K>() { 8 } else { 4 }
}

pub(super) fn run<S: Simd, F: Quantized>(s: S, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    if const { F::IS_COSTLY && S::REGISTERS >= 8 } {
        if tokens.count == 1 {
            return stream::<S, InRegisters<F>, 1, 1>(s, strip, tokens, tile, scratch);
        }
    } else if const { S::REGISTERS >= 8 } {
        match tokens.count {
            // With several streams, the processor's own prefetcher helps, and hints overshoot the strip by less.
            1 => {
                return if const { S::REGISTERS >= 32 } {
                    stream::<S, InRegisters<F>, 4, 1>(s, strip, tokens, tile, scratch)
                } else {
                    stream::<S, InRegisters<F>, 2, 1>(s, strip, tokens, tile, scratch)
                };
            }
            2 => return stream::<S, InRegisters<F>, 1, 2>(s, strip, tokens, tile, scratch),
            count if count <= streamed_tokens::<S, F::Kind>() => {
                return stream::<S, InRegisters<F>, 1, 4>(s, strip, tokens, tile, scratch);
            }
            _ => {}
        }
    }
    if const { folds::<S, F>() } {
        unpacked::<S, F, true, true>(s, strip, tokens, tile, scratch);
    } else if const { offset::<S, F>() != 0 } {
        unpacked::<S, F, false, true>(s, strip, tokens, tile, scratch);
    } else {
        unpacked::<S, F, false, false>(s, strip, tokens, tile, scratch);
    }
}

fn unpacked<S: Simd, F: Quantized, const FOLDED: bool, const IS_OFFSET: bool>(
    s: S,
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    scratch: Scratch,
) {
    // The largest tiles that fit the registers.
    let walk = if const { S::REGISTERS < 8 } || const { F::IS_COSTLY } && tokens.count <= 2 {
        gemm::<S, _, 2, 1>
    } else if const { S::REGISTERS >= 32 && FOLDED } {
        gemm::<S, _, 4, 6>
    } else if const { S::REGISTERS >= 32 } {
        gemm::<S, _, 2, 6>
    } else if const { S::WIDE_SUMS } {
        gemm::<S, _, 1, 6>
    } else if const { in_words::<S, F::Kind>() } {
        gemm::<S, _, 1, 4>
    } else {
        gemm::<S, _, 1, 3>
    };
    walk(s, OfUnpacked::<F::Kind, FOLDED, IS_OFFSET>(PhantomData), unpack::<S, F>, strip, tokens, tile, scratch);
}

struct InRegisters<F>(F);

impl<S: Simd, F: Quantized> Streamed<S> for InRegisters<F> {
    type Format = F;
    const RECORD: usize = record_len::<S, F::Kind>();

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        s: S,
        slabs: [&[u8]; P],
        records: &[i32],
        mut ahead: usize,
    ) -> [[S::Float; P]; R] {
        let mut indices = *NO_INDICES;
        let first = Packed::<S, F>::new(s, slabs[0], &mut indices);
        assert!(P == 1 || !F::IS_COSTLY, "all panels have the first one's indices");
        let weights = array!(p < P => first.with_bytes(slabs[p]));
        multiply::<S, F::Kind, _, P, R>(s, weights, records, first.runs(), &mut ahead)
    }
}

struct OfUnpacked<K, const FOLDED: bool, const IS_OFFSET: bool>(PhantomData<K>);

impl<S: Simd, K: Kind, const FOLDED: bool, const IS_OFFSET: bool> Cached<S> for OfUnpacked<K, FOLDED, IS_OFFSET> {
    type Unpacked = Unpacked;
    const RECORD: usize = record_len::<S, K>();
    const STEPS: usize = SLAB / K::RUN;

    #[inline(always)]
    fn add<const P: usize, const R: usize>(&mut self, s: S, round: Round<Unpacked, P>, target: Target<P, R>) {
        let weights = array!(p < P => InCache::<S, IS_OFFSET>(s, &round.unpacked[p]));
        if FOLDED {
            multiply_folded::<S, K, _, P, R>(s, weights, round.records, round.ahead, target);
        } else {
            target.add(s, multiply::<S, K, _, P, R>(s, weights, round.records, round.columns / K::RUN, round.ahead));
        }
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
fn multiply<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    runs: usize,
    ahead: &mut W::Ahead,
) -> [[S::Float; P]; R] {
    let len = const { record_len::<S, K>() };
    let runs = if K::HAS_RUN_SCALES { SLAB / K::RUN } else { runs.min(SLAB / K::RUN) };
    let float = |token: usize, at: usize| cast::<i32, f32>(records[token * len + at]);
    let mut totals = [[s.zero(); P]; R];
    let mut exact = [[s.splat_int(0); P]; R];
    // Of two runs, each knows which half of a byte or of 32 values it has.
    if const { R == 1 && K::HAS_RUN_SCALES && (P == 1 || S::REGISTERS == 8) } {
        for pair in 0..SLAB / K::RUN / 2 {
            unroll!(run < 2 => {
                add_run::<S, K, W, P, R>(s, weights, records, 2 * pair + run, ahead, &mut totals, &mut exact);
            });
        }
    } else {
        for run in 0..runs {
            add_run::<S, K, W, P, R>(s, weights, records, run, ahead, &mut totals, &mut exact);
        }
    }
    if const { in_words::<S, K>() } {
        each!(r < R, p < P => totals[r][p] = s.mul(totals[r][p], s.splat(float(r, SCALES))));
    } else if K::HAS_RUN_SCALES {
        each!(r < R, p < P => {
            totals[r][p] = s.mul(if S::WIDE_SUMS { totals[r][p] } else { s.to_float(exact[r][p]) }, weights[p].scale(0));
        });
        add_run_minimums::<S, K, W, P, R>(s, weights, records, &mut totals);
        each!(r < R, p < P => totals[r][p] = s.mul(totals[r][p], s.splat(float(r, SCALES))));
    } else if K::HAS_MINIMUM {
        for run in 0..runs {
            each!(r < R, p < P => {
                totals[r][p] = s.mul_add(weights[p].minimum(run), s.splat(float(r, SUMS + run)), totals[r][p]);
            });
        }
    }
    totals
}

/// Adds what the runs' minimums contribute, if there are any, to totals that still lack their tokens' scales.
#[inline(always)]
pub(super) fn add_run_minimums<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    totals: &mut [[S::Float; P]; R],
) {
    if !K::HAS_MINIMUM {
        return;
    }
    let mut sums = [[s.splat_int(0); P]; R];
    unroll!(pair < SLAB / 2 / K::RUN => {
        let mut minimums = [s.splat_int(0); P];
        for p in 0..P {
            minimums[p] = weights[p].run_minimums(pair);
        }
        each!(r < R, p < P => {
            let values = s.splat_int(records[r * const { record_len::<S, K>() } + SUMS + pair]);
            sums[r][p] = s.pin(s.dot_words(sums[r][p], minimums[p], values));
        });
    });
    each!(r < R, p < P => totals[r][p] = s.mul_add(s.to_float(sums[r][p]), weights[p].minimum(0), totals[r][p]));
}

/// Adds the products of codes that their runs' scales are folded into.
#[inline(always)]
fn multiply_folded<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    ahead: &mut W::Ahead,
    mut target: Target<P, R>,
) {
    let len = const { record_len::<S, K>() };
    let mut sums = [[s.splat_int(0); P]; R];
    if !S::SIGNED_CODES {
        each!(r < R, p < P => sums[r][p] = s.splat_int(records[r * len + SLAB_START]));
    }
    for run in 0..SLAB / K::RUN {
        W::prefetch(weights, run, ahead);
        sums = dot_bytes::<S, K, W, P, R>(s, weights, records, run, sums);
    }
    // Token by token, as the sums leave few registers.
    unroll!(r < R => {
        let mut totals = [[s.zero(); P]];
        for p in 0..P {
            totals[0][p] = s.mul(s.to_float(sums[r][p]), s.sub(s.zero(), weights[p].scale(0)));
        }
        add_run_minimums::<S, K, W, P, 1>(s, weights, &records[r * len..], &mut totals);
        for p in 0..P {
            target.add_one(s, r, p, s.mul(totals[0][p], s.splat(cast(records[r * len + SCALES]))));
        }
    });
}

/// Adds one run to `totals`, or to `exact` where sums are words and the run's scale is an integer.
#[inline(always)]
fn add_run<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
    ahead: &mut W::Ahead,
    totals: &mut [[S::Float; P]; R],
    exact: &mut [[S::Int; P]; R],
) {
    let len = const { record_len::<S, K>() };
    W::prefetch(weights, run, ahead);
    if const { widens_groups::<S, K>() } {
        return add_groups::<S, K, W, P, R>(s, weights, records, run, exact);
    }
    let mut sums;
    if const { in_words::<S, K>() } {
        sums = dot_words::<S, K, W, P, R>(s, weights, records, run);
    } else {
        sums = [[s.splat_int(0); P]; R];
        if W::IS_OFFSET {
            each!(r < R, p < P => sums[r][p] = s.splat_int(records[r * len + STARTS + run]));
        }
        sums = dot_bytes::<S, K, W, P, R>(s, weights, records, run, sums);
        if !S::WIDE_SUMS && !K::HAS_RUN_SCALES {
            each!(r < R, p < P => sums[r][p] = s.dot_words(s.splat_int(0), sums[r][p], s.splat_int(0x0001_0001)));
        }
    }
    for p in 0..P {
        // Once for all tokens: no load is shared across a pin.
        let (scale, run_scale) = (weights[p].scale(run), weights[p].run_scale(run));
        for r in 0..R {
            if const { in_words::<S, K>() } {
                totals[r][p] = s.mul_add(s.to_float(sums[r][p]), scale, totals[r][p]);
            } else if !K::HAS_RUN_SCALES {
                let scale = s.mul(scale, s.splat(cast(records[r * len + SCALES + run * K::RUN / 32])));
                totals[r][p] = s.mul_add(s.to_float(sums[r][p]), scale, totals[r][p]);
            } else if S::WIDE_SUMS {
                totals[r][p] = s.mul_add(s.to_float(sums[r][p]), s.as_float(run_scale), totals[r][p]);
            } else {
                // One instruction both widens the sum and scales it.
                exact[r][p] = s.pin(s.dot_words(exact[r][p], sums[r][p], run_scale));
            }
        }
    }
}

/// Adds one run to `exact` as many groups at a time as fit words, and takes off what the codes' offset adds.
#[inline(always)]
fn add_groups<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
    exact: &mut [[S::Int; P]; R],
) {
    let (len, zero) = (const { record_len::<S, K>() }, s.splat_int(0));
    for p in 0..P {
        let (scale, mut held, mut sums) = (weights[p].run_scale(run), [zero; 3], [zero; R]);
        if W::IS_OFFSET {
            let offset = s.mul_words(scale, weights[p].negated_offset());
            for r in 0..R {
                exact[r][p] = s.dot_words(exact[r][p], offset, s.splat_int(records[r * len + STARTS + run]));
            }
        }
        unroll!(group < K::RUN / 4 => {
            let codes = weights[p].bytes::<K>(run, group, &mut held);
            for r in 0..R {
                let values = s.splat_int(records[r * len + VALUES + run * (K::RUN / 4) + group]);
                sums[r] = s.pin(s.dot_bytes(sums[r], codes, values));
                if (group + 1).is_multiple_of(K::GROUPS_IN_WORDS) {
                    (exact[r][p], sums[r]) = (s.pin(s.dot_words(exact[r][p], sums[r], scale)), zero);
                }
            }
        });
    }
}

/// Adds one run's codes times 8-bit values to `sums`. In words they may wrap on the way, but the result fits.
#[inline(always)]
fn dot_bytes<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
    mut sums: [[S::Int; P]; R],
) -> [[S::Int; P]; R] {
    let len = const { record_len::<S, K>() };
    if const { W::IS_PAIRED } {
        return dot_pairs::<S, K, W, P, R>(s, weights, records, run, sums);
    }
    let mut held = [[s.splat_int(0); 3]; P];
    unroll!(group < K::RUN / 4 => {
        let mut codes = [s.splat_int(0); P];
        for p in 0..P {
            codes[p] = weights[p].bytes::<K>(run, group, &mut held[p]);
        }
        each!(r < R, p < P => {
            let values = s.splat_int(records[r * len + VALUES + run * (K::RUN / 4) + group]);
            sums[r][p] = s.pin(s.dot_bytes(sums[r][p], codes[p], values));
        });
    });
    sums
}

/// Adds one run's products to `sums`, for two tokens and two groups at a time. A last odd token is its own partner.
#[inline(always)]
fn dot_pairs<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
    mut sums: [[S::Int; P]; R],
) -> [[S::Int; P]; R] {
    let (len, first) = (const { record_len::<S, K>() }, VALUES + run * (K::RUN / 4));
    let partner = |pair: usize| (2 * pair + 1).min(R - 1);
    let (mut pairs, count) = ([[[s.splat_int(0); 2]; P]; R], R.div_ceil(2));
    each!(pair < count, p < P => pairs[pair][p] = s.pair_sums([sums[2 * pair][p], sums[partner(pair)][p]]));
    unroll!(step < K::RUN / 8 => {
        each!(pair < count, p < P => {
            let held = &mut [s.splat_int(0); 3];
            let codes = [weights[p].bytes::<K>(run, 2 * step, held), weights[p].bytes::<K>(run, 2 * step + 1, held)];
            let [a, b] = [2 * pair * len + first + 2 * step, partner(pair) * len + first + 2 * step];
            let both = s.dot_pairs(pairs[pair][p], codes, [[records[a], records[a + 1]], [records[b], records[b + 1]]]);
            pairs[pair][p] = [s.pin(both[0]), s.pin(both[1])];
        });
    });
    each!(pair < count, p < P => [sums[2 * pair][p], sums[partner(pair)][p]] = s.pair_sums(pairs[pair][p]));
    sums
}

/// One run's sums of 16-bit codes times 16-bit values.
#[inline(always)]
fn dot_words<S: Simd, K: Kind, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
) -> [[S::Int; P]; R] {
    let (mut sums, mut held) = ([[s.splat_int(0); P]; R], [[s.splat_int(0); 3]; P]);
    unroll!(group < K::RUN / 4 => {
        for p in 0..P {
            for (half, codes) in weights[p].words::<K>(run, group, &mut held[p]).into_iter().enumerate() {
                for r in 0..R {
                    let values = records[r * Form::Words.record_len() + VALUES + K::RUN / 2 * run + 2 * group + half];
                    sums[r][p] = s.pin(s.dot_words(sums[r][p], codes, s.splat_int(values)));
                }
            }
        }
    });
    sums
}
