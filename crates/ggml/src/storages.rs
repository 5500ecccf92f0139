//! Decides which storage each of a graph's tensors lies in.
//!
//! ggml has given every tensor an address, and reuses addresses in ways that forbid fusion: queries and values often
//! share one. So a tensor that nobody outside the graph can read becomes a temporary, which the back end places
//! anew or fuses away. The others stay where they are, and those whose bytes overlap share a storage.

use crate::abi::{BufferType, usage};
use crate::buffer::locate;
use crate::graph::{Graph, Tensor, TensorId, flag};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;
use tensorite_base::{Binding, Error, Program, Result, StorageId, StorageKind, View};

/// Where each tensor that owns memory starts.
#[derive(Default)]
pub(crate) struct Storages(FxHashMap<TensorId, (StorageId, usize)>);

impl Storages {
    /// For a node that may have no memory yet: each tensor apart from the others.
    pub(crate) fn apart(node: &Tensor, program: &mut Program) -> Result<Self> {
        let mut storages = Self::default();
        for root in roots(&[node]) {
            storages.0.insert(root.id(), (program.add_storage(StorageKind::External, root.bytes()?), 0));
        }
        Ok(storages)
    }

    /// For the nodes of a graph that have `work`, with a binding for each external storage.
    pub(crate) fn of(
        graph: &Graph,
        work: &[&Tensor],
        buffer_type: &BufferType,
        program: &mut Program,
    ) -> Result<(Self, Vec<Binding>)> {
        let (mut storages, mut bindings) = (Self::default(), Vec::new());
        let private = private_roots(graph, work);
        // Buffers are numbered as they appear, so that the program does not depend on their addresses.
        let mut numbers = FxHashMap::default();
        let mut placed = Vec::new();
        for root in roots(work) {
            let bytes = root.bytes()?;
            if bytes == 0 || private.contains(&root.id()) {
                storages.0.insert(root.id(), (program.add_storage(StorageKind::Temporary, bytes), 0));
            } else {
                let (start, next) = (locate(root, buffer_type)?, numbers.len());
                let number = *numbers.entry(Arc::as_ptr(&start.buffer).addr()).or_insert(next);
                placed.push(Placed { root: root.id(), number, end: start.offset.saturating_add(bytes), start });
            }
        }

        placed.sort_by_key(|placed| (placed.number, placed.start.offset));
        let mut rest = &placed[..];
        while let Some(first) = rest.first() {
            let mut end = first.end;
            let overlapping = rest.iter().take_while(|next| {
                let overlaps = next.number == first.number && next.aligned_start() < end;
                end = if overlaps { end.max(next.end) } else { end };
                overlaps
            });
            let group;
            (group, rest) = rest.split_at(overlapping.count().max(1));
            let offset = first.aligned_start();
            let storage = program.add_storage(StorageKind::External, end - offset);
            storages.0.extend(group.iter().map(|placed| (placed.root, (storage, placed.start.offset - offset))));
            bindings.push(Binding { offset, ..first.start.clone() });
        }
        Ok((storages, bindings))
    }

    /// The view of a node with work, or of one of its sources.
    pub(crate) fn view(&self, tensor: &Tensor) -> Result<View> {
        let unplaced = || Error::invalid(format!("{} has no storage", tensor.name()));
        let &(storage, start) = self.0.get(&tensor.root().id()).ok_or_else(unplaced)?;
        let within = if tensor.owner.is_none() || tensor.is_empty() { 0 } else { tensor.offset_in_owner };
        tensor.view(storage, start.saturating_add(within))
    }
}

/// A tensor that stays at ggml's address.
struct Placed {
    root: TensorId,
    /// Its buffer's.
    number: usize,
    start: Binding,
    end: usize,
}

impl Placed {
    fn aligned_start(&self) -> usize {
        self.start.offset - self.start.offset % Binding::ALIGNMENT
    }
}

/// The owners of the memory that these nodes touch, each once.
fn roots<'a>(nodes: &[&'a Tensor<'a>]) -> impl Iterator<Item = &'a Tensor<'a>> {
    let mut seen = FxHashSet::default();
    let tensors = nodes.iter().flat_map(|&node| node.sources().chain([node]));
    tensors.map(Tensor::root).filter(move |root| seen.insert(root.id()))
}

/// The tensors that are computed here into ggml's scratch memory, and that nobody reads but these nodes.
fn private_roots(graph: &Graph, work: &[&Tensor]) -> FxHashSet<TensorId> {
    let is_scratch = |node: &Tensor| node.buffer.is_some_and(|buffer| buffer.usage == usage::COMPUTE);
    let produced = work.iter().filter(|node| node.owner.is_none() && is_scratch(node));
    let mut private: FxHashSet<_> = produced.map(|node| node.id()).collect();

    let mut uses_here = FxHashMap::<TensorId, usize>::default();
    for source in graph.nodes().iter().flat_map(|node| node.sources()) {
        *uses_here.entry(source.id()).or_default() += 1;
    }
    for node in graph.nodes() {
        let uses = uses_here.get(&node.id()).copied().unwrap_or(0);
        // A cast lists itself among its sources.
        let is_consumed = uses > node.sources().filter(|source| source.id() == node.id()).count();
        if !is_consumed || graph.uses(node.id()) != Some(uses) || node.flags & (flag::INPUT | flag::OUTPUT) != 0 {
            private.remove(&node.root().id());
        }
    }
    // A slice with no uid may have been cut for a callback, which is then free to read the last node's sources.
    // llama-imatrix does.
    if let (0, Some(last)) = (graph.uid, graph.nodes().last()) {
        last.sources().for_each(|source| _ = private.remove(&source.root().id()));
    }
    private
}
