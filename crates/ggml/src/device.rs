//! One of our devices, as ggml sees it.

use crate::abi::{self, BufferType, Properties, device_type};
use crate::graph::Tensor;
use crate::host::c_string;
use crate::support::Support;
use crate::{buffer, host_buffer, stream};
use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use tensorite_base::{Device, DeviceKind, Error, Result, catch_panic};

pub(crate) struct Context {
    pub device: Arc<dyn Device>,
    pub name: CString,
    pub host_name: CString,
    description: CString,
    /// llama.cpp passes over a device whose id it has seen, so that one card is not used as two.
    pci_bus_id: Option<CString>,
    buffer_type: OnceLock<BufferType>,
    host_buffer_type: OnceLock<BufferType>,
    support: Mutex<Support>,
    faults: Mutex<Faults>,
}

/// ggml's copies cannot fail, so their errors wait here for each stream's next computation.
#[derive(Default)]
struct Faults {
    count: u64,
    /// How many of them some stream has reported.
    reported: u64,
    last: Option<Error>,
}

pub(crate) fn new(registry: &'static abi::Registry, device: Arc<dyn Device>) -> &'static abi::Device {
    let info = device.info();
    let context = Context {
        name: c_string(&format!("tensorite-{}", info.name)),
        host_name: c_string(&format!("tensorite-{}-host", info.name)),
        description: c_string(&info.description),
        pci_bus_id: info.capability("pci_bus_id").map(c_string),
        buffer_type: OnceLock::new(),
        host_buffer_type: OnceLock::new(),
        support: Mutex::default(),
        faults: Mutex::default(),
        device,
    };
    Box::leak(Box::new(abi::Device {
        name,
        description,
        memory,
        kind,
        properties,
        open: stream::open,
        buffer_type,
        host_buffer_type,
        buffer_from_pointer: None,
        supports_op,
        supports_buffer_type,
        offload_op: None,
        events: [None; 3],
        registry,
        context: Box::leak(Box::new(context)),
    }))
}

impl abi::Device {
    pub(crate) fn report(&self, error: &Error) {
        self.registry.context.host.report(format_args!("{}: {error}", self.context.device.info().name));
    }

    /// Runs a copy. If it fails, so does each stream's next computation, which could otherwise pass for a good one.
    pub(crate) fn copy(&self, body: impl FnOnce() -> Result<()>) {
        if let Err(error) = catch_panic(body) {
            self.report(&error);
            let mut faults = self.faults();
            faults.count += 1;
            faults.last = Some(error);
        }
    }

    /// What a new stream counts as seen. A copy that nobody has reported may have been for its graphs.
    pub(crate) fn reported_faults(&self) -> u64 {
        self.faults().reported
    }

    /// Fails if more copies have than the caller has `seen`, which it brings up to date.
    pub(crate) fn check_copies(&self, seen: &mut u64) -> Result<()> {
        let mut faults = self.faults();
        faults.reported = faults.count;
        let is_new = std::mem::replace(seen, faults.count) != faults.count;
        let error = faults.last.as_ref().filter(|_| is_new);
        error.map_or(Ok(()), |error| Err(error.clone().context("an earlier copy failed")))
    }

    fn faults(&self) -> MutexGuard<'_, Faults> {
        self.context.faults.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The free and the total bytes. To ggml, zeros mean that they are unknown.
    fn free_and_total(&self) -> [usize; 2] {
        let memory = catch_panic(|| Ok(self.context.device.memory())).unwrap_or_default();
        memory.map_or([0; 2], |memory| [memory.free, memory.total].map(|bytes| bytes.try_into().unwrap_or(usize::MAX)))
    }
}

extern "C" fn name(device: &abi::Device) -> *const c_char {
    device.context.name.as_ptr()
}

extern "C" fn description(device: &abi::Device) -> *const c_char {
    device.context.description.as_ptr()
}

/// # Safety
/// Both pointers can be written through.
unsafe extern "C" fn memory(device: &abi::Device, free: *mut usize, total: *mut usize) {
    // SAFETY: the caller's promise.
    unsafe { [*free, *total] = device.free_and_total() };
}

/// llama.cpp never uses a second CPU, and gives an accelerator only products. An integrated GPU gets whole layers with
/// their cache, and still yields to a discrete one.
extern "C" fn kind(device: &abi::Device) -> c_int {
    if device.context.device.info().kind == DeviceKind::Gpu { device_type::GPU } else { device_type::INTEGRATED_GPU }
}

/// # Safety
/// `into` can be written through.
unsafe extern "C" fn properties(device: &abi::Device, into: *mut Properties) {
    let [memory_free, memory_total] = device.free_and_total();
    let properties = Properties {
        name: name(device),
        description: description(device),
        memory_free,
        memory_total,
        kind: kind(device),
        id: device.context.pci_bus_id.as_deref().map_or(ptr::null(), |id| id.as_ptr()),
        asynchronous: false,
        host_buffers: device.context.device.host_memory().is_some(),
        buffers_from_pointers: false,
        events: false,
        // Where the device's memory is the host's, a mapped file would be a second copy of the model in it.
        mapped_files: kind(device) == device_type::GPU,
    };
    // SAFETY: the caller's promise.
    unsafe { into.write(properties) };
}

pub(crate) extern "C" fn buffer_type(device: &'static abi::Device) -> &'static BufferType {
    device.context.buffer_type.get_or_init(|| buffer::new_type(device))
}

extern "C" fn host_buffer_type(device: &'static abi::Device) -> Option<&'static BufferType> {
    device.context.device.host_memory()?;
    Some(device.context.host_buffer_type.get_or_init(|| host_buffer::new_type(device)))
}

extern "C" fn supports_op(device: &abi::Device, node: &Tensor) -> bool {
    if device.context.host_buffer_type.get().is_some_and(|own| host_buffer::is_offer_of_weight(node, own)) {
        return false;
    }
    if !node.has_work() {
        return true;
    }
    let mut support = device.context.support.lock().unwrap_or_else(PoisonError::into_inner);
    let mut can_compute = |node| support.can_compute(&*device.context.device, node);
    // An op that works in place writes into its owner's memory, which will be on the device that computes the owner.
    let unplaced_owner = node.owner.filter(|owner| owner.has_work() && owner.buffer.is_none());
    can_compute(node) && unplaced_owner.is_none_or(can_compute)
}

extern "C" fn supports_buffer_type(device: &'static abi::Device, other: *const BufferType) -> bool {
    ptr::eq(buffer_type(device), other)
}
