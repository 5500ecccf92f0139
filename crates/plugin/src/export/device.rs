//! The table's functions on devices and buffers.

use super::decode;
use super::object::{Object, status};
use crate::abi::{self, Handle, Reply, Status};
use std::sync::Arc;
use tensorite_base::{Buffer, DType, Device, Error, HostBytes, Result, Source, TensorType};

pub(super) type ExportedDevice = Arc<dyn Device>;
pub(super) type ExportedBuffer = Arc<dyn Buffer>;

pub(super) unsafe extern "C" fn supports(device: Handle, program: *const u8, len: usize, reply: *mut Reply) -> Status {
    // SAFETY: `devices` made the handle, and the host lends the rest for this call.
    unsafe {
        let supported = Object::<ExportedDevice>::get(device).call(|device| {
            decode(abi::slice(program, len))?.instructions().iter().try_for_each(|only| device.supports(only))
        });
        status(reply, supported)
    }
}

pub(super) unsafe extern "C" fn memory(device: Handle, free: *mut u64, total: *mut u64) -> bool {
    // SAFETY: `devices` made the handle, and the host lends the two numbers for this call.
    unsafe {
        let memory = Object::<ExportedDevice>::get(device).call_or(None, |device| device.memory());
        memory.inspect(|memory| (*free, *total) = (memory.free, memory.total)).is_some()
    }
}

pub(super) unsafe extern "C" fn allocate(device: Handle, len: usize, out: *mut Handle, reply: *mut Reply) -> Status {
    // SAFETY: `devices` made the handle, and the host lends the rest for this call.
    unsafe {
        let device = Object::<ExportedDevice>::get(device);
        let buffer = device.call(|device| device.allocate(len));
        status(reply, buffer.map(|buffer| out.write(device.child::<ExportedBuffer>(buffer))))
    }
}

pub(super) unsafe extern "C" fn allocate_host(
    device: Handle,
    len: usize,
    start: *mut *mut u8,
    owner: *mut Handle,
    reply: *mut Reply,
) -> Status {
    // SAFETY: `devices` made the handle, and the host lends the rest for this call.
    unsafe {
        let device = Object::<ExportedDevice>::get(device);
        let none = || Error::unsupported("the device has no use for special memory of the host");
        let bytes = device.call(|device| device.host_memory().ok_or_else(none)?.allocate(len));
        let lend = |bytes| {
            owner.write(device.child::<HostBytes>(bytes));
            start.write(Object::<HostBytes>::get_mut(*owner).value.as_mut_ptr());
        };
        status(reply, bytes.map(lend))
    }
}

pub(super) unsafe extern "C" fn write(
    buffer: Handle,
    offset: usize,
    from: *const u8,
    len: usize,
    reply: *mut Reply,
) -> Status {
    // SAFETY: `allocate` made the handle, and the host lends the rest for this call.
    unsafe {
        let from = abi::slice(from, len);
        status(reply, Object::<ExportedBuffer>::get(buffer).call(|buffer| buffer.write(offset, from)))
    }
}

pub(super) unsafe extern "C" fn read(
    buffer: Handle,
    offset: usize,
    into: *mut u8,
    len: usize,
    reply: *mut Reply,
) -> Status {
    // SAFETY: `allocate` made the handle, and the host lends the rest, which is not empty, for this call.
    unsafe {
        let into = std::slice::from_raw_parts_mut(into, len);
        status(reply, Object::<ExportedBuffer>::get(buffer).call(|buffer| buffer.read(offset, into)))
    }
}

pub(super) unsafe extern "C" fn load_weight(
    buffer: Handle,
    offset: usize,
    weight: *const abi::Weight,
    reply: *mut Reply,
) -> Status {
    // SAFETY: `allocate` made the handle, and the host lends the rest for this call.
    unsafe {
        let (id, shape) = ((*weight).r#type, abi::slice((*weight).shape, (*weight).rank as usize));
        let loaded = Object::<ExportedBuffer>::get(buffer).call(|buffer| {
            let unknown = || Error::unsupported(format!("the plug-in may be too old: {id} is no known type"));
            let ty = TensorType::new(DType::from_id(id).ok_or_else(unknown)?, shape)?;
            buffer.load_weight(offset, ty, &HostSource(&*weight))
        });
        status(reply, loaded)
    }
}

struct HostSource<'a>(&'a abi::Weight);

// SAFETY: the ABI lets several threads call `read` at once.
unsafe impl Sync for HostSource<'_> {}

impl Source for HostSource<'_> {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: this borrows the weight, so the call that lent it is still in progress.
        let status = unsafe { (self.0.read)(self.0.context, offset, into.as_mut_ptr(), into.len()) };
        status.into_result((status != Status::OK).then(|| "the host cannot read the weight".into()))
    }
}
