//! What a case's storages must hold after the run.
//!
//! The reference runs one instruction at a time, so that each one's operands can be seen. Beside every storage lies
//! the slack of each value in it, which follows the values through views, temporaries and overwrites.

use crate::case::Case;
use crate::data::{decode, index_in, places};
use crate::slack::{Slack, TINY};
use crate::tolerance::{self, Operand, Products};
use std::sync::Arc;
use tensorite_base::{
    Backend, Binding, Buffer, DType, Device, Instruction, Op, Program, Result, StorageId, StorageKind, StreamOptions,
    TensorType, View, ensure,
};
use tensorite_reference::ReferenceBackend;

/// Every value starts at a multiple of this, so one slack for so many bytes is enough.
const GRAIN: usize = 2;

pub(crate) struct Expected<'a> {
    program: &'a Program,
    must_fail: bool,
    products: Products,
    /// For each storage, its bytes.
    bytes: Vec<Vec<u8>>,
    /// For each storage, the slack of the value that starts at each grain. Empty until it is written.
    slack: Vec<Vec<Slack>>,
}

impl<'a> Expected<'a> {
    /// With the slack that this device is allowed.
    pub(crate) fn compute(case: &'a Case, device: &dyn Device) -> Result<Self> {
        let contents = case.contents.iter().map(|contents| contents.bytes.clone());
        let mut expected = Self { must_fail: case.must_fail, ..Self::start(&case.program, contents, device) };
        let reference = ReferenceBackend::new().devices()?.remove(0);
        let mut instructions = case.program.instructions().iter().filter(|instruction| !instruction.output.is_empty());
        match instructions.try_for_each(|instruction| expected.step(&*reference, instruction).map(drop)) {
            Err(error) if !case.must_fail => return Err(error),
            outcome => ensure!(outcome.is_err() == case.must_fail, "an index should be out of range, and none is"),
        }
        Ok(expected)
    }

    /// Before the first instruction, with these contents in the external storages.
    pub(crate) fn start(
        program: &'a Program,
        contents: impl IntoIterator<Item = Vec<u8>>,
        device: &dyn Device,
    ) -> Self {
        let mut contents = contents.into_iter();
        let bytes = Vec::from_iter(program.storages().iter().map(|storage| {
            let given = (storage.kind == StorageKind::External).then(|| contents.next()).flatten();
            given.unwrap_or_else(|| vec![0xff; storage.bytes])
        }));
        Self { program, must_fail: false, products: Products::of(device), slack: vec![Vec::new(); bytes.len()], bytes }
    }

    pub(crate) fn bytes(&self, storage: StorageId) -> &[u8] {
        &self.bytes[storage.0]
    }

    /// That of a value or block which has been written.
    pub(crate) fn slack(&self, storage: StorageId, place: usize) -> Slack {
        self.slack[storage.0][place / GRAIN]
    }

    pub(crate) fn allow(&mut self, storage: StorageId, place: usize, slack: Slack) {
        self.slack[storage.0][place / GRAIN] = slack;
    }

    pub(crate) fn values(&self, view: &View) -> Result<Vec<f32>> {
        decode(view.dtype, &gather(&self.bytes[view.storage.0], view))
    }

    pub(crate) fn operand(&self, view: &View) -> Result<Operand> {
        let (values, known) = (self.values(view)?, &self.slack[view.storage.0]);
        let slack = match view.dtype.is_float() && !known.is_empty() {
            true => places(view).into_iter().map(|place| known[place / GRAIN]).collect(),
            false => vec![Slack::EXACT; values.len()],
        };
        Ok(Operand { dtype: view.dtype, shape: view.shape, values, slack })
    }

