//! Tensorite's CPU back end. Every instruction set is in this one library, and the best is chosen at run time.
//!
//! **This crate is internal, and any release may change it.** Use the feature `cpu` of the crate `tensorite`.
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
mod loading;
mod memory;
mod pool;
mod region;
mod select;
mod stream;
mod system;
mod topology;

pub use isa::Isa;

use std::sync::Arc;
use tensorite_base::{
    Backend, Buffer, Device, DeviceInfo, DeviceKind, DeviceMemory, Error, Guid, Instruction, Result, Stream,
    StreamOptions,
};
use tensorite_plan::Kernel;
use topology::Topology;

/// The back end. It has one device, `cpu`.
#[derive(Clone, Debug)]
pub struct CpuBackend {
    cap: Result<Option<Isa>>,
    memory_node: Result<Option<usize>>,
}

const MEMORY_NODE: &str = "TENSORITE_CPU_MEMORY_NODE";

fn variable<T>(name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
    let text = std::env::var_os(name).filter(|text| !text.is_empty());
    text.map(|text| parse(&text.to_string_lossy())).transpose().map_err(|error| error.context(name))
}

impl CpuBackend {
    /// The same in every release and every build.
    pub const GUID: Guid = Guid::from_u128(0x6f1c_52d8_9b3e_4a07_8c45_e2a1_70d9_b36c);

    /// With the best instruction set of this machine, or of those up to `TENSORITE_CPU_ISA` if that is set.
    /// `TENSORITE_CPU_MEMORY_NODE` may name a NUMA node for all buffers.
    pub fn new() -> Self {
        let node = |text: &str| text.parse().map_err(|_| Error::invalid(format!("{text:?} is not a node's number")));
        Self { cap: variable("TENSORITE_CPU_ISA", str::parse), memory_node: variable(MEMORY_NODE, node) }
    }

    /// With the best instruction set of this machine that is no higher than `cap`.
    pub fn with_isa(cap: Isa) -> Self {
        Self { cap: Ok(Some(cap)), ..Self::new() }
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
        let topology = Topology::of_this_machine(self.memory_node.clone()?).map_err(|error| error.context(MEMORY_NODE));
        Ok(vec![Arc::new(CpuDevice::new(self.cap.clone()?, topology?))])
    }
}

struct CpuDevice {
    info: DeviceInfo,
    token: simd::Token,
    topology: Arc<Topology>,
}

impl CpuDevice {
    fn new(cap: Option<Isa>, topology: Topology) -> Self {
        let (isa, token) = Isa::best(cap);
        let mut info = DeviceInfo::new("cpu", isa::processor_name(), DeviceKind::Cpu);
        info.capabilities = vec![("isa".into(), isa.to_string()), ("threads".into(), topology.threads.to_string())];
        info.capabilities.extend(token.has_bf16().then(|| (DeviceInfo::BF16_PRODUCTS.into(), "yes".into())));
        info.capabilities.extend((topology.nodes() > 1).then(|| ("numa_nodes".into(), topology.nodes().to_string())));
        info.capabilities.extend(topology.memory_node.map(|node| ("memory_node".into(), node.to_string())));
        Self { info, token, topology: topology.into() }
    }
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
        let (free, total) = (system.available_memory(), system.total_memory());
        let own = tensorite_base::cgroup_memory().unwrap_or(DeviceMemory::new(free, total));
        (total > 0).then(|| DeviceMemory::new(free.min(own.free), total.min(own.total)))
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(buffer::CpuBuffer::new(bytes, self.topology.clone())?))
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        Ok(Box::new(stream::CpuStream::new(self.token, &self.topology, options)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_with_three_unequal_nodes_conforms() {
        let device = CpuDevice::new(None, Topology::made_up(&[&[0], &[0, 1, 2], &[1, 3]]));
        for op in ["matmul", "expert_matmul", "fusion", "buffer"] {
            let mut options = tensorite_conformance::Options::default();
            (options.op, options.quick) = (Some(op.into()), true);
            let summary = tensorite_conformance::run(&device, &options, |_| {}).unwrap();
            assert!(summary.passed > 0 && summary.failed + summary.unsupported == 0, "{op}: {summary:?}");
        }
    }
}
