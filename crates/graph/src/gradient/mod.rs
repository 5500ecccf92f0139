//! Reverse-mode gradients. They are added to the graph as ordinary ops, so every back end runs them.

mod attention;
mod elementwise;
mod indexing;
mod known;
mod products;
mod replay;
mod rope;
mod rules;
mod sum;

pub(crate) use elementwise::over;

use crate::graph::{Graph, Kind, Node, Value};
use crate::layout::Layout;
use replay::Replay;
use rules::Call;
use std::collections::{HashMap, HashSet};
use sum::Sum;
use tensorite_base::{BinaryOp, DType, Error, Op, Result, UnaryOp, ensure};

impl Value<'_> {
    /// The gradient of this single number with respect to each of some values, in `f32` and of that value's shape.
    ///
    /// It is `None` for integers, for quantized values, and for values that this one does not depend on, or only by
    /// way of steps such as `floor`, comparisons and [`detach`](Self::detach). If the way leads through a custom op,
    /// a cast to a quantized type or a write to a state, the error names it.
    ///
    /// ```
    /// # use {tensorite_base::DType, tensorite_graph::Graph};
    /// let graph = Graph::new();
    /// let x = graph.input("x", DType::F32, &[64])?;
    /// let w = graph.input("w", DType::Q8_0, &[32, 64])?;
    /// let gradients = x.linear(w)?.sqr()?.sum(0)?.gradients(&[x, w])?;
    /// assert_eq!(gradients[0].map(|gradient| gradient.shape()), Some(x.shape()));
    /// assert!(gradients[1].is_none());
    /// # Ok::<(), tensorite_base::Error>(())
    /// ```
    #[track_caller]
    pub fn gradients(self, of: &[Self]) -> Result<Vec<Option<Self>>> {
        self.op("gradients", || {
            ensure!(self.shape().elements() == 1, "needs a single number, and got {}: sum it first", self.ty());
            self.gradients_from(self.graph.full(&self.shape(), 1.0)?, of)
        })
    }

    /// Like [`gradients`](Self::gradients) for a value of any shape, given its own gradient: a vector-Jacobian product.
    #[track_caller]
    pub fn gradients_from(self, gradient: Self, of: &[Self]) -> Result<Vec<Option<Self>>> {
        self.op("gradients_from", || {
            let (graph, given) = (self.graph, gradient.ty());
            graph.index_of(gradient)?;
            let fits = given.dtype.is_float() && given.shape == self.shape();
            ensure!(fits, "the gradient of {} must be floats of that shape, and is {given}", self.ty());
            let targets = of.iter().map(|&value| graph.index_of(value)).collect::<Result<Vec<_>>>()?;
            let found = backward(self, gradient.cast(DType::F32)?, &targets.iter().copied().collect())?;
            Ok(targets.iter().map(|target| found.get(target).copied()).collect())
        })
    }

    /// The same values, as a constant: no gradient passes through. It costs nothing.
    pub fn detach(self) -> Result<Self> {
        self.graph.add(Kind::Layout(Layout::Detach), &[self], self.ty())
    }
}

/// Which nodes change when the targets do.
struct Influence {
    varies: Vec<bool>,
    /// The reads of states that vary, each with the op that wrote there.
    stored: HashMap<usize, Op>,
}

impl Influence {
    fn of(nodes: &[Node], targets: &HashSet<usize>) -> Self {
        let (mut varies, mut stored, mut writes) = (Vec::<bool>::new(), HashMap::new(), HashMap::new());
        for (index, node) in nodes.iter().enumerate() {
            let inherits =
                node.inputs.iter().enumerate().any(|(slot, &input)| varies[input] && passes(&node.kind, slot));
            let inherits = match node.kind {
                Kind::Write { port, op, .. } => {
                    if inherits {
                        writes.insert(port, op);
                    } else if op == Op::Copy {
                        writes.remove(&port);
                    }
                    false
                }
                Kind::Read { port, .. } => writes.get(&port).map(|&op| stored.insert(index, op)).is_some(),
                _ => inherits,
            };
            let dtype = node.ty.dtype;
            varies.push(inherits && !dtype.is_integer() || dtype.is_float() && targets.contains(&index));
        }
        Self { varies, stored }
    }
}

/// Whether a small change of this input changes the result.
fn passes(kind: &Kind, slot: usize) -> bool {
    match kind {
        Kind::Layout(Layout::Detach)
        | Kind::Compute(Op::Unary(UnaryOp::Floor | UnaryOp::Sign) | Op::Binary(BinaryOp::Less | BinaryOp::Equal)) => {
            false
        }
        Kind::Compute(Op::Binary(BinaryOp::Keep)) => slot == 0,
        _ => true,
    }
}

/// Walks back from `result`, and gives the gradients of those targets that it reaches.
fn backward<'g>(result: Value<'g>, seed: Value<'g>, targets: &HashSet<usize>) -> Result<HashMap<usize, Value<'g>>> {
    let graph = result.graph;
    let Influence { varies, stored } = Influence::of(&graph.body.borrow().nodes[..=result.node], targets);
    let (mut sums, mut found) = (HashMap::<usize, Sum>::new(), HashMap::new());
    let mut replay = Replay::new(graph);
    sums.entry(result.node).or_default().add(seed)?;
    for index in (0..=result.node).rev().filter(|&index| varies[index]) {
        let Some(sum) = sums.remove(&index) else { continue };
        let Node { kind, inputs, ty } = graph.body.borrow().nodes[index].clone();
        if let Some(&op) = stored.get(&index) {
            let name = if op == Op::Copy { "assign" } else { op.name() };
            return Err(no_gradient(format_args!("{name} to a state")));
        }
        let gradient = sum.total(graph, ty.shape)?;
        if targets.contains(&index) && ty.dtype.is_float() {
            found.insert(index, gradient);
        }
        replay.reach(index)?;
        let wanted: Vec<_> =
            inputs.iter().enumerate().map(|(slot, &input)| varies[input] && passes(&kind, slot)).collect();
        let operands: Vec<_> = inputs.iter().map(|&input| replay.value(input)).collect();
        let call = Call { inputs: &operands, wanted: &wanted, output: replay.value(index), gradient };
        for (input, term) in inputs.into_iter().zip(call.terms(&kind)?) {
            if let Some(term) = term {
                sums.entry(input).or_default().include(term)?;
            }
        }
    }
    Ok(found)
}

pub(crate) fn no_gradient(op: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("{op} cannot be differentiated; to treat its result as a constant, detach it"))
}

impl Graph {
    /// Saves memory in training: gradients compute again what `build` adds, and keep only the values that it reads
    /// from outside. Wrap each layer of a deep model. The results are the same, for one more forward pass.
    pub fn recomputed<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = self.body.borrow().nodes.len();
        let result = build()?;
        let body = &mut *self.body.borrow_mut();
        body.recomputed.push(start..body.nodes.len());
        Ok(result)
    }
}
