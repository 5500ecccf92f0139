//! Custom ops, whose operands are fetched from a device and whose result is sent back.

use crate::Device;
use std::sync::Arc;
use tensorite_base::{
    Binding, DType, Error, ErrorKind, Instruction, Op, Program, Result, StepInfo, View, catch_panic, ensure,
};
use tensorite_graph::{CustomOp, Operand};

/// A slice of one custom op. All its storages are external, so each one's id is the index of its binding.
pub(crate) struct HostStep {
    op: Arc<dyn CustomOp>,
    instruction: Instruction,
}

impl HostStep {
    /// `None` for a slice that a back end runs.
    pub(crate) fn of(slice: &Program, customs: &[Arc<dyn CustomOp>]) -> Result<Option<Self>> {
        let [instruction @ Instruction { op: Op::Custom(index), .. }] = slice.instructions() else { return Ok(None) };
        let op = customs.get(*index).ok_or_else(|| Error::invalid(format!("there is no custom op {index}")))?;
        let is_plain = instruction.views().all(|view| view.dtype == DType::F32 && view.is_contiguous());
        ensure!(is_plain, "the custom op {:?} needs contiguous f32 operands: {instruction}", op.name());
        Ok(Some(Self { op: Arc::clone(op), instruction: instruction.clone() }))
    }

    pub(crate) fn describe(&self) -> StepInfo {
        let mut info = StepInfo::default();
        info.label = format!("custom {}", self.op.name());
        info.bytes = self.instruction.views().map(|view| view.span().len() as u64).fold(0, u64::saturating_add);
        info.instructions = vec![0];
        info
    }

    /// Computes in `scratch`, and gives the result. The device must be idle.
    pub(crate) fn run<'a>(
        &self,
        device: &Device,
        bindings: &[Binding],
        scratch: &'a mut Vec<f32>,
    ) -> Result<&'a [f32]> {
        let Instruction { inputs, output, .. } = &self.instruction;
        if output.is_empty() {
            return Ok(&[]);
        }
        let len = self.instruction.views().map(|view| view.shape.elements()).fold(0, usize::saturating_add);
        scratch.clear();
        scratch.try_reserve(len).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("the host cannot hold the {len} values of {:?}", self.op.name()))
        })?;
        scratch.resize(len, 0.0);

        let place = |view: &View| (&bindings[view.storage.0].buffer, bindings[view.storage.0].offset + view.offset);
        let (mut operands, mut rest) = (Vec::with_capacity(inputs.len()), &mut scratch[..]);
        for input in inputs {
            let ((buffer, offset), (values, later)) = (place(input), rest.split_at_mut(input.shape.elements()));
            if !values.is_empty() {
                buffer.read(offset, bytemuck::cast_slice_mut(values)).map_err(|error| device.blame(error))?;
            }
            operands.push(Operand::new(&input.shape, values)?);
            rest = later;
        }
        catch_panic(|| self.op.compute(&operands, rest))
            .map_err(|error| error.context(format_args!("the custom op {:?}", self.op.name())))?;
        let (buffer, offset) = place(output);
        buffer.write(offset, bytemuck::cast_slice(rest)).map_err(|error| device.blame(error))?;
        Ok(rest)
    }
}
