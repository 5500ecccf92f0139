//! The form of a computation that back ends see.

use crate::{Binding, Error, Op, Result, StorageId, TensorType, View, ensure};
use std::{fmt, sync::Arc};

/// Who provides a storage's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorageKind {
    /// The caller binds a buffer to it for each run.
    External,
    /// The back end places it, or fuses it away. Its bytes are unspecified until an instruction writes them.
    Temporary,
}

/// A run of bytes that views refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Storage {
    /// Who provides the bytes.
    pub kind: StorageKind,
    /// The size.
    pub bytes: usize,
}

/// One op applied to views.
#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    /// What is computed.
    pub op: Op,
    /// The operands, in the order that the op lists them.
    pub inputs: Vec<View>,
    /// Where the result goes.
    pub output: View,
}

impl Instruction {
    /// Checks the operands' types and shapes, and that the output overlaps nothing that it must not.
    pub fn check(&self) -> Result<()> {
        let Self { op, inputs, output } = self;
        let name = op.name();
        let usual = match op {
            Op::Custom(_) => output.ty(),
            _ => op.infer(&inputs.iter().map(View::ty).collect::<Vec<_>>())?,
        };
        let fits = usual.shape == output.shape && op.can_produce(usual.dtype, output.dtype);
        ensure!(fits, "{name}: gives {usual}, which does not fit an output {}", output.ty());
        ensure!(output.is_injective(), "{name}: the output {output} overlaps itself");
        let is_own_view = op.updates().is_none_or(|table| inputs[table] == *output);
        ensure!(is_own_view, "{name}: the output must be the table's own view");
        for (index, input) in inputs.iter().enumerate() {
            let in_place = input == output && op.may_overwrite(index);
            ensure!(in_place || !input.overlaps(output), "{name}: the output {output} overlaps the input {input}");
        }
        Ok(())
    }

    /// The inputs, then the output.
    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.inputs.iter().chain([&self.output])
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs: Vec<_> = self.inputs.iter().map(View::to_string).collect();
        write!(f, "{} = {}({})", self.output, self.op.name(), inputs.join(", "))
    }
}

/// An ordered list of instructions over storages.
///
/// Its meaning is that of running them one after another, so dependencies come from the bytes that are read and
/// written. It is checked as it is built: a back end can trust every shape and range in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    storages: Vec<Storage>,
    written: Vec<bool>,
    instructions: Vec<Instruction>,
}

impl Program {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a storage. External ones are bound in the order of their declaration.
    pub fn add_storage(&mut self, kind: StorageKind, bytes: usize) -> StorageId {
        self.storages.push(Storage { kind, bytes });
        self.written.push(false);
        StorageId(self.storages.len() - 1)
    }

    /// Declares a storage that holds exactly one tensor, and gives its view.
    pub fn add_tensor(&mut self, kind: StorageKind, ty: TensorType) -> Result<View> {
        Ok(View::contiguous(self.add_storage(kind, ty.bytes()?), ty))
    }

    /// Checks an instruction and appends it.
    pub fn push(&mut self, op: Op, inputs: &[View], output: View) -> Result<()> {
        let instruction = Instruction { op, inputs: inputs.to_vec(), output };
        for view in instruction.views() {
            let undeclared = || Error::invalid(format!("{view} lies in no declared storage"));
            let storage = self.storages.get(view.storage.0).ok_or_else(undeclared);
            storage.and_then(|storage| view.check(storage.bytes)).map_err(|error| error.context(op.name()))?;
        }
        instruction.check()?;
        self.written[output.storage.0] = true;
        self.instructions.push(instruction);
        Ok(())
    }

    /// The storages, indexed by [`StorageId`].
    pub fn storages(&self) -> &[Storage] {
        &self.storages
    }

    /// The instructions, in order.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// The external storages, in the order that they are bound.
    pub fn externals(&self) -> impl Iterator<Item = StorageId> + '_ {
        (0..self.storages.len()).filter(|&id| self.storages[id].kind == StorageKind::External).map(StorageId)
    }

    /// Whether any instruction writes to this storage.
    pub fn writes(&self, storage: StorageId) -> bool {
        self.written.get(storage.0) == Some(&true)
    }

    /// Checks that there is one binding for each external storage, aligned and large enough, and that none which
    /// the program writes overlaps another. Every back end does this before a run.
    pub fn check_bindings(&self, bindings: &[Binding]) -> Result<()> {
        let (wanted, found) = (self.externals().count(), bindings.len());
        ensure!(wanted == found, "the program has {wanted} external storages, and {found} were bound");
        let mut ranges = Vec::with_capacity(found);
        for (id, Binding { buffer, offset }) in self.externals().zip(bindings) {
            let (bytes, size, align) = (self.storages[id.0].bytes, buffer.size(), Binding::ALIGNMENT);
            let end = offset.saturating_add(bytes);
            ensure!(end <= size, "storage %{} needs {bytes} bytes at {offset} in a buffer of {size}", id.0);
            ensure!(offset.is_multiple_of(align), "storage %{} is bound at {offset}, no multiple of {align}", id.0);
            if bytes > 0 {
                ranges.push((Arc::as_ptr(buffer).addr(), *offset, end, id));
            }
        }
        ranges.sort_unstable();
        for in_buffer in ranges.chunk_by(|a, b| a.0 == b.0) {
            let (mut used, mut written) = (0, 0);
            for &(_, start, end, id) in in_buffer {
                let free_from = if self.writes(id) { used } else { written };
                ensure!(start >= free_from, "storage %{} shares bytes with another, and one of them is written", id.0);
                used = end.max(used);
                written = if self.writes(id) { end } else { written };
            }
        }
        Ok(())
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.instructions.iter().try_for_each(|instruction| writeln!(f, "{instruction}"))
    }
}
