//! Our buffers, as ggml sees them. They are never host buffers, since a device may keep weights packed.

use crate::abi::{self, BufferFunctions, BufferType, usage};
use crate::graph::Tensor;
use std::ffi::c_char;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::{ptr, slice};
use tensorite_base::{Binding, Buffer, Error, Result, StorageId, TensorType, catch_panic};

/// The address that every buffer claims to start at. ggml only adds offsets to it, and it must not be null.
pub(crate) const BASE: usize = 0x1000;
/// A multiple of what any device's kernels like best.
const ALIGNMENT: usize = 128;
/// How much is cleared at once.
const PIECE: usize = 1 << 20;

static NEXT_SERIAL: AtomicU64 = AtomicU64::new(1);

struct Context {
    serial: u64,
    device: &'static abi::Device,
    buffer: Arc<dyn Buffer>,
    /// Why a weight in it is not whole. Nobody writes weights again, so every use must fail from then on.
    damage: OnceLock<Error>,
}

pub(crate) fn new_type(device: &'static abi::Device) -> BufferType {
    let sizes = [None; 2];
    BufferType {
        name,
        allocate,
        allocate_for_tensors: None,
        alignment,
        largest,
        sizes,
        is_host: None,
        device,
        context: 0,
    }
}

/// A buffer's, if it is of this type and not empty.
fn context_of<'a>(buffer: &'a abi::Buffer, buffer_type: &BufferType) -> Option<&'a Context> {
    let own = Some(buffer).filter(|buffer| ptr::eq(buffer.buffer_type, buffer_type))?;
    // SAFETY: `allocate` made the buffers of our type, but for the host's empty ones, whose context is null.
    unsafe { own.context.cast::<Context>().as_ref() }
}

/// Tells a buffer of this type from all others, even from a freed one that had its address. It is 0 for any other.
pub(crate) fn serial(buffer: &abi::Buffer, buffer_type: &BufferType) -> u64 {
    context_of(buffer, buffer_type).map_or(0, |context| context.serial)
}

/// Where a tensor starts. It must lie in a buffer of this type.
pub(crate) fn locate(tensor: &Tensor, buffer_type: &BufferType) -> Result<Binding> {
    let context = tensor.buffer.and_then(|buffer| context_of(buffer, buffer_type));
    let context = context.ok_or_else(|| Error::invalid(format!("{} is not in this device's memory", tensor.name())))?;
    if let Some(error) = context.damage.get() {
        return Err(error.clone().context("a weight could not be loaded"));
    }
    Ok(Binding { buffer: Arc::clone(&context.buffer), offset: offset_of(tensor, 0) })
}

/// A wrong address gives an offset that the buffer refuses.
fn offset_of(tensor: &Tensor, offset: usize) -> usize {
    tensor.address.wrapping_sub(BASE).saturating_add(offset)
}

extern "C" fn name(buffer_type: &BufferType) -> *const c_char {
    buffer_type.device.context.name.as_ptr()
}

extern "C" fn alignment(_: &BufferType) -> usize {
    ALIGNMENT
}

/// ggml spreads a model over several buffers if one cannot hold it.
extern "C" fn largest(buffer_type: &BufferType) -> usize {
    buffer_type.device.context.device.info().largest_buffer().unwrap_or(usize::MAX)
}

extern "C" fn allocate(buffer_type: &'static BufferType, size: usize) -> *mut abi::Buffer {
    let device = buffer_type.device;
    let allocated = catch_panic(|| device.context.device.allocate(size));
    let Ok(buffer) = allocated.inspect_err(|error| device.report(error)) else { return ptr::null_mut() };
    let functions = BufferFunctions {
        free: Some(free),
        base: Some(base),
        set_tensor: Some(set_tensor),
        get_tensor: Some(get_tensor),
        clear: Some(clear),
        ..BufferFunctions::default()
    };
    let serial = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed);
    let context = Box::into_raw(Box::new(Context { serial, device, buffer, damage: OnceLock::new() }));
    // SAFETY: the host was checked, and only stores these.
    unsafe { (device.registry.context.host.new_buffer)(buffer_type, functions, context.cast(), size) }
}

extern "C" fn base(_: &abi::Buffer) -> usize {
    BASE
}

/// # Safety
/// [`allocate`] made the buffer, and this is its last use.
unsafe extern "C" fn free(buffer: &abi::Buffer) {
    // SAFETY: the caller's promise.
    let Context { device, buffer, .. } = *unsafe { Box::from_raw(buffer.context.cast()) };
    device.copy(|| {
        drop(buffer);
        Ok(())
    });
}

/// # Safety
/// [`allocate`] made the buffer, and `data` holds `len` bytes.
unsafe extern "C" fn set_tensor(buffer: &abi::Buffer, tensor: &Tensor, data: *const u8, offset: usize, len: usize) {
    // SAFETY: the caller's promises. ggml makes no call for zero bytes.
    let (context, bytes) = unsafe { (&*buffer.context.cast::<Context>(), slice::from_raw_parts(data, len)) };
    let write = || match as_weight(tensor, buffer.usage) {
        Some(ty) if offset == 0 && ty.bytes()? == len => context.buffer.load_weight(offset_of(tensor, 0), ty, &bytes),
        _ => context.buffer.write(offset_of(tensor, offset), bytes),
    };
    let written = catch_panic(write);
    if let (Err(error), usage::WEIGHTS) = (&written, buffer.usage) {
        context.damage.get_or_init(|| error.clone());
    }
    context.device.copy(|| written);
}

/// The tensor's type, if it is likely a weight. Few programs mark their buffers, but most that is quantized is one.
fn as_weight(tensor: &Tensor, buffer_usage: i32) -> Option<TensorType> {
    let view = tensor.view(StorageId(0), 0).ok().filter(|view| view.is_contiguous() && tensor.owner.is_none())?;
    let likely = buffer_usage == usage::WEIGHTS || buffer_usage != usage::COMPUTE && view.dtype.is_quantized();
    likely.then(|| view.ty())
}

/// # Safety
/// [`allocate`] made the buffer, and `data` has room for `len` bytes.
unsafe extern "C" fn get_tensor(buffer: &abi::Buffer, tensor: &Tensor, data: *mut u8, offset: usize, len: usize) {
    // SAFETY: the caller's promises. ggml makes no call for zero bytes, and the bytes are only written.
    let (context, bytes) = unsafe { (&*buffer.context.cast::<Context>(), slice::from_raw_parts_mut(data, len)) };
    // In every float type these bytes are NaN, which will not be taken for a result.
    context.device.copy(|| context.buffer.read(offset_of(tensor, offset), bytes).inspect_err(|_| bytes.fill(0xff)));
}

/// # Safety
/// [`allocate`] made the buffer.
unsafe extern "C" fn clear(buffer: &abi::Buffer, value: u8) {
    // SAFETY: the caller's promise.
    let (context, size) = (unsafe { &*buffer.context.cast::<Context>() }, buffer.size);
    context.device.copy(|| {
        let piece = vec![value; PIECE.min(size)];
        (0..size).step_by(PIECE).try_for_each(|start| context.buffer.write(start, &piece[..PIECE.min(size - start)]))
    });
}
