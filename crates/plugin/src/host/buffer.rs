//! A plug-in's buffer.

use super::{answers::ask, device::OpenDevice};
use crate::abi::{self, Handle, Status};
use std::sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::{ffi::c_void, ptr};
use tensorite_base::{Buffer, Error, Result, Source, TensorType, catch_panic, ensure};

/// Adds the plug-in's `load_weight`, if it has one, to an [`OpenBuffer`].
pub(super) struct PluginBuffer(pub OpenBuffer);

/// A buffer with the required functions, and so with the trait's own `load_weight`.
pub(super) struct OpenBuffer {
    pub handle: Handle,
    pub device: Arc<OpenDevice>,
    size: usize,
    /// Held during each call that uses the bytes, so that a plug-in needs no locks to be free of data races.
    access: RwLock<()>,
}

/// Held for as long as it lives.
#[expect(dead_code)]
pub(super) enum Access<'a> {
    Read(RwLockReadGuard<'a, ()>),
    Write(RwLockWriteGuard<'a, ()>),
}

impl OpenBuffer {
    pub(super) fn access(&self, writes: bool) -> Access<'_> {
        if writes {
            Access::Write(self.access.write().unwrap_or_else(PoisonError::into_inner))
        } else {
            Access::Read(self.access.read().unwrap_or_else(PoisonError::into_inner))
        }
    }

    /// Makes a call on a range, if that is in the buffer and not empty.
    fn call(
        &self,
        offset: usize,
        len: usize,
        writes: bool,
        call: impl FnOnce(*mut abi::Reply) -> Status,
    ) -> Result<()> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.size);
        ensure!(fits, "{len} bytes at {offset} do not fit in a buffer of {}", self.size);
        let _access = self.access(writes);
        if len == 0 { Ok(()) } else { ask(call).map(drop) }
    }
}

impl Buffer for OpenBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (write, len) = (self.device.table().write, bytes.len());
        // SAFETY: `call` checks the range and keeps other calls away.
        self.call(offset, len, true, |reply| unsafe { write(self.handle, offset, bytes.as_ptr(), len, reply) })
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (read, len) = (self.device.table().read, bytes.len());
        // SAFETY: `call` checks the range and keeps writers away.
        self.call(offset, len, false, |reply| unsafe { read(self.handle, offset, bytes.as_mut_ptr(), len, reply) })
    }
}

impl Drop for OpenBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { (self.device.table().free_buffer)(self.handle) }
    }
}

impl PluginBuffer {
    pub(super) fn allocate(device: &Arc<OpenDevice>, size: usize) -> Result<Self> {
        let mut handle = Handle::NULL;
        // SAFETY: the device is open.
        ask(|reply| unsafe { (device.table().allocate)(device.handle, size, &mut handle, reply) })?;
        Ok(Self(OpenBuffer { handle, device: device.clone(), size, access: RwLock::new(()) }))
    }
}

impl Buffer for PluginBuffer {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write(offset, bytes)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(offset, bytes)
    }

    fn load_weight(&self, offset: usize, ty: TensorType, source: &dyn Source) -> Result<()> {
        let Some(load) = self.0.device.table().load_weight else { return self.0.load_weight(offset, ty, source) };
        let loading = Loading { source, failure: OnceLock::new() };
        let weight = abi::Weight {
            size: size_of::<abi::Weight>(),
            r#type: ty.dtype.id(),
            rank: ty.shape.len() as u32,
            shape: ty.shape.as_ptr(),
            bytes: ty.bytes()?,
            context: ptr::from_ref(&loading).cast_mut().cast(),
            read: read_piece,
        };
        // SAFETY: `call` checks the range and keeps other calls away, and all that the weight points to outlives it.
        let loaded =
            self.0.call(offset, weight.bytes, true, |reply| unsafe { load(self.0.handle, offset, &weight, reply) });
        loading.failure.into_inner().map_or(loaded, Err)
    }
}

/// A source, lent to a plug-in. Its first error stays here, so only a status has to cross and come back.
struct Loading<'a> {
    source: &'a dyn Source,
    failure: OnceLock<Error>,
}

unsafe extern "C" fn read_piece(context: *mut c_void, offset: usize, into: *mut u8, len: usize) -> Status {
    if len == 0 {
        return Status::OK;
    }
    // SAFETY: the context is that of a `load_weight` in progress, and the plug-in lends `len` bytes. They may come
    // straight from `malloc`, so they are set before safe code sees them.
    let (loading, into) = unsafe {
        into.write_bytes(0, len);
        (&*context.cast::<Loading>(), std::slice::from_raw_parts_mut(into, len))
    };
    match catch_panic(|| loading.source.read_at(offset, into)) {
        Ok(()) => Status::OK,
        Err(error) => Status::of(loading.failure.get_or_init(|| error)),
    }
}
