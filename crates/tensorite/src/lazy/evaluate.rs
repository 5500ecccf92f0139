//! Runs the calls that some arrays wait for, with a plan that is cached by their structure.

use super::walk::{Step, Walk};
use super::{Contents, Evaluator, Lazy, cache::Recent, integers};
use crate::{Error, ErrorKind, Executable, Graph, Result, Session, Tensor, TensorType};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// A longer computation is run in pieces of about this many nodes, since planning takes more than linear time.
const MOST_NODES: usize = 1 << 13;
/// About how many bytes of plans are kept, and the least that one counts for.
const PLAN_BYTES: usize = 64 << 20;
const LEAST_PLAN_BYTES: usize = 128 << 10;

pub(super) struct Runner {
    pub(super) session: Session,
    pub(super) compiled: usize,
    plans: Recent<Vec<usize>, Plan>,
    /// Set during a run that changes an array in place, which could not be run again.
    must_finish: Arc<AtomicBool>,
}

impl Runner {
    pub(super) fn new(session: Session) -> Self {
        Self { session, compiled: 0, plans: Recent::new(PLAN_BYTES), must_finish: Arc::default() }
    }
}

struct Plan {
    executable: Executable,
    /// Each leaf's port, and whether it is a weight.
    leaves: Vec<(String, bool)>,
    outputs: Vec<Output>,
}

enum Output {
    Port(String),
    /// It takes over the tensor of this leaf.
    InPlace(usize),
}

/// What a run must leave behind.
struct Demand {
    /// The arrays that get values, with their numbers.
    outputs: Vec<(Lazy, usize)>,
    /// The leaves that nobody can read afterwards, if that may save a copy.
    spare: Vec<usize>,
}

impl Demand {
    /// Beside the roots, it has every array that is held outside the walk, or that would be computed again and again.
    /// A view that is held stays a view, and so holds its arguments.
    fn of(walk: &Walk) -> Self {
        let (mut is_held, mut is_root) = (vec![false; walk.uses.len()], vec![false; walk.uses.len()]);
        walk.roots.iter().for_each(|&root| is_root[root] = true);
        let mut outputs = Vec::new();
        for Step { call, arguments, first } in walk.steps.iter().rev() {
            for (number, result) in (*first..).zip(&call.results) {
                let is_wanted = is_held[number] || result.strong_count() > walk.uses[number];
                let Some(array) = is_wanted.then(|| result.upgrade()).flatten().map(Lazy) else { continue };
                let stays_a_view = call.function.is_view && !is_root[number];
                if stays_a_view || array.is_traced() {
                    arguments.iter().for_each(|&argument| is_held[argument] = true);
                }
                if !stays_a_view && matches!(array.state().contents, Contents::Pending) {
                    outputs.push((array, number));
                }
            }
        }
        // The walk has one reference of its own.
        let is_spare =
            |(leaf, number): &(Lazy, usize)| !is_held[*number] && Arc::strong_count(&leaf.0) == walk.uses[*number] + 1;
        let may_help = walk.steps.iter().any(|step| step.call.function.changes_rows);
        let spare = (0..walk.leaves.len()).filter(|&leaf| may_help && is_spare(&walk.leaves[leaf])).collect();
        Self { outputs, spare }
    }
}

impl Plan {
    fn new(session: &mut Session, walk: &Walk, demand: &Demand) -> Result<Self> {
        let graph = Graph::new();
        let mut leaves = Vec::from_iter(walk.leaves.iter().map(|(_, number)| (number.to_string(), false)));
        let inputs = walk
            .leaves
            .iter()
            .zip(&leaves)
            .map(|((leaf, _), (name, _))| graph.input(name, leaf.dtype(), &leaf.shape()));
        let values = walk.build(&graph, &inputs.collect::<Result<Vec<_>>>()?)?;
        graph.weights().into_iter().for_each(|leaf| leaves[leaf].1 = true);

        let results = Vec::from_iter(demand.outputs.iter().map(|&(_, number)| values[number]));
        let places = graph.in_place(&results, |leaf| demand.spare.contains(&leaf));
        let output = |(&(_, number), place): (&(Lazy, usize), _)| match place {
            Some(leaf) => Ok(Output::InPlace(leaf)),
            None => graph.output(&number.to_string(), values[number]).map(|()| Output::Port(number.to_string())),
        };
        let outputs = demand.outputs.iter().zip(places).map(output).collect::<Result<_>>()?;
        Ok(Self { executable: session.compile(&graph)?, leaves, outputs })
    }
}

fn pending(roots: &[&Lazy]) -> Walk {
    // Another thread, or an earlier piece, may have computed some.
    let roots = Vec::from_iter(roots.iter().copied().filter(|root| matches!(root.state().contents, Contents::Pending)));
    Walk::new(&roots, |array| {
        let state = array.state();
        state.origin.clone().filter(|_| matches!(state.contents, Contents::Pending))
    })
}

