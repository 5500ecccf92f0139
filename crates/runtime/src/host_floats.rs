//! Room on the host for a result that is read again and again.

use crate::Device;
use std::ops::{Deref, DerefMut};
use tensorite_base::{Error, ErrorKind, HostBytes, Result};

/// Pinned memory is scarce, and past this size the work of making the values hides a copy.
const MOST_PINNED_BYTES: usize = 64 << 20;

/// Floats that a device writes directly if it can. That spares each token a copy of its logits.
#[doc(hidden)]
pub struct HostFloats(Memory);

enum Memory {
    Pinned(HostBytes),
    Ordinary(Vec<f32>),
}

impl HostFloats {
    /// So many zeros, to read `device`'s tensors into.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<f32>());
        let lender = device.raw().host_memory().filter(|_| (1..=MOST_PINNED_BYTES).contains(&bytes));
        if let Some(Ok(pinned)) = lender.map(|lender| lender.allocate(bytes)) {
            return Ok(Self(Memory::Pinned(pinned)));
        }
        let mut floats = Vec::new();
        let no_memory = |_| Error::new(ErrorKind::OutOfMemory, format!("the host has no memory for {len} floats"));
        floats.try_reserve_exact(len).map_err(no_memory)?;
        floats.resize(len, 0.0);
        Ok(Self(Memory::Ordinary(floats)))
    }
}

impl Deref for HostFloats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &self.0 {
            Memory::Pinned(bytes) => bytemuck::cast_slice(bytes),
            Memory::Ordinary(floats) => floats,
        }
    }
}

impl DerefMut for HostFloats {
    fn deref_mut(&mut self) -> &mut [f32] {
        match &mut self.0 {
            Memory::Pinned(bytes) => bytemuck::cast_slice_mut(bytes),
            Memory::Ordinary(floats) => floats,
        }
    }
}