    /// The slack of an op's results `y`. A real model's weights are too many to give each a slack of its own.
    fn slack_of(&self, op: Op, inputs: &[View], y: &[f32]) -> Result<Vec<Slack>> {
        let is_exact = |view: &View| self.slack[view.storage.0].is_empty();
        if op == Op::GetRows && is_exact(&inputs[0]) {
            return Ok(vec![Slack::EXACT; y.len()]);
        }
        let operands = inputs.iter().enumerate().map(|(index, view)| match (op, index) {
            (Op::MatMul | Op::ExpertMatMul, 1) if is_exact(view) => {
                Ok(Operand { dtype: view.dtype, shape: view.shape, values: self.values(view)?, slack: Vec::new() })
            }
            _ => self.operand(view),
        });
        tolerance::of_op(op, &operands.collect::<Result<Vec<_>>>()?, y, self.products)
    }

    /// Runs an op on the reference, and gives the result's bytes with no gaps. The output has a buffer of its own,
    /// so that a case which runs in place is held to the result of one that does not.
    fn evaluate(&self, reference: &dyn Device, op: Op, inputs: &[View], result: TensorType) -> Result<Vec<u8>> {
        let (mut program, mut buffers) = (Program::new(), Vec::<Arc<dyn Buffer>>::new());
        let mut bind = |bytes: &[u8]| -> Result<StorageId> {
            let buffer = reference.allocate(bytes.len())?;
            buffer.write(0, bytes)?;
            buffers.push(buffer);
            Ok(program.add_storage(StorageKind::External, bytes.len()))
        };
        let rebound = |view: &View| Ok(View { storage: bind(&self.bytes[view.storage.0])?, ..*view });
        let inputs = inputs.iter().map(rebound).collect::<Result<Vec<_>>>()?;
        let mut bytes = vec![0; result.bytes()?];
        let output = op.updates().map_or(View::contiguous(bind(&bytes)?, result), |table| inputs[table]);
        program.push(op, &inputs, output)?;
        let mut stream = reference.open_stream(&StreamOptions::default())?;
        let plan = stream.compile(&program)?;
        stream.run(&*plan, &buffers.iter().cloned().map(Binding::from).collect::<Vec<_>>())?;
        bytes.resize(buffers[output.storage.0].size(), 0);
        buffers[output.storage.0].read(0, &mut bytes)?;
        Ok(gather(&bytes, &output))
    }

    /// Computes an instruction, and gives the place of each value or block that it has stored.
    pub(crate) fn step(&mut self, reference: &dyn Device, instruction: &Instruction) -> Result<Vec<usize>> {
        let Instruction { op, inputs, output } = instruction;
        let (mut op, mut inputs, mut result, mut targets) = (*op, &inputs[..], output.ty(), places(output));
        if op == Op::SetRows {
            // It is a copy to the places that a gather would read, and the gather checks the ids.
            let gathered = TensorType { dtype: DType::F32, shape: inputs[0].shape };
            self.evaluate(reference, Op::GetRows, &[*output, inputs[1]], gathered)?;
            let (ids, block) = (self.operand(&inputs[1])?, output.dtype.block_len());
            targets = tolerance::selected(output.shape, &ids).step_by(block).map(|at| targets[at / block]).collect();
            (op, inputs, result.shape) = (Op::Copy, &inputs[..1], gathered.shape);
        }
        let bytes = self.evaluate(reference, op, inputs, result)?;
        let mut slack = vec![Slack::EXACT; targets.len()];
        if result.dtype.is_float() && !targets.is_empty() {
            let wide = TensorType { dtype: DType::F32, ..result };
            let y = if wide == result { bytes.clone() } else { self.evaluate(reference, op, inputs, wide)? };
            let y = decode(DType::F32, &y)?;
            slack = self.slack_of(op, inputs, &y)?;
            for (slack, y) in slack.iter_mut().zip(y) {
                // A conversion may give any NaN.
                let any_nan = y.is_nan() && inputs[0].dtype != result.dtype;
                *slack = if any_nan { Slack::up_to(TINY) } else { tolerance::of_store(result.dtype, y, *slack) };
            }
        }
        let (id, size) = (output.storage.0, result.dtype.block_bytes());
        self.slack[id].resize(self.bytes[id].len().div_ceil(GRAIN), Slack::EXACT);
        for ((&place, value), slack) in targets.iter().zip(bytes.chunks(size)).zip(slack) {
            self.bytes[id][place..][..size].copy_from_slice(value);
            self.slack[id][place / GRAIN] = slack;
        }
        Ok(targets)
    }

