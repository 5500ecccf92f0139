//! Host memory that the device reaches directly, as ggml sees it. llama.cpp keeps its inputs and outputs there.

use crate::abi::{self, BufferFunctions, BufferType};
use crate::graph::Tensor;
use std::ffi::c_char;
use std::ptr;
use tensorite_base::{Error, ErrorKind, HostBytes, Result, catch_panic};

/// What ggml's CPU code expects.
const ALIGNMENT: usize = 64;

struct Context {
    device: &'static abi::Device,
    base: *mut u8,
    bytes: HostBytes,
}

pub(crate) fn new_type(device: &'static abi::Device) -> BufferType {
    BufferType { name, allocate, alignment, largest, is_host: Some(is_host), ..crate::buffer::new_type(device) }
}

/// Whether llama.cpp is asking if a weight should lie in a buffer of this type, for which it lends an empty one.
///
/// None should. The device never reads a weight there, so it would be pinned for nothing, and ggml's CPU code would no
/// longer repack it.
pub(crate) fn is_offer_of_weight(node: &Tensor, buffer_type: &BufferType) -> bool {
    let mut buffers = node.sources().filter_map(|source| source.root().buffer);
    buffers.any(|buffer| buffer.size == 0 && ptr::eq(buffer.buffer_type, buffer_type))
}

extern "C" fn name(buffer_type: &BufferType) -> *const c_char {
    buffer_type.device.context.host_name.as_ptr()
}

extern "C" fn alignment(_: &BufferType) -> usize {
    ALIGNMENT
}

extern "C" fn largest(_: &BufferType) -> usize {
    usize::MAX
}

extern "C" fn is_host(_: &BufferType) -> bool {
    true
}

/// The device's kind of memory if it has enough, and otherwise the ordinary kind.
fn memory(device: &abi::Device, bytes: usize) -> Result<HostBytes> {
    let direct = device.context.device.host_memory().and_then(|memory| memory.allocate(bytes).ok());
    let ordinary = || Some(Box::new(bytemuck::try_zeroed_vec::<u8>(bytes).ok()?) as HostBytes);
    let refusal = || Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes on the host"));
    direct.or_else(ordinary).ok_or_else(refusal)
}

extern "C" fn allocate(buffer_type: &'static BufferType, size: usize) -> *mut abi::Buffer {
    let device = buffer_type.device;
    let allocated = catch_panic(|| memory(device, size.saturating_add(ALIGNMENT)));
    let Ok(bytes) = allocated.inspect_err(|error| device.report(error)) else { return ptr::null_mut() };
    let functions = BufferFunctions {
        free: Some(free),
        base: Some(base),
        set_tensor: Some(set_tensor),
        get_tensor: Some(get_tensor),
        clear: Some(clear),
        ..BufferFunctions::default()
    };
    let context = Box::leak(Box::new(Context { device, base: ptr::null_mut(), bytes }));
    context.base = context.bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT));
    // SAFETY: the host was checked, and only stores these.
    unsafe { (device.registry.context.host.new_buffer)(buffer_type, functions, ptr::from_mut(context).cast(), size) }
}

/// # Safety
/// [`allocate`] made the buffer. The same goes for all that follow.
unsafe fn pointer(buffer: &abi::Buffer) -> *mut u8 {
    // SAFETY: the caller's promise.
    unsafe { (*buffer.context.cast::<Context>()).base }
}

unsafe extern "C" fn base(buffer: &abi::Buffer) -> usize {
    // SAFETY: the caller's promise.
    unsafe { pointer(buffer) }.expose_provenance()
}

unsafe extern "C" fn free(buffer: &abi::Buffer) {
    // SAFETY: the caller's promise, and this is the buffer's last use.
    let Context { device, bytes, .. } = *unsafe { Box::from_raw(buffer.context.cast()) };
    device.copy(|| {
        drop(bytes);
        Ok(())
    });
}

unsafe extern "C" fn set_tensor(buffer: &abi::Buffer, tensor: &Tensor, data: *const u8, offset: usize, len: usize) {
    // SAFETY: ggml has checked that the bytes lie in the tensor, and `data` holds them.
    unsafe { pointer(buffer).with_addr(tensor.address + offset).copy_from(data, len) };
}

unsafe extern "C" fn get_tensor(buffer: &abi::Buffer, tensor: &Tensor, data: *mut u8, offset: usize, len: usize) {
    // SAFETY: ggml has checked that the bytes lie in the tensor, and `data` has room for them.
    unsafe { pointer(buffer).with_addr(tensor.address + offset).copy_to(data, len) };
}

unsafe extern "C" fn clear(buffer: &abi::Buffer, value: u8) {
    // SAFETY: the buffer has this many bytes.
    unsafe { pointer(buffer).write_bytes(value, buffer.size) };
}
