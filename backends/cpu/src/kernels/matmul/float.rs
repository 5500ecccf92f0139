//! Products with float weights: one multiply-add for each weight and token, converting in registers.

use super::activations::{Form, VALUES};
use super::ahead::Ahead;
use super::formats::{Block, NO_INDICES, floats::Float};
use super::panel::SLAB;
use super::slab::PREFETCH_BYTES;
use super::strip::{Strip, Sums, Target, Tokens};
use super::walk::{Cached, Round, Streamed, by_tokens, gemm, stream};
use crate::region::Scratch;
use crate::simd::{LANES, Simd, prefetch};
use std::marker::PhantomData;

const RECORD: usize = Form::Floats.record_len();
/// Columns in one round of the inner loop.
const ROUND: usize = 4;
/// Such rounds between two steps of an [`Ahead`].
const ROUNDS_IN_STEP: usize = 2;

pub(super) fn run<S: Simd, F: Float>(s: S, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    let kernel = Floats::<F>(PhantomData);
    match tokens.count {
        // Several panels give few tokens enough independent sums, and several streams from memory.
        1 => stream::<S, Floats<F>, 4, 1>(s, strip, tokens, tile, scratch),
        2 => stream::<S, Floats<F>, 2, 2>(s, strip, tokens, tile, scratch),
        _ if const { S::REGISTERS < 8 } => gemm::<S, _, 2, 2>(s, kernel, keep, strip, tokens, tile, scratch),
        // An adapter's matrix is too narrow for four panels.
        _ if const { S::REGISTERS >= 32 } && strip.rows <= 2 * LANES => {
            gemm::<S, _, 1, 12>(s, kernel, keep, strip, tokens, tile, scratch)
        }
        _ if const { S::REGISTERS >= 32 } => gemm::<S, _, 4, 6>(s, kernel, keep, strip, tokens, tile, scratch),
        _ => by_tokens::<S, _, 1, 6>(s, kernel, strip, tokens, tile, scratch),
    }
}

/// Converting in registers is free beside the multiplications, so nothing is unpacked.
fn keep<S>(_: S, _: &[u8], (): &mut ()) {}

struct Floats<F>(PhantomData<F>);

impl<S: Simd, F: Float> Streamed<S> for Floats<F> {
    type Format = F;
    const RECORD: usize = RECORD;

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        s: S,
        slabs: [&[u8]; P],
        records: &[i32],
        _: usize,
    ) -> [[S::Float; P]; R] {
        // These slabs are long, so the hints keep to a short distance of their own.
        multiply::<S, F, P, R>(s, slabs, records, None)
    }
}

impl<S: Simd, F: Float> Cached<S> for Floats<F> {
    type Unpacked = ();
    const RECORD: usize = RECORD;
    const STEPS: usize = SLAB / ROUND / ROUNDS_IN_STEP;

    #[inline(always)]
    fn add<const P: usize, const R: usize>(&mut self, s: S, round: Round<(), P>, target: Target<P, R>) {
        target.add(s, multiply::<S, F, P, R>(s, round.slabs, round.records, Some(round.ahead)));
    }
}

/// The products of `P` slabs of weights with `R` tokens' records. Without `ahead`, the slabs are streamed.
#[inline(always)]
fn multiply<S: Simd, F: Float, const P: usize, const R: usize>(
    s: S,
    weights: [&[u8]; P],
    records: &[i32],
    mut ahead: Option<&mut Ahead>,
) -> [[S::Float; P]; R] {
    let size = LANES * F::BYTES;
    let mut sums = [[s.zero(); P]; R];
    // Few sums would each wait for its last addition, so odd columns then have their own.
    let (mut odd, splits) = (sums, const { 2 * P * R + 2 <= S::REGISTERS && P * R < 4 });
    let mut first = 0;
    if weights[0].len() == SLAB * size {
        let weights = array!(p < P => &weights[p][..SLAB * size]);
        for round in 0..SLAB / ROUND {
            if let Some(ahead) = ahead.as_mut().filter(|_| round % ROUNDS_IN_STEP == 0) {
                ahead.step::<P>();
            }
            unroll!(column < ROUND => {
                if ahead.is_none() && (column * size).is_multiple_of(64) {
                    for slab in weights {
                        prefetch(slab.as_ptr().wrapping_add((round * ROUND + column) * size + PREFETCH_BYTES / P));
                    }
                }
                let sums = if splits && column % 2 == 1 { &mut odd } else { &mut sums };
                add_column::<S, F, P, R>(s, weights, records, round * ROUND + column, sums);
            });
        }
        for r in (0..R).filter(|_| splits) {
            sums[r] = array!(p < P => s.add(sums[r][p], odd[r][p]));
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
        vectors[p] = F::value(Block { s, bytes: &weights[p][column * size..][..size], indices: NO_INDICES });
    }
    for r in 0..R {
        let value = s.splat(bytemuck::cast(records[r * RECORD + VALUES + column % SLAB]));
        for p in 0..P {
            sums[r][p] = s.pin_float(s.mul_add(vectors[p], value, sums[r][p]));
        }
    }
}
