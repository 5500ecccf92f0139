//! A compiled graph, and the tensors that are bound to it.

use crate::{Device, Tensor};
use std::{collections::HashMap, fmt, sync::Arc};
use tensorite_base::{Binding, Error, Plan, PlanInfo, Result, StepInfo, ensure};
use tensorite_graph::{Port, Role};

/// A graph that a [`Session`](crate::Session) has compiled.
///
/// Bindings last until they are replaced, so weights are bound once and a run looks nothing up.
pub struct Executable {
    /// The device of the session that compiled it. The address identifies that session.
    pub(crate) owner: Arc<Device>,
    pub(crate) plan: Box<dyn Plan>,
    /// The plan's steps in a form that a profile can share. Empty unless the session profiles.
    pub(crate) steps: Vec<Arc<StepInfo>>,
    slots: Vec<Slot>,
    by_name: HashMap<String, usize>,
    /// The slot of each external storage.
    externals: Vec<usize>,
    /// One for each external storage, from the first run on.
    pub(crate) bindings: Vec<Binding>,
}

struct Slot {
    port: Port,
    /// Its place among the bindings, unless the program does not use it.
    external: Option<usize>,
    tensor: Option<Tensor>,
}

impl Executable {
    pub(crate) fn new(owner: Arc<Device>, plan: Box<dyn Plan>, ports: Vec<Port>, externals: Vec<usize>) -> Self {
        let by_name = ports.iter().enumerate().map(|(index, port)| (port.name.clone(), index)).collect();
        let mut slots: Vec<_> = ports.into_iter().map(|port| Slot { port, external: None, tensor: None }).collect();
        for (external, &slot) in externals.iter().enumerate() {
            slots[slot].external = Some(external);
        }
        Self { owner, plan, steps: Vec::new(), slots, by_name, externals, bindings: Vec::new() }
    }

    /// Gives an input, state or output its tensor. Outputs that have none get one at the first run.
    pub fn bind(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let index = self.find(name)?;
        let slot = &mut self.slots[index];
        ensure!(tensor.ty() == slot.port.ty, "{name:?} is {}, and the tensor is {}", slot.port.ty, tensor.ty());
        let (own, other) = (self.owner.name(), tensor.device().name());
        ensure!(*tensor.device() == *self.owner, "the tensor for {name:?} is on {other}, not on this session's {own}");
        if let Some(binding) = slot.external.and_then(|external| self.bindings.get_mut(external)) {
            *binding = tensor.binding();
        }
        slot.tensor = Some(tensor.clone());
        Ok(())
    }

    /// The tensor of an output. Each run overwrites it.
    pub fn output(&self, name: &str) -> Result<&Tensor> {
        let slot = &self.slots[self.find(name)?];
        ensure!(slot.port.role == Role::Output, "{name:?} is not an output");
        slot.tensor.as_ref().ok_or_else(|| Error::invalid(format!("the output {name:?} has not been computed yet")))
    }

    /// The graph's inputs, states and outputs, in the order of declaration.
    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.slots.iter().map(|slot| &slot.port)
    }

    /// The steps of a run, and the memory that it needs.
    pub fn info(&self) -> &PlanInfo {
        self.plan.info()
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
            let Slot { port, tensor, .. } = &mut self.slots[index];
            Ok(match tensor {
                Some(tensor) => tensor.binding(),
                None => tensor.insert(Tensor::zeros(&self.owner, port.ty.dtype, &port.ty.shape)?).binding(),
            })
        });
        self.bindings = bindings.collect::<Result<_>>()?;
        Ok(())
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} steps on {})", self.info().steps.len(), self.owner.name())
    }
}
