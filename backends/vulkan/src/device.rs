//! A device as the runtime sees it. The GPU is opened when it is first used, so listing devices is cheap.

use crate::adapter::Adapter;
use crate::buffer::VulkanBuffer;
use crate::gpu::Gpu;
use crate::hardware::Feature;
use crate::pipelines::Pipelines;
use crate::settings::Settings;
use crate::steps;
use crate::stream::VulkanStream;
use crate::transfer::Transfers;
use std::sync::{Arc, OnceLock};
use tensorite_base::{
    Buffer, Device, DeviceInfo, DeviceKind, DeviceMemory, HostBytes, HostMemory, Instruction, Result, Stream,
    StreamOptions,
};
use tensorite_plan::Kernel;

pub(crate) struct VulkanDevice {
    info: DeviceInfo,
    adapter: Arc<Adapter>,
    settings: Settings,
    opened: OnceLock<Result<(Arc<Transfers>, Arc<Pipelines>)>>,
}

impl VulkanDevice {
    pub(crate) fn new(index: usize, adapter: Adapter, settings: Settings) -> Self {
        let Adapter { report, hardware, .. } = &adapter;
        let mut info = DeviceInfo::new(format!("vulkan{index}"), &report.name, report.kind);
        let mut add = |name: &str, value: String| info.capabilities.push((name.to_owned(), value));
        add("driver", report.driver_info.clone());
        add("tier", hardware.tier());
        add("subgroup", hardware.subgroup.to_string());
        if let Some(shape) = hardware.matrices {
            add("matrices", format!("{}x{}x{}", shape.m, shape.n, shape.k));
            add(DeviceInfo::HALF_PRODUCTS, "yes".to_owned());
        }
        if adapter.largest_allocation < adapter.free_memory().total {
            add(DeviceInfo::LARGEST_BUFFER, (adapter.largest_allocation & !15).to_string());
        }
        adapter.physical.pci_bus_id().into_iter().for_each(|id| add("pci_bus_id", id));
        hardware.distrusted.iter().for_each(|(feature, reason)| add("distrusted", format!("{feature}: {reason}")));
        Self { info, adapter: Arc::new(adapter), settings, opened: OnceLock::new() }
    }

    fn open(&self) -> Result<&(Arc<Transfers>, Arc<Pipelines>)> {
        let opened = self.opened.get_or_init(|| {
            let gpu = Arc::new(Gpu::open(&self.adapter)?);
            Ok((Arc::new(Transfers::new(&gpu)?), Arc::new(Pipelines::new(&gpu, &self.settings)?)))
        });
        opened.as_ref().map_err(Clone::clone)
    }
}

impl Device for VulkanDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        if instruction.output.is_empty() {
            return Ok(());
        }
        steps::check(&Kernel::unfused(instruction), &self.adapter.hardware)
    }

    fn memory(&self) -> Option<DeviceMemory> {
        Some(self.adapter.free_memory())
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        Ok(Arc::new(VulkanBuffer::new(&self.open()?.0, bytes)?))
    }

    fn host_memory(&self) -> Option<&dyn HostMemory> {
        let is_staged = self.adapter.report.kind == DeviceKind::Gpu || !self.adapter.hardware.has(Feature::Mapping);
        is_staged.then_some(self)
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        let (transfers, pipelines) = self.open()?;
        Ok(Box::new(VulkanStream::new(transfers, pipelines, options)?))
    }
}

impl HostMemory for VulkanDevice {
    fn allocate(&self, bytes: usize) -> Result<HostBytes> {
        let transfers = &self.open()?.0;
        transfers.loans.lend(&transfers.gpu, bytes)
    }
}
