//! Which device runs each instruction, and which bytes must move for that.
//!
//! Every device has a notional replica of every storage, kept coherent as a processor keeps its caches: a write makes
//! those bytes stale on all other devices, and a read first fetches what is stale. That needs no edges, so it covers
//! writes that nothing consumes, writes in place and writes to a part of a storage alike.

use super::{Home, Target, stale::Stale};
use std::ops::Range;
use tensorite_base::{Error, Instruction, Op, Program, Result, StorageId, View};

/// For each storage that is external, its index among those, and its home.
pub(super) type Externals = [Option<(usize, Home)>];

/// Bytes of a storage that go from one device's replica to another's.
#[derive(Clone, Debug)]
pub(crate) struct Move {
    pub(crate) storage: StorageId,
    pub(crate) bytes: Range<usize>,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

/// Consecutive instructions on one device, after the moves that they need. A custom op is alone in its leg.
///
/// A move can go before all of them: its bytes were stale until then, so no earlier one has touched them.
pub(super) struct Leg {
    pub(super) device: usize,
    pub(super) moves: Vec<Move>,
    pub(super) instructions: Range<usize>,
}

/// An instruction that runs on `to` because `from` lacks it.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) instruction: usize,
    pub(crate) from: usize,
    pub(crate) to: usize,
    pub(crate) reason: Error,
}

pub(super) struct Route {
    /// The last has no instructions: it brings home what was written elsewhere.
    pub(super) legs: Vec<Leg>,
    pub(super) refusals: Vec<Refusal>,
}

impl Route {
    pub(super) fn find(program: &Program, externals: &Externals, devices: &[impl Target]) -> Result<Self> {
        let mut replicas = Replicas::new(program, externals, devices.len());
        // A device with no tensor is only there to fall back on, and work must not linger on it.
        let mut hosts = vec![false; devices.len()];
        externals.iter().flatten().for_each(|(_, home)| hosts[home.device] = true);

        let (mut legs, mut refusals) = (Vec::<Leg>::new(), Vec::new());
        let onwards = look_ahead(program, externals);
        for (index, (instruction, onward)) in program.instructions().iter().zip(onwards).enumerate() {
            // Where the copies tie, a norm stays with what it feeds and any other op with what feeds it: so they fuse.
            let neighbour = match (instruction.op, onward) {
                (Op::RmsNorm { .. }, Some(onward)) => Some(onward.device),
                _ => legs.last().map(|leg| leg.device),
            };
            let cost = |device| {
                let leaving = onward.filter(|onward| onward.device != device).map_or(0, |onward| onward.toll);
                replicas.lacking(instruction, device).saturating_add(leaving)
            };
            let cheapest = || {
                let hosts = (0..devices.len()).filter(|&device| hosts[device]);
                hosts.min_by_key(|&device| (cost(device), Some(device) != neighbour)).unwrap_or(0)
            };
            let wanted = anchor(instruction, externals).unwrap_or_else(cheapest);
            // The host can reach the operands of a custom op on any device.
            let supported = if is_custom(instruction) { Ok(()) } else { devices[wanted].supports(instruction) };
            let device = match supported {
                Ok(()) => wanted,
                Err(reason) => {
                    let to = fall_back(instruction, devices, wanted, &reason)?;
                    refusals.push(Refusal { instruction: index, from: wanted, to, reason });
                    to
                }
            };

            let is_cut = program.instructions()[index.saturating_sub(1)..=index].iter().any(is_custom);
            if is_cut || legs.last().is_none_or(|leg| leg.device != device) {
                legs.push(Leg { device, moves: Vec::new(), instructions: index..index });
            }
            let leg = legs.last_mut().expect("there is one by now");
            leg.instructions.end += 1;
            reads(instruction).for_each(|view| replicas.fetch(view.storage, view.span(), device, &mut leg.moves));
            replicas.claim(instruction.output.storage, instruction.output.span(), device);
        }

        let mut moves = Vec::new();
        for storage in program.externals() {
            let (_, home) = externals[storage.0].expect("each external has a home");
            replicas.fetch(storage, 0..usize::MAX, home.device, &mut moves);
        }
        legs.push(Leg { device: 0, moves, instructions: 0..0 });
        Ok(Self { legs, refusals })
    }
}

pub(super) fn is_custom(instruction: &Instruction) -> bool {
    matches!(instruction.op, Op::Custom(_))
}

