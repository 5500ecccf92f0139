//! A device, with the back end that it belongs to.

use std::{fmt, path::PathBuf, sync::Arc};
use tensorite_base::{self as base, Backend, DeviceInfo, ExtraFunction, Guid};

/// Where a back end's code came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// It is linked into the program.
    BuiltIn,
    /// A plug-in's file, with symbolic links resolved if they lead anywhere.
    File(PathBuf),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn => f.pad("built in"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// A handle to a device. Clones are the same device, and keep it and its plug-in alive after its registry is gone.
#[derive(Clone)]
pub struct Device(Arc<Entry>);

struct Entry {
    device: Arc<dyn base::Device>,
    backend: Arc<dyn Backend>,
    origin: Origin,
}

impl Device {
    pub(crate) fn new(device: Arc<dyn base::Device>, backend: Arc<dyn Backend>, origin: Origin) -> Self {
        Self(Arc::new(Entry { device, backend, origin }))
    }

    /// The name that selects it, such as `cpu`.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// What it is, and what its kernels may use.
    pub fn info(&self) -> &DeviceInfo {
        self.0.device.info()
    }

    /// The name of its back end, for people. Programs compare [`guid`](Self::guid)s.
    pub fn backend(&self) -> &str {
        self.0.backend.name()
    }

    /// The identity of its back end, which is the same whether that is built in or loaded.
    pub fn guid(&self) -> Guid {
        self.0.backend.guid()
    }

    /// Where its back end came from.
    pub fn origin(&self) -> &Origin {
        &self.0.origin
    }

    /// An extra C function of its back end, valid for as long as this device lives. Check the
    /// [`guid`](Self::guid), then cast the function to the type that the back end documents.
    pub fn function(&self, name: &str) -> Option<ExtraFunction> {
        self.0.backend.function(name)
    }

    /// The back end's own interface, for running programs without a graph.
    pub fn raw(&self) -> &dyn base::Device {
        &*self.0.device
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
