//! Memory of the host that a plug-in lends.

use super::{answers::ask, device::OpenDevice};
use crate::abi::Handle;
use std::ops::{Deref, DerefMut};
use std::{ptr, slice, sync::Arc};
use tensorite_base::{Error, HostBytes, Result};

struct Loan {
    start: *mut u8,
    len: usize,
    owner: Handle,
    free: unsafe extern "C" fn(Handle),
    _device: Arc<OpenDevice>,
}

// SAFETY: it alone uses the bytes, and the ABI takes calls from any thread.
unsafe impl Send for Loan {}
// SAFETY: a shared one only reads them.
unsafe impl Sync for Loan {}

pub(super) fn allocate(device: &Arc<OpenDevice>, len: usize) -> Result<HostBytes> {
    let (Some(allocate), Some(free)) = (device.table().allocate_host, device.table().free_host) else {
        return Err(Error::unsupported("the plug-in lends no memory of the host"));
    };
    let (mut start, mut owner) = (ptr::null_mut(), Handle(ptr::null_mut()));
    // SAFETY: the device is open.
    ask(|reply| unsafe { allocate(device.handle, len.max(1), &mut start, &mut owner, reply) })?;
    Ok(Box::new(Loan { start, len, owner, free, _device: Arc::clone(device) }))
}

impl Deref for Loan {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the plug-in gave this many zeros, and they stay until `free`.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the device uses them only during a call that borrows them.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the bytes now, and the device is still open.
        unsafe { (self.free)(self.owner) }
    }
}
