//! The runtime's registry, with the back ends that the runtime may not name.

use crate::{Device, Result, Skipped, backend::Backend};
use std::path::Path;

/// The devices of the back ends that this crate's features name, of plug-ins, and of any that are registered later.
/// Registries share nothing with each other.
///
/// Of the builds that share a GUID, the one with the highest score that has devices is used, in whatever order they
/// arrive. Between equal scores, a plug-in that was named comes first, then what is built in, then a plug-in that was
/// found; and otherwise the earlier one. Everything else goes to [`skipped`](Self::skipped), so that one broken driver
/// does not take the other devices with it.
#[derive(Clone, Debug)]
pub struct Registry(tensorite_runtime::Registry);

impl Registry {
    /// The built-in back ends, and the plug-ins that [`discover`](Self::discover) finds.
    pub fn new() -> Self {
        let mut registry = Self::built_in();
        registry.discover();
        registry
    }

    /// The built-in back ends alone. It opens no library.
    pub fn built_in() -> Self {
        #[allow(unused_mut, reason = "the features may name no back end")]
        let mut registry = Self::empty();
        #[cfg(feature = "cpu")]
        registry.register(tensorite_cpu::CpuBackend::new());
        #[cfg(feature = "cuda")]
        registry.register(tensorite_cuda::CudaBackend::new());
        #[cfg(feature = "vulkan")]
        registry.register(tensorite_vulkan::VulkanBackend::new());
        #[cfg(feature = "reference")]
        registry.register(tensorite_reference::ReferenceBackend::new());
        registry
    }

    /// A registry with no back ends.
    pub fn empty() -> Self {
        Self(tensorite_runtime::Registry::default())
    }

    /// Adds a back end that is linked into the program.
    pub fn register(&mut self, backend: impl Backend + 'static) {
        self.0.register(backend);
    }

    /// Loads the plug-ins that are installed with this program or named in the environment:
    ///
    /// 1. The files and folders in `TENSORITE_BACKEND_PATH`, separated as in `PATH`. These count as named.
    /// 2. `libtensorite_*.so` beside the real program, and beside the real library that holds this code.
    /// 3. Every library in `../lib/tensorite` from there.
    ///
    /// It never looks in the current folder. Like the system's loader, it trusts the installation and the
    /// environment, so a program with more privileges than its user should not call it.
    pub fn discover(&mut self) {
        self.0.discover();
    }

    /// Loads one plug-in, or one back-end library of ggml 1.0, whatever its name. It fails, and adds to
    /// [`skipped`](Self::skipped), if the file is neither or cannot run here. Giving way to a better build of the same
    /// back end is no failure.
    ///
    /// # Safety
    ///
    /// This runs the file's code, which must be sound and keep to the plug-in ABI, or to ggml's.
    #[allow(unsafe_code)]
    pub unsafe fn load(&mut self, file: impl AsRef<Path>) -> Result<()> {
        // SAFETY: the caller vouches for the file.
        unsafe { self.0.load(file) }
    }

    /// Loads every library of a folder that is kept for plug-ins, in the order of their names. It fails only if the
    /// folder cannot be read; files that cannot be used go to [`skipped`](Self::skipped).
    ///
    /// # Safety
    ///
    /// As for [`load`](Self::load), for each file whose name ends as the system's libraries do.
    #[allow(unsafe_code)]
    pub unsafe fn load_folder(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        // SAFETY: the caller vouches for the files.
        unsafe { self.0.load_folder(folder) }
    }

    /// The devices, with their back ends in the order of arrival.
    pub fn devices(&self) -> &[Device] {
        self.0.devices()
    }

    /// What was passed over, and why.
    pub fn skipped(&self) -> &[Skipped] {
        self.0.skipped()
    }

    /// Why a GPU is not among the devices, if the machine has one or a plug-in that was named has failed: a driver that
    /// is too old, say, or no plug-in for it. It looks at the machine, and may open NVIDIA's driver.
    pub fn missing_gpu(&self) -> Option<String> {
        self.0.missing_gpu()
    }

    /// The device of this name.
    pub fn device(&self, name: &str) -> Result<Device> {
        self.0.device(name)
    }

    /// The first device of the fastest kind. A software device is never chosen: it is used only when named.
    pub fn best(&self) -> Result<Device> {
        self.0.best()
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}
