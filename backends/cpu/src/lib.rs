//! Tensorite's CPU back end. Every instruction set is in this one library, and the best is chosen at run time.
//!
//! ```
//! use tensorite_base::{Backend, StreamOptions};
//!
//! let device = tensorite_cpu::CpuBackend::new().devices()?.remove(0);
//! let stream = device.open_stream(&StreamOptions::default())?;
//! println!("{} with {} threads", device.info().description, stream.threads());
//! # Ok::<(), tensorite_base::Error>(())
//! ```

// Kernels index several arrays by one tile coordinate, which reads better than zipped iterators.
#![allow(clippy::needless_range_loop)]

#[macro_use]
mod simd;

mod bind;
mod buffer;
mod isa;
mod kernels;
mod limits;
mod memory;
mod pool;
mod region;
mod select;
mod stream;

pub use isa::Isa;

use std::sync::Arc;
use tensorite_base::{
    Backend, Buffer, Device, DeviceInfo, DeviceKind, DeviceMemory, Guid, Instruction, Result, Stream, StreamOptions,
};
use tensorite_plan::Kernel;

/// The back end. It has one device, `cpu`.
#[derive(Clone, Debug)]
pub struct CpuBackend {
    cap: Result<Option<Isa>>,
}

impl CpuBackend {
    /// The same in every release and every build.
    pub const GUID: Guid = Guid::from_u128(0x6f1c_52d8_9b3e_4a07_8c45_e2a1_70d9_b36c);

    /// With the best instruction set of this machine, or of those up to `TENSORITE_CPU_ISA` if that is set.
    pub fn new() -> Self {
        const VARIABLE: &str = "TENSORITE_CPU_ISA";
        let name = std::env::var_os(VARIABLE).filter(|name| !name.is_empty());
        let cap = name.map(|name| name.to_string_lossy().parse::<Isa>()).transpose();
        Self { cap: cap.map_err(|error| error.context(VARIABLE)) }
    }

    /// With the best instruction set of this machine that is no higher than `cap`.
    pub fn with_isa(cap: Isa) -> Self {
        Self { cap: Ok(Some(cap)) }
    }
}

impl Default for CpuBackend {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for CpuBackend {
    fn name(&self) -> &str {
        "cpu"
    }

    fn guid(&self) -> Guid {
        Self::GUID
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let (isa, token) = Isa::best(self.cap.clone()?);
        let mut info = DeviceInfo::new("cpu", isa::processor_name(), DeviceKind::Cpu);
        info.capabilities =
            vec![("isa".into(), isa.to_string()), ("threads".into(), pool::default_threads().to_string())];
        Ok(vec![Arc::new(CpuDevice { info, token })])
    }
}

struct CpuDevice {
    info: DeviceInfo,
    token: simd::Token,
}

impl Device for CpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        if instruction.output.is_empty() {
            return Ok(());
        }
        select::select(&Kernel::unfused(instruction), self.token).map(drop)
    }

    fn memory(&self) -> Option<DeviceMemory> {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // A container's free memory leaves out the file cache, which gives way; only what it holds resident counts.
        let (total, held) =
            system.cgroup_limits().map_or((system.total_memory(), 0), |own| (own.total_memory, own.rss));
        (total > 0).then(|| DeviceMemory::new(system.available_memory().min(total.saturating_sub(held)), total))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(buffer::CpuBuffer::new(bytes)?))
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::CpuStream::new(self.token, options)?))
    }
}
