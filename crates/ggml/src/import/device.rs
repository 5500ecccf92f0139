//! A device of ggml as one of ours.

use super::api::{Api, Handle, text};
use super::buffer::{ImportedBuffer, PADDING};
use super::lower::{self, Node, Target};
use super::stream::ImportedStream;
use super::tensors::Tensors;
use crate::abi::device_type;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use tensorite_base::{
    Buffer, DType, Device, DeviceInfo, DeviceKind, DeviceMemory, Error, Instruction, Result, Stream, StreamOptions,
};

/// More than any machine has, and little enough that ggml's own sums of sizes do not overflow.
const LARGEST_BUFFER: usize = 1 << (usize::BITS - 2);

/// What a device's streams and buffers share. ggml never frees a registry, a device or a buffer type.
pub(super) struct Hardware {
    pub api: Api,
    pub registry: Handle,
    pub device: Handle,
    pub buffer_type: Handle,
    pub largest_buffer: usize,
    info: DeviceInfo,
    /// For each type that was asked about, whether [`ImportedBuffer::keeps_layout`].
    layouts: Mutex<HashMap<DType, bool>>,
}

impl Hardware {
    /// # Safety
    /// The device must be one of this registry, in the ggml that has these functions.
    pub(super) unsafe fn new(api: Api, registry: Handle, device: Handle) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let kind = match (api.backend_dev_type)(device) {
                device_type::GPU => DeviceKind::Gpu,
                device_type::INTEGRATED_GPU => DeviceKind::IntegratedGpu,
                _ => DeviceKind::Cpu,
            };
            let name = super::prefixed(&text((api.backend_dev_name)(device)));
            let mut info = DeviceInfo::new(name, text((api.backend_dev_description)(device)), kind);
            info.capabilities.push((DeviceInfo::HALF_SCALES.into(), "yes".into()));
            // ggml does not promise otherwise, and the order of a BLAS library's sums does follow its threads.
            info.capabilities.push((DeviceInfo::THREADS_CHANGE_BITS.into(), "maybe".into()));
            let buffer_type = (api.backend_dev_buffer_type)(device);
            let largest_buffer =
                (api.backend_buft_get_max_size)(buffer_type).saturating_sub(PADDING).min(LARGEST_BUFFER);
            if largest_buffer < LARGEST_BUFFER {
                info.capabilities.push((DeviceInfo::LARGEST_BUFFER.into(), largest_buffer.to_string()));
            }
            Self { api, registry, device, buffer_type, largest_buffer, info, layouts: Mutex::default() }
        }
    }

    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn keeps_layout(&self, dtype: DType) -> Result<bool> {
        // SAFETY: the buffer type is alive. ggml calls one the host's only if it has the standard layout.
        if unsafe { (self.api.backend_buft_is_host)(self.buffer_type) } {
            return Ok(true);
        }
        let mut layouts = self.layouts.lock().unwrap_or_else(PoisonError::into_inner);
        let keeps =
            layouts.get(&dtype).map_or_else(|| ImportedBuffer::keeps_layout(self, dtype), |&known| Ok(known))?;
        layouts.insert(dtype, keeps);
        Ok(keeps)
    }
}

impl Target for Hardware {
    fn ask(&self, node: &Node) -> Result<usize> {
        for view in node.sources.iter().flatten().filter(|view| view.dtype.is_quantized()) {
            if !self.keeps_layout(view.dtype)? {
                return Err(Error::unsupported(format!("the library has a layout of its own for {}", view.dtype)));
            }
        }
        let mut tensors = Tensors::default();
        let tensor = tensors.node(node, |tensors, view| Ok(tensors.leaf(view)))?;
        // SAFETY: ggml asks both of tensors that have no memory yet.
        unsafe {
            if !(self.api.backend_dev_supports_op)(self.device, tensor) {
                return Err(Error::unsupported(format!("the library declines {node}")));
            }
            Ok((self.api.backend_buft_get_alloc_size)(self.buffer_type, tensor))
        }
    }

    fn is_cpu(&self) -> bool {
        // SAFETY: the device is alive.
        unsafe { (self.api.backend_dev_type)(self.device) == device_type::CPU }
    }
}

pub(super) struct ImportedDevice(pub Arc<Hardware>);

impl Device for ImportedDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        lower::instruction(instruction, None, &*self.0).map(drop)
    }

    fn memory(&self) -> Option<DeviceMemory> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the device is alive.
        unsafe { (self.0.api.backend_dev_memory)(self.0.device, &mut free, &mut total) };
        (total > 0).then(|| DeviceMemory::new(free as u64, total as u64))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(ImportedBuffer::zeroed(&self.0, bytes)?))
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        Ok(Box::new(ImportedStream::open(&self.0, options)?))
    }
}
