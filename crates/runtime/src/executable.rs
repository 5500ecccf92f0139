//! A compiled graph, and the tensors that are bound to it.

use crate::partition::{Location, Task};
use crate::{Device, RunInfo, Tensor, host::HostStep, schedule::Schedule};
use std::{collections::HashMap, fmt, sync::Arc};
use tensorite_base::{Binding, Error, Plan, Program, Result, ensure};
use tensorite_graph::{Lowered, Port, Role};

/// A graph that a [`Session`](crate::Session) has compiled.
///
/// Bindings last until they are replaced, so weights are bound once and a run looks nothing up.
pub struct Executable {
    /// The devices of the session that compiled it. The address identifies that session.
    pub(crate) owner: Arc<[Device]>,
    pub(crate) work: Work,
    pub(crate) info: RunInfo,
    slots: Vec<Slot>,
    by_name: HashMap<String, usize>,
    /// The slot of each external storage.
    externals: Vec<usize>,
    /// One for each external storage, from the first run on.
    pub(crate) bindings: Vec<Binding>,
}

pub(crate) enum Work {
    /// One device does it all, with the bindings as they are.
    Whole { device: usize, kernels: Kernels },
    /// Slices and copies.
    Split(Vec<Task<Slice>>),
}

pub(crate) enum Slice {
    Kernels(Kernels),
    Host(Box<HostStep>),
}

/// A slice that a back end runs.
#[cfg_attr(not(feature = "verify"), allow(dead_code, reason = "a plain run needs only the plan"))]
pub(crate) struct Kernels {
    pub(crate) plan: Box<dyn Plan>,
    pub(crate) program: Program,
    /// The index of its first instruction in the whole program.
    pub(crate) first: usize,
}

impl Work {
    fn new(lowered: &Lowered, tasks: Vec<Task<Program>>, plans: Vec<Box<dyn Plan>>) -> Result<Self> {
        let (mut plans, mut done, mut planned) = (plans.into_iter(), 0, Vec::new());
        for task in tasks {
            planned.push(match task {
                Task::Copy { from, to, what } => Task::Copy { from, to, what },
                Task::Run { device, slice: program, bindings } => {
                    let first = done;
                    done += program.instructions().len();
                    let slice = match HostStep::of(&program, &lowered.customs)? {
                        Some(host) => Slice::Host(Box::new(host)),
                        None => Slice::Kernels(Kernels { plan: plans.next().expect("it has a plan"), program, first }),
                    };
                    Task::Run { device, slice, bindings }
                }
            });
        }
        let as_bound = (0..lowered.externals.len()).map(Some);
        if let [Task::Run { slice: Slice::Kernels(_), bindings, .. }] = &planned[..]
            && bindings.iter().map(|at: &Location| at.external).eq(as_bound)
            && let Some(Task::Run { device, slice: Slice::Kernels(kernels), .. }) = planned.pop()
        {
            return Ok(Self::Whole { device, kernels });
        }
        Ok(Self::Split(planned))
    }
}

struct Slot {
    port: Port,
    /// The index of the device that its tensor lies on.
    home: usize,
    /// Its place among the bindings, unless the program does not use it.
    external: Option<usize>,
    tensor: Option<Tensor>,
}

impl Executable {
    /// `plans` are those of the schedule's slices, in order.
    pub(crate) fn new(
        owner: Arc<[Device]>,
        schedule: Schedule,
        plans: Vec<Box<dyn Plan>>,
        info: RunInfo,
    ) -> Result<Self> {
        let Schedule { lowered, homes, partition } = schedule;
        let work = Work::new(&lowered, partition.tasks, plans)?;
        let Lowered { ports, externals, constants, .. } = lowered;
        let named = ports.iter().enumerate().filter(|(_, port)| port.role != Role::Constant);
        let by_name = named.map(|(index, port)| (port.name.clone(), index)).collect();
        let slots = ports.into_iter().zip(homes);
        let mut slots: Vec<_> =
            slots.map(|(port, home)| Slot { port, home: home.device, external: None, tensor: None }).collect();
        for (external, &slot) in externals.iter().enumerate() {
            slots[slot].external = Some(external);
        }
        for (index, bytes) in constants {
            let Slot { port, home, tensor, .. } = &mut slots[index];
            *tensor = Some(Tensor::from_bytes(&owner[*home], port.ty, &bytes)?);
        }
        Ok(Self { owner, work, info, slots, by_name, externals, bindings: Vec::new() })
    }

    /// Gives an input, state or output its tensor, which lies on the device that the port was placed on. Outputs that
    /// have none get one at the first run.
    pub fn bind(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let index = self.find(name)?;
        let slot = &mut self.slots[index];
        ensure!(tensor.ty() == slot.port.ty, "{name:?} is {}, and the tensor is {}", slot.port.ty, tensor.ty());
        let (home, found) = (&self.owner[slot.home], tensor.device());
        ensure!(found == home, "the tensor for {name:?} is on {}, not on this session's {}", found.name(), home.name());
        if let Some(binding) = slot.external.and_then(|external| self.bindings.get_mut(external)) {
            *binding = tensor.binding();
        }
        slot.tensor = Some(tensor.clone());
        Ok(())
    }

    /// Lets go of every tensor that is bound, so that a graph which is kept for later holds no memory of its users.
    pub fn unbind(&mut self) {
        self.bindings.clear();
        self.slots.iter_mut().filter(|slot| slot.port.role != Role::Constant).for_each(|slot| slot.tensor = None);
    }

    /// The tensor of an output. Each run overwrites it.
    pub fn output(&self, name: &str) -> Result<&Tensor> {
        let slot = &self.slots[self.find(name)?];
        ensure!(slot.port.role == Role::Output, "{name:?} is not an output");
        slot.tensor.as_ref().ok_or_else(|| Error::invalid(format!("the output {name:?} has not been computed yet")))
    }

    /// The graph's inputs, states and outputs, in the order of declaration.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.slots.iter().map(|slot| &slot.port).filter(|port| port.role != Role::Constant)
    }

    /// The steps of a run with their devices, the ops that fell back, and the memory on each device.
    pub fn info(&self) -> &RunInfo {
        &self.info
    }

    fn find(&self, name: &str) -> Result<usize> {
        self.by_name.get(name).copied().ok_or_else(|| Error::invalid(format!("the graph has no tensor named {name:?}")))
    }

    /// Completes the bindings before the first run.
    pub(crate) fn prepare(&mut self) -> Result<()> {
        if self.bindings.len() == self.externals.len() {
            return Ok(());
        }
        let missing = |slot: &&Slot| slot.external.is_some() && slot.tensor.is_none() && slot.port.role != Role::Output;
        if let Some(Slot { port, .. }) = self.slots.iter().find(missing) {
            return Err(Error::invalid(format!("no tensor is bound to {:?}, which is {}", port.name, port.ty)));
        }
        let bindings = self.externals.iter().map(|&index| {
            let Slot { port, home, tensor, .. } = &mut self.slots[index];
            Ok(match tensor {
                Some(tensor) => tensor.binding(),
                None => tensor.insert(Tensor::zeros(&self.owner[*home], port.ty.dtype, &port.ty.shape)?).binding(),
            })
        });
        self.bindings = bindings.collect::<Result<_>>()?;
        Ok(())
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} steps on {:?})", self.info.steps.len(), self.owner)
    }
}
