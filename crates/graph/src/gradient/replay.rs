//! The forward values that gradients read: the first ones, or copies that are computed again where they are needed.

use crate::graph::{Graph, Kind, Node, Value};
use std::ops::Range;
use tensorite_base::Result;

pub(super) struct Replay<'g> {
    graph: &'g Graph,
    /// The runs of nodes that the backward walk has yet to reach, the next one last.
    ahead: Vec<Range<usize>>,
    /// Where each run that it is in starts, and its copies. The innermost is last.
    open: Vec<(usize, Vec<Value<'g>>)>,
}

impl<'g> Replay<'g> {
    pub(super) fn new(graph: &'g Graph) -> Self {
        Self { graph, ahead: graph.body.borrow().recomputed.clone(), open: Vec::new() }
    }

    /// Moves back to a node, and copies the runs that hold it. Lowering drops the copies that no gradient reads.
    pub(super) fn reach(&mut self, index: usize) -> Result<()> {
        self.open.retain(|&(start, _)| start <= index);
        while let Some(run) = self.ahead.pop_if(|run| run.end > index) {
            if run.start > index {
                continue;
            }
            let level = self.open.len();
            self.open.push((run.start, Vec::new()));
            for node in run.start..=index {
                let Node { kind, inputs, ty } = self.graph.body.borrow().nodes[node].clone();
                let copy = if inputs.is_empty() || matches!(kind, Kind::Write { .. }) {
                    Value { graph: self.graph, node }
                } else {
                    self.graph.add(kind, &inputs.iter().map(|&input| self.value(input)).collect::<Vec<_>>(), ty)?
                };
                self.open[level].1.push(copy);
            }
        }
        Ok(())
    }

    /// The value of a node that is not after the one reached.
    pub(super) fn value(&self, node: usize) -> Value<'g> {
        let run = self.open.iter().rfind(|&&(start, _)| start <= node);
        run.map_or(Value { graph: self.graph, node }, |(start, copies)| copies[node - start])
    }
}
