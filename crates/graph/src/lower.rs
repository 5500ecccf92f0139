//! From a graph to a program: one pass backwards to see what is needed, one forwards to emit it.
//!
//! Each computed value gets a contiguous temporary of its own and nothing is done in place. That is the form in
//! which a planner finds chains to fuse, and sharing memory is the planner's business.

use crate::graph::{Body, Graph, Kind, Port};
use crate::layout::Layout;
use tensorite_base::{Op, Program, Result, StorageId, StorageKind, TensorType, View};

/// A graph as a back end sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// The instructions.
    pub program: Program,
    /// Every port of the graph, in the order of declaration.
    pub ports: Vec<Port>,
    /// For each external storage of the program, the index of its port. Ports that nothing uses are absent.
    pub externals: Vec<usize>,
}

impl Graph {
    /// The program that computes the outputs and updates the states.
    pub fn lower(&self) -> Result<Lowered> {
        let body = self.body.borrow();
        let mut emitter = Emitter {
            lowered: Lowered { program: Program::new(), ports: body.ports.clone(), externals: Vec::new() },
            storages: vec![None; body.ports.len()],
        };
        let mut views: Vec<Option<View>> = Vec::with_capacity(body.nodes.len());
        for (node, need) in body.nodes.iter().zip(needs(&body)) {
            let view = need.map(|need| {
                let inputs = node.inputs.iter().map(|&input| views[input].expect("a needed node's inputs are needed"));
                emitter.emit(node.kind, node.ty, inputs.collect(), &need)
            });
            views.push(view.transpose()?);
        }
        Ok(emitter.lowered)
    }
}

/// What the rest of the graph asks of a node.
#[derive(Clone, Default)]
struct Need {
    /// The last node that reads its bytes, directly or through layouts.
    last_use: usize,
    /// The ports of the outputs that hold its values, in order.
    outputs: Vec<usize>,
    /// Whether it reads a state that is written before the last use.
    overwritten: bool,
}

/// Each node's [`Need`], or `None` if it is dead.
fn needs(body: &Body) -> Vec<Option<Need>> {
    let mut needs: Vec<Option<Need>> = vec![None; body.nodes.len()];
    for &(port, mut index) in &body.outputs {
        // An output is contiguous, so reshapes at the end of its chain change none of its bytes.
        while let Kind::Layout(Layout::Reshape) = body.nodes[index].kind {
            index = body.nodes[index].inputs[0];
        }
        needs[index].get_or_insert_default().outputs.push(port);
    }
    let mut next_write = vec![usize::MAX; body.ports.len()];
    for (index, node) in body.nodes.iter().enumerate().rev() {
        if let Kind::Write { port, .. } = node.kind {
            next_write[port] = index;
            needs[index].get_or_insert_default();
        }
        let Some(need) = &mut needs[index] else { continue };
        if let Kind::Read { port, .. } = node.kind {
            need.overwritten = next_write[port] <= need.last_use;
        }
        let reads_until = if let Kind::Layout(_) = node.kind { need.last_use.max(index) } else { index };
        for &input in &node.inputs {
            let need = needs[input].get_or_insert_default();
            need.last_use = need.last_use.max(reads_until);
        }
    }
    needs
}

struct Emitter {
    lowered: Lowered,
    /// Each port's storage, once it has been used.
    storages: Vec<Option<StorageId>>,
}

impl Emitter {
    /// Emits a node's instructions, and gives the view of its values.
    fn emit(&mut self, kind: Kind, ty: TensorType, mut inputs: Vec<View>, need: &Need) -> Result<View> {
        let mut outputs = need.outputs.iter();
        let view = match kind {
            Kind::Input { port } => View::contiguous(self.storage(port)?, ty),
            Kind::Compute(op) => self.compute(op, &inputs, ty, outputs.next())?,
            Kind::Layout(layout) => match layout.apply(inputs[0], ty.shape) {
                Some(view) => view,
                None => View::contiguous(self.compute(Op::Copy, &inputs, inputs[0].ty(), None)?.storage, ty),
            },
            Kind::Read { port, part } => {
                let part = View { storage: self.storage(port)?, ..part };
                if need.overwritten { self.compute(Op::Copy, &[part], ty, outputs.next())? } else { part }
            }
            Kind::Write { port, part, op } => {
                let part = View { storage: self.storage(port)?, ..part };
                inputs.extend((op == Op::SetRows).then_some(part));
                self.lowered.program.push(op, &inputs, part)?;
                part
            }
        };
        for port in outputs {
            self.compute(Op::Copy, &[view], ty, Some(port))?;
        }
        Ok(view)
    }

    /// Emits an op that fills an output, or else a new temporary.
    fn compute(&mut self, op: Op, inputs: &[View], ty: TensorType, output: Option<&usize>) -> Result<View> {
        let view = match output {
            Some(&port) => View::contiguous(self.storage(port)?, ty),
            None => self.lowered.program.add_tensor(StorageKind::Temporary, ty)?,
        };
        self.lowered.program.push(op, inputs, view)?;
        Ok(view)
    }

    fn storage(&mut self, port: usize) -> Result<StorageId> {
        let Lowered { program, ports, externals } = &mut self.lowered;
        let bytes = ports[port].ty.bytes()?;
        Ok(*self.storages[port].get_or_insert_with(|| {
            externals.push(port);
            program.add_storage(StorageKind::External, bytes)
        }))
    }
}
