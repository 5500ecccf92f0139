//! Choosing among the devices of third-party back ends.

use std::sync::Arc;
use tensorite_base::{
    Backend, Buffer, Device, DeviceInfo, DeviceKind, DeviceKind::*, Error, ExtraFunction, Guid, Instruction, Result,
    Stream, StreamOptions,
};
use tensorite_runtime::Registry;

/// A back end with a GUID, a score and these devices, or with no driver if there are none.
#[derive(Clone, Copy)]
struct Listed(u128, u32, &'static [(&'static str, DeviceKind)]);

struct Inert(DeviceInfo);

impl Backend for Listed {
    fn name(&self) -> &str {
        "listed"
    }

    fn guid(&self) -> Guid {
        Guid::from_u128(self.0)
    }

    fn score(&self) -> u32 {
        self.1
    }

    fn devices(&self) -> Result<Vec<Arc<dyn Device>>> {
        if self.2.is_empty() {
            return Err(Error::unsupported("no driver"));
        }
        Ok(self.2.iter().map(|&(name, kind)| Arc::new(Inert(DeviceInfo::new(name, "", kind))) as _).collect())
    }

    fn function(&self, name: &str) -> Option<ExtraFunction> {
        extern "C" fn nothing() {}
        (name == "nothing").then_some(nothing)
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
    backends.iter().for_each(|&backend| registry.register(backend));
    registry
}

fn names(registry: &Registry) -> Vec<&str> {
    registry.devices().iter().map(|device| device.name()).collect()
}

fn reasons(registry: &Registry) -> Vec<(&str, bool)> {
    registry.skipped().iter().map(|skipped| (&*skipped.reason, skipped.superseded)).collect()
}

#[test]
fn the_best_device_is_the_first_of_the_fastest_kind() -> Result<()> {
    let registry = registry(&[
        Listed(1, 1, &[("soft", Software), ("host", Cpu)]),
        Listed(2, 1, &[("shared", IntegratedGpu), ("gpu0", Gpu), ("gpu1", Gpu)]),
    ]);
    let best = registry.best()?;
    assert_eq!((best.name(), best.guid(), &*best.origin().to_string()), ("gpu0", Guid::from_u128(2), "built in"));
    let unknown = registry.device("gpu2").unwrap_err().to_string();
    assert_eq!(unknown, "there is no device \"gpu2\"; the devices are soft, host, shared, gpu0, gpu1");
    Ok(())
}

#[test]
fn a_software_device_is_used_only_when_named() {
    let registry = registry(&[Listed(1, 1, &[("soft", Software)]), Listed(2, 1, &[])]);
    assert!(registry.device("soft").is_ok());
    let message = registry.best().unwrap_err().to_string();
    assert_eq!(message, "there is no hardware device; the devices are soft; passed over listed: no driver");
    assert!(Registry::default().best().unwrap_err().to_string().contains("no back end offers any"));
}

#[test]
fn the_best_score_that_has_devices_wins_in_any_order() {
    let builds = [
        Listed(1, 0, &[("zero", Cpu)]),
        Listed(1, 2, &[("low", Cpu)]),
        Listed(1, 5, &[("high", Cpu)]),
        Listed(1, 9, &[]),
    ];
    let orders = (0..256).map(|digits: usize| [0, 2, 4, 6].map(|shift| digits >> shift & 3));
    for order in orders.filter(|order| (0..4).all(|build| order.contains(&build))) {
        let registry = registry(&order.map(|build| builds[build]));
        assert_eq!(names(&registry), ["high"], "{order:?}");
        let mut reasons = reasons(&registry);
        reasons.sort();
        let expected = [
            ("listed: it cannot run on this machine: its score is 0", false),
            ("listed: no driver", false),
            ("not needed: the built-in listed back end suits this machine better, with a score of 5 to 2", true),
        ];
        assert_eq!(reasons, expected, "{order:?}");
    }
}

#[test]
fn a_score_of_zero_is_explained_by_the_back_end() {
    let registry = registry(&[Listed(1, 1, &[("a", Cpu)]), Listed(1, 0, &[])]);
    assert_eq!(reasons(&registry), [("listed: no driver", false)]);
}

#[test]
fn a_tie_goes_to_the_earlier_and_is_no_fault() {
    let registry = registry(&[Listed(1, 3, &[("a", Cpu)]), Listed(1, 3, &[("b", Cpu)])]);
    assert_eq!(reasons(&registry), [("not needed: the built-in listed back end is as good", true)]);
    assert_eq!(registry.device("b").unwrap_err().to_string(), "there is no device \"b\"; the devices are a");
}

#[test]
fn a_better_build_takes_the_place_and_the_names_of_the_old_one() -> Result<()> {
    let mut registry = registry(&[Listed(1, 1, &[("a0", Gpu), ("a1", Gpu)]), Listed(2, 7, &[("b", Gpu)])]);
    let old = registry.device("a0")?;
    registry.register(Listed(1, 2, &[("a0", Gpu)]));
    assert_eq!(names(&registry), ["a0", "b"]);
    assert!(registry.best()? != old && registry.best()?.guid() == old.guid());
    drop(registry);
    assert!(old.function("nothing").is_some() && old.function("something").is_none());
    Ok(())
}

#[test]
fn a_name_stays_with_the_back_end_that_had_it_first() {
    let registry =
        registry(&[Listed(1, 1, &[("a", Cpu)]), Listed(2, 5, &[("a", Gpu), ("b", Gpu)]), Listed(2, 6, &[("a", Gpu)])]);
    assert_eq!(names(&registry), ["a", "b"]);
    assert_eq!(reasons(&registry), [("listed: there is already a device named \"a\"", false); 2]);
}

#[test]
fn many_faults_make_a_short_message() {
    let message = registry(&[Listed(1, 1, &[]); 30]).best().unwrap_err().to_string();
    assert!(message.ends_with("; and 28 more") && message.matches("no driver").count() == 2, "{message}");
}
