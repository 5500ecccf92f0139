//! Products with float weights: one multiply-add for each weight and token, converting in registers.

use super::activations::{Form, VALUES};
use super::formats::{Block, floats::Float};
use super::panel::{SLAB, SLAB_BYTES};
use super::slab::PREFETCH_BYTES;
use super::strip::{Strip, Sums, Target, Tokens, prefetch_after};
use crate::region::Scratch;
use crate::simd::{LANES, Simd, prefetch};
use std::array::from_fn;

const RECORD: usize = Form::Floats.record_len();
/// Columns in one round of the inner loop.
const ROUND: usize = 4;

pub(super) fn run<S: Simd, F: Float>(s: S, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    let kernel = match tokens.count {
        // Several panels give few tokens enough independent sums, and several streams from memory.
        1 => stream::<S, F, 4, 1>,
        2 => stream::<S, F, 2, 2>,
        _ if const { S::REGISTERS < 8 } => gemm::<S, F, 2, 2>,
        3 | 4 => stream::<S, F, 1, 4>,
        _ if const { S::REGISTERS >= 32 } => gemm::<S, F, 4, 6>,
        7 | 8 => gemm::<S, F, 1, 4>,
        _ => gemm::<S, F, 1, 6>,
    };
    kernel(s, strip, tokens, tile, scratch);
}

/// For at most `R` tokens: reads each panel from its start to its end.
fn stream<S: Simd, F: Float, const P: usize, const R: usize>(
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
                let mut weights: [&[u8]; P] = [&[]; P];
                for (p, spare) in spares.iter_mut().enumerate() {
                    weights[p] = panels[p].slab::<F>(slab, spare);
                }
                let records = tokens.records(slab, 0, R, RECORD);
                Target::<P, R>::new(tile, 0, &panels).add(s, multiply::<S, F, P, R>(s, weights, records, P == 1));
            }
        }
    });
}

/// Goes slab by slab, so that the tokens' records come from the second-level cache for all panels but the first.
fn gemm<S: Simd, F: Float, const P: usize, const R: usize>(
    s: S,
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    mut scratch: Scratch,
) {
    let mut spares: [&mut [u8]; P] = from_fn(|_| scratch.take(SLAB_BYTES));
    let tiles = tokens.count.div_ceil(R);
    vectorized!(s, {
        for slab in 0..strip.slabs() {
            for (group, panels) in strip.groups::<P>().enumerate() {
                let mut weights: [&[u8]; P] = [&[]; P];
                for (p, spare) in spares.iter_mut().enumerate() {
                    weights[p] = panels[p].slab::<F>(slab, spare);
                }
                for index in 0..tiles {
                    panels.iter().for_each(|panel| panel.prefetch::<F>(slab + 1, index, tiles));
                    let records = tokens.records(slab, index * R, R, RECORD);
                    if group == 0 {
                        prefetch_after(records, 0..size_of_val(records) / 64);
                    }
                    Target::<P, R>::new(tile, index * R, &panels)
                        .add(s, multiply::<S, F, P, R>(s, weights, records, false));
                }
            }
        }
    });
}

/// The products of `P` slabs of weights with `R` tokens' records.
#[inline(always)]
fn multiply<S: Simd, F: Float, const P: usize, const R: usize>(
    s: S,
    weights: [&[u8]; P],
    records: &[i32],
    prefetches: bool,
) -> [[S::Float; P]; R] {
    let size = LANES * F::BYTES;
    let mut sums = [[s.zero(); P]; R];
    let mut first = 0;
    if weights[0].len() == SLAB * size {
        let weights: [_; P] = from_fn(|p| &weights[p][..SLAB * size]);
        for round in 0..SLAB / ROUND {
            unroll!(column < ROUND => {
                if prefetches && (column * size).is_multiple_of(64) {
                    prefetch(weights[0].as_ptr().wrapping_add((round * ROUND + column) * size + PREFETCH_BYTES));
                }
                add_column::<S, F, P, R>(s, weights, records, round * ROUND + column, &mut sums);
            });
        }
        first = SLAB;
    }
    for column in first..weights[0].len() / size {
        add_column::<S, F, P, R>(s, weights, records, column, &mut sums);
    }
    sums
}

#[inline(always)]
fn add_column<S: Simd, F: Float, const P: usize, const R: usize>(
    s: S,
    weights: [&[u8]; P],
    records: &[i32],
    column: usize,
    sums: &mut [[S::Float; P]; R],
) {
    let size = LANES * F::BYTES;
    let mut vectors = [s.zero(); P];
    for p in 0..P {
        vectors[p] = F::value(Block { s, bytes: &weights[p][column * size..][..size] });
    }
    for r in 0..R {
        let value = s.splat(bytemuck::cast(records[r * RECORD + VALUES + column % SLAB]));
        for p in 0..P {
            sums[r][p] = s.pin_float(s.mul_add(vectors[p], value, sums[r][p]));
        }
    }
}
