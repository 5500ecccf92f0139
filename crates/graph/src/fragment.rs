//! Finished pieces of graphs, which lazy arrays keep and later join into one.

use crate::graph::{Body, Graph, Kind, Node, Role, Value};
use crate::layout::{Layout, unplaced};
use std::{io::Write, sync::Arc};
use tensorite_base::{Op, Result, TensorType, ensure};

/// A function from some tensors to others, with no states.
#[derive(Debug)]
pub struct Fragment {
    /// Its first nodes are its arguments.
    body: Body,
    results: Vec<usize>,
}

impl Fragment {
    /// Records what `build` does with arguments of these types. An error gains the caller's line and `name`, or
    /// if that is empty, those of the op that failed.
    #[track_caller]
    pub fn new(
        name: &str,
        arguments: impl IntoIterator<Item = TensorType>,
        build: impl for<'g> FnOnce(&'g Graph, &[Value<'g>]) -> Result<Vec<Value<'g>>>,
    ) -> Result<Self> {
        let graph = Graph::new();
        let record = || {
            let arguments =
                arguments.into_iter().enumerate().map(|(port, ty)| graph.add(Kind::Input { port }, &[], ty));
            let results = build(&graph, &arguments.collect::<Result<Vec<_>>>()?)?;
            ensure!(graph.body.borrow().ports.is_empty(), "an op on arrays cannot declare inputs, states or outputs");
            results.into_iter().map(|result| graph.index_of(result)).collect()
        };
        let results = if name.is_empty() { record() } else { graph.op(name, record) }?;
        Ok(Self { body: graph.body.into_inner(), results })
    }

    /// The types of its results.
    pub fn results(&self) -> impl ExactSizeIterator<Item = TensorType> {
        self.results.iter().map(|&node| self.body.nodes[node].ty)
    }

    /// How many nodes it has.
    pub fn size(&self) -> usize {
        self.body.nodes.len()
    }

    /// Whether it only rearranges, so that its results are cheaper to make again than to store.
    pub fn is_view(&self) -> bool {
        self.body.nodes.iter().all(|node| matches!(node.kind, Kind::Input { .. } | Kind::Constant(_) | Kind::Layout(_)))
    }

    /// Whether it copies a table to change some rows, which [`Graph::in_place`] may spare it.
    pub fn changes_rows(&self) -> bool {
        self.body.nodes.iter().any(|node| matches!(node.kind, Kind::Scatter))
    }

    /// Bytes that are equal for two living fragments only if they compute the same.
    pub fn structure(&self) -> Vec<u8> {
        fn numbers(key: &mut Vec<u8>, numbers: &[usize]) {
            [numbers.len()].iter().chain(numbers).for_each(|number| key.extend(number.to_le_bytes()));
        }
        let mut key = Vec::with_capacity(128 * self.size());
        numbers(&mut key, &self.results);
        numbers(&mut key, &Vec::from_iter(self.body.recomputed.iter().flat_map(|run| [run.start, run.end])));
        for Node { kind, inputs, ty } in &self.body.nodes {
            numbers(&mut key, inputs);
            numbers(&mut key, &ty.shape);
            key.extend(ty.dtype.id().to_le_bytes());
            // The derived form has every field of every op, and tells 0 from -0.
            _ = match *kind {
                Kind::Input { .. } => key.write_all(b"Input;"),
                Kind::Constant(index) => {
                    key.write_all(b"Constant;").and(key.write_all(self.body.constants.bytes(index)))
                }
                Kind::Compute(Op::Custom(index)) => write!(key, "{:p};", Arc::as_ptr(&self.body.customs[index])),
                _ => write!(key, "{kind:?};"),
            };
        }
        key
    }
}

/// An error's message without the line of Rust that called the op, for bindings to other languages.
pub fn without_line(message: &str) -> &str {
    message.rsplit_once(" (called at ").filter(|(_, place)| place.contains(".rs:")).map_or(message, |(cause, _)| cause)
}

impl Graph {
    /// Adds a fragment's nodes, with these values of its arguments' types, and gives its results.
    #[doc(hidden)]
    pub fn splice<'g>(&'g self, fragment: &Fragment, arguments: &[Value<'g>]) -> Result<Vec<Value<'g>>> {
        let Body { nodes, constants, customs, recomputed, .. } = &fragment.body;
        let (mut values, mut places) = (Vec::<Value>::with_capacity(nodes.len()), Vec::new());
        for Node { kind, inputs, ty } in nodes {
            let mut body = self.body.borrow_mut();
            places.push(body.nodes.len());
            let kind = match *kind {
                Kind::Input { port } => {
                    values.push(arguments[port]);
                    continue;
                }
                Kind::Constant(index) => Kind::Constant(body.constants.index(*ty, Arc::clone(constants.bytes(index)))),
                Kind::Compute(Op::Custom(index)) => {
                    body.customs.push(Arc::clone(&customs[index]));
                    Kind::Compute(Op::Custom(body.customs.len() - 1))
                }
                _ => kind.clone(),
            };
            drop(body);
            values.push(self.add(kind, &Vec::from_iter(inputs.iter().map(|&input| values[input])), *ty)?);
        }
        let body = &mut *self.body.borrow_mut();
        places.push(body.nodes.len());
        body.recomputed.extend(recomputed.iter().map(|run| places[run.start]..places[run.end]));
        Ok(fragment.results.iter().map(|&node| values[node]).collect())
    }

    /// For each of `results`, the port of an input that becomes that result where it lies, and so is now a state.
    ///
    /// It is one of the `spare` ports, and only changes of rows and reshapes lie between it and the result. Nothing
    /// else may see the values on that way. Call it when the graph is complete but for its outputs.
    #[doc(hidden)]
    pub fn in_place(&self, results: &[Value<'_>], spare: impl Fn(usize) -> bool) -> Vec<Option<usize>> {
        let body = &mut *self.body.borrow_mut();
        let mut uses = vec![0; body.nodes.len()];
        let reads = body.nodes.iter().flat_map(|node| node.inputs.iter().copied());
        reads.chain(results.iter().map(|result| result.node)).for_each(|node| uses[node] += 1);
        let claim = |result: &Value| {
            let (mut node, mut scatters) = (result.node, Vec::new());
            // Two results cannot share a tensor.
            results.iter().filter(|other| other.node == node).nth(1).is_none().then_some(())?;
            loop {
                node = match body.nodes[node].kind {
                    Kind::Scatter => {
                        scatters.push(node);
                        body.nodes[node].inputs[2]
                    }
                    Kind::Layout(Layout::Reshape) => body.nodes[node].inputs[0],
                    Kind::Input { port } if spare(port) && body.ports[port].ty == body.nodes[result.node].ty => {
                        (!scatters.is_empty()).then_some(())?;
                        body.ports[port].role = Role::State;
                        body.in_place.extend(scatters);
                        return Some(port);
                    }
                    _ => return None,
                };
                (uses[node] == 1).then_some(())?;
            }
        };
        results.iter().map(claim).collect()
    }

    /// The ports of the inputs that a product takes as its weights, in the order in which they lie.
    #[doc(hidden)]
    pub fn weights(&self) -> Vec<usize> {
        let nodes = &self.body.borrow().nodes;
        let mut views = Vec::with_capacity(nodes.len());
        for node in nodes {
            views.push(match node.kind {
                Kind::Input { port } => Some((port, unplaced(node.ty))),
                Kind::Layout(layout) => {
                    let whole: Option<(usize, _)> = views[node.inputs[0]];
                    whole.and_then(|(port, view)| Some((port, layout.apply(view, node.ty.shape)?)))
                }
                _ => None,
            });
        }
        let products = nodes.iter().filter(|node| matches!(node.kind, Kind::Compute(Op::MatMul | Op::ExpertMatMul)));
        let weights = products.filter_map(|node| views[node.inputs[1]]);
        weights.filter(|(_, view)| view.is_contiguous()).map(|(port, _)| port).collect()
    }
}
