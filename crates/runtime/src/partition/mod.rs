//! Cuts a program into slices for several devices, with copies between them. It touches no device.
//!
//! 1. [`route`] gives each instruction a device, and follows which bytes each device lacks.
//! 2. [`staging`] finds room for what outlives a slice, or lies away from its tensor.
//! 3. Each run of instructions on one device becomes a program of its own, and so does each custom op.
//!
//! Instructions keep their order. Each pass takes `O(n log n)` time for a given number of devices.

mod route;
mod staging;
mod stale;

pub(crate) use route::{Move, Refusal, anchor};

use route::Route;
use staging::Staging;
use tensorite_base::{Instruction, Program, Result, StorageId, StorageKind, View};

/// A device, as the partition sees it.
pub(crate) trait Target {
    fn name(&self) -> &str;
    fn is_software(&self) -> bool;
    fn supports(&self, instruction: &Instruction) -> Result<()>;
}

/// Where the tensor of an external storage lies. Devices are named by their index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Home {
    pub(crate) device: usize,
    /// Whether ops come to it, as they do to weights and states. Otherwise it is copied to them.
    pub(crate) attracts: bool,
}

/// A place in a device's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub(crate) device: usize,
    /// In the tensor that is bound to this external of the whole program, or else in the device's staging buffer.
    pub(crate) external: Option<usize>,
    pub(crate) offset: usize,
}

/// A part of a run. `P` is a program, and later its plan.
#[derive(Debug)]
pub(crate) enum Task<P> {
    Copy { from: Location, to: Location, what: Move },
    Run { device: usize, slice: P, bindings: Vec<Location> },
}

#[derive(Debug)]
pub(crate) struct Partition {
    /// Done in order, they have the effect of the whole program.
    pub(crate) tasks: Vec<Task<Program>>,
    /// The size of each device's staging buffer.
    pub(crate) staging: Vec<usize>,
    pub(crate) refusals: Vec<Refusal>,
}

/// For each storage that is external, its index among those, and its home.
pub(crate) fn externals(program: &Program, homes: &[Home]) -> Vec<Option<(usize, Home)>> {
    let mut externals = vec![None; program.storages().len()];
    for (index, (storage, &home)) in program.externals().zip(homes).enumerate() {
        externals[storage.0] = Some((index, home));
    }
    externals
}

/// Partitions a program whose external storages, in order, lie at `homes`.
pub(crate) fn partition(program: &Program, homes: &[Home], devices: &[impl Target]) -> Result<Partition> {
    let externals = externals(program, homes);
    let route = Route::find(program, &externals, devices)?;
    let staging = Staging::place(program, &externals, &route, devices.len());

    let copy = |what: &Move| {
        let &Move { storage, ref bytes, from, to } = what;
        let locate = |device| {
            let replica = staging.replica(storage, device).expect("bytes that move are not private to a slice");
            Location { offset: replica.at.offset + (bytes.start - replica.bytes.start), ..replica.at }
        };
        Task::Copy { from: locate(from), to: locate(to), what: what.clone() }
    };
    let mut tasks = Vec::new();
    for leg in &route.legs {
        tasks.extend(leg.moves.iter().map(copy));
        if !leg.instructions.is_empty() {
            tasks.push(slice(program, &program.instructions()[leg.instructions.clone()], leg.device, &staging)?);
        }
    }
    Ok(Partition { tasks, staging: staging.sizes, refusals: route.refusals })
}

/// Some instructions as a program. Storages keep their order, so a slice that holds everything equals the whole.
fn slice(whole: &Program, instructions: &[Instruction], device: usize, staging: &Staging) -> Result<Task<Program>> {
    let mut storages: Vec<_> = instructions.iter().flat_map(Instruction::views).map(|view| view.storage).collect();
    storages.sort_unstable();
    storages.dedup();

    let (mut slice, mut bindings, mut starts) = (Program::new(), Vec::new(), Vec::new());
    for &storage in &storages {
        let (kind, bytes) = match staging.replica(storage, device) {
            Some(replica) => {
                bindings.push(replica.at);
                (StorageKind::External, replica.bytes)
            }
            None => (StorageKind::Temporary, 0..whole.storages()[storage.0].bytes),
        };
        slice.add_storage(kind, bytes.len());
        starts.push(bytes.start);
    }
    let moved = |view: &View| {
        let index = storages.partition_point(|&storage| storage < view.storage);
        View { storage: StorageId(index), offset: view.offset - starts[index], ..*view }
    };
    for Instruction { op, inputs, output } in instructions {
        slice.push(*op, &inputs.iter().map(moved).collect::<Vec<_>>(), moved(output))?;
    }
    Ok(Task::Run { device, slice, bindings })
}

#[cfg(test)]
mod tests;
