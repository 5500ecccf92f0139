//! Finds the recurrences that can work in llama.cpp's cache of states.
//!
//! Its graphs gather each sequence's state from the cache, compute the next, and copy that back. A state is megabytes,
//! so those copies cost more than the work on a token. They go if nothing else can tell the difference.

use super::ROW;
use super::builder::{innermost, is_same, slice};
use super::node::Node;
use super::recurrences::results_and_states;
use crate::codes::op;
use rustc_hash::{FxHashMap, FxHashSet};
use tensorite_base::{Binding, DType, Program, Result, StorageId, StorageKind, View};

/// Where a recurrence's states are.
pub(super) struct InCache {
    /// `[slots, values of a state]`
    pub table: View,
    /// The slot that each sequence starts from.
    pub from: View,
    /// The last states go to this slot and the next ones.
    pub first_slot: usize,
    /// For a convolution, the values `[1, sequences, channels, tokens]` that the graph appends to the states.
    pub new_values: Option<View>,
}

/// Several sequences can work in place only if none starts from a slot in which another ends. That depends on an
/// input, so it is asked before each run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Question {
    binding: usize,
    from: View,
    first_slot: usize,
}

impl Question {
    pub(crate) fn answer(&self, bindings: &[Binding]) -> Result<bool> {
        let (Binding { buffer, offset }, mut bytes) = (&bindings[self.binding], vec![0; self.from.span().len()]);
        buffer.read(offset + self.from.offset, &mut bytes)?;
        let to = self.first_slot..self.first_slot + self.from.shape[0];
        let from = bytes.as_chunks().0.iter().map(|&id| usize::try_from(i32::from_ne_bytes(id)));
        Ok(from.zip(to.clone()).all(|(from, own)| from.is_ok_and(|from| from == own || !to.contains(&from))))
    }
}

#[derive(Default)]
pub(super) struct Found {
    /// By the index of the node.
    pub recurrences: FxHashMap<usize, InCache>,
    /// The nodes that only moved their states.
    pub needless: FxHashSet<usize>,
    /// All this holds for as long as these have the same answers.
    pub answers: Vec<(Question, bool)>,
}

pub(super) fn is_recurrence(node: &Node) -> bool {
    matches!(node.tensor.op, op::SSM_CONV | op::GATED_DELTA_NET | op::SSM_SCAN)
}

pub(super) fn find(nodes: &[Node], program: &Program, bindings: &[Binding]) -> Result<Found> {
    let mut found = Found::default();
    if !nodes.iter().any(is_recurrence) {
        return Ok(found);
    }
    let uses = Uses::of(nodes, program)?;
    for index in (0..nodes.len()).filter(|&index| is_recurrence(&nodes[index])) {
        let Some((in_cache, movers)) = uses.in_cache(index) else { continue };
        if in_cache.from.shape[0] > 1 {
            let Some(question) = uses.question(&in_cache, index) else { continue };
            let known = found.answers.iter().find(|known| known.0 == question).map(|known| known.1);
            let answer = known.map_or_else(|| question.answer(bindings), Ok)?;
            found.answers.extend(known.is_none().then_some((question, answer)));
            if !answer {
                continue;
            }
        }
        found.recurrences.insert(index, in_cache);
        found.needless.extend(movers);
    }
    Ok(found)
}

struct Uses<'a> {
    nodes: &'a [Node<'a>],
    program: &'a Program,
    /// Each view of a storage that a node has, with the node's index, in order.
    views: FxHashMap<StorageId, Vec<(usize, View)>>,
}

