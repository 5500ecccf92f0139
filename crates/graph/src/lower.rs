//! From a graph to instructions: one pass backwards to see what is needed, one forwards to emit it.
//!
//! Each computed value gets a contiguous temporary of its own and nothing is done in place. That is the form in
//! which a planner finds chains to fuse, and sharing memory is the planner's business.

use crate::graph::{Body, Graph, Kind, Node, Part};
use crate::layout::{Layout, within};
use std::sync::Arc;
use tensorite_base::{BinaryOp, Op, Result, TensorType, View};

/// What a graph is lowered into: a program of its own, or the middle of another.
pub trait Target {
    /// Where a port lies. Ports are numbered in the order of declaration, and only an input may have gaps.
    fn port(&mut self, index: usize) -> Result<View>;

    /// A contiguous tensor that will hold these bytes.
    fn constant(&mut self, ty: TensorType, bytes: &Arc<[u8]>) -> Result<View>;

    /// A new contiguous tensor.
    fn temporary(&mut self, ty: TensorType) -> Result<View>;

    /// Appends an instruction.
    fn push(&mut self, op: Op, inputs: &[View], output: View) -> Result<()>;
}

impl Graph {
    /// Emits the instructions that compute the outputs and update the states.
    #[doc(hidden)]
    pub fn lower_into(&self, target: &mut dyn Target) -> Result<()> {
        let body = self.body.borrow();
        let mut emitter = Emitter { target, body: &body, constants: vec![None; body.constants.len()] };
        let mut views: Vec<Option<View>> = Vec::with_capacity(body.nodes.len());
        for (node, need) in body.nodes.iter().zip(needs(&body)) {
            let view = need.map(|need| {
                let inputs = node.inputs.iter().map(|&input| views[input].expect("a needed node's inputs are needed"));
                emitter.emit(node, inputs.collect(), &need)
            });
            views.push(view.transpose()?);
        }
        Ok(())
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
    /// Whether it changes its table where that lies.
    in_place: bool,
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
    for &index in &body.in_place {
        needs[index].get_or_insert_default().in_place = true;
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

struct Emitter<'a> {
    target: &'a mut dyn Target,
    body: &'a Body,
    /// Each constant's view, once it has been used.
    constants: Vec<Option<View>>,
}

impl Emitter<'_> {
    /// Emits a node's instructions, and gives the view of its values.
    fn emit(&mut self, node: &Node, mut inputs: Vec<View>, need: &Need) -> Result<View> {
        let (ty, mut outputs) = (node.ty, need.outputs.iter());
        let view = match node.kind {
            Kind::Input { port } => self.target.port(port)?,
            Kind::Constant(index) => match self.constants[index] {
                Some(view) => view,
                None => *self.constants[index].insert(self.target.constant(ty, self.body.constants.bytes(index))?),
            },
            Kind::Compute(op) if op.updates().is_some() => self.update(op, inputs, outputs.next())?,
            Kind::Compute(op) => {
                if let Op::Custom(_) = op {
                    for input in inputs.iter_mut().filter(|input| !input.is_contiguous()) {
                        *input = self.compute(Op::Copy, &[*input], input.ty(), None)?;
                    }
                }
                self.compute(op, &inputs, ty, outputs.next())?
            }
            Kind::Assemble(ref parts) => self.assemble(parts, &inputs, ty, outputs.next())?,
            Kind::Scatter if need.in_place => self.target.push(Op::SetRows, &inputs, inputs[2]).map(|()| inputs[2])?,
            Kind::Scatter => self.update(Op::SetRows, inputs, outputs.next())?,
            Kind::Layout(layout) => match layout.apply(inputs[0], ty.shape) {
                Some(view) => view,
                None => {
                    let copy = self.compute(Op::Copy, &inputs, inputs[0].ty(), None)?;
                    layout.apply(copy, ty.shape).expect("a contiguous tensor takes any layout")
                }
            },
            Kind::Read { port } => {
                let state = self.target.port(port)?;
                if need.overwritten { self.compute(Op::Copy, &[state], ty, outputs.next())? } else { state }
            }
            Kind::Write { port, part, op } => {
                let part = within(self.target.port(port)?, part);
                if op != Op::Copy {
                    inputs.insert(op.updates().unwrap_or(inputs.len()), part);
                }
                self.target.push(op, &inputs, part)?;
                part
            }
        };
        for port in outputs {
            self.compute(Op::Copy, &[view], ty, Some(port))?;
        }
        Ok(view)
    }

    fn compute(&mut self, op: Op, inputs: &[View], ty: TensorType, output: Option<&usize>) -> Result<View> {
        let view = self.place(ty, output)?;
        self.target.push(op, inputs, view).map(|()| view)
    }

    /// An op that changes some of an operand, on a copy of that.
    fn update(&mut self, op: Op, mut inputs: Vec<View>, output: Option<&usize>) -> Result<View> {
        let at = op.updates().expect("the op changes an operand");
        inputs[at] = self.compute(Op::Copy, &inputs[at..=at], inputs[at].ty(), output)?;
        self.target.push(op, &inputs, inputs[at]).map(|()| inputs[at])
    }

    fn assemble(&mut self, parts: &[Part], inputs: &[View], ty: TensorType, output: Option<&usize>) -> Result<View> {
        let whole = self.place(ty, output)?;
        for (part, &input) in parts.iter().zip(inputs).filter(|(_, input)| !input.is_empty()) {
            match *part {
                Part::Set(part) => self.target.push(Op::Copy, &[input], within(whole, part))?,
                Part::Add(part) => {
                    let part = within(whole, part);
                    self.target.push(Op::Binary(BinaryOp::Add), &[part, input], part)?;
                }
            }
        }
        Ok(whole)
    }

    /// The memory of an output, or else a new temporary.
    fn place(&mut self, ty: TensorType, output: Option<&usize>) -> Result<View> {
        match output {
            Some(&port) => Ok(seen_as(self.target.port(port)?, ty)),
            None => self.target.temporary(ty),
        }
    }
}

/// A contiguous view under another shape.
fn seen_as(view: View, ty: TensorType) -> View {
    View { offset: view.offset, ..View::contiguous(view.storage, ty) }
}
