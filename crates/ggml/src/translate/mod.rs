//! Turns ggml's nodes into a [`Program`]. Views need no instruction, and an op that we lack is built from others.
//!
//! Results are remembered by [`content`](crate::content), so nothing here may depend on what that leaves out.

mod attention;
mod builder;
mod composed;
mod in_cache;
mod node;
mod ops;
mod recurrences;
mod rope;

pub(crate) use builder::{slice, swap_axes};
pub(crate) use in_cache::Question;
pub(crate) use ops::PRECISION_F32;

use crate::abi::BufferType;
use crate::graph::{Graph, Tensor, flag};
use crate::storages::Storages;
use builder::Builder;
use in_cache::InCache;
use node::Node;
use tensorite_base::{Binding, DeviceInfo, Program, Result};

/// The innermost of the four axes that every tensor of ggml has.
const ROW: usize = 3;

pub(crate) struct Translation {
    pub program: Program,
    /// For the first external storages.
    pub bindings: Vec<Binding>,
    /// What the other external storages hold.
    pub constants: Vec<Vec<u8>>,
    /// The program is right for as long as the graph's inputs give these answers.
    pub answers: Vec<(Question, bool)>,
}

/// The program of a graph whose tensors lie in buffers of this type.
pub(crate) fn graph(graph: &Graph, buffer_type: &BufferType) -> Result<Translation> {
    let wanted = |node: &&Tensor| node.has_work() && node.flags & flag::COMPUTE != 0;
    let work: Vec<_> = graph.nodes().iter().copied().filter(wanted).collect();
    let mut builder = Builder::new(buffer_type.device.context.device.info());
    let (storages, bindings) = Storages::of(graph, &work, buffer_type, &mut builder.program)?;
    let node = |&tensor| Node::new(tensor, &storages).map_err(|error| error.context(tensor.name()));
    let nodes = work.iter().map(node).collect::<Result<Vec<_>>>()?;
    let found = in_cache::find(&nodes, &builder.program, &bindings)?;
    for (index, node) in nodes.iter().enumerate().filter(|(index, _)| !found.needless.contains(index)) {
        append(&mut builder, node, found.recurrences.get(&index)).map_err(|error| error.context(node.tensor.name()))?;
    }
    let constants = builder.constants.into_iter().map(|(bytes, _)| bytes).collect();
    Ok(Translation { program: builder.program, bindings, constants, answers: found.answers })
}

/// The program of one node, wherever its tensors come to lie.
pub(crate) fn alone(tensor: &Tensor, device: &DeviceInfo) -> Result<Program> {
    let mut builder = Builder::new(device);
    let storages = Storages::apart(tensor, &mut builder.program)?;
    append(&mut builder, &Node::new(tensor, &storages)?, None)?;
    Ok(builder.program)
}

fn append(builder: &mut Builder, node: &Node, in_cache: Option<&InCache>) -> Result<()> {
    match composed::recipe(node.tensor) {
        Some(recipe) => composed::translate(builder, node, recipe)?,
        None if in_cache::is_recurrence(node) => recurrences::translate(builder, node, in_cache)?,
        None => ops::translate(builder, node)?,
    }
    node.check_all_was_read()
}
