//! Groups instructions into steps, and orders the steps.
//!
//! Each instruction has a position, at first its index. A group moves to the index of one of its members, which is
//! legal if all that it depends on is then before it, and all that depends on it after. That holds for every group
//! at all times, so sorting by position gives a valid order.

use crate::dependencies::Dependencies;
use crate::pattern::{Flow, Link, Path};
use crate::sweep::works_by_value;
use crate::{Kernel, Step};
use tensorite_base::{DType, Op, Program};

/// The most products in one step: room for queries, keys, values and a gate.
const MAX_PRODUCTS: usize = 4;

struct Fuser<'a> {
    flow: Flow<'a>,
    dependencies: Dependencies,
    accepts: &'a dyn Fn(&Kernel) -> bool,
    positions: Vec<usize>,
    free: Vec<bool>,
}

pub(crate) fn fuse(program: &Program, accepts: &dyn Fn(&Kernel) -> bool) -> Vec<Step> {
    let count = program.instructions().len();
    let mut fuser = Fuser {
        flow: Flow::of(program),
        dependencies: Dependencies::of(program),
        accepts,
        positions: (0..count).collect(),
        free: program.instructions().iter().map(|instruction| !instruction.output.is_empty()).collect(),
    };
    let mut steps = Vec::new();
    for index in 0..count {
        if !fuser.free[index] {
            continue;
        }
        let step = fuser.widest(index);
        let position = fuser.position(&step.instructions).unwrap_or(index);
        for &member in &step.instructions {
            (fuser.free[member], fuser.positions[member]) = (false, position);
        }
        steps.push(step);
    }
    steps.sort_by_key(|step| fuser.positions[step.instructions[0]]);
    steps
}

