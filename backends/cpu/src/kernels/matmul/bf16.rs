//! Products of `bf16` weights with many tokens that are rounded to `bf16`, on AVX-512 BF16 or AMX. Sums are `f32`.
//!
//! Both take two columns in each lane, so a slab is rearranged into such *pairs* once for all tokens.

use super::activations::{Form, VALUES};
use super::panel::SLAB;
use super::strip::{Strip, Sums, Target, Tokens};
use super::walk::{Cached, Round, gemm};
use crate::region::Scratch;
use crate::simd::amx::{Products, TOKENS, Tiles};
use crate::simd::{Amx, Avx512, Avx512Bf16, Bytes, Halves, LANES, Simd};

/// Up to this many tokens stay in `f32`.
pub(super) const FEW_TOKENS: usize = 16;

const RECORD: usize = Form::Bf16.record_len();
/// Pairs in one round of the inner loop.
const ROUND: usize = 4;

type Pairs = [Bytes; SLAB / 2];

pub(super) fn run(token: Avx512Bf16, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    gemm::<_, _, 2, 12>(token.simd, token, pair, strip, tokens, tile, scratch);
}

pub(super) fn run_on_tiles(amx: Amx, strip: &Strip, tokens: Tokens, tile: &mut [Sums], mut scratch: Scratch) {
    let kernel = OnTiles(amx.tiles(), &mut scratch.take(1)[0]);
    gemm::<_, _, 2, TOKENS>(amx.simd, kernel, pair, strip, tokens, tile, scratch);
}

/// Zeros follow where a row ends.
fn pair<S: Simd>(s: S, slab: &[u8], pairs: &mut Pairs) {
    vectorized!(s, {
        let (columns, zeros): (&[Halves], Halves) = (slab.as_chunks().0, [0; _]);
        for (index, pair) in pairs.iter_mut().enumerate() {
            let [even, odd] = array!(place < 2 => columns.get(2 * index + place).unwrap_or(&zeros));
            *pair = s.store_int(s.or(s.shift_right(s.to_bits(s.load_bf16(even)), 16), s.to_bits(s.load_bf16(odd))));
        }
    })
}

impl Cached<Avx512> for Avx512Bf16 {
    type Unpacked = Pairs;
    const RECORD: usize = RECORD;
    const STEPS: usize = SLAB / 2 / ROUND;

    #[inline(always)]
    fn add<const P: usize, const R: usize>(&mut self, s: Avx512, round: Round<Pairs, P>, target: Target<P, R>) {
        let mut sums = [[s.zero(); P]; R];
        for step in 0..round.columns.min(SLAB).div_ceil(2 * ROUND) {
            round.ahead.step::<P>();
            unroll!(index < ROUND => {
                let (pair, mut weights) = (step % (SLAB / 2 / ROUND) * ROUND + index, [s.splat_int(0); P]);
                for p in 0..P {
                    weights[p] = s.load_int(&round.unpacked[p][pair]);
                }
                for r in 0..R {
                    let values = s.splat_int(round.records[r * RECORD + VALUES + pair]);
                    for p in 0..P {
                        sums[r][p] = s.pin_float(self.dot(sums[r][p], weights[p], values));
                    }
                }
            });
        }
        target.add(s, sums);
    }
}

struct OnTiles<'a>(Tiles<LANES>, &'a mut Products);

impl Cached<Avx512> for OnTiles<'_> {
    type Unpacked = Pairs;
    const RECORD: usize = RECORD;
    const STEPS: usize = 1;

    #[inline(always)]
    fn add<const P: usize, const R: usize>(&mut self, s: Avx512, round: Round<Pairs, P>, mut target: Target<P, R>) {
        assert!(P == 2 && R == TOKENS);
        round.ahead.step::<P>();
        let panels = array!(p < 2 => &round.unpacked[p][..round.columns.div_ceil(2).next_multiple_of(LANES)]);
        self.0.multiply::<true>(&round.records[VALUES..], RECORD, panels, self.1);
        for r in 0..R {
            for p in 0..P {
                target.add_one(s, r, p, s.as_float(s.load_int(&self.1[r][p])));
            }
        }
    }
}
