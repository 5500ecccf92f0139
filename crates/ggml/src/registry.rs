//! The plug-in's entry points, and a back end as ggml's registry of devices.

use crate::abi::{self, Feature};
use crate::host::{Host, c_string};
use crate::{device, stream};
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use tensorite_base::{Backend, DeviceKind, Result, catch_panic};

/// What [`export`](crate::export) keeps. ggml wants the same registry from each call and never frees it.
pub struct Entry {
    backend: fn() -> Box<dyn Backend>,
    registry: OnceLock<Option<&'static abi::Registry>>,
}

impl Entry {
    /// The entry points of the back end that this function builds.
    pub const fn new(backend: fn() -> Box<dyn Backend>) -> Self {
        Self { backend, registry: OnceLock::new() }
    }

    /// ggml may unload the library after asking this, so it keeps nothing and starts no device.
    pub fn score(&self) -> c_int {
        let score = catch_panic(|| Ok(Host::find().map_or(0, |_| (self.backend)().score())));
        score.map_or(0, |score| c_int::try_from(score).unwrap_or(c_int::MAX))
    }

    /// The registry, or null after saying why there is none.
    pub fn init(&self) -> *const c_void {
        let registry = self.registry.get_or_init(|| {
            let host = Host::find()?;
            catch_panic(|| new((self.backend)(), host)).inspect_err(|error| host.report(error)).ok()
        });
        registry.map_or(ptr::null(), |registry| ptr::from_ref(registry).cast())
    }
}

pub(crate) struct Context {
    pub host: Host,
    pub guid: [u8; 16],
    name: CString,
    /// Devices point back at their registry, so they are added after it has an address.
    devices: OnceLock<Vec<&'static abi::Device>>,
    /// Ends with an empty one.
    features: Vec<Feature>,
    /// Its devices may rely on it.
    _backend: Box<dyn Backend>,
}

pub(crate) fn new(backend: Box<dyn Backend>, host: Host) -> Result<&'static abi::Registry> {
    let mut devices = backend.devices().map_err(|error| error.context(backend.name()))?;
    // llama.cpp spreads a model over all that it is offered, and a software driver would hold the others back.
    if devices.iter().any(|device| device.info().kind != DeviceKind::Software) {
        devices.retain(|device| device.info().kind != DeviceKind::Software);
    }
    let keep = |text: &str| Vec::leak(c_string(text).into_bytes_with_nul().iter().map(|&b| b as c_char).collect());
    let capabilities = devices.first().into_iter().flat_map(|device| &device.info().capabilities);
    let features = capabilities.map(|(name, value)| Feature { name: keep(name).first(), value: keep(value).first() });
    let context = Box::leak(Box::new(Context {
        host,
        guid: backend.guid().to_bytes(),
        name: c_string(&format!("tensorite-{}", backend.name())),
        devices: OnceLock::new(),
        features: features.chain([Feature { name: None, value: None }]).collect(),
        _backend: backend,
    }));
    let api_version = abi::API_VERSION;
    let registry =
        &*Box::leak(Box::new(abi::Registry { api_version, name, device_count, device, proc_address, context }));
    registry.context.devices.get_or_init(|| devices.into_iter().map(|own| device::new(registry, own)).collect());
    Ok(registry)
}

extern "C" fn name(registry: &abi::Registry) -> *const c_char {
    registry.context.name.as_ptr()
}

extern "C" fn device_count(registry: &abi::Registry) -> usize {
    registry.context.devices.get().map_or(0, Vec::len)
}

extern "C" fn device(registry: &abi::Registry, index: usize) -> Option<&abi::Device> {
    registry.context.devices.get()?.get(index).copied()
}

extern "C" fn features(registry: &abi::Registry) -> *const Feature {
    registry.context.features.as_ptr()
}

/// # Safety
/// `name` is a C string.
unsafe extern "C" fn proc_address(_: &abi::Registry, name: *const c_char) -> *const c_void {
    // SAFETY: the caller's promise.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_set_n_threads" => stream::set_threads as _,
        b"ggml_backend_set_abort_callback" => stream::set_abort_callback as _,
        b"ggml_backend_get_features" => features as _,
        _ => ptr::null(),
    }
}
