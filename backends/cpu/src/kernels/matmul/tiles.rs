//! Products with quantized weights on AMX, for many tokens. They round nothing that AVX-512's do not.
//!
//! AMX sums whole rows of bytes and cannot scale on the way, and each sum that it hands to AVX-512 costs as much as
//! 64 products. So where runs have integer scales, codes are multiplied by them beforehand. That takes two bytes, which
//! go in two *planes*, and a slab is then two sums. Where runs have float scales, each run is a sum.

use super::activations::{SCALES, SUMS, VALUES};
use super::formats::{Kind, NO_INDICES, Quantized};
use super::integer::{self, add_run_minimums};
use super::panel::SLAB;
use super::slab::{InCache, Packed, Slab, Unpacked, record_len};
use super::strip::{Strip, Sums, Target, Tokens};
use super::walk::{Cached, Round, gemm};
use crate::region::Scratch;
use crate::simd::amx::{Products, TOKENS, Tiles};
use crate::simd::{Amx, Avx512, Simd};
use bytemuck::cast;
use std::marker::PhantomData;

/// Fewer tokens fill its tiles too badly to gain on AVX-512.
const FEWEST_TOKENS: usize = 2 * TOKENS;
/// Groups in a plane.
const PLANE: usize = SLAB / 4;
/// Sums that are stored before any is scaled. They share the first-level cache with both operands.
const BATCH: usize = 4;

pub(super) fn run<F: Quantized>(amx: Amx, strip: &Strip, tokens: Tokens, tile: &mut [Sums], scratch: Scratch) {
    if tokens.count < FEWEST_TOKENS {
        integer::run::<_, F>(amx.simd, strip, tokens, tile, scratch);
    } else if const { F::Kind::HAS_RUN_SCALES } {
        walk::<F, 16>(amx, strip, tokens, tile, scratch);
    } else if const { F::Kind::RUN == 32 } {
        walk::<F, 8>(amx, strip, tokens, tile, scratch);
    } else {
        walk::<F, 4>(amx, strip, tokens, tile, scratch);
    }
}

fn walk<F: Quantized, const GROUPS: usize>(
    amx: Amx,
    strip: &Strip,
    tokens: Tokens,
    tile: &mut [Sums],
    mut scratch: Scratch,
) {
    let kernel = OnTiles::<F::Kind, GROUPS> { tiles: amx.tiles(), products: scratch.take(BATCH), kind: PhantomData };
    gemm::<_, _, 2, TOKENS>(amx.simd, kernel, unpack::<_, F>, strip, tokens, tile, scratch);
}

/// Leaves signed bytes: the codes, or their products with the runs' scales as `first plane + 256 · second plane`.
fn unpack<S: Simd, F: Quantized>(s: S, slab: &[u8], into: &mut Unpacked) {
    vectorized!(s, {
        let mut indices = *NO_INDICES;
        let packed = Packed::<S, F>::new(s, slab, &mut indices);
        packed.unpack_scales(into);
        for run in 0..packed.runs() {
            let codes = packed.run_codes(run);
            unroll!(group < F::Kind::RUN / 4 => {
                let at = F::Kind::RUN / 4 * run + group;
                let codes = s.add_bytes(codes[group], s.repeat([-F::OFFSET as u8; 16]));
                if F::Kind::HAS_RUN_SCALES {
                    let ([even, odd], scale) = (packed.widened(codes), packed.run_scale_words(run));
                    let [even, odd] = [s.mul_words(even, scale), s.mul_words(odd, scale)];
                    into.codes[at] = s.store_int(interleave(s, even, s.shift_left(odd, 8)));
                    // A low byte from 128 on reads as negative, and the high one makes up for it.
                    let half = s.splat_int(0x0080_0080);
                    let high = interleave(s, s.shift_right(s.add_words(even, half), 8), s.add_words(odd, half));
                    into.codes[PLANE + at] = s.store_int(high);
                } else {
                    into.codes[at] = s.store_int(codes);
                }
            });
        }
    })
}

