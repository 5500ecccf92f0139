//! Prepares a product's input, once for all of its weights' rows.
//!
//! Each token has one *record* for each slab: a header, then the values in the form that the weights want. Records
//! are ordered by slab and then by token, so a kernel reads them in one stream.

use super::panel::SLAB;
use crate::simd::math::ROUNDER;
use crate::simd::{Floats, Halves, LANES, Simd, Token};
use bytemuck::{cast, cast_slice, cast_slice_mut};

/// Where the parts of a record start, in 32-bit units: a scale for each block of values,
pub(super) const SCALES: usize = 0;
/// if there is one block, the value that a sum over the whole slab starts from, for codes with an offset of 128,
pub(super) const SLAB_START: usize = 1;
/// for each run the value that its integer sum starts from,
pub(super) const STARTS: usize = 8;
/// for each run the sum of its values, which multiplies the weights' minimum,
///
/// These are floats if each run has a scale of its own. Otherwise they are words, with each four ordered 0, 2, 1, 3.
pub(super) const SUMS: usize = 24;
/// and the values. They and each record start on a cache line.
pub(super) const VALUES: usize = 32;

/// The form of the values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Floats,
    /// 8 bits, with one scale for every `block`. Starts cancel the weights' `offset`, so no kernel subtracts it.
    Bytes {
        block: usize,
        run: usize,
        offset: i32,
    },
    /// 16 bits, with one scale for all. Each four are ordered 0, 2, 1, 3, as the weights' bytes widen.
    Words,
    /// Rounded to `bf16`, and followed by zeros where a row ends.
    #[cfg(target_arch = "x86_64")]
    Bf16,
}

impl Form {
    /// A record's length, in 32-bit units.
    pub(super) const fn record_len(self) -> usize {
        VALUES
            + match self {
                Self::Floats => SLAB,
                Self::Bytes { .. } => SLAB / 4,
                Self::Words => SLAB / 2,
                #[cfg(target_arch = "x86_64")]
                Self::Bf16 => SLAB / 2,
            }
    }

    /// Fills one record from at most a slab's values.
    pub(super) fn prepare(self, token: Token, values: &[f32], record: &mut [i32]) {
        match self {
            Self::Floats => record[VALUES..][..values.len()].copy_from_slice(cast_slice(values)),
            Self::Bytes { block, run, offset } => {
                with_simd!(token, |s| vectorized!(s, to_bytes(s, values, block, run, offset, record)));
            }
            Self::Words => with_simd!(token, |s| vectorized!(s, to_words(s, values, record))),
            #[cfg(target_arch = "x86_64")]
            Self::Bf16 => with_simd!(token, |s| vectorized!(s, {
                let (rounded, rest) = cast_slice_mut::<_, u16>(&mut record[VALUES..]).split_at_mut(values.len());
                for (rounded, &value) in rounded.iter_mut().zip(values) {
                    *rounded = half::bf16::from_f32(value).to_bits();
                }
                rest.fill(0);
            })),
        }
    }
}

/// 32 values.
type Part = [Floats; 2];

fn parts(values: &[f32]) -> &[Part] {
    values.as_chunks().0.as_chunks().0
}

/// The scale that maps the greatest magnitude to `limit`, and its inverse.
#[inline(always)]
fn scale_and_inverse<S: Simd>(s: S, parts: &[Part], limit: f32) -> (f32, S::Float) {
    // Below this the inverse would overflow, and the values count as zeros.
    const NEGLIGIBLE: f32 = 1e-33;
    // Magnitudes order like their bits, with NaN above all, so it is not lost.
    let mut peaks = s.splat_int(0);
    for values in parts.as_flattened() {
        peaks = s.max_lanes(peaks, s.and(s.to_bits(s.load(values)), s.splat_int(i32::MAX)));
    }
    let peak: f32 = cast(cast::<_, [i32; LANES]>(s.store_int(peaks)).into_iter().fold(0, i32::max));
    (peak * (1.0 / limit), s.splat(if peak > NEGLIGIBLE { limit / peak } else { 0.0 }))
}

