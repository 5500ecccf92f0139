//! The reference back end, with a little host memory and a record of what it is asked.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tensorite_base::{
    Backend, Buffer, Device, DeviceInfo, Guid, HostBytes, HostMemory, Instruction, Result, Stream, StreamOptions,
    ensure,
};
use tensorite_reference::ReferenceBackend;

pub(super) struct Watched {
    device: Arc<dyn Device>,
    pub host_allocations: AtomicUsize,
    pub allocations: AtomicUsize,
    pub questions: AtomicUsize,
}

pub(super) struct WatchedBackend(pub Arc<Watched>);

impl Watched {
    pub(super) const MOST_HOST_BYTES: usize = 1000;

    pub(super) fn new() -> Arc<Self> {
        let device = ReferenceBackend::new().devices().unwrap().remove(0);
        Arc::new(Self { device, host_allocations: 0.into(), allocations: 0.into(), questions: 0.into() })
    }
}

impl Backend for WatchedBackend {
    fn name(&self) -> &str {
        "watched"
    }

    fn guid(&self) -> Guid {
        ReferenceBackend::new().guid()
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(vec![Arc::clone(&self.0) as _])
    }
}

impl Device for Watched {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        self.questions.fetch_add(1, Relaxed);
        self.device.supports(instruction)
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        self.allocations.fetch_add(1, Relaxed);
        self.device.allocate(bytes)
    }

    fn host_memory(&self) -> Option<&dyn HostMemory> {
        Some(self)
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        self.device.open_stream(options)
    }
}

impl HostMemory for Watched {
    fn allocate(&self, bytes: usize) -> Result<HostBytes> {
        ensure!(bytes <= Self::MOST_HOST_BYTES, "too much");
        self.host_allocations.fetch_add(1, Relaxed);
        Ok(Box::new(vec![0; bytes]))
    }
}
