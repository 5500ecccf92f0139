//! A graph's partition in the terms of its ports and devices.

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
    pub(crate) fn new(lowered: Lowered, devices: &[Device], place: impl Fn(&Port) -> Option<Device>) -> Result<Self> {
        let home = |port: &Port| {
            let placed = if port.role == Role::Constant { None } else { place(port) };
            let Some(device) = placed else { return Ok(Home { device: 0, attracts: port.role == Role::State }) };
            let index = devices.iter().position(|own| *own == device).ok_or_else(|| {
                Error::invalid(format!("{:?} is placed on {}, which is not in this session", port.name, device.name()))
            })?;
            Ok(Home { device: index, attracts: port.role != Role::Output })
        };
        let homes = lowered.ports.iter().map(home).collect::<Result<Vec<_>>>()?;
        let used: Vec<_> = lowered.externals.iter().map(|&port| homes[port]).collect();
        Ok(Self { partition: partition(&lowered.program, &used, devices)?, lowered, homes })
    }

    /// Describes a run, given a way to plan each slice on the device of an index. Slices are planned in order.
    pub(crate) fn describe(
        &self,
        devices: &[Device],
        mut plan: impl FnMut(usize, &Program) -> Result<PlanInfo>,
    ) -> Result<RunInfo> {
        let (mut steps, mut memory) = (Vec::new(), self.tensor_memory(devices)?);
        for task in &self.partition.tasks {
            match *task {
                Task::Copy { from, to, bytes } => {
                    let (source, mut info) = (devices[from.device].clone(), StepInfo::default());
                    (info.label, info.bytes) = (format!("{bytes} bytes from {}", source.name()), bytes as u64);
                    steps.push(Step { device: devices[to.device].clone(), source: Some(source), info: Arc::new(info) });
                }
                Task::Run { device, ref slice, .. } => {
                    let planned = plan(device, slice)?;
                    memory[device].working = memory[device].working.max(planned.memory as u64);
                    let step = |info| Step { device: devices[device].clone(), source: None, info: Arc::new(info) };
                    steps.extend(planned.steps.into_iter().map(step));
                }
            }
        }
        Ok(RunInfo { steps, fallbacks: self.fallbacks(devices), memory })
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
