//! A cache's tensors on their devices: how they grow, and how far they can.

use super::step::Shape;
use crate::cache::{self, Capacity, hadamard};
use crate::{decoder, layout::Layout};
use std::{collections::HashMap, ops::Range};
use tensorite::{Device, DeviceKind, Graph, Result, Session, Tensor, TensorType};

/// A GPU keeps one part in this many of its free memory. Growing needs one tensor twice, and drivers round up.
const HEADROOM: u64 = 10;
/// What counts as free on a device that cannot tell.
const UNKNOWN: u64 = 8 << 30;

/// One device's memory for a larger cache.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The bytes that it can spare.
    pub bytes: f32,
    /// What a token costs there in the layers without a window and in those with one, and what a recurrent state costs.
    pub costs: [f32; 3],
}

pub(super) struct Storage {
    pub(super) capacity: Capacity,
    /// The process's own, and perhaps the draft layer.
    layers: Range<usize>,
    /// By their names in a graph.
    pub(super) tensors: HashMap<String, Tensor>,
}

fn types(layout: &Layout, layers: &Range<usize>, capacity: &Capacity) -> Result<Vec<(String, TensorType)>> {
    let each = layers.clone().map(|layer| cache::tensors(&layout.config.model, layer, capacity));
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

fn holder<'a>(layout: &'a Layout, name: &str) -> &'a Device {
    layout.holder(name).expect("a cache belongs to a layer")
}

impl Storage {
    pub(super) fn new(layout: &Layout, capacity: Capacity, drafts: bool) -> Result<Self> {
        let (mut tensors, layers) = (HashMap::new(), layout.own.start..layout.own.end + usize::from(drafts));
        for (name, ty) in types(layout, &layers, &capacity)? {
            let tensor = Tensor::zeros(holder(layout, &name), ty.dtype, &ty.shape);
            tensors.insert(name, tensor.map_err(|error| error.context(capacity))?);
        }
        for (name, size) in layers.clone().flat_map(|layer| hadamard::matrix(&layout.config.model, layer, &capacity)) {
            let tensor = hadamard::tensor(holder(layout, &name), size)?;
            tensors.insert(name, tensor);
        }
        Ok(Self { capacity, layers, tensors })
    }

    pub(super) fn grow(&mut self, layout: &Layout, session: &mut Session, to: Capacity, held: usize) -> Result<()> {
        let (old, new) = (self.capacity, self.capacity.at_least(to));
        if let Err(error) = self.resize(layout, session, &new, held) {
            self.resize(layout, session, &old, held)?;
            return Err(error.context(new));
        }
        self.capacity = new;
        Ok(())
    }

    /// Replaces the tensors whose size changes, one at a time.
    fn resize(&mut self, layout: &Layout, session: &mut Session, capacity: &Capacity, held: usize) -> Result<()> {
        let mut kept = Vec::new();
        for (name, ty) in types(layout, &self.layers, capacity)? {
            let Some(old) = self.tensors.get(&name).filter(|old| old.ty() != ty) else { continue };
            let axis = (0..).find(|&axis| old.shape()[axis] != ty.shape[axis]).expect("they differ");
            let (device, old_len, len) = (old.device().clone(), old.shape()[axis], ty.shape[axis]);
            if len > old_len && ty.dtype.is_float() && device.info().kind > DeviceKind::Cpu {
                let new = padded(session, old, ty, axis)?;
                self.tensors.insert(name, new);
                continue;
            }
            // Passing through the host works for any device and type, and touches no page that is not in use.
            let heads: usize = ty.shape[..axis].iter().product();
            let row = ty.bytes()? / heads / len;
            let used = held.min(old_len).min(len) * row;
            kept.resize(heads * used, 0);
            for head in 0..heads {
                session.read_bytes_at(old, head * old_len * row, &mut kept[head * used..][..used])?;
            }
            if len < old_len {
                // Going back must work on a device that is full.
                self.tensors.remove(&name);
            }
            let new = Tensor::zeros(&device, ty.dtype, &ty.shape)?;
            for head in 0..heads {
                session.write_bytes_at(&new, head * len * row, &kept[head * used..][..used])?;
            }
            self.tensors.insert(name, new);
        }
        Ok(())
    }

    pub(super) fn rooms(&self, layout: &Layout, session: &mut Session, largest: &Shape) -> Result<Vec<Room>> {
        let is_host = |device: &Device| device.info().kind <= DeviceKind::Cpu;
        let step = match layout.devices.iter().all(is_host) {
            true => Vec::new(),
            false => {
                let graph = decoder::build(layout, &self.capacity, largest)?;
                session.estimate(&graph, |port| layout.place(port))?.memory
            }
        };
        let room = |device: &Device| {
            let bytes = |capacity: Capacity| -> Result<usize> {
                let own = types(layout, &self.layers, &capacity)?
                    .into_iter()
                    .filter(|(name, _)| holder(layout, name) == device);
                own.map(|(_, ty)| ty.bytes()).sum()
            };
            let (now, mut costs) = (self.capacity, [0.0; 3]);
            for (cost, pool) in costs.iter_mut().zip(0..) {
                let mut sizes = now.sizes();
                sizes[pool] += 1;
                *cost = (bytes(Capacity::new(now.dtype, sizes))? - bytes(now)?) as f32;
            }
            // Smaller tensors of logits stay bound to their plans, and sampling copies the largest.
            let own = step.iter().filter(|used| used.device == *device);
            let working: u64 = own.map(|used| used.working + used.staging + 3 * used.outputs).sum();
            let free = device.raw().memory().map_or(UNKNOWN, |memory| memory.free);
            // The host's memory is shared with every other program.
            let spare = if is_host(device) { free / 2 } else { (free - free / HEADROOM).saturating_sub(working) };
            Ok(Room { bytes: spare as f32, costs })
        };
        layout.devices.iter().map(room).collect()
    }
}

/// A larger copy, made by its own device.
fn padded(session: &mut Session, old: &Tensor, ty: TensorType, axis: usize) -> Result<Tensor> {
    let (graph, new) = (Graph::new(), Tensor::zeros(old.device(), ty.dtype, &ty.shape)?);
    let input = graph.input("old", ty.dtype, &old.shape())?;
    let mut added = ty.shape;
    added[axis] -= old.shape()[axis];
    graph.output("new", input.concat(axis, &[graph.full(&[], 0.0)?.cast(ty.dtype)?.broadcast(&added)?])?)?;
    let mut plan = session.compile_placed(&graph, |_| Some(old.device().clone()))?;
    plan.bind("old", old).and_then(|()| plan.bind("new", &new))?;
    session.run(&mut plan).and_then(|()| session.synchronize()).map(|()| new)
}
