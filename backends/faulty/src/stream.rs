//! A stream that does its work as late as it may.

use crate::FaultyDevice;
use crate::memory::{FaultyBuffer, Reservation};
use std::{any::Any, sync::Arc};
use tensorite_base::{Binding, Device, Error, Plan, PlanInfo, Program, Result, StepTime, Stream};

pub(crate) struct FaultyStream {
    device: FaultyDevice,
    reference: Box<dyn Stream>,
    workspace: Option<Arc<Reservation>>,
    waiting: Vec<Work>,
}

struct Work {
    program: Arc<Program>,
    bindings: Vec<Binding>,
    /// Compiling may replace the stream's before this has run.
    _workspace: Option<Arc<Reservation>>,
}

struct FaultyPlan {
    program: Arc<Program>,
    info: PlanInfo,
}

impl Plan for FaultyPlan {
    fn info(&self) -> &PlanInfo {
        &self.info
    }
}

impl FaultyStream {
    pub(crate) fn new(device: FaultyDevice, reference: Box<dyn Stream>) -> Self {
        Self { device, reference, workspace: None, waiting: Vec::new() }
    }
}

impl Stream for FaultyStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        self.device.call()?;
        let info = self.estimate(program)?;
        if info.memory > self.workspace.as_ref().map_or(0, |workspace| workspace.bytes) {
            self.workspace = Some(Arc::new(Reservation::new(&self.device, info.memory)?));
        }
        Ok(Box::new(FaultyPlan { program: Arc::new(program.clone()), info }))
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        program.instructions().iter().try_for_each(|instruction| self.device.supports(instruction))?;
        self.reference.estimate(program)
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        self.device.call()?;
        let FaultyPlan { program, .. } =
            (plan as &dyn Any).downcast_ref().ok_or_else(|| Error::invalid("the plan is another device's"))?;
        program.check_bindings(bindings)?;
        let bindings = bindings.iter().map(|binding| FaultyBuffer::unwrap(binding, &self.device));
        let bindings = bindings.collect::<Result<_>>()?;
        self.waiting.push(Work { program: Arc::clone(program), bindings, _workspace: self.workspace.clone() });
        self.device.state().counts.runs += 1;
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        let waiting = std::mem::take(&mut self.waiting);
        self.device.call()?;
        waiting.into_iter().try_for_each(|work| {
            let plan = self.reference.compile(&work.program)?;
            self.reference.run(&*plan, &work.bindings)
        })
    }

    fn step_times(&self) -> &[StepTime] {
        self.reference.step_times()
    }
}