/// The views whose spans must be current before an instruction runs. An output with gaps is among them: its whole
/// span will count as written, so the bytes in the gaps must be the right ones.
fn reads(instruction: &Instruction) -> impl Iterator<Item = &View> {
    let has_gaps = |view: &&View| view.ty().bytes() != Ok(view.span().len());
    instruction.inputs.iter().chain(Some(&instruction.output).filter(has_gaps))
}

/// The device of the largest weight or state that an instruction touches.
pub(crate) fn anchor(instruction: &Instruction, externals: &Externals) -> Option<usize> {
    let homes = instruction.views().filter_map(|view| Some((view.span().len(), externals[view.storage.0]?.1)));
    homes.filter(|(_, home)| home.attracts).max_by_key(|&(bytes, _)| bytes).map(|(_, home)| home.device)
}

/// The first other device that runs an instruction. Those that are slow by design come last.
fn fall_back(instruction: &Instruction, devices: &[impl Target], wanted: usize, reason: &Error) -> Result<usize> {
    let mut reasons = vec![format!("{}: {reason}", devices[wanted].name())];
    let mut others: Vec<_> = devices.iter().enumerate().filter(|&(index, _)| index != wanted).collect();
    others.sort_by_key(|(_, device)| device.is_software());
    for (index, device) in others {
        match device.supports(instruction) {
            Ok(()) => return Ok(index),
            Err(reason) => reasons.push(format!("{}: {reason}", device.name())),
        }
    }
    let (op, types) = (instruction.op.name(), instruction.inputs.iter().map(|input| input.ty().to_string()));
    let types = types.collect::<Vec<_>>().join(", ");
    Err(Error::unsupported(format!("no device runs {op} of {types}: {}", reasons.join("; "))))
}

/// Where a result is headed.
#[derive(Clone, Copy)]
struct Onward {
    /// That of the first weight, state or output that it meets, following each value to its next reader.
    device: usize,
    /// The bytes of the smallest value on that way, which is the least that it costs to cross later.
    toll: usize,
}

/// Each instruction's [`Onward`]. It follows whole storages, which can cost a copy but never correctness.
fn look_ahead(program: &Program, externals: &Externals) -> Vec<Option<Onward>> {
    let at = |device| Onward { device, toll: usize::MAX };
    let mut by_storage: Vec<_> = externals.iter().map(|external| external.map(|(_, home)| at(home.device))).collect();
    let mut found = vec![None; program.instructions().len()];
    for (instruction, found) in program.instructions().iter().zip(&mut found).rev() {
        let output = &instruction.output;
        *found = by_storage[output.storage.0].map(|next| Onward { toll: next.toll.min(output.span().len()), ..next });
        if let Some(onward) = anchor(instruction, externals).map(at).or(*found) {
            instruction.inputs.iter().for_each(|input| by_storage[input.storage.0] = Some(onward));
        }
    }
    found
}

/// What is stale, by device and then by storage. Bytes that nothing has written are current everywhere.
struct Replicas(Vec<Vec<Stale>>);

impl Replicas {
    fn new(program: &Program, externals: &Externals, devices: usize) -> Self {
        let mut replicas = Self(vec![vec![Stale::default(); externals.len()]; devices]);
        for (index, (storage, external)) in program.storages().iter().zip(externals).enumerate() {
            if let Some((_, home)) = external {
                replicas.claim(StorageId(index), 0..storage.bytes, home.device);
            }
        }
        replicas
    }

    /// At most how many bytes a device must fetch to run an instruction.
    fn lacking(&self, instruction: &Instruction, device: usize) -> usize {
        let stale = reads(instruction).filter(|view| self.0[device][view.storage.0].meets(view.span()));
        stale.map(|view| view.span().len()).fold(0, usize::saturating_add)
    }

    fn fetch(&mut self, storage: StorageId, bytes: Range<usize>, to: usize, moves: &mut Vec<Move>) {
        let stale = self.0[to][storage.0].remove(bytes);
        moves.extend(stale.into_iter().map(|(bytes, from)| Move { storage, bytes, from, to }));
    }

    /// Makes `owner` the only device on which these bytes are current.
    fn claim(&mut self, storage: StorageId, bytes: Range<usize>, owner: usize) {
        for (device, stale) in self.0.iter_mut().enumerate() {
            if device == owner {
                stale[storage.0].remove(bytes.clone());
            } else {
                stale[storage.0].insert(bytes.clone(), owner);
            }
        }
    }
}
