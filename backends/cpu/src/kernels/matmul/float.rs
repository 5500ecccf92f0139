//! Products with float weights: one multiply-add for each weight and token, converting in registers.

use super::activations::{Form, VALUES};
use super::formats::{Block, floats::Float};
use super::integer::accumulate;
use super::panel::{SLAB, SLAB_BYTES};
use super::slab::PREFETCH_BYTES;
use super::strip::{Strip, Tile, Tokens};
use crate::region::Scratch;
use crate::simd::{LANES, Simd, prefetch};

pub(super) fn run<S: Simd, F: Float>(s: S, strip: Strip, tokens: Tokens, tile: Tile, scratch: Scratch) {
    match tokens.count {
        // Several panels give one token enough independent sums to cover the latency of each.
        1 => tiles::<S, F, 4, 1>(s, strip, tokens, tile, scratch),
        2 => tiles::<S, F, 2, 2>(s, strip, tokens, tile, scratch),
        _ if const { S::REGISTERS >= 32 } => tiles::<S, F, 4, 6>(s, strip, tokens, tile, scratch),
        _ if const { S::REGISTERS < 8 } => tiles::<S, F, 2, 2>(s, strip, tokens, tile, scratch),
        3 | 4 | 7 | 8 => tiles::<S, F, 1, 4>(s, strip, tokens, tile, scratch),
        _ => tiles::<S, F, 1, 6>(s, strip, tokens, tile, scratch),
    }
}

fn tiles<S: Simd, F: Float, const P: usize, const R: usize>(
    s: S,
    strip: Strip,
    tokens: Tokens,
    mut tile: Tile,
    mut scratch: Scratch,
) {
    let spares: &mut [u8] = scratch.take(P * SLAB_BYTES);
    vectorized!(s, {
        for panel in (0..strip.panels()).step_by(P) {
            for slab in 0..strip.slabs() {
                // A last group with too few panels repeats one, into the tile's spare columns.
                let mut weights: [&[u8]; P] = [&[]; P];
                for (index, spare) in spares.chunks_exact_mut(SLAB_BYTES).take(P).enumerate() {
                    weights[index] = strip.slab((panel + index).min(strip.panels() - 1), slab, spare);
                }
                for first in (0..tokens.count).step_by(R) {
                    let records = tokens.records(slab, first, R, Form::Floats.record_len());
                    accumulate(s, multiply::<S, F, P, R>(s, weights, records), &mut tile, first, panel);
                }
            }
        }
    });
}

#[inline(always)]
fn multiply<S: Simd, F: Float, const P: usize, const R: usize>(
    s: S,
    weights: [&[u8]; P],
    records: &[i32],
) -> [[S::Float; P]; R] {
    let size = LANES * F::BYTES;
    let depth = (weights[0].len() / size).min(SLAB);
    let weights: [_; P] = std::array::from_fn(|p| &weights[p][..depth * size]);
    let mut sums = [[s.zero(); P]; R];
    for column in 0..depth {
        let mut vectors = [s.zero(); P];
        for p in 0..P {
            let bytes = &weights[p][column * size..][..size];
            prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES / P));
            vectors[p] = F::value(Block { s, bytes });
        }
        for r in 0..R {
            let value = s.splat(bytemuck::cast(records[r * Form::Floats.record_len() + VALUES + column]));
            for p in 0..P {
                sums[r][p] = s.mul_add(vectors[p], value, sums[r][p]);
            }
        }
    }
    sums
}