/// The nearest integers to the scaled values, as words.
#[inline(always)]
fn round<S: Simd>(s: S, part: &Part, inverse: S::Float) -> S::Int {
    let (rounder, mut lanes) = (s.splat(ROUNDER), [s.splat_int(0); 2]);
    for half in 0..2 {
        lanes[half] = s.sub_lanes(s.to_bits(s.mul_add(s.load(&part[half]), inverse, rounder)), s.to_bits(rounder));
    }
    s.narrow_lanes(lanes[0], lanes[1])
}

#[inline(always)]
fn to_bytes<S: Simd>(s: S, values: &[f32], block: usize, run: usize, offset: i32, record: &mut [i32]) {
    let (header, bytes) = record.split_at_mut(VALUES);
    let groups: &mut [Halves] = cast_slice_mut(&mut bytes[..SLAB / 4]);
    let mut scales = [0.0; SLAB / 32];
    if block == SLAB {
        let inverse;
        (scales[0], inverse) = scale_and_inverse(s, parts(values), 127.0);
        for (part, bytes) in parts(values).iter().zip(&mut *groups) {
            *bytes = s.narrow_words(round(s, part, inverse));
        }
    } else {
        for ((part, bytes), scale) in parts(values).iter().zip(&mut *groups).zip(&mut scales) {
            let inverse;
            (*scale, inverse) = scale_and_inverse(s, &[*part], 127.0);
            *bytes = s.narrow_words(round(s, part, inverse));
        }
    }
    header[SCALES..STARTS].copy_from_slice(cast_slice(&scales));

    // Multiplying by ones gives each group's sum in the form in which the kernels keep theirs.
    let mut sums = [[0u8; 64]; SLAB / 64];
    for (sums, bytes) in sums.iter_mut().zip(cast_slice(groups)) {
        *sums = s.store_int(s.dot_bytes(s.splat_int(0), s.splat_int(0x0101_0101), s.load_int(bytes)));
    }
    let sums: [[i32; 4]; SLAB / 16] = cast(sums);
    let mut runs = [0; SLAB / 16];
    for index in 0..SLAB / 16 {
        runs[index] = sums[index].into_iter().fold(0, add::<S>);
    }
    if run == 32 {
        runs = std::array::from_fn(|index| add::<S>(runs[2 * index % 16], runs[(2 * index + 1) % 16]));
    }
    let mut totals = [0; SLAB / 16];
    for index in 0..SLAB / 16 {
        let [low, high]: [i16; 2] = cast(runs[index]);
        (totals[index], header[STARTS + index]) = match S::WIDE_SUMS {
            true => (runs[index], -offset * runs[index]),
            false => (i32::from(low) + i32::from(high), cast([low, high].map(|sum| sum.wrapping_mul(-offset as i16)))),
        };
    }
    for index in 0..VALUES - SUMS {
        let first = index / 2 * 4 + index % 2;
        header[SUMS + index] = match block {
            SLAB => cast([totals[first] as i16, totals[first + 2] as i16]),
            _ => cast(totals[index] as f32 * scales[index]),
        };
    }
    if block == SLAB {
        // Runs of 32 are listed twice.
        header[SLAB_START] = totals.iter().sum::<i32>() * if run == 32 { -64 } else { -128 };
    }
}

/// Adds two sums of [`Simd::dot_bytes`].
#[inline(always)]
fn add<S: Simd>(a: i32, b: i32) -> i32 {
    let (a_words, b_words): ([i16; 2], [i16; 2]) = (cast(a), cast(b));
    if S::WIDE_SUMS { a + b } else { cast([a_words[0] + b_words[0], a_words[1] + b_words[1]]) }
}

#[inline(always)]
fn to_words<S: Simd>(s: S, values: &[f32], record: &mut [i32]) {
    let (header, record) = record.split_at_mut(VALUES);
    let order = s.repeat([0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]);
    let (scale, inverse) = scale_and_inverse(s, parts(values), i16::MAX.into());
    header[SCALES] = cast(scale);
    for (part, into) in parts(values).iter().zip(cast_slice_mut(record)) {
        *into = s.store_int(s.shuffle(round(s, part, inverse), order));
    }
}
