//! Expansions of a program's instructions.

use crate::{Graph, Lowered, Target};
use std::sync::Arc;
use tensorite_base::{Instruction, Op, Program, Result, StorageId, StorageKind, TensorType, View};

/// Whether an op can be made from simpler ones.
pub fn has_expansion(op: Op) -> bool {
    super::of(op).is_some()
}

/// Expands instructions of a program, and keeps the tensors that this adds to it.
#[derive(Clone, Debug)]
pub struct Expander {
    /// The id of the first new storage.
    first: usize,
    /// Each new tensor, with its bytes if it is a constant.
    added: Vec<(TensorType, Option<Arc<[u8]>>)>,
}

impl Expander {
    /// One whose tensors follow the program's own storages.
    pub fn new(program: &Program) -> Self {
        Self { first: program.storages().len(), added: Vec::new() }
    }

    /// One for a trial, whose tensors follow this one's. They count only once it is [absorbed](Self::absorb).
    pub fn trial(&self) -> Self {
        Self { first: self.first + self.added.len(), added: Vec::new() }
    }

    /// Takes on the tensors of the latest trial.
    pub fn absorb(&mut self, trial: Self) {
        self.added.extend(trial.added);
    }

    /// Simpler instructions with the same effect, if there are any. Some may have expansions in turn.
    pub fn expand(&mut self, Instruction { op, inputs, output }: &Instruction) -> Result<Option<Vec<Instruction>>> {
        let Some(expansion) = super::of(*op) else { return Ok(None) };
        if output.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let graph = Graph::new();
        let declare = |(index, view): (usize, &View)| graph.input(&index.to_string(), view.dtype, &view.shape);
        let result = expansion(&inputs.iter().enumerate().map(declare).collect::<Result<Vec<_>>>()?)?;
        graph.output("result", result)?;
        // The output may have gaps or another type, or be an input. A planner fuses the copy.
        let between = self.add(result.ty(), None);
        let mut pieces = Pieces { expander: self, ports: [&inputs[..], &[between]].concat(), instructions: Vec::new() };
        graph.lower_into(&mut pieces)?;
        pieces.push(Op::Copy, &[between], *output)?;
        Ok(Some(pieces.instructions))
    }

    /// Gives a lowered graph these instructions in place of its own, and the tensors that they need.
    pub fn finish(self, lowered: &mut Lowered, instructions: &[Instruction]) -> Result<()> {
        let mut program = Program::new();
        lowered.program.storages().iter().for_each(|storage| _ = program.add_storage(storage.kind, storage.bytes));
        for (ty, bytes) in self.added {
            program.add_tensor(if bytes.is_some() { StorageKind::External } else { StorageKind::Temporary }, ty)?;
            if let Some(bytes) = bytes {
                let port = lowered.add_constant(ty, bytes);
                lowered.externals.push(port);
            }
        }
        instructions.iter().try_for_each(|own| program.push(own.op, &own.inputs, own.output))?;
        lowered.program = program;
        Ok(())
    }

    fn add(&mut self, ty: TensorType, bytes: Option<Arc<[u8]>>) -> View {
        self.added.push((ty, bytes));
        View::contiguous(StorageId(self.first + self.added.len() - 1), ty)
    }
}

struct Pieces<'a> {
    expander: &'a mut Expander,
    ports: Vec<View>,
    instructions: Vec<Instruction>,
}

impl Target for Pieces<'_> {
    fn port(&mut self, index: usize) -> Result<View> {
        Ok(self.ports[index])
    }

    fn constant(&mut self, ty: TensorType, bytes: &Arc<[u8]>) -> Result<View> {
        Ok(self.expander.add(ty, Some(Arc::clone(bytes))))
    }

    fn temporary(&mut self, ty: TensorType) -> Result<View> {
        Ok(self.expander.add(ty, None))
    }

    fn push(&mut self, op: Op, inputs: &[View], output: View) -> Result<()> {
        self.instructions.push(Instruction { op, inputs: inputs.to_vec(), output });
        Ok(())
    }
}
