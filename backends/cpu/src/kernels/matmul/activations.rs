//! Prepares a product's input, once for all of its weights' rows.
//!
//! Each token has one *record* for each slab: a header, then the values in the form that the weights want. Records
//! are ordered by slab and then by token, so a kernel reads them in one stream.

use super::panel::SLAB;
use crate::simd::math::ROUNDER;
use crate::simd::{Simd, Token};
use bytemuck::{cast, cast_slice, cast_slice_mut};

/// Where the parts of a record start, in 32-bit units: a scale for each 32 values,
pub(super) const SCALES: usize = 0;
/// for each run the value that its integer sum starts from,
pub(super) const STARTS: usize = 8;
/// for each run the sum of its values as a float, which multiplies the weights' minimum,
pub(super) const SUMS: usize = 24;
/// and the values.
pub(super) const VALUES: usize = 40;

/// The greatest magnitude of a 16-bit value: 32 products of two such still fit 31 bits.
pub(super) const WORD_LIMIT: f32 = 8191.0;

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
    /// 16 bits, with one scale for every 32. Each four are ordered 0, 2, 1, 3, as the weights' bytes widen.
    Words,
}

impl Form {
    /// A record's length, in 32-bit units.
    pub(super) const fn record_len(self) -> usize {
        VALUES
            + match self {
                Self::Floats => SLAB,
                Self::Bytes { .. } => SLAB / 4,
                Self::Words => SLAB / 2,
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
        }
    }
}

/// The greatest magnitude's bits. As integers they order like the floats, with NaN above all, so it is not lost.
#[inline(always)]
fn peak_bits(values: &[f32; 32]) -> u32 {
    let mut peak = 0;
    for value in values {
        peak = peak.max(value.abs().to_bits());
    }
    peak
}

/// The scale that maps a peak to `limit`, and its inverse.
#[inline(always)]
fn scale_and_inverse(peak_bits: u32, limit: f32) -> (f32, f32) {
    // Below this the inverse would overflow, and the values count as zeros.
    const NEGLIGIBLE: f32 = 1e-34;
    let peak = f32::from_bits(peak_bits);
    (peak * (1.0 / limit), if peak > NEGLIGIBLE { limit / peak } else { 0.0 })
}

#[inline(always)]
fn round(values: &[f32; 32], inverse: f32) -> [i32; 32] {
    let mut rounded = [0; 32];
    for index in 0..32 {
        rounded[index] = ((values[index] * inverse + ROUNDER).to_bits()).wrapping_sub(ROUNDER.to_bits()) as i32;
    }
    rounded
}

#[inline(always)]
fn to_bytes<S: Simd>(s: S, values: &[f32], block: usize, run: usize, offset: i32, record: &mut [i32]) {
    let (header, bytes) = record.split_at_mut(VALUES);
    let parts = values.as_chunks::<32>().0;
    let mut peaks = [0; SLAB / 32];
    for (peak, part) in peaks.iter_mut().zip(parts) {
        *peak = peak_bits(part);
    }
    if block > 32 {
        peaks = [peaks.into_iter().fold(0, u32::max); SLAB / 32];
    }
    let mut scales = [(0.0, 0.0); SLAB / 32];
    for index in 0..SLAB / 32 {
        scales[index] = scale_and_inverse(peaks[index], 127.0);
        header[SCALES + index] = cast(scales[index].0);
    }
    let groups: &mut [[i8; 32]] = cast_slice_mut(&mut bytes[..SLAB / 4]);
    for ((part, bytes), (_, inverse)) in parts.iter().zip(&mut *groups).zip(scales) {
        let rounded = round(part, inverse);
        for index in 0..32 {
            bytes[index] = rounded[index] as i8;
        }
    }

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
    for index in 0..SLAB / 16 {
        let [low, high]: [i16; 2] = cast(runs[index]);
        let (sum, start) = match S::WIDE_SUMS {
            true => (runs[index], -offset * runs[index]),
            false => (i32::from(low) + i32::from(high), cast([low, high].map(|sum| sum.wrapping_mul(-offset as i16)))),
        };
        header[STARTS + index] = start;
        // Runs of 16 occur only in blocks of 256, whose scales are all the same.
        header[SUMS + index] = cast(sum as f32 * scales[index % (SLAB / 32)].0);
    }
}

/// Adds two sums of [`Simd::dot_bytes`].
#[inline(always)]
fn add<S: Simd>(a: i32, b: i32) -> i32 {
    let (a_words, b_words): ([i16; 2], [i16; 2]) = (cast(a), cast(b));
    if S::WIDE_SUMS { a + b } else { cast([a_words[0] + b_words[0], a_words[1] + b_words[1]]) }
}

#[inline(always)]
fn to_words<S: Simd>(_: S, values: &[f32], record: &mut [i32]) {
    let (header, words) = record.split_at_mut(VALUES);
    for (run, (part, words)) in values.as_chunks().0.iter().zip(words.as_chunks_mut::<16>().0).enumerate() {
        let (scale, inverse) = scale_and_inverse(peak_bits(part), WORD_LIMIT);
        let rounded = round(part, inverse);
        let mut neighbours = 0i32;
        for pair in 0..16 {
            let first = pair / 2 * 4 + pair % 2;
            words[pair] = rounded[first] & 0xffff | rounded[first + 2] << 16;
            neighbours = neighbours.wrapping_add(rounded[2 * pair].wrapping_mul(rounded[2 * pair + 1]));
        }
        header[SCALES + run] = cast(scale);
        header[STARTS + run] = neighbours.wrapping_neg();
    }
}
