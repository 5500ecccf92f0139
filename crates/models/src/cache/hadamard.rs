//! A rotation that spreads a head's few large values over all of them, so that four bits for each lose less.
//!
//! Queries and keys are rotated alike, which keeps their products, and attention's result is rotated back. It is a
//! Hadamard matrix, as in QuaRot (Ashkboos et al., 2024), and so its own inverse.

use super::Capacity;
use tensorite::{DType, Device, Result, Tensor, TensorType, f16};
use tensorite_families::{Architecture, blocks::Block};

const LARGEST: usize = 128;

/// The name and the size of a layer's matrix, if its cache needs one. With eight bits it gains too little for its time.
pub(crate) fn matrix(model: &Architecture, layer: usize, capacity: &Capacity) -> Option<(String, usize)> {
    let sizes = match model.layer(layer).mixer()? {
        Block::Attention(own) => own.key_size | own.value_size,
        Block::Latent(own) => own.rank | own.rope_size,
        _ => return None,
    };
    let size = 1 << (sizes | LARGEST).trailing_zeros();
    (capacity.dtype == DType::Q4_0).then(|| (format!("blk.{layer}.cache_hadamard"), size))
}

pub(crate) fn tensor(device: &Device, size: usize) -> Result<Tensor> {
    let unit = f16::from_f32((size as f32).sqrt().recip());
    let entry =
        |index: usize| if ((index / size) & (index % size)).count_ones().is_multiple_of(2) { unit } else { -unit };
    let bytes: Vec<u8> = (0..size * size).flat_map(|index| entry(index).to_le_bytes()).collect();
    Tensor::weight(device, TensorType::new(DType::F16, &[size, size])?, &&bytes[..])
}
