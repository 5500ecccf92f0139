//! Products with quantized weights, on every instruction set.
//!
//! One body, [`multiply`], takes `P` panels and `R` tokens through a slab, with all sums in registers. Few tokens
//! are bound by memory, so [`stream`] gives it the packed weights and it unpacks in registers. Many are bound by
//! arithmetic, so [`gemm`] unpacks each slab once and every tile of tokens reads that from the cache.

use super::activations::{Form, SCALES, STARTS, SUMS, VALUES};
use super::formats::Quantized;
use super::panel::{SLAB, SLAB_BYTES};
use super::slab::{Packed, Slab, Unpacked, form};
use super::strip::{Strip, Tile, Tokens};
use crate::region::Scratch;
use crate::simd::{Simd, prefetch};
use bytemuck::cast;

/// Up to this many tokens, unpacking again for each tile costs less than a trip through the cache.
const FEW_TOKENS: usize = 16;

pub(super) fn run<S: Simd, F: Quantized>(s: S, strip: Strip, tokens: Tokens, tile: Tile, scratch: Scratch) {
    match tokens.count {
        1 => stream::<S, F, 1>(s, strip, tokens, tile, scratch),
        2 if const { S::REGISTERS >= 8 } => stream::<S, F, 2>(s, strip, tokens, tile, scratch),
        3..=FEW_TOKENS if const { S::REGISTERS >= 8 } => stream::<S, F, 4>(s, strip, tokens, tile, scratch),
        // The largest tiles whose sums, operands and temporaries fit the registers.
        _ if const { S::REGISTERS >= 32 } => gemm::<S, F, 2, 6>(s, strip, tokens, tile, scratch),
        _ if const { S::REGISTERS >= 8 && S::WIDE_SUMS } => gemm::<S, F, 1, 6>(s, strip, tokens, tile, scratch),
        _ if const { S::REGISTERS >= 8 } => gemm::<S, F, 1, 4>(s, strip, tokens, tile, scratch),
        _ => gemm::<S, F, 2, 1>(s, strip, tokens, tile, scratch),
    }
}

fn stream<S: Simd, F: Quantized, const R: usize>(
    s: S,
    strip: Strip,
    tokens: Tokens,
    mut tile: Tile,
    mut scratch: Scratch,
) {
    let spare = scratch.take(SLAB_BYTES);
    vectorized!(s, {
        for panel in 0..strip.panels() {
            for slab in 0..strip.slabs() {
                let weights = Packed::<S, F>::new(s, strip.slab(panel, slab, spare));
                for first in (0..tokens.count).step_by(R) {
                    let records = tokens.records(slab, first, R, const { form::<S, F>().record_len() });
                    let products = multiply::<S, F, _, 1, R>(s, [weights], records, weights.runs());
                    accumulate(s, products, &mut tile, first, panel);
                }
            }
        }
    });
}

fn gemm<S: Simd, F: Quantized, const P: usize, const R: usize>(
    s: S,
    strip: Strip,
    tokens: Tokens,
    mut tile: Tile,
    mut scratch: Scratch,
) {
    let spare = scratch.take(SLAB_BYTES);
    let unpacked: &mut [Unpacked] = scratch.take(P);
    vectorized!(s, {
        let tiles = tokens.count.div_ceil(R);
        for slab in 0..strip.slabs() {
            for panel in (0..strip.panels()).step_by(P) {
                let (mut runs, mut next, mut lines) = (0, [std::ptr::null(); P], 0);
                for index in 0..P {
                    // A last group with too few panels repeats one, into the tile's spare columns.
                    let bytes = strip.slab((panel + index).min(strip.panels() - 1), slab, spare);
                    let packed = Packed::<S, F>::new(s, bytes);
                    packed.unpack(&mut unpacked[index]);
                    (runs, next[index], lines) =
                        (packed.runs(), bytes.as_ptr_range().end, bytes.len().div_ceil(64 * tiles));
                }
                let weights: [_; P] = std::array::from_fn(|index| (s, &unpacked[index]));
                for index in 0..tiles {
                    // The panels' next slabs arrive in the second-level cache while these are multiplied.
                    for line in index * lines..(index + 1) * lines {
                        next.iter().for_each(|next: &*const u8| prefetch(next.wrapping_add(64 * line)));
                    }
                    let records = tokens.records(slab, index * R, R, const { form::<S, F>().record_len() });
                    accumulate(s, multiply::<S, F, _, P, R>(s, weights, records, runs), &mut tile, index * R, panel);
                }
            }
        }
    });
}

#[inline(always)]
pub(super) fn accumulate<S: Simd, const P: usize, const R: usize>(
    s: S,
    products: [[S::Float; P]; R],
    tile: &mut Tile,
    token: usize,
    panel: usize,
) {
    for r in 0..R {
        let sums = tile.at::<P>(token + r, panel);
        for p in 0..P {
            sums[p] = s.store(s.add(s.load(&sums[p]), products[r][p]));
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
        for p in 0..P {
            weights[p].prefetch(run);
        }
        let sums = match const { form::<S, F>() } {
            Form::Words => dot_words::<S, W, P, R>(s, weights, records, run),
            _ => dot_bytes::<S, F, W, P, R>(s, weights, records, run),
        };
        each!(r < R, p < P => {
            let (sum, total) = (sums[r][p], totals[r][p]);
            if F::LEN != SLAB {
                let in_words = !S::WIDE_SUMS && const { !matches!(form::<S, F>(), Form::Words) };
                let sum = if in_words { s.dot_words(s.splat_int(0), sum, s.splat_int(0x0001_0001)) } else { sum };
                let scale = s.mul(weights[p].scale(run), s.splat(float(r, SCALES + run)));
                totals[r][p] = s.mul_add(s.to_float(sum), scale, total);
            } else if S::WIDE_SUMS {
                totals[r][p] = s.mul_add(s.to_float(sum), s.as_float(weights[p].run_scale(run)), total);
            } else {
                // One instruction both widens the sum and scales it.
                exact[r][p] = s.dot_words(exact[r][p], sum, weights[p].run_scale(run));
            }
        });
    }
    if F::LEN == SLAB {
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
///
/// It uses Winograd's inner product of 1968: `w₀x₀ + w₁x₁ = (w₀ + x₁)(w₁ + x₀) - w₀w₁ - x₀x₁`, whose last two terms
/// are known beforehand. That trades every other multiplication for an addition, which more ports can run.
#[inline(always)]
fn dot_words<S: Simd, W: Slab<S>, const P: usize, const R: usize>(
    s: S,
    weights: [W; P],
    records: &[i32],
    run: usize,
) -> [[S::Int; P]; R] {
    let len = Form::Words.record_len();
    // With one or two tokens, the weights' term would cost what it saves.
    let winograd = const { !S::WIDE_SUMS && R > 2 };
    let mut sums = [[s.splat_int(0); P]; R];
    if winograd {
        each!(r < R, p < P => sums[r][p] = s.sub_lanes(s.splat_int(records[r * len + STARTS + run]), weights[p].neighbours(run)));
    }
    unroll!(group < 8 => {
        for p in 0..P {
            let [even, odd] = weights[p].words(run, group);
            for r in 0..R {
                let at = r * len + VALUES + 16 * run + 2 * group;
                let (first, second) = (s.splat_int(records[at]), s.splat_int(records[at + 1]));
                sums[r][p] = s.pin(match winograd {
                    true => s.dot_words(sums[r][p], s.add_words(even, second), s.add_words(odd, first)),
                    false => s.dot_words(s.dot_words(sums[r][p], even, first), odd, second),
                });
            }
        }
    });
    sums
}
