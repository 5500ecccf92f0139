//! One file for each format: where its fields lie, and what they mean.
//!
//! Decoders round after every `f32` operation, in the order that each file's formula gives. That order is part of the
//! format: it is what makes the results equal to other readers' bit for bit.

mod f8_e4m3;
mod float;
mod iq1_m;
mod iq1_s;
mod iq2_s;
mod iq2_xs;
mod iq2_xxs;
mod iq3_s;
mod iq3_xxs;
pub(crate) mod iq4_nl;
mod iq4_xs;
mod mxfp4;
mod nvfp4;
mod q1_0;
mod q2_0;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;
mod signed;
mod tq1_0;
mod tq2_0;

use crate::search::{Target, tame};
use std::ops::Range;
use tensorite_base::{DType, Error, Result};

/// Converts rows whose sizes the caller has checked.
pub(crate) struct Codec {
    pub(crate) decode: fn(&[u8], &mut [f32]),
    /// The second argument is each value's importance.
    pub(crate) encode: fn(&[f32], Option<&[f32]>, &mut [u8]),
}

pub(crate) fn codec(dtype: DType) -> Result<Codec> {
    // Whether a format searches always, only when it is given importance, or never.
    macro_rules! blocks {
        ($format:ident) => {
            blocks!($format, |values, importance, bytes| search_blocks(values, importance, bytes, $format::encode))
        };
        ($format:ident: searched for importance) => {
            blocks!($format, |values, importance, bytes| match importance {
                Some(_) => search_blocks(values, importance, bytes, $format::encode),
                None => quick_blocks(values, bytes, $format::encode_quickly),
            })
        };
        ($format:ident: quick) => {
            blocks!($format, |values, _, bytes| quick_blocks(values, bytes, $format::encode_quickly))
        };
        ($format:ident, $encode:expr) => {
            Codec { decode: |bytes, values| decode_blocks(bytes, values, $format::decode), encode: $encode }
        };
    }
    Ok(match dtype {
        DType::F32 => float::F32,
        DType::F16 => float::F16,
        DType::BF16 => float::BF16,
        DType::Q4_0 => blocks!(q4_0: searched for importance),
        DType::Q4_1 => blocks!(q4_1: searched for importance),
        DType::Q5_0 => blocks!(q5_0: searched for importance),
        DType::Q5_1 => blocks!(q5_1: searched for importance),
        DType::Q8_0 => blocks!(q8_0: quick),
        DType::Q2_K => blocks!(q2_k),
        DType::Q3_K => blocks!(q3_k: searched for importance),
        DType::Q4_K => blocks!(q4_k),
        DType::Q5_K => blocks!(q5_k),
        DType::Q6_K => blocks!(q6_k),
        DType::IQ4_NL => blocks!(iq4_nl),
        DType::IQ4_XS => blocks!(iq4_xs),
        DType::IQ3_S => blocks!(iq3_s),
        DType::IQ3_XXS => blocks!(iq3_xxs),
        DType::IQ2_S => blocks!(iq2_s),
        DType::IQ2_XS => blocks!(iq2_xs),
        DType::IQ2_XXS => blocks!(iq2_xxs),
        DType::IQ1_M => blocks!(iq1_m),
        DType::IQ1_S => blocks!(iq1_s),
        DType::TQ1_0 => blocks!(tq1_0: quick),
        DType::TQ2_0 => blocks!(tq2_0: quick),
        DType::Q1_0 => blocks!(q1_0: quick),
        DType::Q2_0 => blocks!(q2_0: quick),
        DType::MXFP4 => blocks!(mxfp4),
        DType::NVFP4 => blocks!(nvfp4),
        DType::F8_E4M3 => f8_e4m3::CODEC,
        _ => return Err(Error::unsupported(format!("{dtype} is neither a float nor a quantized type"))),
    })
}

/// Encodes a row without a search, and says whether the format has a rule for that.
pub(crate) fn round(dtype: DType, values: &[f32], bytes: &mut [u8]) -> bool {
    fn blocks<const BYTES: usize>(values: &[f32], bytes: &mut [u8], round: impl Fn(&[f32; 32], &mut [u8; BYTES])) {
        bytes.fill(0);
        values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0).for_each(|(values, block)| round(values, block));
    }
    match dtype {
        DType::Q4_0 => blocks(values, bytes, q4_0::round),
        DType::Q4_1 => blocks(values, bytes, q4_1::round),
        DType::Q5_0 => blocks(values, bytes, q5_0::round),
        DType::Q5_1 => blocks(values, bytes, q5_1::round),
        DType::Q8_0 => blocks(values, bytes, q8_0::round),
        DType::IQ4_NL => blocks(values, bytes, iq4_nl::round),
        _ => return false,
    }
    true
}

fn decode_blocks<const BYTES: usize, const N: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; N]),
) {
    for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        decode(block, values);
    }
}

fn quick_blocks<const BYTES: usize, const N: usize>(
    values: &[f32],
    bytes: &mut [u8],
    encode: impl Fn(&[f32; N], &mut [u8; BYTES]),
) {
    for (values, block) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0) {
        *block = [0; BYTES];
        encode(&tame(values), block);
    }
}

fn search_blocks<const BYTES: usize, const N: usize>(
    values: &[f32],
    importance: Option<&[f32]>,
    bytes: &mut [u8],
    encode: impl Fn(&Target<N>, &mut [u8; BYTES]),
) {
    for (index, (values, block)) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0).enumerate() {
        *block = [0; BYTES];
        encode(&Target::new(values, importance.map(|importance| &importance.as_chunks().0[index])), block);
    }
}

/// Sets each value to `formula` of its code.
#[inline(always)]
fn expand(codes: &[u8], values: &mut [f32], formula: impl Fn(u8) -> f32) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = formula(code);
    }
}

/// The groups of `len` values in a block of 256: each one's number, and where its values lie.
#[inline(always)]
fn groups(len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (0..256 / len).map(move |group| (group, group * len..(group + 1) * len))
}
