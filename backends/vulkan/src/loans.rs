//! Memory of the host that callers borrow. Copies to and from it need no staging.

use crate::gpu::Gpu;
use crate::lock;
use crate::memory::{Allocation, Purpose};
use ash::vk;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex};
use tensorite_base::{Error, HostBytes, Result};

/// Each loan's addresses on the host, and its buffer.
type Ledger = Mutex<Vec<(Range<usize>, vk::Buffer)>>;

#[derive(Default)]
pub(crate) struct Loans(Arc<Ledger>);

struct Loan {
    memory: Allocation,
    ledger: Arc<Ledger>,
}

impl Loans {
    pub(crate) fn lend(&self, gpu: &Arc<Gpu>, bytes: usize) -> Result<HostBytes> {
        let memory = Allocation::new(gpu, bytes, Purpose::Staging)?;
        if !memory.is_cached {
            return Err(Error::unsupported("the device reaches no memory that the host's caches cover"));
        }
        let mut loan = Loan { memory, ledger: Arc::clone(&self.0) };
        loan.fill(0);
        let start = loan.as_ptr().addr();
        lock(&self.0).push((start..start + bytes, loan.memory.buffer));
        Ok(Box::new(loan))
    }

    /// The buffer and the offset of these bytes, if there are any and they all lie in one loan.
    pub(crate) fn find(&self, bytes: &[u8]) -> Option<(vk::Buffer, usize)> {
        let (start, ledger) = (bytes.as_ptr().addr(), lock(&self.0));
        let found = ledger.iter().find(|(own, _)| own.start <= start && start + bytes.len() <= own.end);
        found.filter(|_| !bytes.is_empty()).map(|(own, buffer)| (*buffer, start - own.start))
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the device writes them only during a call that borrows them mutably.
        unsafe { std::slice::from_raw_parts(self.memory.pointer(0, self.memory.bytes), self.memory.bytes) }
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the device uses them only during a call that borrows them.
        unsafe { self.memory.as_bytes() }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.ledger).retain(|own| own.1 != self.memory.buffer);
    }
}
