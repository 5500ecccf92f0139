//! A buffer of ggml as plain bytes: one tensor spans it, and every operand is a view of that.

use super::api::{Api, Handle, RawTensor};
use super::device::Hardware;
use super::tensors::Tensors;
use crate::abi::status;
use tensorite_base::{Buffer, DType, Error, ErrorKind, Result, StorageId, TensorType, View, ensure};

/// Zeros after the last byte. Kernels for GPUs read a quantized row in whole steps of 512 values.
pub(super) const PADDING: usize = 1024;

pub(super) struct ImportedBuffer {
    api: Api,
    handle: Handle,
    size: usize,
    /// The address of the device that allocated it.
    owner: usize,
    whole: RawTensor,
    _tensors: Tensors,
}

// SAFETY: the tensor does not change once it has its memory, and ggml lets any thread read and write a buffer.
unsafe impl Send for ImportedBuffer {}
// SAFETY: as above.
unsafe impl Sync for ImportedBuffer {}

impl ImportedBuffer {
    pub(super) fn zeroed(hardware: &Hardware, size: usize) -> Result<Self> {
        let (api, mut tensors) = (hardware.api, Tensors::default());
        let full = || Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {size} bytes"));
        if size > hardware.largest_buffer {
            return Err(full());
        }
        let ty = TensorType::new(DType::F32, &[(size + PADDING) / 4])?;
        let (bytes, whole) = (ty.bytes()?, tensors.leaf(&View::contiguous(StorageId(0), ty)));
        // SAFETY: the buffer type is the device's, and the buffer has the room that it asks for the tensor.
        unsafe {
            let bytes = bytes.max((api.backend_buft_get_alloc_size)(hardware.buffer_type, whole));
            let handle = (api.backend_buft_alloc_buffer)(hardware.buffer_type, bytes).ok_or_else(full)?;
            let buffer = Self { api, handle, size, owner: hardware.id(), whole, _tensors: tensors };
            (api.backend_buffer_clear)(handle, 0);
            succeed((api.backend_tensor_alloc)(handle, whole, (api.backend_buffer_get_base)(handle)))?;
            Ok(buffer)
        }
    }

    pub(super) fn belongs_to(&self, hardware: &Hardware) -> bool {
        self.owner == hardware.id()
    }

    /// A tensor for a view whose storage starts at `start`. It must not outlive the buffer.
    pub(super) fn tensor(&self, tensors: &mut Tensors, view: &View, start: usize) -> Result<RawTensor> {
        self.check(start, view.span().end)?;
        let tensor = tensors.within(view, self.whole, start + view.offset);
        // SAFETY: it is a new view, within a tensor that has memory.
        succeed(unsafe { (self.api.backend_view_init)(tensor) }).map(|()| tensor)
    }

    /// Whether a weight of this type lies in memory as it was written. Some libraries rearrange it on the way in, and
    /// their kernels would misread one that came as plain bytes.
    pub(super) fn keeps_layout(hardware: &Hardware, dtype: DType) -> Result<bool> {
        let (api, ty) = (hardware.api, TensorType::new(dtype, &[32, 512])?);
        let written: Vec<_> = (0..ty.bytes()?).map(|index| (index % 251) as u8).collect();
        let (mut tensors, mut found) = (Tensors::default(), vec![0; written.len()]);
        let weight = tensors.leaf(&View::contiguous(StorageId(0), ty));
        // SAFETY: the buffer has the room that its type asks for the weight, which has as many bytes as are written.
        unsafe {
            let buffer = Self::zeroed(hardware, (api.backend_buft_get_alloc_size)(hardware.buffer_type, weight))?;
            succeed((api.backend_tensor_alloc)(buffer.handle, weight, (api.backend_buffer_get_base)(buffer.handle)))?;
            (api.backend_tensor_set)(weight, written.as_ptr(), 0, written.len());
            buffer.read(0, &mut found)?;
        }
        Ok(found == written)
    }

    fn check(&self, offset: usize, len: usize) -> Result<()> {
        let size = self.size;
        ensure!(offset.saturating_add(len) <= size, "no {len} bytes at {offset} in a buffer of {size}");
        Ok(())
    }
}

/// ggml's status as a result.
pub(super) fn succeed(code: i32) -> Result<()> {
    match code {
        status::SUCCESS => Ok(()),
        status::ALLOC_FAILED => Err(Error::new(ErrorKind::OutOfMemory, "ggml's back end ran out of memory")),
        _ => Err(Error::new(ErrorKind::Internal, format!("ggml's back end failed with the status {code}"))),
    }
}

impl Buffer for ImportedBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check(offset, bytes.len())?;
        // SAFETY: the range lies within the tensor.
        unsafe { (self.api.backend_tensor_set)(self.whole, bytes.as_ptr(), offset, bytes.len()) };
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.check(offset, bytes.len())?;
        // SAFETY: the range lies within the tensor.
        unsafe { (self.api.backend_tensor_get)(self.whole, bytes.as_mut_ptr(), offset, bytes.len()) };
        Ok(())
    }
}

impl Drop for ImportedBuffer {
    fn drop(&mut self) {
        // SAFETY: runs end before they return, so nothing uses it.
        unsafe { (self.api.backend_buffer_free)(self.handle) }
    }
}
