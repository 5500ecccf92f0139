//! A run as a table or a drawing. Both need to know where each step's operands come from, which is worked out here
//! only when one is asked for.

mod dot;
mod table;

use crate::partition::Move;
use crate::{RunInfo, Step};
use std::{collections::HashMap, fmt, ops::Range};
use tensorite_base::{Instruction, Op, Program, StorageId, TensorType, View};
use tensorite_graph::{Port, Role};

/// The graph that a [`RunInfo`] describes.
pub(crate) struct Outline {
    pub(crate) program: Program,
    /// For each external storage, its port and the index of the device that it lies on.
    pub(crate) ports: HashMap<StorageId, (Port, usize)>,
}

impl fmt::Debug for Outline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outline({} instructions)", self.program.instructions().len())
    }
}

impl Outline {
    /// A port's name, quoted so that no name can pass for anything else.
    pub(crate) fn name(&self, storage: StorageId) -> Option<String> {
        let (port, _) = self.ports.get(&storage)?;
        Some(if port.role == Role::Constant { "constant".into() } else { format!("{:?}", port.name) })
    }
}

/// The part of the graph that a [`Step`] stands for.
#[derive(Clone, Debug)]
pub(crate) enum Part {
    Copy(Move),
    Kernel { device: usize },
    Host { device: usize },
}

/// Where bytes come from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Port(StorageId),
    Step(usize),
}

/// What enters a step and what leaves it.
#[derive(Default)]
pub(crate) struct Flow {
    /// With the type that it is read as, unless the step is a copy.
    pub(crate) reads: Vec<(Origin, Option<TensorType>)>,
    /// The ports that it writes where they lie.
    ports: Vec<StorageId>,
    /// The types of its other results, without those that only its own ops read.
    results: Vec<TensorType>,
}

/// Some bytes on the device of an index.
struct Access {
    place: (usize, StorageId),
    bytes: Range<usize>,
    ty: Option<TensorType>,
    /// For a write, whether no earlier byte in the range survives it.
    is_whole: bool,
}

impl RunInfo {
    fn instructions<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = &'a Instruction> {
        step.info.instructions.iter().map(|&index| &self.outline.program.instructions()[index])
    }

    /// What a step reads and then writes, once for each of its ops.
    fn accesses(&self, step: &Step) -> Vec<(Vec<Access>, Access)> {
        match step.part {
            Part::Copy(Move { storage, ref bytes, from, to }) => {
                let on = |device| Access { place: (device, storage), bytes: bytes.clone(), ty: None, is_whole: true };
                vec![(vec![on(from)], on(to))]
            }
            Part::Kernel { device } | Part::Host { device } => Vec::from_iter(self.instructions(step).map(|own| {
                let is_whole = own.output.is_contiguous() && own.op.updates().is_none();
                let access = |view: &View| Access {
                    place: (device, view.storage),
                    bytes: view.span(),
                    ty: Some(view.ty()),
                    is_whole,
                };
                // A write of rows lists its table among its inputs, but takes no value from it.
                let inputs = if own.op == Op::SetRows { &own.inputs[..2] } else { &own.inputs };
                (inputs.iter().map(access).collect(), access(&own.output))
            })),
        }
    }

    /// One for each step.
    pub(crate) fn flows(&self) -> Vec<Flow> {
        let covers = |outer: &Access, inner: &Access| {
            outer.is_whole && outer.bytes.start <= inner.bytes.start && inner.bytes.end <= outer.bytes.end
        };
        let is_home = |(device, storage)| self.outline.ports.get(&storage).is_some_and(|&(_, home)| home == device);
        let mut writers = HashMap::<_, Vec<(usize, Access)>>::new();
        let mut flows: Vec<Flow> = Vec::new();
        for (number, step) in self.steps.iter().enumerate() {
            flows.push(Flow::default());
            for (reads, write) in self.accesses(step) {
                for read in reads {
                    let meets = |(_, write): &&(usize, Access)| {
                        write.bytes.start.max(read.bytes.start) < write.bytes.end.min(read.bytes.end)
                    };
                    let earlier = Vec::from_iter(writers.get(&read.place).into_iter().flatten().filter(meets));
                    let is_output = self.outline.ports.get(&read.place.1).is_some_and(|own| own.0.role == Role::Output);
                    let from_port =
                        is_home(read.place) && !is_output && !earlier.iter().any(|own| covers(&own.1, &read));
                    let origins = from_port.then_some(Origin::Port(read.place.1)).into_iter();
                    for origin in origins.chain(earlier.iter().map(|&&(step, _)| Origin::Step(step))) {
                        if origin != Origin::Step(number) && flows[number].reads.iter().all(|own| own.0 != origin) {
                            flows[number].reads.push((origin, read.ty));
                        }
                    }
                    for (step, write) in earlier.into_iter().filter(|own| own.0 != number && !is_home(read.place)) {
                        let results = &mut flows[*step].results;
                        results.extend(write.ty.filter(|ty| !results.contains(ty)));
                    }
                }
                if is_home(write.place) && !flows[number].ports.contains(&write.place.1) {
                    flows[number].ports.push(write.place.1);
                }
                let earlier = writers.entry(write.place).or_default();
                earlier.retain(|(_, old)| !covers(&write, old));
                earlier.push((number, write));
            }
        }
        flows
    }

    /// The names in a list of what a step reads.
    pub(crate) fn origins(&self, flow: &Flow) -> String {
        let name = |&(origin, _): &(Origin, _)| match origin {
            Origin::Port(storage) => self.outline.name(storage),
            Origin::Step(step) => Some(format!("#{step}")),
        };
        Vec::from_iter(flow.reads.iter().filter_map(name)).join(", ")
    }
}

impl Step {
    /// Where it runs.
    pub(crate) fn place(&self) -> String {
        match (&self.part, &self.source) {
            (Part::Host { .. }, _) => "host".into(),
            (_, Some(source)) => format!("{} > {}", source.name(), self.device.name()),
            _ => self.device.name().into(),
        }
    }
}
