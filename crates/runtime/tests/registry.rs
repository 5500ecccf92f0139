//! Choosing among the devices of third-party back ends.

use std::sync::Arc;
use tensorite_base::{
    Backend, Buffer, Device, DeviceInfo, DeviceKind, DeviceKind::*, Error, Guid, Instruction, Result, Stream,
    StreamOptions,
};
use tensorite_runtime::Registry;

/// A back end with these devices, or with no driver if there are none.
struct Listed(u128, &'static [(&'static str, DeviceKind)]);

struct Inert(DeviceInfo);

impl Backend for Listed {
    fn name(&self) -> &str {
        "listed"
    }

    fn guid(&self) -> Guid {
        Guid::from_u128(self.0)
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        if self.1.is_empty() {
            return Err(Error::unsupported("no driver"));
        }
        Ok(self.1.iter().map(|&(name, kind)| Arc::new(Inert(DeviceInfo::new(name, "", kind))) as _).collect())
    }
}

impl Device for Inert {
    fn info(&self) -> &DeviceInfo {
        &self.0
    }

    fn supports(&self, _: &Instruction) -> Result<()> {
        Err(Error::unsupported("inert"))
    }

    fn allocate(&self, _: usize) -> Result<Arc<dyn Buffer>> {
        Err(Error::unsupported("inert"))
    }

    fn open_stream(&self, _: &StreamOptions) -> Result<Box<dyn Stream>> {
        Err(Error::unsupported("inert"))
    }
}

fn registry(backends: &[Listed]) -> Registry {
    let mut registry = Registry::default();
    backends.iter().for_each(|backend| registry.register(backend));
    registry
}

#[test]
fn the_best_device_is_the_first_of_the_fastest_kind() -> Result<()> {
    let registry = registry(&[
        Listed(1, &[("soft", Software), ("host", Cpu)]),
        Listed(2, &[("shared", IntegratedGpu), ("gpu0", Gpu), ("gpu1", Gpu)]),
    ]);
    let best = registry.best()?;
    assert_eq!((best.name(), best.guid(), &*best.origin().to_string()), ("gpu0", Guid::from_u128(2), "built in"));
    let unknown = registry.device("gpu2").unwrap_err().to_string();
    assert_eq!(unknown, "there is no device \"gpu2\"; the devices are soft, host, shared, gpu0, gpu1");
    Ok(())
}

#[test]
fn a_software_device_is_used_only_when_named() {
    let registry = registry(&[Listed(1, &[("soft", Software)]), Listed(2, &[])]);
    assert!(registry.device("soft").is_ok());
    let message = registry.best().unwrap_err().to_string();
    assert_eq!(message, "there is no hardware device; the devices are soft; passed over listed: no driver");
    assert!(Registry::default().best().unwrap_err().to_string().contains("no back end offers any"));
}

#[test]
fn duplicates_are_passed_over_with_reasons() {
    let registry =
        registry(&[Listed(1, &[("a", Cpu)]), Listed(1, &[("b", Cpu)]), Listed(2, &[("a", Gpu), ("c", Gpu)])]);
    assert_eq!(registry.devices().iter().map(|device| device.name()).collect::<Vec<_>>(), ["a", "c"]);
    let [same_guid, same_name] = registry.skipped() else { panic!("{registry:?}") };
    assert!(same_guid.reason.contains("already registered"));
    assert!(same_name.reason.contains("already a device named \"a\""));
}
