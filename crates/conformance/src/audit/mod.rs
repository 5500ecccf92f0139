//! Holds a run of any program, on its real data, to the bounds that the cases are held to.
//!
//! Each step becomes a program of its own, which the device fuses as it did within the whole. The device and the
//! reference both start it from what the device has computed so far, so rounding does not pile up and a fault shows in
//! the step that has it. Weights stay where they are, packed as they are.

mod judge;

use judge::{judge, judge_whole};
use std::collections::BTreeMap;
use tensorite_base::{
    Binding, Device, Error, ErrorKind, Instruction, Plan, Program, Result, StorageId, StorageKind, Stream, View,
};

/// What [`audit`] found wrong.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// The index of the instruction whose result is wrong, or else the first of its step, if a step is to blame.
    pub instruction: Option<usize>,
    /// For a NaN: an instruction of that step and the index of its input, which already held NaN or infinity.
    pub tainted: Option<(usize, usize)>,
    /// What is wrong. A difference is [`Internal`](ErrorKind::Internal), and a NaN that the reference yields too is
    /// [`Invalid`](ErrorKind::Invalid).
    pub error: Error,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { instruction: None, tainted: None, error }
    }
}

/// Runs a plan and waits for it, after comparing each of its steps with the reference.
///
/// `plan` is `program`, compiled by `stream` of `device`. `steps` holds the indices of each step's instructions, with
/// the steps in an order in which they may run.
pub fn audit(
    device: &dyn Device,
    stream: &mut dyn Stream,
    program: &Program,
    plan: &dyn Plan,
    steps: &[Vec<usize>],
    bindings: &[Binding],
) -> Result<(), Fault> {
    program.check_bindings(bindings)?;
    let mut replay = Replay::new(program, steps, bindings)?;
    for (number, step) in steps.iter().enumerate() {
        replay.step(device, stream, number, step).map_err(|Fault { instruction, tainted, error }| Fault {
            instruction: step.get(instruction.unwrap_or(0)).copied(),
            tainted: tainted.map(|(instruction, input)| (step[instruction], input)),
            error,
        })?;
    }

    // Steps that are right alone can still disturb each other, through memory that they share.
    stream.run(plan, bindings).and(stream.synchronize())?;
    for (&storage, wanted) in &replay.written {
        let found = read(replay.bound[&storage], wanted.len())?;
        judge_whole(program, storage, &found, wanted)?;
    }
    Ok(())
}

struct Replay<'a> {
    program: &'a Program,
    bound: BTreeMap<StorageId, &'a Binding>,
    /// For each storage, the first and the last step that touch it.
    lives: BTreeMap<StorageId, [usize; 2]>,
    /// What the steps so far have left in the live storages that are written. The real ones stay untouched.
    written: BTreeMap<StorageId, Vec<u8>>,
}

impl<'a> Replay<'a> {
    fn new(program: &'a Program, steps: &[Vec<usize>], bindings: &'a [Binding]) -> Result<Self> {
        let mut lives = BTreeMap::new();
        for (number, step) in steps.iter().enumerate() {
            for &index in step {
                let missing = || Error::invalid(format!("the program has no instruction {index}"));
                for view in program.instructions().get(index).ok_or_else(missing)?.views() {
                    lives.entry(view.storage).or_insert([number; 2])[1] = number;
                }
            }
        }
        Ok(Self { program, bound: program.externals().zip(bindings).collect(), lives, written: BTreeMap::new() })
    }

    /// Some instructions as a program, and the storages of the whole that it must be bound to. What only this step
    /// touches stays a temporary, which is what lets it fuse.
    fn isolate(&self, step: &[usize]) -> Result<(Program, Vec<StorageId>)> {
        let (mut alone, mut renamed, mut externals) = (Program::new(), BTreeMap::new(), Vec::new());
        for Instruction { op, inputs, output } in step.iter().map(|&index| &self.program.instructions()[index]) {
            let mut rename = |view: &View| {
                let storage = *renamed.entry(view.storage).or_insert_with(|| {
                    let [first, last] = self.lives[&view.storage];
                    let is_private = first == last && !self.bound.contains_key(&view.storage);
                    externals.extend((!is_private).then_some(view.storage));
                    let kind = if is_private { StorageKind::Temporary } else { StorageKind::External };
                    alone.add_storage(kind, self.program.storages()[view.storage.0].bytes)
                });
                View { storage, ..*view }
            };
            let (inputs, output) = (Vec::from_iter(inputs.iter().map(&mut rename)), rename(output));
            alone.push(*op, &inputs, output)?;
        }
        Ok((alone, externals))
    }

    /// Runs and judges one step. A fault's instructions are counted within the step.
    fn step(
        &mut self,
        device: &dyn Device,
        stream: &mut dyn Stream,
        number: usize,
        step: &[usize],
    ) -> Result<(), Fault> {
        let (alone, externals) = self.isolate(step)?;
        let (mut before, mut bindings) = (Vec::new(), Vec::new());
        for storage in &externals {
            let (size, bound) = (self.program.storages()[storage.0].bytes, self.bound.get(storage));
            let bytes = match (self.written.remove(storage), bound) {
                (Some(bytes), _) => bytes,
                (None, Some(binding)) => read(binding, size)?,
                (None, None) => unwritten(size)?,
            };
            bindings.push(match bound {
                Some(&binding) if !self.program.writes(*storage) => binding.clone(),
                _ => device.allocate(size).and_then(|buffer| buffer.write(0, &bytes).map(|()| buffer))?.into(),
            });
            before.push(bytes);
        }
        let plan = stream.compile(&alone)?;
        stream.run(&*plan, &bindings).and(stream.synchronize())?;

        let mut after = BTreeMap::new();
        for ((own, &storage), binding) in alone.externals().zip(&externals).zip(&bindings) {
            if self.program.writes(storage) {
                after.insert(own, read(binding, self.program.storages()[storage.0].bytes)?);
            }
        }
        judge(device, &alone, before, &after)?;
        for (own, storage) in alone.externals().zip(externals) {
            let is_live = self.lives[&storage][1] > number || self.bound.contains_key(&storage);
            self.written.extend(after.remove(&own).filter(|_| is_live).map(|bytes| (storage, bytes)));
        }
        Ok(())
    }
}

/// Bytes that are NaN in every float type.
fn unwritten(size: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let refusal = |_| Error::new(ErrorKind::OutOfMemory, format!("the host cannot hold a copy of {size} bytes"));
    bytes.try_reserve_exact(size).map_err(refusal)?;
    bytes.resize(size, 0xff);
    Ok(bytes)
}

fn read(Binding { buffer, offset }: &Binding, size: usize) -> Result<Vec<u8>> {
    let mut bytes = unwritten(size)?;
    buffer.read(*offset, &mut bytes).map(|()| bytes)
}
