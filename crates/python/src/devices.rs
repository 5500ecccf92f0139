//! The process's devices, and the evaluator of each.

use crate::errors::Result;
use crate::waiting::{ctrl_c, lock};
use pyo3::{exceptions::PyRuntimeWarning, prelude::*};
use std::sync::{LazyLock, Mutex};
use tensorite::{Device, DeviceKind, Evaluator, Registry, Session, StreamOptions};

static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::new);
static DEFAULT: Mutex<Option<Device>> = Mutex::new(None);
static EVALUATORS: Mutex<Vec<Evaluator>> = Mutex::new(Vec::new());

/// Its first use opens the drivers, so use it without the interpreter's lock.
pub(crate) fn registry() -> &'static Registry {
    &REGISTRY
}

/// The device of this name, or the default. It warns, once, if the default leaves a GPU unused.
pub(crate) fn device(py: Python<'_>, name: Option<&str>) -> Result<Device> {
    if let Some(name) = name {
        return Ok(py.detach(|| registry().device(name))?);
    }
    if let Some(device) = lock(&DEFAULT).clone() {
        return Ok(device);
    }
    let (best, missing) = py.detach(|| (registry().best(), registry().missing_gpu()));
    let device = lock(&DEFAULT).get_or_insert(best?).clone();
    missing.map(|reason| warn(py, format!("a GPU is not used: {reason}"))).transpose()?;
    Ok(device)
}

pub(crate) fn warn(py: Python<'_>, message: String) -> PyResult<()> {
    py.import("warnings")?.call_method1("warn", (message, py.get_type::<PyRuntimeWarning>())).map(drop)
}

/// The CPU, unless it is among these, to take the ops that they lack.
pub(crate) fn fallback(devices: &[Device]) -> Option<Device> {
    registry().devices().iter().find(|it| it.info().kind == DeviceKind::Cpu && !devices.contains(it)).cloned()
}

pub(crate) fn evaluator(py: Python<'_>, name: Option<&str>) -> Result<Evaluator> {
    let device = device(py, name)?;
    Ok(py.detach(|| {
        let mut known = lock(&EVALUATORS);
        if let Some(evaluator) = known.iter().find(|own| *own.device() == device) {
            return Ok(evaluator.clone());
        }
        let mut devices = vec![device];
        devices.extend(fallback(&devices));
        let evaluator = Evaluator::with_session(Session::with_devices(&devices, &StreamOptions::default())?);
        known.push(evaluator.clone());
        evaluator.set_interrupt(ctrl_c()).map(|()| evaluator)
    })?)
}

#[pyfunction]
pub(crate) fn devices(py: Python<'_>) -> Vec<&'static str> {
    py.detach(registry).devices().iter().map(Device::name).collect()
}

#[pyfunction]
pub(crate) fn set_default_device(py: Python<'_>, name: &str) -> Result<()> {
    device(py, Some(name)).map(|device| *lock(&DEFAULT) = Some(device))
}

#[pyfunction]
#[pyo3(signature = (device = None))]
pub(crate) fn plans_compiled(py: Python<'_>, device: Option<&str>) -> Result<usize> {
    evaluator(py, device).map(|evaluator| py.detach(|| evaluator.plans_compiled()))
}
