//! Buffers, and allocation that fails with an error.

use std::ops::Range;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use tensorite_base::{Buffer, Error, ErrorKind, Result, ensure};

/// `len` zeros. A broadcast view can be far longer than its storage, so even a row of scratch may not fit.
pub(crate) fn zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {} bytes", len.saturating_mul(size_of::<T>())))
    })
}

/// The bytes of a buffer or a temporary. The lock is held for one row at a time, and never with another.
pub(crate) struct Memory(RwLock<Vec<u8>>);

impl Memory {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self> {
        Ok(Self(RwLock::new(zeros(bytes)?)))
    }

    /// Bytes that read as NaN in every float type, so that reading what was never written shows in the result.
    pub(crate) fn poisoned(bytes: usize) -> Result<Self> {
        let memory = Self::zeroed(bytes)?;
        memory.bytes_mut().fill(0xff);
        Ok(memory)
    }

    pub(crate) fn bytes(&self) -> RwLockReadGuard<'_, Vec<u8>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn bytes_mut(&self) -> RwLockWriteGuard<'_, Vec<u8>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let (end, size) = (offset.saturating_add(len), self.size());
        ensure!(end <= size, "{len} bytes at {offset} reach past a buffer of {size}");
        Ok(offset..end)
    }
}

impl Buffer for Memory {
    fn size(&self) -> usize {
        self.bytes().len()
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        self.bytes_mut()[range].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        bytes.copy_from_slice(&self.bytes()[range]);
        Ok(())
    }
}
