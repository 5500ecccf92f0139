//! A stream that does its work as late as it may.

use crate::FaultyDevice;
use crate::memory::{FaultyBuffer, Reservation};
use std::{any::Any, sync::Arc};
use tensorite_base::{
    Binding, Device, Error, Instruction, Op, Plan, PlanInfo, Program, Result, StepTime, Stream, UnaryOp, View,
};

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

    /// The program with the errors that the device was told to make.
    fn corrupt(&self, program: &Program, info: &PlanInfo) -> Result<Program> {
        let state = self.device.state();
        let Some(error) = &state.miscomputes else { return Ok(program.clone()) };
        let mut wrong = Program::new();
        program.storages().iter().for_each(|storage| _ = wrong.add_storage(storage.kind, storage.bytes));
        for (index, Instruction { op, inputs, output }) in program.instructions().iter().enumerate() {
            wrong.push(*op, inputs, *output)?;
            let step = info.steps.iter().find(|step| step.instructions.last() == Some(&index) && !output.is_empty());
            if let Some(bias) = step.and_then(|step| error(program, step)) {
                let offset = output.span().end - output.dtype.block_bytes();
                let last = View { offset, shape: [].into(), strides: [].into(), ..*output };
                wrong.push(Op::Unary(UnaryOp::Affine { scale: 1.0, bias }), &[last], last)?;
            }
        }
        Ok(wrong)
    }
}

impl Stream for FaultyStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        self.device.call()?;
        let info = self.estimate(program)?;
        if info.memory > self.workspace.as_ref().map_or(0, |workspace| workspace.bytes) {
            self.workspace = Some(Arc::new(Reservation::new(&self.device, info.memory)?));
        }
        Ok(Box::new(FaultyPlan { program: Arc::new(self.corrupt(program, &info)?), info }))
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        program.instructions().iter().try_for_each(|instruction| self.device.supports(instruction))?;
        let mut info = self.reference.estimate(program)?;
        if self.device.state().fuses {
            let schedule = tensorite_plan::schedule(program, |_| true)?;
            info.steps = schedule.steps.iter().map(|step| step.describe(program)).collect();
        }
        Ok(info)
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