impl Fuser<'_> {
    /// The widest acceptable step that starts with this instruction.
    fn widest(&self, index: usize) -> Step {
        let fused = if self.flow.is_product(index) {
            let siblings = self.siblings(index);
            // GPUs have other kernels for `f32` weights.
            let has_floats = |product: usize| self.flow.instruction(product).inputs[1].dtype == DType::F32;
            let alike = siblings.iter().copied().filter(|&sibling| has_floats(sibling) == has_floats(index)).collect();
            let mut offers = vec![siblings, alike, vec![index]];
            offers.dedup();
            offers.into_iter().find_map(|heads| self.products(None, heads))
        } else if let Op::Recurrence(..) = self.flow.instruction(index).op {
            let states = self.flow.states_of(index).filter(|&states| self.free[states]);
            self.recurrent(index, states).or_else(|| self.recurrent(index, None))
        } else {
            let path = self.flow.follow(index, |user| self.free[user]);
            self.products_after(&path).or_else(|| self.narrow(path, |path| self.flow.chain_step(path)).1)
        };
        fused.unwrap_or_else(|| Step {
            instructions: vec![index],
            kernel: Kernel::unfused(self.flow.instruction(index)),
        })
    }

    /// A recurrence's results with the longest epilogue that is acceptable, and its states.
    fn recurrent(&self, results: usize, states: Option<usize>) -> Option<Step> {
        let step_of = |path: &Path| self.flow.recurrent_step(path, states);
        let (path, step) = self.narrow(self.flow.follow(results, |user| self.free[user]), step_of);
        step.or_else(|| step_of(&path).filter(|step| self.is_acceptable(step)))
    }

    fn siblings(&self, product: usize) -> Vec<usize> {
        self.flow.siblings(product, MAX_PRODUCTS).filter(|&sibling| self.free[sibling]).collect()
    }

    /// A path as the prologue of the products that are its only users.
    fn products_after(&self, prologue: &Path) -> Option<Step> {
        let users = self.flow.users(prologue.last())?;
        let first = users.first().map(|link| link.0).filter(|&user| self.flow.is_product(user))?;
        let siblings = self.siblings(first);
        let as_input = siblings.iter().map(|&sibling| (sibling, 0));
        as_input.eq(users.iter().copied()).then(|| self.products(Some(prologue), siblings))?
    }

    /// Products together, each with the longest epilogue that is acceptable for it alone.
    fn products(&self, prologue: Option<&Path>, heads: Vec<usize>) -> Option<Step> {
        let longest = |head| {
            let path = self.flow.follow(head, |user| self.free[user]);
            self.narrow(path, |path| self.flow.products_step(None, std::slice::from_ref(path))).0
        };
        let mut paths: Vec<_> = heads.into_iter().map(longest).collect();
        self.drop_late_links(&mut paths);
        self.flow.products_step(prologue, &paths).filter(|step| self.is_acceptable(step))
    }

    /// Ends each path before a link whose operand comes after another path's result is needed: a gate, say, that
    /// multiplies what a recurrence makes of its sibling.
    fn drop_late_links(&self, paths: &mut [Path]) {
        let members: Vec<_> = paths.iter().flat_map(Path::instructions).collect();
        let needed = self.neighbours(&self.dependencies.after, &members, &members).min().unwrap_or(usize::MAX);
        let latest = members.iter().copied().filter(|&member| member < needed).max();
        let is_late = |&(link, _): &Link| self.neighbours(&self.dependencies.before, &[link], &members).max() > latest;
        for path in paths {
            path.links.truncate(path.links.iter().position(is_late).unwrap_or(usize::MAX));
        }
    }

    /// Shortens a path until its step is acceptable, or it has no links left.
    fn narrow(&self, mut path: Path, step_of: impl Fn(&Path) -> Option<Step>) -> (Path, Option<Step>) {
        while !path.links.is_empty() {
            if let Some(step) = step_of(&path).filter(|step| self.is_acceptable(step)) {
                return (path, Some(step));
            }
            path.links.pop();
        }
        (path, None)
    }

    fn is_acceptable(&self, step: &Step) -> bool {
        step.instructions.len() > 1
            && (self.is_self_contained(step) || self.reads_only_its_sink(step))
            && self.position(&step.instructions).is_some()
            && (self.accepts)(&step.kernel)
    }

    /// A step's members run interleaved, so what one of them stores in memory, no other may touch; and what they
    /// pass on in registers, the kernel must not look for in memory. But a recurrence reads the states that it stores.
    fn is_self_contained(&self, step: &Step) -> bool {
        let in_memory = step.kernel.views();
        step.instructions.iter().all(|&member| {
            let output = &self.flow.instruction(member).output;
            let mut others = step
                .instructions
                .iter()
                .filter(|&&other| other != member && self.flow.states_of(other) != Some(member));
            !in_memory.iter().any(|view| view.storage == output.storage)
                || others.all(|&other| self.flow.instruction(other).views().all(|view| !view.overlaps(output)))
        })
    }

    /// A chain may read the sink that it is about to overwrite, but no other member's result.
    fn reads_only_its_sink(&self, step: &Step) -> bool {
        let in_memory = step.kernel.views();
        let is_stored = |&&member: &&usize| {
            in_memory.iter().any(|view| view.storage == self.flow.instruction(member).output.storage)
        };
        works_by_value(&step.kernel) && step.instructions.iter().filter(is_stored).count() == 1
    }

    /// The latest position at which these instructions can run together.
    fn position(&self, members: &[usize]) -> Option<usize> {
        let after = self.neighbours(&self.dependencies.before, members, members).max();
        let before = self.neighbours(&self.dependencies.after, members, members).min().unwrap_or(usize::MAX);
        members.iter().copied().rfind(|&position| Some(position) > after && position < before)
    }

    /// The positions to which edges lead from some instructions out of their group.
    fn neighbours(&self, edges: &[Vec<usize>], some: &[usize], group: &[usize]) -> impl Iterator<Item = usize> {
        let neighbours = some.iter().flat_map(|&member| &edges[member]);
        neighbours.filter(|other| !group.contains(other)).map(|&other| self.positions[other])
    }
}
