//! A graph as a program of its own.

use crate::{CustomOp, Graph, Port, Role, Target};
use std::sync::Arc;
use tensorite_base::{Op, Program, Result, StorageKind, TensorType, View};

/// A graph as a back end sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lowered {
    /// The instructions.
    pub program: Program,
    /// Every port of the graph, in the order of declaration, and then one for each constant.
    pub ports: Vec<Port>,
    /// For each external storage of the program, the index of its port. Ports that nothing uses are absent.
    pub externals: Vec<usize>,
    /// The index of each constant's port, and its bytes.
    pub constants: Vec<(usize, Arc<[u8]>)>,
    /// The functions that [`Op::Custom`] counts among. Their operands are contiguous `f32`.
    pub customs: Vec<Arc<dyn CustomOp>>,
}

impl Lowered {
    /// Gives the index of the new port.
    pub(crate) fn add_constant(&mut self, ty: TensorType, bytes: Arc<[u8]>) -> usize {
        self.constants.push((self.ports.len(), bytes));
        self.ports.push(Port { name: String::new(), role: Role::Constant, ty });
        self.ports.len() - 1
    }
}

impl Graph {
    /// The program that computes the outputs and updates the states.
    #[doc(hidden)]
    pub fn lower(&self) -> Result<Lowered> {
        let body = self.body.borrow();
        let (ports, customs) = (body.ports.clone(), body.customs.clone());
        let lowered = Lowered { program: Program::new(), ports, externals: Vec::new(), constants: Vec::new(), customs };
        let mut target = OwnProgram { lowered, views: vec![None; body.ports.len()] };
        self.lower_into(&mut target)?;
        Ok(target.lowered)
    }
}

struct OwnProgram {
    lowered: Lowered,
    /// Each port's, once it has been used.
    views: Vec<Option<View>>,
}

impl Target for OwnProgram {
    fn port(&mut self, index: usize) -> Result<View> {
        if let Some(view) = self.views[index] {
            return Ok(view);
        }
        let Lowered { program, ports, externals, .. } = &mut self.lowered;
        externals.push(index);
        Ok(*self.views[index].insert(program.add_tensor(StorageKind::External, ports[index].ty)?))
    }

    fn constant(&mut self, ty: TensorType, bytes: &Arc<[u8]>) -> Result<View> {
        let index = self.lowered.add_constant(ty, Arc::clone(bytes));
        self.views.push(None);
        self.port(index)
    }

    fn temporary(&mut self, ty: TensorType) -> Result<View> {
        self.lowered.program.add_tensor(StorageKind::Temporary, ty)
    }

    fn push(&mut self, op: Op, inputs: &[View], output: View) -> Result<()> {
        self.lowered.program.push(op, inputs, output)
    }
}
