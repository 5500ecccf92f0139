//! The driver's objects, each given back when it is dropped.

use crate::driver::{self, Driver, Handle, KernelNode, LaunchConfig, Shape};
use crate::gpu::Gpu;
use crate::kernels::Launch;
use std::ffi::c_void;
use std::sync::Arc;
use std::{ptr, slice};
use tensorite_base::{Error, ErrorKind, Result};

/// Memory on the device. Whoever drops it has waited for the work that uses it.
pub(crate) struct Allocation {
    pub gpu: Arc<Gpu>,
    pub address: u64,
    pub bytes: usize,
}

impl Allocation {
    /// Its contents are unspecified.
    pub(crate) fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it only writes the address.
        let allocated = gpu.call(|driver| unsafe { driver.allocate(&mut address, bytes.max(1)) });
        allocated.map_err(|error| match gpu.memory() {
            Ok(memory) if error.kind() == ErrorKind::OutOfMemory || bytes as u64 > memory.free => Error::new(
                ErrorKind::OutOfMemory,
                format!("cannot allocate {bytes} bytes: {} of {} are free", memory.free, memory.total),
            ),
            _ => error,
        })?;
        Ok(Self { gpu: Arc::clone(gpu), address, bytes })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        self.gpu.release(|driver| unsafe { driver.free(self.address) });
    }
}

/// Memory of the host that the device reaches at the same address.
pub(crate) struct Pinned {
    gpu: Arc<Gpu>,
    memory: *mut u8,
    bytes: usize,
}

// SAFETY: it owns its memory, as a box does.
unsafe impl Send for Pinned {}

impl Pinned {
    /// It starts as zeros.
    pub(crate) fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        const MAPPED: u32 = 2;
        let mut memory = ptr::null_mut();
        // SAFETY: it only writes the pointer.
        gpu.call(|driver| unsafe { driver.allocate_pinned(&mut memory, bytes, MAPPED) })?;
        // SAFETY: there are this many bytes there now.
        unsafe { memory.write_bytes(0, bytes) };
        Ok(Self { gpu: Arc::clone(gpu), memory, bytes })
    }

    pub(crate) fn address(&self) -> u64 {
        self.memory.expose_provenance() as u64
    }

    /// # Safety
    /// No work on the device may be using it.
    pub(crate) unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours and initialised, and the caller vouches for the device.
        unsafe { slice::from_raw_parts_mut(self.memory, self.bytes) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        self.gpu.release(|driver| unsafe { driver.free_pinned(self.memory) });
    }
}

/// A stream of the driver's. Dropping it waits for its work, so declare it before the memory that the work uses.
pub(crate) struct Queue {
    pub gpu: Arc<Gpu>,
    handle: Handle,
}

impl Queue {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        const INDEPENDENT: u32 = 1;
        let mut handle = Handle::default();
        // SAFETY: it only writes the handle.
        gpu.call(|driver| unsafe { driver.create_stream(&mut handle, INDEPENDENT) })?;
        Ok(Self { gpu: Arc::clone(gpu), handle })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.gpu.call(|driver| unsafe { driver.synchronize_stream(self.handle) })
    }

    /// # Safety
    /// Both ranges stay valid until the queue is waited for.
    pub(crate) unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.gpu.call(|driver| unsafe { driver.copy(to, from, bytes, self.handle) })
    }

    /// Sets all of an allocation to zeros, and waits.
    pub(crate) fn clear(&self, memory: &Allocation) -> Result<()> {
        // SAFETY: the memory is borrowed until the work ends.
        self.gpu.call(|driver| unsafe { driver.fill(memory.address, 0, memory.bytes, self.handle) })?;
        self.wait()
    }

    /// # Safety
    /// Each launch has the arguments that its kernel expects, and what they point to stays valid until the queue is
    /// waited for.
    pub(crate) unsafe fn launch(&self, launches: &[Launch]) -> Result<()> {
        self.gpu.call(|driver| {
            launches.iter().enumerate().try_for_each(|(index, launch)| {
                // The first may not overlap: kernels read their arguments early, and what came before may write them.
                let attribute_count = u32::from(index > 0 && self.gpu.hardware.overlaps_launches());
                let (stream, attributes) = (self.handle, &driver::OVERLAPPING_LAUNCH);
                let config = LaunchConfig { shape: shape(launch), stream, attributes, attribute_count };
                let function = self.gpu.function(driver, launch.function)?;
                // SAFETY: the caller's promise.
                with_params(launch, |params| unsafe { driver.launch(&config, function, params, 0) })
            })
        })
    }

    /// # Safety
    /// As for [`launch`](Self::launch), with the launches that were recorded.
    pub(crate) unsafe fn replay(&self, recording: &Recording) -> Result<()> {
        // SAFETY: the caller's promise.
        self.gpu.call(|driver| unsafe { driver.launch_graph(recording.handle, self.handle) })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        self.gpu.release(|driver| unsafe {
            driver.synchronize_stream(self.handle).and(driver.destroy_stream(self.handle))
        });
    }
}

fn shape(launch: &Launch) -> Shape {
    Shape { grid: [launch.blocks, 1, 1], block: [launch.threads, 1, 1], shared_bytes: launch.shared_bytes }
}

fn with_params<T>(launch: &Launch, body: impl FnOnce(*const *const c_void) -> T) -> T {
    body(&ptr::from_ref(&launch.parameter).cast())
}

/// Launches as a CUDA graph. It is built node by node, since capturing a stream would forbid calls in other threads.
pub(crate) struct Recording {
    gpu: Arc<Gpu>,
    handle: Handle,
}

impl Recording {
    pub(crate) fn new(gpu: &Arc<Gpu>, launches: &[Launch]) -> Result<Self> {
        let (mut graph, mut handle) = (Handle::default(), Handle::default());
        // SAFETY: the graph is ours from its creation to its destruction, and nothing runs.
        gpu.call(|driver| unsafe {
            driver.create_graph(&mut graph, 0)?;
            let built =
                add_in_order(gpu, driver, graph, launches).and_then(|()| driver.instantiate(&mut handle, graph, 0));
            built.and(driver.destroy_graph(graph))
        })?;
        Ok(Self { gpu: Arc::clone(gpu), handle })
    }
}

fn add_in_order(gpu: &Gpu, driver: &Driver, graph: Handle, launches: &[Launch]) -> Result<()> {
    let edge = if gpu.hardware.overlaps_launches() { driver::OVERLAPPING_EDGE } else { [0; 8] };
    let mut previous = None;
    for launch in launches {
        let (function, mut node) = (gpu.function(driver, launch.function)?, Handle::default());
        with_params(launch, |params| {
            let kernel = KernelNode { function, shape: shape(launch), params, unused: [0; 3] };
            // SAFETY: the driver copies the parameter.
            unsafe { driver.add_kernel(&mut node, graph, 0, 0, &kernel) }
        })?;
        if let Some(previous) = previous.replace(node) {
            // SAFETY: both nodes are this graph's.
            unsafe { driver.add_edges(graph, &previous, &node, &edge, 1) }?;
        }
    }
    Ok(())
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: it is ours, and the driver lets a replay finish first.
        self.gpu.release(|driver| unsafe { driver.destroy_executable(self.handle) });
    }
}
