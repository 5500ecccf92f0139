//! The calls that lead to some arrays, in an order that depends only on their structure.

use super::{Call, Cell, Lazy};
use crate::{Graph, Result, Value};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Every leaf and every result of a call is a value, numbered as it was reached.
#[derive(Default)]
pub(super) struct Walk {
    /// The arrays where it stopped, with their numbers.
    pub(super) leaves: Vec<(Lazy, usize)>,
    /// Each after those that it needs.
    pub(super) steps: Vec<Step>,
    /// The numbers of the arrays that it started from.
    pub(super) roots: Vec<usize>,
    /// For each value, how many arguments of the steps it is.
    pub(super) uses: Vec<usize>,
}

pub(super) struct Step {
    pub(super) call: Arc<Call>,
    pub(super) arguments: Vec<usize>,
    /// The number of its first result.
    pub(super) first: usize,
}

impl Walk {
    /// It goes on through an array for which `origin` gives a call.
    pub(super) fn new(roots: &[&Lazy], origin: impl Fn(&Lazy) -> Option<(Arc<Call>, usize)>) -> Self {
        let mut walk = Self::default();
        let (mut leaves, mut firsts) = (FxHashMap::<*const Cell, usize>::default(), FxHashMap::default());
        // The calls that wait for their arguments' numbers.
        let mut open: Vec<(Arc<Call>, Vec<usize>)> = Vec::new();
        while walk.roots.len() < roots.len() {
            if let Some((call, arguments)) = open.pop_if(|(call, known)| known.len() == call.arguments.len()) {
                let first = walk.uses.len();
                arguments.iter().for_each(|&value| walk.uses[value] += 1);
                walk.uses.resize(first + call.results.len(), 0);
                firsts.insert(Arc::as_ptr(&call), first);
                walk.steps.push(Step { call, arguments, first });
                continue;
            }
            let array = open.last().map_or(roots[walk.roots.len()], |(call, known)| &call.arguments[known.len()]);
            let number = match origin(array) {
                Some((call, result)) => match firsts.get(&Arc::as_ptr(&call)) {
                    Some(first) => first + result,
                    None => {
                        open.push((call, Vec::new()));
                        continue;
                    }
                },
                None => *leaves.entry(Arc::as_ptr(&array.0)).or_insert_with(|| {
                    walk.leaves.push((array.clone(), walk.uses.len()));
                    walk.uses.push(0);
                    walk.uses.len() - 1
                }),
            };
            open.last_mut().map_or(&mut walk.roots, |(_, known)| known).push(number);
        }
        walk
    }

    /// Equal for walks whose steps make the same graph. A function's id tells its arguments' number and types.
    pub(super) fn key(&self) -> Vec<usize> {
        let mut key = vec![self.steps.len()];
        for Step { call, arguments, first } in &self.steps {
            key.extend([call.function.id, *first].iter().chain(arguments));
        }
        key
    }

    /// Adds the steps to a graph that has a value for each leaf, and gives all the values by their numbers.
    pub(super) fn build<'g>(&self, graph: &'g Graph, leaves: &[Value<'g>]) -> Result<Vec<Value<'g>>> {
        let (mut values, mut leaves) = (Vec::with_capacity(self.uses.len()), leaves.iter().copied());
        for Step { call, arguments, first } in &self.steps {
            values.extend(leaves.by_ref().take(first - values.len()));
            let arguments = Vec::from_iter(arguments.iter().map(|&number| values[number]));
            values.extend(graph.splice(&call.function.fragment, &arguments)?);
        }
        values.extend(leaves);
        Ok(values)
    }
}
