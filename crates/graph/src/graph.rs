//! The list of nodes, and the named tensors at its edge.

use crate::{CustomOp, constant::Constants, layout::Layout};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::{fmt, ops::Range, panic::Location, sync::Arc};
use tensorite_base::{DType, Dims, Error, Op, Result, TensorType, View, ensure};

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
    /// The graph knows its values, and the runtime binds it. It has no name, and users never see it.
    #[doc(hidden)]
    Constant,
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
#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Input {
        port: usize,
    },
    /// The index is among the graph's constants.
    Constant(usize),
    Compute(Op),
    /// Each input goes into its part of the result, in order.
    Assemble(Vec<Part>),
    /// [`Op::SetRows`] on a copy of the table, which is the last input.
    Scatter,
    Layout(Layout),
    /// What a state holds at this point in the list.
    Read {
        port: usize,
    },
    /// An op whose result goes into `part` of a state, which is also an operand unless it is a copy. Nothing
    /// consumes it: its place in the list orders it.
    Write {
        port: usize,
        part: View,
        op: Op,
    },
}

/// Where an input of [`Kind::Assemble`] goes, within a contiguous result.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Part {
    Set(View),
    Add(View),
}

#[derive(Clone, Debug)]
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
    pub(crate) constants: Constants,
    /// Indexed by [`Op::Custom`].
    pub(crate) customs: Vec<Arc<dyn CustomOp>>,
    /// The runs of nodes that gradients compute again, each after those that it contains.
    pub(crate) recomputed: Vec<Range<usize>>,
    /// The scatters that change their table where it lies.
    pub(crate) in_place: Vec<usize>,
    /// For each state, the nodes that have read it, in each order of axes, since it was last written.
    pub(crate) reads: HashMap<usize, HashMap<Dims, usize>>,
    /// Whether [`Graph::precisely`] is running, and the parts of each product's input, by the length of their runs.
    pub(crate) is_precise: bool,
    pub(crate) splits: HashMap<(usize, usize), [usize; 2]>,
    /// How often [`Graph::enlarge_pieces`] has doubled them.
    piece_doublings: u32,
    names: HashSet<String>,
}

/// A computation on tensors, recorded for later runs.
///
/// Shapes are concrete and written outermost first. Work that reaches neither an output nor a state is dropped.
#[derive(Debug, Default)]
pub struct Graph {
    pub(crate) body: RefCell<Body>,
    /// Whether an op is being built, so that further calls are ours and not the user's.
    is_inside_op: Cell<bool>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Losses and gradients cut their largest temporaries into pieces of a few megabytes, which suit a CPU's cache. A GPU
    /// needs larger ones to be busy. This makes those of later ops `factor` times as large, rounded down to a power of two.
    #[doc(hidden)]
    pub fn enlarge_pieces(&self, factor: u8) {
        self.body.borrow_mut().piece_doublings = factor.max(1).ilog2();
    }

    /// About how many values a piece has, if on a CPU it has so many.
    pub(crate) fn piece(&self, values: usize) -> usize {
        values << self.body.borrow().piece_doublings
    }

    /// Declares a tensor that the graph reads: data, or a weight.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Value<'_>> {
        self.op("input", || {
            let (port, ty) = self.declare(name, Role::Input, dtype, shape)?;
            self.add(Kind::Input { port }, &[], ty)
        })
    }

    /// Declares a result. Only outputs can be read after a run; the memory of other values is reused.
    #[track_caller]
    pub fn output(&self, name: &str, value: Value<'_>) -> Result<()> {
        self.op("output", || {
            let node = self.index_of(value)?;
            let (port, _) = self.declare(name, Role::Output, value.dtype(), &value.shape())?;
            self.body.borrow_mut().outputs.push((port, node));
            Ok(())
        })
    }

    /// Builds an op, perhaps from others. An error gains the name of the one that the user called, and their line.
    #[track_caller]
    pub(crate) fn op<T>(&self, name: &str, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let (caller, is_nested) = (Location::caller(), self.is_inside_op.replace(true));
        let result = build();
        self.is_inside_op.set(is_nested);
        result.map_err(|error| {
            if is_nested {
                return error;
            }
            let (message, prefix) = (error.to_string(), format!("{name}: "));
            let message = message.strip_prefix(&prefix).unwrap_or(&message);
            Error::new(error.kind(), format!("{prefix}{message} (called at {}:{})", caller.file(), caller.line()))
        })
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

    pub(crate) fn index_of(&self, value: Value<'_>) -> Result<usize> {
        ensure!(std::ptr::eq(self, value.graph), "the value {} belongs to another graph", value.ty());
        Ok(value.node)
    }
}

/// A tensor in a [`Graph`]. It never changes: each method adds a node and gives a new value.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    pub(crate) graph: &'g Graph,
    pub(crate) node: usize,
}

impl<'g> Value<'g> {
    /// The graph that it belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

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

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.shape().len()
    }

    /// The length of an axis that the user named.
    pub(crate) fn len(self, axis: usize) -> Result<usize> {
        self.shape().get(axis).copied().ok_or_else(|| Error::invalid(format!("{} has no axis {axis}", self.ty())))
    }

    /// The innermost axis.
    pub(crate) fn last_axis(self) -> Result<usize> {
        self.rank().checked_sub(1).ok_or_else(|| Error::invalid("a scalar has no rows"))
    }

    /// See [`Graph::op`].
    #[track_caller]
    pub(crate) fn op<T>(self, name: &str, build: impl FnOnce() -> Result<T>) -> Result<T> {
        self.graph.op(name, build)
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({}: {})", self.node, self.ty())
    }
}
