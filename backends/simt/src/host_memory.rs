//! Pinned memory for callers. Copies to and from it need no stop in a courier's own.

use crate::gpu::{Gpu, lock};
use crate::objects::Pinned;
use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::{Arc, Mutex};
use tensorite_base::{HostBytes, HostMemory, Result};

/// The addresses that are lent out.
type Loans = Arc<Mutex<Vec<Range<u64>>>>;

pub(crate) struct Lender {
    gpu: Arc<Gpu>,
    loans: Loans,
}

struct Loan {
    memory: Pinned,
    bytes: usize,
    loans: Loans,
}

// SAFETY: a shared one only reads its bytes.
unsafe impl Sync for Loan {}

impl Lender {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Self {
        Self { gpu: Arc::clone(gpu), loans: Loans::default() }
    }

    /// The address at which the GPU reaches these bytes, if they all lie in one loan.
    pub(crate) fn address_of(&self, bytes: *const [u8]) -> Option<u64> {
        let start = bytes.expose_provenance() as u64;
        let holds = |loan: &Range<u64>| loan.start <= start && start + bytes.len() as u64 <= loan.end;
        (!bytes.is_empty() && lock(&self.loans).iter().any(holds)).then_some(start)
    }
}

impl HostMemory for Lender {
    fn allocate(&self, bytes: usize) -> Result<HostBytes> {
        let memory = Pinned::new(&self.gpu, bytes.max(1))?;
        lock(&self.loans).push(memory.address()..memory.address() + bytes as u64);
        Ok(Box::new(Loan { memory, bytes, loans: Arc::clone(&self.loans) }))
    }
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is ours and initialised, and the GPU writes it only during a call that borrows it mutably.
        unsafe { slice::from_raw_parts(std::ptr::with_exposed_provenance(self.memory.address() as usize), self.bytes) }
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the GPU uses it only during a call that borrows it.
        unsafe { &mut self.memory.bytes()[..self.bytes] }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.loans).retain(|loan| loan.start != self.memory.address());
    }
}