/// The even bytes of one vector and the odd bytes of another.
#[inline(always)]
fn interleave<S: Simd>(s: S, even: S::Int, odd: S::Int) -> S::Int {
    s.or(s.and(even, s.splat_int(0x00ff_00ff)), s.and(odd, s.splat_int(!0x00ff_00ff)))
}

struct OnTiles<'a, K, const GROUPS: usize> {
    tiles: Tiles<GROUPS>,
    products: &'a mut [Products],
    kind: PhantomData<K>,
}

impl<K: Kind, const GROUPS: usize> Cached<Avx512> for OnTiles<'_, K, GROUPS> {
    type Unpacked = Unpacked;
    const RECORD: usize = record_len::<Avx512, K>();
    const STEPS: usize = 1;

    #[inline(always)]
    fn add<const P: usize, const R: usize>(&mut self, s: Avx512, round: Round<Unpacked, P>, target: Target<P, R>) {
        assert!(P == 2 && R == TOKENS);
        round.ahead.step::<P>();
        if K::HAS_RUN_SCALES { self.by_planes(s, round, target) } else { self.by_runs(s, round, target) }
    }
}

impl<K: Kind, const GROUPS: usize> OnTiles<'_, K, GROUPS> {
    #[inline(always)]
    fn by_planes<const P: usize, const R: usize>(
        &mut self,
        s: Avx512,
        Round { unpacked, records, .. }: Round<Unpacked, P>,
        mut target: Target<P, R>,
    ) {
        for p in 0..P {
            let planes = unpacked[p].codes.split_at(PLANE).into();
            self.tiles.multiply::<false>(&records[VALUES..], Self::RECORD, planes, &mut self.products[p]);
        }
        for p in 0..P {
            let weights = InCache::<_, false>(s, &unpacked[p]);
            for (r, [low, high]) in self.products[p].iter().enumerate() {
                let record = &records[r * Self::RECORD..];
                let sum = s.add_lanes(s.load_int(low), s.shift_left(s.load_int(high), 8));
                let mut total = [[s.mul(s.to_float(sum), weights.scale(0))]];
                add_run_minimums::<_, K, _, 1, 1>(s, [weights], record, &mut total);
                target.add_one(s, r, p, s.mul(total[0][0], s.splat(cast(record[SCALES]))));
            }
        }
    }

    #[inline(always)]
    fn by_runs<const P: usize, const R: usize>(
        &mut self,
        s: Avx512,
        Round { unpacked, records, columns, .. }: Round<Unpacked, P>,
        mut target: Target<P, R>,
    ) {
        for runs in crate::kernels::pieces(0..columns.min(SLAB) / K::RUN, BATCH) {
            for (run, products) in runs.clone().zip(&mut *self.products) {
                let panels = array!(p < 2 => &unpacked[p].codes[GROUPS * run..][..GROUPS]);
                self.tiles.multiply::<false>(&records[VALUES + GROUPS * run..], Self::RECORD, panels, products);
            }
            for r in 0..R {
                let float = |at: usize| cast::<i32, f32>(records[r * Self::RECORD + at]);
                let mut totals = [s.zero(); P];
                for (run, products) in runs.clone().zip(&*self.products) {
                    for p in 0..P {
                        let weights = InCache::<_, false>(s, &unpacked[p]);
                        let scale = s.mul(weights.scale(run), s.splat(float(SCALES + run * K::RUN / 32)));
                        totals[p] = s.mul_add(s.to_float(s.load_int(&products[r][p])), scale, totals[p]);
                        if K::HAS_MINIMUM {
                            totals[p] = s.mul_add(weights.minimum(run), s.splat(float(SUMS + run)), totals[p]);
                        }
                    }
                }
                for p in 0..P {
                    target.add_one(s, r, p, totals[p]);
                }
            }
        }
    }
}
