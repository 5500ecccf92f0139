//! A GPU as a device.

use crate::buffer::GpuBuffer;
use crate::courier::Couriers;
use crate::gpu::Gpu;
use crate::stream::GpuStream;
use crate::{Driver, Hardware, steps};
use std::ffi::c_int;
use std::sync::Arc;
use tensorite_base::{
    Buffer, Device, DeviceInfo, DeviceMemory, Error, HostMemory, Instruction, Result, Stream, StreamOptions,
};
use tensorite_plan::Kernel;

struct GpuDevice {
    info: DeviceInfo,
    gpu: Arc<Gpu>,
    couriers: Arc<Couriers>,
}

/// The device that a driver stands for. The driver is not called until the device is used.
pub fn device(mut info: DeviceInfo, hardware: Hardware, driver: impl Driver + 'static) -> Arc<dyn Device> {
    info.capabilities.push((DeviceInfo::HALF_PRODUCTS.to_owned(), "yes".to_owned()));
    let gpu = Arc::new(Gpu::new(Box::new(driver), hardware));
    Arc::new(GpuDevice { info, couriers: Arc::new(Couriers::new(&gpu)), gpu })
}

/// Those of `count` GPUs that `open` accepts, given each one's name and ordinal. With none, the last refusal.
pub fn usable_devices(
    backend: &str,
    count: c_int,
    open: impl Fn(&str, c_int) -> Result<Arc<dyn Device>>,
) -> Result<Vec<Arc<dyn Device>>> {
    let (mut devices, mut refusal) = (Vec::new(), Error::unsupported("the driver lists no GPU"));
    for ordinal in 0..count {
        let name = format!("{backend}{ordinal}");
        match open(&name, ordinal) {
            Ok(device) => devices.push(device),
            Err(error) => {
                refusal = error.context(name);
                tracing::debug!("passed over {refusal}");
            }
        }
    }
    if devices.is_empty() { Err(refusal) } else { Ok(devices) }
}

impl Device for GpuDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        if instruction.output.is_empty() {
            Ok(())
        } else {
            steps::check(&Kernel::unfused(instruction), &self.gpu.hardware)
        }
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.gpu.memory().ok()
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Buffer>> {
        let buffer = GpuBuffer::new(&self.couriers, bytes).map_err(|error| error.context(&self.info.name))?;
        Ok(Arc::new(buffer))
    }

    fn host_memory(&self) -> Option<&dyn HostMemory> {
        Some(&self.couriers.lender)
    }

    fn open_stream(&self, options: &StreamOptions) -> Result<Box<dyn Stream>> {
        Ok(Box::new(GpuStream::new(&self.couriers, options)?))
    }
}
