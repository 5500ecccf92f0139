//! F32, F16 and BF16: one little-endian number after another.

use super::Codec;
use half::{bf16, f16, slice::HalfFloatSliceExt};

/// `half` has vector code for aligned slices, so `f16` values pass through a buffer of this length.
const BATCH: usize = 64;

pub(super) const F32: Codec = Codec {
    decode: |bytes, values| map(bytes.as_chunks().0, values, f32::from_le_bytes),
    encode: |values, _, bytes| map(values, bytes.as_chunks_mut().0, f32::to_le_bytes),
};

pub(super) const BF16: Codec = Codec {
    decode: |bytes, values| map(bytes.as_chunks().0, values, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
    encode: |values, _, bytes| map(values, bytes.as_chunks_mut().0, |value| bf16::from_f32(value).to_le_bytes()),
};

pub(super) const F16: Codec = Codec {
    decode: |bytes, values| {
        let mut halves = [f16::ZERO; BATCH];
        for (bytes, values) in bytes.as_chunks().0.chunks(BATCH).zip(values.chunks_mut(BATCH)) {
            map(bytes, &mut halves, f16::from_le_bytes);
            halves[..values.len()].convert_to_f32_slice(values);
        }
    },
    encode: |values, _, bytes| {
        let mut halves = [f16::ZERO; BATCH];
        for (values, bytes) in values.chunks(BATCH).zip(bytes.as_chunks_mut().0.chunks_mut(BATCH)) {
            halves[..values.len()].convert_from_f32_slice(values);
            map(&halves, bytes, f16::to_le_bytes);
        }
    },
};

#[inline(always)]
pub(super) fn map<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = convert(from);
    }
}
