//! A graph's partition in the terms of its ports and devices.

use crate::expansion::expand;
use crate::host::HostStep;
use crate::listing::{Outline, Part};
use crate::partition::{Home, Partition, Task, partition};
use crate::{Device, Fallback, MemoryUse, RunInfo, Step};
use std::sync::Arc;
use tensorite_base::{Error, PlanInfo, Program, Result, StepInfo};
use tensorite_graph::{Lowered, Port, Role};

/// A graph that is partitioned, and whose slices are yet to be planned.
pub(crate) struct Schedule {
    pub(crate) lowered: Lowered,
    /// One for each port.
    pub(crate) homes: Vec<Home>,
    pub(crate) partition: Partition,
}

impl Schedule {
    pub(crate) fn new(
        mut lowered: Lowered,
        devices: &[Device],
        place: impl Fn(&Port) -> Option<Device>,
    ) -> Result<Self> {
        let home = |port: &Port| {
            let placed = if port.role == Role::Constant { None } else { place(port) };
            let Some(device) = placed else { return Ok(Home { device: 0, attracts: port.role == Role::State }) };
            let index = devices.iter().position(|own| *own == device).ok_or_else(|| {
                Error::invalid(format!("{:?} is placed on {}, which is not in this session", port.name, device.name()))
            })?;
            Ok(Home { device: index, attracts: port.role != Role::Output })
        };
        let mut homes = lowered.ports.iter().map(home).collect::<Result<Vec<_>>>()?;
        let used =
            |lowered: &Lowered, homes: &[Home]| Vec::from_iter(lowered.externals.iter().map(|&port| homes[port]));
        let before = used(&lowered, &homes);
        expand(&mut lowered, &before, devices)?;
        // Expansions bring constants.
        homes.resize(lowered.ports.len(), Home { device: 0, attracts: false });
        Ok(Self { partition: partition(&lowered.program, &used(&lowered, &homes), devices)?, lowered, homes })
    }

    /// Describes a run, given a way to plan a slice on the device of an index. That is called for each slice but the
    /// custom ops, in order.
    pub(crate) fn describe(
        &self,
        devices: &[Device],
        mut plan: impl FnMut(usize, &Program) -> Result<PlanInfo>,
    ) -> Result<RunInfo> {
        let (mut steps, mut memory, mut first) = (Vec::new(), self.tensor_memory(devices)?, 0);
        for task in &self.partition.tasks {
            match *task {
                Task::Copy { ref what, .. } => {
                    let (source, bytes, mut info) = (devices[what.from].clone(), what.bytes.len(), StepInfo::default());
                    (info.label, info.bytes) = (format!("{bytes} bytes from {}", source.name()), bytes as u64);
                    let (device, part) = (devices[what.to].clone(), Part::Copy(what.clone()));
                    steps.push(Step { device, source: Some(source), info: Arc::new(info), part });
                }
                Task::Run { device, ref slice, .. } => {
                    let (own, part) = match HostStep::of(slice, &self.lowered.customs)? {
                        Some(host) => (vec![host.describe()], Part::Host { device }),
                        None => {
                            let planned = plan(device, slice)?;
                            memory[device].working = memory[device].working.max(planned.memory as u64);
                            (planned.steps, Part::Kernel { device })
                        }
                    };
                    let is_known = covers(&own, slice);
                    for mut info in own {
                        info.instructions.retain(|_| is_known);
                        info.instructions.iter_mut().for_each(|index| *index += first);
                        let (device, info) = (devices[device].clone(), Arc::new(info));
                        steps.push(Step { device, source: None, info, part: part.clone() });
                    }
                    first += slice.instructions().len();
                }
            }
        }
        let Lowered { program, ports, externals, .. } = &self.lowered;
        let ports = externals.iter().map(|&port| (ports[port].clone(), self.homes[port].device));
        let outline = Arc::new(Outline { program: program.clone(), ports: program.externals().zip(ports).collect() });
        Ok(RunInfo { steps, fallbacks: self.fallbacks(devices), memory, outline })
    }

    /// All but the working memory.
    fn tensor_memory(&self, devices: &[Device]) -> Result<Vec<MemoryUse>> {
        let staged = |(device, &staging): (&Device, &usize)| MemoryUse {
            device: device.clone(),
            inputs: 0,
            states: 0,
            outputs: 0,
            working: 0,
            staging: staging as u64,
        };
        let mut memory: Vec<_> = devices.iter().zip(&self.partition.staging).map(staged).collect();
        for (port, home) in self.lowered.ports.iter().zip(&self.homes) {
            let MemoryUse { inputs, states, outputs, .. } = &mut memory[home.device];
            let total = match port.role {
                Role::State => states,
                Role::Output => outputs,
                _ => inputs,
            };
            *total = total.saturating_add(port.ty.bytes()? as u64);
        }
        Ok(memory)
    }

    fn fallbacks(&self, devices: &[Device]) -> Vec<Fallback> {
        let Lowered { program, ports, externals, .. } = &self.lowered;
        let storages: Vec<_> = program.externals().collect();
        let port = |storage| Some(&ports[externals[storages.binary_search(&storage).ok()?]]);
        let name = |storage| port(storage).filter(|port| port.role != Role::Constant).map(|port| port.name.clone());
        let fallbacks = self.partition.refusals.iter().map(|refusal| {
            let instruction = &program.instructions()[refusal.instruction];
            let mut ports: Vec<_> = instruction.views().filter_map(|view| name(view.storage)).collect();
            ports.dedup();
            Fallback {
                op: instruction.op,
                inputs: instruction.inputs.iter().map(|input| input.ty()).collect(),
                ports,
                from: devices[refusal.from].clone(),
                to: devices[refusal.to].clone(),
                reason: refusal.reason.to_string(),
            }
        });
        fallbacks.collect()
    }
}

/// Whether the steps name each instruction that has a result, and each only once. A plug-in may name none.
fn covers(steps: &[StepInfo], slice: &Program) -> bool {
    let mut named = vec![false; slice.instructions().len()];
    let mut indices = steps.iter().flat_map(|step| &step.instructions);
    indices.all(|&index| named.get_mut(index).is_some_and(|named| !std::mem::replace(named, true)))
        && slice.instructions().iter().zip(named).all(|(instruction, named)| named || instruction.output.is_empty())
}
