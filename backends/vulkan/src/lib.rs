//! Tensorite's back end for every vendor's GPU, through Vulkan 1.2 or later. Its shaders are embedded, and the loader
//! is opened at run time, so it needs only a driver.
//!
//! **This crate is internal, and any release may change it.** Use the feature `vulkan` of the crate `tensorite`.
//!
//! ```
//! use tensorite_base::Backend;
//!
//! match tensorite_vulkan::VulkanBackend::new().devices() {
//!     Ok(devices) => devices.iter().for_each(|device| println!("{}", device.info().description)),
//!     Err(reason) => println!("no Vulkan here: {reason}"),
//! }
//! ```

mod adapter;
mod buffer;
mod cache;
mod codebooks;
mod commands;
mod device;
mod drivers;
mod error;
mod gpu;
mod hardware;
mod limits;
mod loans;
mod memory;
mod nv;
mod packing;
mod pipelines;
mod plan;
mod recording;
mod settings;
mod spares;
mod spirv;
mod steps;
mod stream;
mod transfer;
mod updates;

/// The constants of `shaders/common/codes.glsl`.
mod codes {
    include!(concat!(env!("OUT_DIR"), "/codes.rs"));
}

use adapter::Adapter;
use device::VulkanDevice;
use settings::Settings;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tensorite_base::{Backend, Device, Error, Guid, Result};

/// The back end. Its devices are `vulkan0`, `vulkan1` and so on: discrete GPUs first, and software drivers last.
#[derive(Clone, Debug)]
pub struct VulkanBackend {
    settings: Result<Settings>,
}

impl VulkanBackend {
    /// The same in every release and every build.
    pub const GUID: Guid = Guid::from_u128(0xa47e_0c92_3b6d_4f18_9e25_c8d1_5f70_6ab3);

    /// As `TENSORITE_VULKAN_DISABLE`, `TENSORITE_SHADER_DIR` and `TENSORITE_CACHE` say.
    pub fn new() -> Self {
        Self { settings: Settings::from_environment() }
    }

    /// Also does without these features, which are written as in `TENSORITE_VULKAN_DISABLE`: `"coopmat,int-dot"`.
    #[must_use]
    pub fn without(self, features: &str) -> Self {
        Self { settings: self.settings.and_then(|settings| settings.without(features)) }
    }
}

impl Default for VulkanBackend {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for VulkanBackend {
    fn name(&self) -> &str {
        "vulkan"
    }

    fn guid(&self) -> Guid {
        Self::GUID
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        let settings = self.settings.clone()?;
        let (mut adapters, mut refusal) = (Vec::new(), Error::unsupported("no Vulkan driver lists a device"));
        for adapter in Adapter::all(&settings.disabled)? {
            match adapter {
                Ok(adapter) => adapters.push(adapter),
                Err(error) => {
                    tracing::debug!("passed over {error}");
                    refusal = error;
                }
            }
        }
        adapters.sort_by_key(|adapter| std::cmp::Reverse(adapter.report.kind));
        let device = |(index, adapter)| Arc::new(VulkanDevice::new(index, adapter, settings.clone())) as _;
        if adapters.is_empty() { Err(refusal) } else { Ok(adapters.into_iter().enumerate().map(device).collect()) }
    }
}

/// What our locks guard stays whole through a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
