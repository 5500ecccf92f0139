//! A lone token's products with `iq4_nl` and `iq4_xs` weights, where byte products are summed in words.
//!
//! Their levels need a whole byte, so for several tokens they are widened to words. For one, that costs more than the
//! products do. Here two shuffles give each level's nibbles instead, and each of those is multiplied as in `q4_0`.

use super::activations::{Form, SCALES, STARTS, VALUES};
use super::formats::tables::{IQ4_NL, IQ4_XS, Iq4};
use super::formats::{Kind, NO_INDICES};
use super::panel::SLAB;
use super::slab::{Packed, Slab};
use super::strip::{Strip, Sums, Tokens};
use super::walk::{Streamed, stream};
use crate::region::Scratch;
use crate::simd::Simd;
use bytemuck::cast;
use tensorite_base::DType;
use tensorite_quant::IQ4_NL_VALUES;

const RUN: usize = 32;
/// A level is `16 · (upper - OFFSET) + lower`.
const OFFSET: i32 = 8;

type Kernel<S> = fn(S, &Strip, Tokens, &mut [Sums], Scratch);

pub(super) fn select<S: Simd>(dtype: DType) -> Option<(Form, Kernel<S>)> {
    let form = |block| Form::Bytes { block, run: RUN, offset: OFFSET };
    if const { S::WIDE_SUMS } {
        None
    } else {
        match dtype {
            DType::IQ4_NL => Some((form(RUN), run::<S, IQ4_NL>)),
            DType::IQ4_XS => Some((form(SLAB), run::<S, IQ4_XS>)),
            _ => None,
        }
    }
}

/// An expert may still get several tokens.
fn run<S: Simd, F: Iq4>(s: S, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    for token in 0..tokens.count {
        let own = Tokens { records: &tokens.records[token * RECORD..], count: 1, ..tokens };
        stream::<S, InNibbles<F>, 4, 1>(s, strip, own, &mut tile[token..], Scratch(scratch.0));
    }
}

const RECORD: usize = Form::Bytes { block: SLAB, run: RUN, offset: OFFSET }.record_len();

struct InNibbles<F>(F);

impl<S: Simd, F: Iq4> Streamed<S> for InNibbles<F> {
    type Format = F;
    const RECORD: usize = RECORD;

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        s: S,
        slabs: [&[u8]; P],
        record: &[i32],
        mut ahead: usize,
    ) -> [[S::Float; P]; R] {
        let (mut indices, zero) = (*NO_INDICES, s.splat_int(0));
        let first = Packed::<S, F>::new(s, slabs[0], &mut indices);
        let levels = s.add_bytes(s.repeat(cast(IQ4_NL_VALUES)), s.repeat([16 * OFFSET as u8; 16]));
        let tables = [s.bit_field(levels, 4, 4, 0), s.bit_field(levels, 0, 4, 0)];
        let (mut totals, mut exact) = ([s.zero(); P], [zero; P]);
        for run in 0..first.runs() {
            unroll!(p < P => {
                let (weights, mut sums) = (first.with_bytes(slabs[p]), [s.splat_int(record[STARTS + run]), zero]);
                Slab::prefetch([weights], run, &mut ahead);
                unroll!(group < RUN / 4 => {
                    let places = F::places(weights.block(run), run, group);
                    let values = s.splat_int(record[VALUES + run * (RUN / 4) + group]);
                    for half in 0..2 {
                        sums[half] = s.pin(s.dot_bytes(sums[half], s.shuffle(tables[half], places), values));
                    }
                });
                let lower = if F::Kind::HAS_RUN_SCALES { weights.run_scale_words(run) } else { s.splat_int(0x0001_0001) };
                let upper = s.mul_words(lower, s.splat_int(0x0010_0010));
                let sum = s.dot_words(s.dot_words(zero, sums[0], upper), sums[1], lower);
                if F::Kind::HAS_RUN_SCALES {
                    exact[p] = s.pin(s.add_lanes(exact[p], sum));
                } else {
                    let scale = s.mul(weights.scale(run), s.splat(cast(record[SCALES + run])));
                    totals[p] = s.mul_add(s.to_float(sum), scale, totals[p]);
                }
            });
        }
        for p in (0..P).filter(|_| F::Kind::HAS_RUN_SCALES) {
            let scale = F::scale(first.with_bytes(slabs[p]).block(0), 0);
            totals[p] = s.mul(s.to_float(exact[p]), s.mul(scale, s.splat(cast(record[SCALES]))));
        }
        [totals; R]
    }
}