impl<'a> Uses<'a> {
    fn of(nodes: &'a [Node<'a>], program: &'a Program) -> Result<Self> {
        let mut views = FxHashMap::<_, Vec<_>>::default();
        for (index, node) in nodes.iter().enumerate() {
            for view in node.views() {
                let view = view?;
                views.entry(view.storage).or_default().push((index, view));
            }
        }
        Ok(Self { nodes, program, views })
    }

    /// The nodes that touch these bytes, once for each view.
    fn users(&self, bytes: View) -> impl Iterator<Item = usize> {
        self.views[&bytes.storage].iter().filter(move |own| own.1.overlaps(&bytes)).map(|own| own.0)
    }

    /// The same, if nobody outside the graph can see the bytes and there are so many.
    fn private_users<const N: usize>(&self, bytes: View) -> Option<[usize; N]> {
        let is_private = self.program.storages()[bytes.storage.0].kind == StorageKind::Temporary;
        Vec::from_iter(self.users(bytes)).try_into().ok().filter(|_| is_private)
    }

    fn is_written(&self, bytes: View, among: std::ops::Range<usize>) -> bool {
        self.users(bytes).any(|user| among.contains(&user) && self.nodes[user].output.overlaps(&bytes))
    }

    fn node(&self, index: usize, op: i32) -> Option<&Node<'a>> {
        Some(&self.nodes[index]).filter(|node| node.tensor.op == op)
    }

    /// Where a recurrence can work, and the nodes that it then does not need.
    fn in_cache(&self, index: usize) -> Option<(InCache, Vec<usize>)> {
        let node = &self.nodes[index];
        let (mut movers, mut new_values) = (Vec::new(), None);
        // The node that takes the states, as which source; and the node that stores the last ones.
        let (taker, source, store) = if node.tensor.op == op::SSM_CONV {
            let (joint, kept) = (node.source(0).ok()?, node.source(1).ok()?.shape[ROW].checked_sub(1)?);
            let [concat, store, _] = self.private_users(joint).filter(|users| users[2] == index)?;
            let joining = self.node(concat, op::CONCAT).filter(|own| own.output == joint && own.integer(0) == 0)?;
            let tail = slice(joint, ROW, joint.shape[ROW].checked_sub(kept)?..joint.shape[ROW]).ok()?;
            let x = joining.source(1).ok().filter(|x| x.shape[ROW] + kept == joint.shape[ROW])?;
            let stores_tail = is_same(self.node(store, op::CPY)?.source(0).ok()?, tail);
            (stores_tail && !self.is_written(x, concat..index)).then_some(())?;
            movers.push(concat);
            new_values = Some(x);
            (concat, 0, store)
        } else {
            let (_, states) = results_and_states(node).ok().filter(|_| node.integer(0) == 1)?;
            let [_, store] = self.private_users(states)?;
            is_same(self.node(store, op::CPY)?.source(0).ok()?, states).then_some(())?;
            (index, if node.tensor.op == op::SSM_SCAN { 0 } else { 5 }, store)
        };

        let first = self.nodes[taker].source(source).ok()?;
        let sequences = if node.tensor.op == op::SSM_CONV { first.shape[1] } else { first.shape[0] };
        let (reader, table, from) = if node.tensor.op == op::SSM_SCAN {
            (index, first.reshape([sequences, first.shape.elements() / sequences].into())?, node.source(6).ok()?)
        } else {
            let [gather, _] = self.private_users(first)?;
            let own = self.node(gather, op::GET_ROWS).filter(|own| is_same(own.output, first))?;
            movers.push(gather);
            let from = own.source(1).ok().filter(|ids| ids.shape[ROW] == sequences)?;
            (gather, innermost(own.source(0).ok()?, 2).ok()?, from)
        };
        let (from, target) = (innermost(from, 1).ok()?, self.nodes[store].output);
        let first_slot = target.offset.checked_sub(table.offset)?.checked_div(table.strides[0])?;
        let is_stored_back = table.dtype == DType::F32
            && table.is_contiguous()
            && is_same(target, slice(table, 0, first_slot..first_slot + from.shape[0]).ok()?);

        // The reader has one view of the table, and the store two: its second source is its destination.
        let meanwhile = self.users(table).filter(|user| (reader..=index.max(store)).contains(user));
        let is_undisturbed = meanwhile.eq([reader, store, store]) && !self.is_written(from, reader..index);
        movers.push(store);
        (is_stored_back && is_undisturbed).then_some((InCache { table, from, first_slot, new_values }, movers))
    }

    /// `None` if the slots are not known before the run.
    fn question(&self, &InCache { from, first_slot, .. }: &InCache, index: usize) -> Option<Question> {
        let binding = self.program.externals().position(|storage| storage == from.storage)?;
        let is_input = from.dtype == DType::I32 && from.is_contiguous() && !self.is_written(from, 0..index);
        is_input.then_some(Question { binding, from, first_slot })
    }
}
