//! Two devices that fail on demand, and tensors for any graph.

use tensorite_base::{DeviceKind, Result, StreamOptions};
use tensorite_faulty::{FaultyBackend, FaultyDevice};
use tensorite_graph::{Graph, Port, Role};
use tensorite_runtime::{Device, Executable, Registry, Session, Tensor};

/// A session on the devices `a` and `b`, with the handles that break them.
pub(crate) fn session(options: &StreamOptions) -> Result<(Session, [FaultyDevice; 2])> {
    let faulty = ["a", "b"].map(|name| FaultyDevice::new(name, DeviceKind::Gpu, 1 << 30));
    let mut registry = Registry::default();
    registry.register(FaultyBackend(faulty.to_vec()));
    Ok((Session::with_devices(registry.devices(), options)?, faulty))
}

/// Compiles a graph of `f32` tensors, in which a port named `NAME@b` is placed on `b`, and binds `value` of each
/// port's name and index.
pub(crate) fn bound(session: &mut Session, graph: &Graph, value: impl Fn(&str, usize) -> f32) -> Result<Executable> {
    let devices = session.devices().to_vec();
    let place = |port: &Port| -> Option<Device> {
        devices.iter().find(|device| port.name.ends_with(&format!("@{}", device.name()))).cloned()
    };
    let mut executable = session.compile_placed(graph, place)?;
    for port in Vec::from_iter(executable.ports().filter(|port| port.role != Role::Output).cloned()) {
        let values = Vec::from_iter((0..port.ty.shape.elements()).map(|index| value(&port.name, index)));
        let device = place(&port).unwrap_or(devices[0].clone());
        executable.bind(&port.name, &Tensor::from_slice(&device, &port.ty.shape, &values)?)?;
    }
    Ok(executable)
}
