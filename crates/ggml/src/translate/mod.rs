//! Turns ggml's nodes into a [`Program`]. Views need no instruction, and an op that we lack is built from others.

mod builder;
mod composed;
mod node;
mod ops;
mod rope;
mod routing;

pub(crate) use builder::{slice, swap_axes};
pub(crate) use ops::PRECISION_F32;

use crate::abi::BufferType;
use crate::graph::{Graph, Tensor, flag};
use crate::storages::Storages;
use builder::Builder;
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
}

/// The program of a graph whose tensors lie in buffers of this type.
pub(crate) fn graph(graph: &Graph, buffer_type: &BufferType) -> Result<Translation> {
    let wanted = |node: &&Tensor| node.has_work() && node.flags & flag::COMPUTE != 0;
    let work: Vec<_> = graph.nodes().iter().copied().filter(wanted).collect();
    let mut builder = Builder::new(buffer_type.device.context.device.info());
    let (storages, bindings) = Storages::of(graph, &work, buffer_type, &mut builder.program)?;
    for tensor in work {
        append(&mut builder, &storages, tensor).map_err(|error| error.context(tensor.name()))?;
    }
    let constants = builder.constants.into_iter().map(|(bytes, _)| bytes).collect();
    Ok(Translation { program: routing::shorten(builder.program)?, bindings, constants })
}

/// The program of one node, wherever its tensors come to lie.
pub(crate) fn alone(tensor: &Tensor, device: &DeviceInfo) -> Result<Program> {
    let mut builder = Builder::new(device);
    let storages = Storages::apart(tensor, &mut builder.program)?;
    append(&mut builder, &storages, tensor)?;
    Ok(builder.program)
}

fn append(builder: &mut Builder, storages: &Storages, tensor: &Tensor) -> Result<()> {
    let node = Node::new(tensor, storages)?;
    match composed::recipe(tensor) {
        Some(recipe) => composed::translate(builder, &node, recipe)?,
        None => ops::translate(builder, &node)?,
    }
    node.check_all_was_read()
}
