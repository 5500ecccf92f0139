//! Tells that the machine has a GPU which no back end drives, and why.

use crate::{Origin, Registry, Skipped};
use std::{env, fs, path::Path};
use tensorite_base::DeviceKind;

/// A maker of GPUs.
#[derive(PartialEq)]
struct Vendor {
    name: &'static str,
    pci_id: &'static str,
    /// The back ends that can drive its GPUs, the best first.
    backends: &'static [&'static str],
}

const NVIDIA: Vendor = Vendor { name: "NVIDIA", pci_id: "0x10de", backends: &["cuda", "vulkan"] };
const VENDORS: [Vendor; 3] = [
    NVIDIA,
    Vendor { name: "AMD", pci_id: "0x1002", backends: &["hip", "vulkan"] },
    Vendor { name: "Intel", pci_id: "0x8086", backends: &["vulkan"] },
];

impl Registry {
    /// Why a GPU is not among the devices, if the machine has one or a plug-in that was named has failed.
    pub fn missing_gpu(&self) -> Option<String> {
        self.explain(present(Path::new("/sys/bus/pci/devices"), has_nvidia_driver))
    }

    fn explain(&self, present: Option<&Vendor>) -> Option<String> {
        let mut gpus =
            self.devices().iter().map(|device| device.info()).filter(|it| it.kind > DeviceKind::Cpu).peekable();
        // A laptop's own graphics do not make up for the NVIDIA card beside them.
        let is_served = gpus.peek().is_some()
            && (present != Some(&NVIDIA)
                || gpus.any(|it| it.kind == DeviceKind::Gpu || it.description.contains("NVIDIA")));
        if is_served {
            return None;
        }
        let faults = || self.skipped().iter().filter(|skipped| !skipped.superseded);
        let told = |skipped: &Skipped| match skipped.origin {
            Origin::BuiltIn => skipped.reason.clone(),
            Origin::File(_) => format!("{} (in {})", skipped.reason, skipped.origin),
        };
        let named = faults().find(|skipped| is_named(&skipped.origin));
        let Some(Vendor { name, backends, .. }) = present else { return named.map(told) };
        // A plug-in that could not even be loaded is known only by its file's name.
        let is_of = |skipped: &Skipped, backend: &str| match &skipped.origin {
            Origin::File(path) if path.file_name().unwrap_or_default().to_string_lossy().contains(backend) => true,
            _ => skipped.reason.starts_with(backend),
        };
        let own = backends.iter().find_map(|backend| faults().find(|skipped| is_of(skipped, backend)));
        let driven = backends.iter().find(|&&backend| self.devices().iter().any(|device| device.backend() == backend));
        Some(match (own.or(named), driven) {
            (Some(fault), _) => told(fault),
            (None, Some(backend)) => format!("the {backend} back end finds no driver for the {name} GPU"),
            (None, None) => {
                format!("the {name} GPU needs the {} plug-in, and none is installed", backends.join(" or "))
            }
        })
    }
}

fn is_named(origin: &Origin) -> bool {
    let (Origin::File(file), Some(named)) = (origin, env::var_os(super::PATH_VARIABLE)) else { return false };
    env::split_paths(&named).any(|entry| !entry.as_os_str().is_empty() && file.starts_with(super::real(&entry)))
}

/// The first of the vendors that has a GPU here. Where there is no list of the PCI bus, NVIDIA's driver still tells.
fn present(bus: &Path, has_nvidia_driver: fn() -> bool) -> Option<&'static Vendor> {
    let read = |device: &Path, name| fs::read_to_string(device.join(name)).unwrap_or_default();
    let devices = fs::read_dir(bus).into_iter().flatten().flatten().map(|entry| entry.path());
    // Display controllers, and accelerators that have no display and are not Intel's NPU.
    let is_gpu = |device: &Path| match read(device, "class").get(..4) {
        Some("0x12") => read(device, "vendor").trim() != "0x8086",
        class => class == Some("0x03"),
    };
    let ids = Vec::from_iter(devices.filter(|device| is_gpu(device)).map(|device| read(&device, "vendor")));
    let is_here = |vendor: &Vendor| ids.iter().any(|id| id.trim() == vendor.pci_id);
    VENDORS.iter().find(|&vendor| is_here(vendor) || (*vendor == NVIDIA && has_nvidia_driver()))
}

fn has_nvidia_driver() -> bool {
    // SAFETY: it is the system's driver. It is never unloaded, since it may have started threads.
    unsafe { libloading::Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" }) }
        .map(std::mem::forget)
        .is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite_base::Error;
    use tensorite_faulty::{FaultyBackend, FaultyDevice};

    fn registry(kind: DeviceKind) -> Registry {
        let mut registry = Registry::default();
        registry.register(FaultyBackend(vec![FaultyDevice::new("device", kind, 1)]));
        registry
    }

    #[test]
    fn gpus_are_told_from_the_other_devices_on_the_bus() {
        let bus = tempfile::tempdir().unwrap();
        for (place, (class, vendor, expected)) in [
            ("0x030000", "0x1a03", None),
            ("0x040300", "0x10de", None),
            ("0x120000", "0x8086", None),
            ("0x030000", "0x8086", Some("Intel")),
            ("0x120000", "0x1002", Some("AMD")),
            ("0x030200", "0x10de", Some("NVIDIA")),
        ]
        .into_iter()
        .enumerate()
        {
            let device = bus.path().join(place.to_string());
            fs::create_dir(&device).unwrap();
            fs::write(device.join("class"), format!("{class}\n")).unwrap();
            fs::write(device.join("vendor"), format!("{vendor}\n")).unwrap();
            assert_eq!(present(bus.path(), || false).map(|vendor| vendor.name), expected);
        }
        assert!(present(&bus.path().join("none"), || true) == Some(&NVIDIA));
    }

    #[test]
    fn the_reason_is_that_of_the_gpu_s_own_back_end() {
        let mut cpu = registry(DeviceKind::Cpu);
        assert!(cpu.explain(Some(&NVIDIA)).unwrap().contains("needs the cuda or vulkan plug-in"));
        cpu.skip(Origin::BuiltIn, &Error::unsupported("hip: no runtime"));
        cpu.skip(Origin::BuiltIn, &Error::unsupported("cuda: the driver is old"));
        assert_eq!(cpu.explain(Some(&NVIDIA)).unwrap(), "cuda: the driver is old");
        assert_eq!(cpu.explain(Some(&VENDORS[1])).unwrap(), "hip: no runtime");
        assert_eq!(cpu.explain(None), None);

        assert_eq!(registry(DeviceKind::Gpu).explain(Some(&NVIDIA)), None);
        assert_eq!(registry(DeviceKind::IntegratedGpu).explain(Some(&VENDORS[2])), None);
        assert!(registry(DeviceKind::IntegratedGpu).explain(Some(&NVIDIA)).is_some());
    }
}
