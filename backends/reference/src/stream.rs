//! Runs a program as it is written. Each temporary has memory of its own, from its first use to its last.

use crate::{memory::Memory, ops, tensor::Tensor};
use std::{any::Any, time::Instant};
use tensorite_base::{
    Binding, Error, ErrorKind, Instruction, Interrupt, Op, Plan, PlanInfo, Program, Result, StepInfo, StepTime,
    StorageKind, Stream, StreamOptions, View,
};

pub(crate) struct ReferenceStream {
    profile: bool,
    times: Vec<StepTime>,
    interrupt: Option<Interrupt>,
}

impl ReferenceStream {
    pub(crate) fn new(options: &StreamOptions) -> Self {
        Self { profile: options.profile, times: Vec::new(), interrupt: None }
    }
}

struct ReferencePlan {
    program: Program,
    /// For each storage, the last instruction that touches it.
    last_use: Vec<usize>,
    info: PlanInfo,
}

impl Plan for ReferencePlan {
    fn info(&self) -> &PlanInfo {
        &self.info
    }
}

/// The temporaries that an instruction touches, with their sizes.
fn temporaries<'a>(program: &'a Program, instruction: &'a Instruction) -> impl Iterator<Item = (usize, usize)> + 'a {
    let storages = instruction.views().map(|view| (view.storage.0, program.storages()[view.storage.0]));
    storages.filter(|(_, storage)| storage.kind == StorageKind::Temporary).map(|(id, storage)| (id, storage.bytes))
}

fn describe(index: usize, instruction: &Instruction) -> StepInfo {
    let Instruction { op, inputs, output } = instruction;
    let bytes = |view: &View| view.span().len().min(view.ty().bytes().unwrap_or(usize::MAX)) as u64;
    let total = |views: &[View]| views.iter().map(bytes).fold(0, u64::saturating_add);
    let mut step = StepInfo::default();
    step.label = format!("{} {}", op.name(), output.shape);
    step.instructions = vec![index];
    step.bytes = match op {
        Op::Attention(_) => 0,
        // Only the selected rows move, not the whole table.
        Op::GetRows => total(&[*output, *output]),
        Op::SetRows => total(&[inputs[0], inputs[0]]),
        _ => total(inputs).saturating_add(bytes(output)),
    };
    if let (Op::MatMul | Op::ExpertMatMul, [_, w, ..]) = (op, &inputs[..]) {
        let count = if w.dtype.is_quantized() { &mut step.integer_ops } else { &mut step.float_ops };
        *count = (output.shape.elements() as u64).saturating_mul(2 * w.shape.row_len() as u64);
    }
    step
}

impl Stream for ReferenceStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        let mut last_use = vec![0; program.storages().len()];
        for (index, instruction) in program.instructions().iter().enumerate() {
            instruction.views().for_each(|view| last_use[view.storage.0] = index);
        }
        let mut info = PlanInfo::default();
        let (mut live, mut bytes) = (vec![false; last_use.len()], 0u128);
        for (index, instruction) in program.instructions().iter().enumerate() {
            for (id, size) in temporaries(program, instruction) {
                bytes += if std::mem::replace(&mut live[id], true) { 0 } else { size as u128 };
            }
            info.memory = info.memory.max(bytes.try_into().unwrap_or(usize::MAX));
            for (id, size) in temporaries(program, instruction).filter(|&(id, _)| last_use[id] == index) {
                bytes -= if std::mem::take(&mut live[id]) { size as u128 } else { 0 };
            }
            info.steps.push(describe(index, instruction));
        }
        Ok(Box::new(ReferencePlan { program: program.clone(), last_use, info }))
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        let foreign = |what| Error::invalid(format!("the {what} does not belong to the reference device"));
        let ReferencePlan { program, last_use, .. } =
            (plan as &dyn Any).downcast_ref().ok_or_else(|| foreign("plan"))?;
        program.check_bindings(bindings)?;
        let mut externals = vec![None; last_use.len()];
        for (id, Binding { buffer, offset }) in program.externals().zip(bindings) {
            let memory = (&**buffer as &dyn Any).downcast_ref::<Memory>().ok_or_else(|| foreign("buffer"))?;
            externals[id.0] = Some((memory, *offset));
        }

        let mut owned: Vec<Option<Memory>> = last_use.iter().map(|_| None).collect();
        let began = Instant::now();
        self.times.clear();
        for (index, instruction) in program.instructions().iter().enumerate() {
            if self.interrupt.as_mut().is_some_and(|interrupt| interrupt()) {
                return Err(Error::new(ErrorKind::Interrupted, "the run was interrupted"));
            }
            let start = began.elapsed();
            for (id, bytes) in temporaries(program, instruction) {
                if owned[id].is_none() {
                    owned[id] = Some(Memory::poisoned(bytes)?);
                }
            }
            let tensor = |view: &View| {
                let temporary = owned[view.storage.0].as_ref().map(|memory| (memory, 0));
                let (memory, base) = externals[view.storage.0].or(temporary).expect("bound or allocated above");
                Tensor::new(memory, base, *view)
            };
            let Instruction { op, inputs, output } = instruction;
            if !output.is_empty() {
                let inputs: Vec<_> = inputs.iter().map(tensor).collect();
                ops::execute(*op, &inputs, tensor(output)).map_err(|error| error.context(op.name()))?;
            }
            for (id, _) in temporaries(program, instruction).filter(|&(id, _)| last_use[id] == index) {
                owned[id] = None;
            }
            if self.profile {
                self.times.push(StepTime { start, duration: began.elapsed() - start });
            }
        }
        Ok(())
    }

    fn set_interrupt(&mut self, interrupt: Option<Interrupt>) {
        self.interrupt = interrupt;
    }

    fn step_times(&self) -> &[StepTime] {
        &self.times
    }
}
