//! Which devices there are.

use std::{fmt, sync::Arc};
use tensorite_base::{self as base, Backend, DeviceInfo, DeviceKind, Error, Guid, Result};

/// Where a back end's code came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// It is linked into the program.
    BuiltIn,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn => f.pad("built in"),
        }
    }
}

/// A handle to a device. Clones are the same device, and keep it alive after its registry is gone.
#[derive(Clone)]
pub struct Device(Arc<Entry>);

struct Entry {
    device: Arc<dyn base::Device>,
    backend: String,
    guid: Guid,
    origin: Origin,
}

impl Device {
    /// The name that selects it, such as `cpu`.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// What it is, and what its kernels may use.
    pub fn info(&self) -> &DeviceInfo {
        self.0.device.info()
    }

    /// The name of its back end.
    pub fn backend(&self) -> &str {
        &self.0.backend
    }

    /// The identity of its back end.
    pub fn guid(&self) -> Guid {
        self.0.guid
    }

    /// Where its back end came from.
    pub fn origin(&self) -> &Origin {
        &self.0.origin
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

/// A back end or device that was passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// Where it came from.
    pub origin: Origin,
    /// Which it is, and why it cannot be used.
    pub reason: String,
}

/// The devices of some back ends. The default has none. Registries share nothing with each other.
#[derive(Clone, Debug, Default)]
pub struct Registry {
    devices: Vec<Device>,
    skipped: Vec<Skipped>,
}

impl Registry {
    /// Adds the devices of a back end that is linked into the program. What cannot be used goes to
    /// [`skipped`](Self::skipped), so that one broken driver does not take the other devices with it.
    pub fn register(&mut self, backend: &dyn Backend) {
        let (name, guid) = (backend.name(), backend.guid());
        if self.devices.iter().any(|device| device.guid() == guid) {
            return self.skip(format!("{name}: a back end with the GUID {guid} is already registered"));
        }
        let devices = match backend.devices() {
            Ok(devices) => devices,
            Err(error) => return self.skip(format!("{name}: {error}")),
        };
        for device in devices {
            let device = Device(Arc::new(Entry { device, backend: name.to_owned(), guid, origin: Origin::BuiltIn }));
            if self.devices.iter().any(|other| other.name() == device.name()) {
                self.skip(format!("{name}: there is already a device named {:?}", device.name()));
            } else {
                self.devices.push(device);
            }
        }
    }

    fn skip(&mut self, reason: String) {
        tracing::debug!("passed over {reason}");
        self.skipped.push(Skipped { origin: Origin::BuiltIn, reason });
    }

    /// The devices, in the order of registration.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// What was passed over, and why.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// The device of this name.
    pub fn device(&self, name: &str) -> Result<Device> {
        let found = self.devices.iter().find(|device| device.name() == name);
        found.cloned().ok_or_else(|| Error::invalid(format!("there is no device {name:?}; {}", self.choices())))
    }

    /// The first device of the fastest kind. A software device is never chosen: it is used only when named.
    pub fn best(&self) -> Result<Device> {
        let real = self.devices.iter().filter(|device| device.info().kind != DeviceKind::Software);
        let best = real.min_by_key(|device| std::cmp::Reverse(device.info().kind));
        best.cloned().ok_or_else(|| Error::unsupported(format!("there is no hardware device; {}", self.choices())))
    }

    fn choices(&self) -> String {
        let names: Vec<_> = self.devices.iter().map(Device::name).collect();
        let mut parts = vec![match names[..] {
            [] => "no back end offers any".to_owned(),
            _ => format!("the devices are {}", names.join(", ")),
        }];
        parts.extend(self.skipped.iter().map(|skipped| format!("passed over {}", skipped.reason)));
        parts.join("; ")
    }
}
