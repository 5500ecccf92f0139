//! The list of nodes, and the named tensors at its edge.

use crate::layout::Layout;
use std::{cell::RefCell, collections::HashSet, fmt};
use tensorite_base::{DType, Dims, Op, Result, TensorType, View, ensure};

/// What a graph does with a [`Port`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// It is only read.
    Input,
    /// It is read and written, and keeps its contents between runs.
    State,
    /// It is written whole.
    Output,
}

/// A named tensor that lives outside a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Unique within the graph.
    pub name: String,
    /// What the graph does with it.
    pub role: Role,
    /// Its type and shape.
    pub ty: TensorType,
}

/// How a node comes by its values. Ports are named by their index.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Input {
        port: usize,
    },
    Compute(Op),
    Layout(Layout),
    /// What `part` of a state holds at this point in the list.
    Read {
        port: usize,
        part: View,
    },
    /// An op whose result goes into `part` of a state. Nothing consumes it: its place in the list orders it.
    Write {
        port: usize,
        part: View,
        op: Op,
    },
}

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) kind: Kind,
    /// Indices of earlier nodes, so every pass over a graph is a plain loop, however deep the graph is.
    pub(crate) inputs: Vec<usize>,
    pub(crate) ty: TensorType,
}

#[derive(Debug, Default)]
pub(crate) struct Body {
    pub(crate) nodes: Vec<Node>,
    pub(crate) ports: Vec<Port>,
    /// Each output's port and node.
    pub(crate) outputs: Vec<(usize, usize)>,
    names: HashSet<String>,
}

/// A computation on tensors, recorded for later runs.
///
/// Shapes are concrete and written outermost first. Work that reaches neither an output nor a state is dropped.
#[derive(Debug, Default)]
pub struct Graph {
    pub(crate) body: RefCell<Body>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Declares a tensor that the graph reads: data, or a weight.
    pub fn input(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Value<'_>> {
        let (port, ty) = self.declare(name, Role::Input, dtype, shape)?;
        self.add(Kind::Input { port }, &[], ty)
    }

    /// Declares a result. Only outputs can be read after a run; the memory of other values is reused.
    pub fn output(&self, name: &str, value: Value<'_>) -> Result<()> {
        let node = self.index_of(value)?;
        let (port, _) = self.declare(name, Role::Output, value.dtype(), &value.shape())?;
        self.body.borrow_mut().outputs.push((port, node));
        Ok(())
    }

    pub(crate) fn declare(&self, name: &str, role: Role, dtype: DType, shape: &[usize]) -> Result<(usize, TensorType)> {
        let ty = TensorType::new(dtype, shape).map_err(|error| error.context(format_args!("{name:?}")))?;
        let mut body = self.body.borrow_mut();
        ensure!(body.names.insert(name.to_owned()), "the graph already has a tensor named {name:?}");
        body.ports.push(Port { name: name.to_owned(), role, ty });
        Ok((body.ports.len() - 1, ty))
    }

    /// Appends a node whose type the caller has checked.
    pub(crate) fn add(&self, kind: Kind, inputs: &[Value<'_>], ty: TensorType) -> Result<Value<'_>> {
        let inputs = inputs.iter().map(|&input| self.index_of(input)).collect::<Result<_>>()?;
        let nodes = &mut self.body.borrow_mut().nodes;
        nodes.push(Node { kind, inputs, ty });
        Ok(Value { graph: self, node: nodes.len() - 1 })
    }

    fn index_of(&self, value: Value<'_>) -> Result<usize> {
        ensure!(std::ptr::eq(self, value.graph), "the value {} belongs to another graph", value.ty());
        Ok(value.node)
    }
}

/// A tensor in a [`Graph`]. It never changes: each method adds a node and gives a new value.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    pub(crate) graph: &'g Graph,
    node: usize,
}

impl Value<'_> {
    /// The type and shape.
    pub fn ty(self) -> TensorType {
        self.graph.body.borrow().nodes[self.node].ty
    }

    /// How the values are stored.
    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    /// The lengths, outermost first.
    pub fn shape(self) -> Dims {
        self.ty().shape
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({}: {})", self.node, self.ty())
    }
}