    /// Checks what a device left in the external storages.
    pub(crate) fn compare(&self, found: &[Vec<u8>]) -> Result<()> {
        let program = self.program;
        let mut rest: Vec<_> = vec![None; self.bytes.len()];
        program.externals().zip(found).for_each(|(id, found)| rest[id.0] = Some((found, found.clone())));
        for (number, Instruction { op, output, .. }) in program.instructions().iter().enumerate() {
            let Some((found, rest)) = &mut rest[output.storage.0] else { continue };
            let (wanted, size) = (&self.bytes[output.storage.0], output.dtype.block_bytes());
            for (index, place) in places(output).into_iter().enumerate() {
                let value = place..place + size;
                if found[value.clone()] != wanted[value.clone()] {
                    // A failed run may leave anything in its outputs.
                    if !self.must_fail {
                        self.compare_value(output, index, place, found).map_err(|error| {
                            error.context(format!("instruction {number}, {} to {output}", op.name()))
                        })?;
                    }
                    rest[value.clone()].copy_from_slice(&wanted[value]);
                }
            }
        }
        // With the outputs set right, any difference is a byte that no instruction writes.
        for (id, (rest, wanted)) in rest.iter().zip(&self.bytes).enumerate() {
            if let Some(at) = rest.as_ref().and_then(|(_, rest)| first_difference(rest, wanted)) {
                let what = if program.writes(StorageId(id)) { "in a gap of the output" } else { "of the input" };
                return Err(crate::failure(format!("byte {at} {what} %{id} was overwritten")));
            }
        }
        Ok(())
    }

    /// Checks the value or block with this index in a view, whose bits are not the reference's.
    fn compare_value(&self, view: &View, index: usize, place: usize, found: &[u8]) -> Result<()> {
        let slack = self.slack[view.storage.0][place / GRAIN];
        let value = place..place + view.dtype.block_bytes();
        let (found_bits, wanted_bits) = (&found[value.clone()], &self.bytes[view.storage.0][value]);
        let (found, wanted) = (decode(view.dtype, found_bits)?, decode(view.dtype, wanted_bits)?);
        let within = (0..found.len()).find(|&i| found[i] != wanted[i]).unwrap_or(0);
        let (found, wanted, bound) = (found[within], wanted[within], slack.bound());
        let close = bound.is_finite() && (f64::from(found) - f64::from(wanted)).abs() <= bound;
        if slack != Slack::EXACT && (close || found == wanted || found.is_nan() && wanted.is_nan()) {
            return Ok(());
        }
        let at = index_in(view.shape, index * view.dtype.block_len() + within);
        let bound = match slack {
            Slack::EXACT => format!("0 (bytes {found_bits:02x?}, not {wanted_bits:02x?})"),
            _ => format!("{bound:.2e}"),
        };
        Err(crate::failure(format!("at {at}: found {found:?}, expected {wanted:?}, bound {bound}")))
    }
}

/// A view's values, with no gaps.
fn gather(bytes: &[u8], view: &View) -> Vec<u8> {
    if view.is_contiguous() {
        return bytes[view.span()].to_vec();
    }
    places(view).into_iter().flat_map(|place| &bytes[place..][..view.dtype.block_bytes()]).copied().collect()
}

pub(crate) fn first_difference(a: &[u8], b: &[u8]) -> Option<usize> {
    if a == b { None } else { a.iter().zip(b).position(|(a, b)| a != b) }
}