impl Evaluator {
    /// Computes these arrays together. The values on the way to them are kept too, if anything still holds them.
    pub fn evaluate<'a>(&self, arrays: impl IntoIterator<Item = &'a Lazy>) -> Result<()> {
        let mut roots = Vec::new();
        for array in arrays {
            self.check("evaluate", [array])?;
            match &array.state().contents {
                Contents::Pending => roots.push(array),
                Contents::Missing(error) => return Err(error.clone()),
                _ => {}
            }
        }
        if roots.is_empty() {
            return Ok(());
        }
        let runner = &mut *self.runner();
        let mut walk = pending(&roots);
        let mut nodes = 0;
        let ends_a_piece = |step: &&Step| {
            nodes += step.call.function.fragment.size();
            let is_full = nodes > MOST_NODES && !step.call.function.is_view;
            nodes = if is_full { 0 } else { nodes };
            is_full
        };
        let ends = walk.steps[..walk.steps.len().saturating_sub(1)].iter().filter(ends_a_piece);
        let ends = Vec::from_iter(ends.map(|step| step.call.results.clone()));
        if !ends.is_empty() {
            // It would hold every array on the way.
            drop(walk);
            for end in ends {
                let arrays = Vec::from_iter(end.iter().filter_map(Weak::upgrade).map(Lazy));
                self.run(runner, &pending(&Vec::from_iter(&arrays)))?;
            }
            walk = pending(&roots);
        }
        self.run(runner, &walk)
    }

    /// Has runs ask `interrupt` between their steps, and fail with [`ErrorKind::Interrupted`] when it says so. The
    /// arrays can then be read again. A GPU does not stop halfway, and nor does a run that changes rows in place.
    pub fn set_interrupt(&self, mut interrupt: impl FnMut() -> bool + Send + 'static) -> Result<()> {
        let mut runner = self.runner();
        let must_finish = Arc::clone(&runner.must_finish);
        runner.session.set_interrupt(Some(Box::new(move || !must_finish.load(Relaxed) && interrupt())))
    }

    fn run(&self, runner: &mut Runner, walk: &Walk) -> Result<()> {
        let Runner { session, compiled, plans, must_finish } = runner;
        if walk.steps.is_empty() {
            return Ok(());
        }
        let (demand, mut key) = (Demand::of(walk), walk.key());
        key.push(demand.outputs.len());
        key.extend(demand.outputs.iter().map(|(_, number)| number).chain(&demand.spare));
        let plan = match plans.get(&key) {
            Some(plan) => plan,
            None => {
                let plan = self.with_room(|| Plan::new(session, walk, &demand))?;
                let weight: usize = walk.steps.iter().map(|step| step.call.function.weight).sum();
                *compiled += 1;
                plans.insert(key, plan, weight.max(LEAST_PLAN_BYTES))
            }
        };
        let changed = plan.outputs.iter().filter_map(|output| match output {
            Output::InPlace(leaf) => Some(&walk.leaves[*leaf].0),
            Output::Port(_) => None,
        });
        let changed = Vec::from_iter(changed);
        must_finish.store(!changed.is_empty(), Relaxed);

        let outcome = self.bind(session, plan, walk, &demand).and_then(|tensors| {
            // A failure must be known before an array counts as computed.
            let ran = session.run(&mut plan.executable).and_then(|()| session.synchronize()).map_err(integers::explain);
            let gone = ran.clone().err().unwrap_or_else(|| Error::new(ErrorKind::Internal, "the array was given away"));
            changed.iter().for_each(|leaf| leaf.state().contents = Contents::Missing(gone.clone()));
            ran.map(|()| tensors)
        });
        plan.executable.unbind();
        for ((array, _), tensor) in demand.outputs.iter().zip(outcome?) {
            let mut state = array.state();
            state.contents = Contents::Device { tensor, is_packed: false };
            // The walk still has the call, so nothing is dropped under this lock.
            state.origin.take_if(|_| !array.is_traced());
        }
        Ok(())
    }

    /// Gives the outputs' tensors.
    fn bind(&self, session: &mut Session, plan: &mut Plan, walk: &Walk, demand: &Demand) -> Result<Vec<Tensor>> {
        for ((leaf, _), (name, is_weight)) in walk.leaves.iter().zip(&plan.leaves) {
            plan.executable.bind(name, &self.tensor_of(session, leaf, *is_weight)?)?;
        }
        let tensor = |((array, _), output): (&(Lazy, usize), &Output)| match output {
            Output::InPlace(leaf) => self.tensor_of(session, &walk.leaves[*leaf].0, false),
            Output::Port(name) => {
                let tensor = self.allocate(array.ty())?;
                plan.executable.bind(name, &tensor).map(|()| tensor)
            }
        };
        demand.outputs.iter().zip(&plan.outputs).map(tensor).collect()
    }

    fn tensor_of(&self, session: &mut Session, leaf: &Lazy, is_weight: bool) -> Result<Tensor> {
        let contents = leaf.state().contents.clone();
        let array = match contents {
            Contents::Device { tensor, .. } => return Ok(tensor),
            Contents::Host(array) => array,
            Contents::Missing(error) => return Err(error),
            Contents::Pending => unreachable!("a walk goes on through such an array"),
        };
        let is_packed = is_weight || array.dtype().is_quantized();
        let tensor = if is_packed {
            self.with_room(|| array.upload_weight(self.device()))?
        } else {
            let tensor = self.allocate(array.ty())?;
            session.write_bytes(&tensor, array.as_bytes()).map(|()| tensor)?
        };
        leaf.state().contents = Contents::Device { tensor: tensor.clone(), is_packed };
        Ok(tensor)
    }

    fn allocate(&self, ty: TensorType) -> Result<Tensor> {
        let spare = self.spares().take(ty);
        spare.map_or_else(|| self.with_room(|| Tensor::zeros(self.device(), ty.dtype, &ty.shape)), Ok)
    }

    /// Tries again without the spare tensors, if memory runs out.
    fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        attempt().or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            *self.spares() = Default::default();
            attempt()
        })
    }
}
