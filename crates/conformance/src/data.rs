//! What tensors are filled with, and where a view's values lie.

use crate::random::Random;
use half::f16;
use std::ops::Range;
use tensorite_base::{DType, Dims, Error, Result, TensorType, View};

/// The values of an input.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fill<'a> {
    /// Random, around zero, with about this deviation. Blocks are random bytes under a sane scale, so every pattern
    /// of codes and sub-scales occurs, not only those that a quantizer makes.
    Normal(f32),
    /// Uniform between two bounds.
    Between(f32, f32),
    /// Each row holds only zero and plus or minus one magnitude, which rounding to 8 bits leaves as it is.
    Ternary,
    /// Each row is constant. In blocks, codes and sub-scales are at their signed and unsigned limits.
    Extreme,
    /// These, over and over.
    Floats(&'a [f32]),
    /// These, over and over.
    Integers(&'a [i64]),
}

impl Fill<'_> {
    /// The tensor's bytes, with no gaps.
    pub(crate) fn bytes(self, ty: TensorType, random: &mut Random) -> Result<Vec<u8>> {
        let (count, row_len) = (ty.shape.elements(), ty.shape.row_len());
        let values: Vec<f32> = match self {
            Self::Normal(deviation) if ty.dtype.block_len() > 1 => return random_blocks(ty, deviation, random),
            Self::Extreme if ty.dtype.block_len() > 1 => return extreme_blocks(ty),
            Self::Integers(values) => {
                let bytes = |value: &i64| value.to_le_bytes().into_iter().take(ty.dtype.block_bytes());
                return Ok(values.iter().cycle().take(count).flat_map(bytes).collect());
            }
            Self::Normal(deviation) => (0..count).map(|_| random.normal() * deviation).collect(),
            Self::Between(low, high) => (0..count).map(|_| random.between(low, high)).collect(),
            Self::Ternary => {
                let magnitudes: Vec<_> = (0..count / row_len.max(1)).map(|_| random.between(0.5, 2.0)).collect();
                (0..count).map(|i| magnitudes[i / row_len] * random.pick(&[-1.0, -1.0, 0.0, 1.0, 1.0])).collect()
            }
            Self::Extreme => (0..count).map(|i| [32.0, -32.0, 0.25][i / row_len % 3]).collect(),
            Self::Floats(values) => values.iter().copied().cycle().take(count).collect(),
        };
        let mut bytes = vec![0; ty.bytes()?];
        tensorite_quant::quantize(ty.dtype, &values, &mut bytes)?;
        Ok(bytes)
    }
}

/// The fields of a block that cannot be left to chance.
struct Fields {
    scale: Scale,
    /// Where the packed sub-scales are.
    sub_scales: Range<usize>,
    /// The rough size of a random block's values under a scale of 1.
    size: f32,
}

#[derive(Clone, Copy)]
enum Scale {
    /// An `f16` at this offset.
    Half(usize),
    /// Another follows it.
    WithMinimum(usize),
    /// An `f16`, as the top nibbles of the last four 16-bit words.
    Nibbles,
    /// The first byte is a power of two.
    Exponent,
    /// The first four bytes are 8-bit floats.
    Bytes,
}

fn fields(dtype: DType) -> Result<Fields> {
    use Scale::*;
    let (scale, sub_scales, size) = match dtype {
        DType::Q1_0 | DType::Q2_0 => (Half(0), 0..0, 1.0),
        DType::Q4_0 => (Half(0), 0..0, 4.6),
        DType::Q4_1 => (WithMinimum(0), 0..0, 10.0),
        DType::Q5_0 => (Half(0), 0..0, 9.0),
        DType::Q5_1 => (WithMinimum(0), 0..0, 18.0),
        DType::Q8_0 | DType::IQ4_NL => (Half(0), 0..0, 70.0),
        DType::Q2_K => (WithMinimum(80), 0..16, 35.0),
        DType::Q3_K => (Half(108), 96..108, 43.0),
        DType::Q4_K => (WithMinimum(0), 4..16, 350.0),
        DType::Q5_K => (WithMinimum(0), 4..16, 680.0),
        DType::Q6_K => (Half(208), 192..208, 1400.0),
        DType::IQ1_S => (Half(0), 34..50, 7.0),
        DType::IQ1_M => (Nibbles, 48..56, 7.0),
        DType::IQ2_XXS => (Half(0), 0..0, 50.0),
        DType::IQ2_XS => (Half(0), 66..74, 50.0),
        DType::IQ2_S => (Half(0), 74..82, 50.0),
        DType::IQ3_XXS => (Half(0), 66..98, 140.0),
        DType::IQ3_S => (Half(0), 106..110, 140.0),
        DType::IQ4_XS => (Half(0), 2..8, 1300.0),
        DType::TQ1_0 => (Half(52), 0..0, 0.8),
        DType::TQ2_0 => (Half(64), 0..0, 1.2),
        DType::MXFP4 => (Exponent, 0..0, 3.0),
        DType::NVFP4 => (Bytes, 0..0, 3.0),
        _ => return Err(crate::failure(format!("the suite does not know the fields of a {dtype} block"))),
    };
    Ok(Fields { scale, sub_scales, size })
}

impl Fields {
    fn set(&self, block: &mut [u8], scale: f32, minimum: f32) {
        let halves = [scale, minimum].map(|value| f16::from_f32(value).to_le_bytes());
        let exponent = (scale.to_bits() >> 23) as u8;
        match self.scale {
            Scale::Half(at) => block[at..][..2].copy_from_slice(&halves[0]),
            Scale::WithMinimum(at) => block[at..][..4].copy_from_slice(halves.as_flattened()),
            Scale::Nibbles => {
                for (index, word) in block.rchunks_mut(2).take(4).rev().enumerate() {
                    word[1] = word[1] & 15 | halves[0][index / 2] >> (index % 2 * 4) << 4;
                }
            }
            Scale::Exponent => block[0] = exponent,
            // The mantissas stay as they are, and so does the top bit, which means nothing.
            Scale::Bytes => {
                block[..4].iter_mut().for_each(|own| *own = *own & 0x87 | (exponent.clamp(120, 134) - 120) << 3)
            }
        }
    }
}

fn random_blocks(ty: TensorType, deviation: f32, random: &mut Random) -> Result<Vec<u8>> {
    let fields = fields(ty.dtype)?;
    let mut bytes: Vec<_> = (0..ty.bytes()?).map(|_| random.bits() as u8).collect();
    for block in bytes.chunks_mut(ty.dtype.block_bytes()) {
        let mut scale = || {
            let sign = if random.one_in(50) { 0.0 } else { random.pick(&[-1.0, 1.0]) };
            sign * random.between(0.5, 1.5) * deviation / fields.size
        };
        fields.set(block, scale(), 4.0 * scale());
    }
    Ok(bytes)
}

/// Sixteen rows in a run meet every pairing of the limits.
fn extreme_blocks(ty: TensorType) -> Result<Vec<u8>> {
    const LIMITS: [u8; 4] = [0xff, 0x00, 0x80, 0x7f];
    let (fields, mut bytes) = (fields(ty.dtype)?, vec![0; ty.bytes()?]);
    let blocks_in_row = ty.shape.row_len() / ty.dtype.block_len();
    for (index, block) in bytes.chunks_mut(ty.dtype.block_bytes()).enumerate() {
        let row = index / blocks_in_row;
        block.fill(LIMITS[row % 4]);
        block[fields.sub_scales.clone()].fill(LIMITS[row / 4 % 4]);
        fields.set(block, 0.125, 0.0625);
    }
    Ok(bytes)
}

/// Bytes that are NaN in every float type, and that differ from place to place, so that a stray copy shows too.
pub(crate) fn poison(bytes: usize, random: &mut Random) -> Vec<u8> {
    const PERIOD: usize = 127;
    let words: Vec<u8> = (0..PERIOD).flat_map(|_| [0x81 + random.below(127) as u8, 0xff]).collect();
    let mut poison = words.repeat(bytes.div_ceil(words.len()));
    poison.truncate(bytes);
    poison
}

/// Where each value of a view starts, or each block, in order.
pub(crate) fn places(view: &View) -> Vec<usize> {
    let mut steps = view.shape;
    if let Some(len) = steps.last_mut() {
        *len /= view.dtype.block_len();
    }
    steps.iter().zip(view.strides.iter()).fold(vec![view.offset], |outer, (&len, &stride)| {
        let mut places = Vec::with_capacity(outer.len() * len);
        outer.iter().for_each(|place| places.extend((0..len).map(|i| place + i * stride)));
        places
    })
}

/// The index on each axis of the value that has so many before it.
pub(crate) fn index_in(mut shape: Dims, mut before: usize) -> Dims {
    shape.iter_mut().rev().for_each(|len| (before, *len) = (before / *len, before % *len));
    shape
}

/// The values in some bytes. Integers are only ever ids and positions here, so `f32` serves for them too.
pub(crate) fn decode(dtype: DType, bytes: &[u8]) -> Result<Vec<f32>> {
    Ok(match dtype {
        DType::I32 => bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes) as f32).collect(),
        DType::I64 => bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes) as f32).collect(),
        _ => {
            let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
            tensorite_quant::dequantize(dtype, bytes, &mut values)?;
            values
        }
    })
}

/// The view with a range of one axis only.
pub(crate) fn slice(mut view: View, axis: usize, range: Range<usize>) -> View {
    let per_stride = if axis + 1 == view.rank() { view.dtype.block_len() } else { 1 };
    view.offset += range.start / per_stride * view.strides[axis];
    view.shape[axis] = range.len();
    view
}

pub(crate) fn swap_axes(mut view: View, a: usize, b: usize) -> View {
    view.shape.swap(a, b);
    view.strides.swap(a, b);
    view
}

pub(crate) fn reshape(view: View, shape: &[usize]) -> Result<View> {
    let reshaped = view.reshape(Dims::new(shape)?);
    reshaped.ok_or_else(|| Error::invalid(format!("{view} cannot be viewed as {shape:?}")))
}
