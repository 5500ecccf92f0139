//! Runs steps over a cache. It has the session and the plans, and knows nothing of sequences: a
//! [`Context`](crate::Context) makes the steps for one, and a [`PagedRunner`] for many.

mod borrowing;
mod drafted;
mod paged;
mod staging;
pub(crate) mod step;
mod storage;

pub use paged::{PAGE, PagedRunner, Segment, Variant};
pub use step::PENDING;
pub use storage::Room;

use crate::cache::Capacity;
use crate::decoder::{self, HIDDEN, LOGITS, NORMED};
use crate::ranks::pipeline::Upstream;
use crate::{Model, Ranks, ngrams::NGRAM_ROWS};
use staging::Staging;
use std::{collections::HashMap, sync::Arc};
use step::{HISTORY, Rows, Shape, Step, TOKENS};
use storage::Storage;
use tensorite::{DType, Error, ErrorKind, Executable, Result, Role, Session, StreamOptions, Tensor, ensure};

/// A graph for steps of one shape, with its own inputs.
struct Plan {
    /// With the number of its model.
    key: (usize, Shape),
    executable: Executable,
    /// By their names.
    inputs: HashMap<String, Tensor>,
    staging: Option<Staging>,
}

pub(crate) struct Runner {
    /// The model, and then the same with each adapter.
    pub(crate) models: Vec<Model>,
    pub(crate) session: Session,
    storage: Storage,
    /// The most recently used is last.
    plans: Vec<Plan>,
    most_plans: usize,
    /// A step's logits on the device. They are large, so all plans share this tensor.
    results: Tensor,
    /// The most tokens in a step.
    batch: usize,
    /// The other ranks, if they hold the layers before these.
    upstream: Option<Arc<Upstream>>,
}

/// What all the ranks' runners for one cache agree on.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) capacity: Capacity,
    pub(crate) batch: usize,
    /// How many compiled graphs are kept.
    pub(crate) plans: usize,
    /// Whether the draft layer has a cache too.
    pub(crate) drafts: bool,
}

impl Runner {
    pub(crate) fn new(model: &Model, sizes: Sizes, stream: &StreamOptions) -> Result<Self> {
        let rank = model.layout.ranks.as_ref().map_or(0, Ranks::own);
        ensure!(rank == 0, "only rank 0 makes contexts, and rank {rank} serves them");
        let mut runner = Self::of_own_layers(model, sizes, stream)?;
        runner.upstream =
            model.layout.ranks.as_ref().map(|ranks| Upstream::open(ranks, sizes)).transpose()?.map(Arc::new);
        Ok(runner)
    }

    pub(crate) fn of_own_layers(model: &Model, sizes: Sizes, stream: &StreamOptions) -> Result<Self> {
        let layout = &model.layout;
        Ok(Self {
            models: vec![model.clone()],
            storage: Storage::new(layout, sizes.capacity, sizes.drafts)?,
            session: Session::with_devices(&layout.devices, stream)?,
            plans: Vec::new(),
            most_plans: sizes.plans,
            results: Tensor::zeros(layout.result().0, DType::F32, &[1, layout.result().1])?,
            batch: sizes.batch,
            upstream: None,
        })
    }

    /// The length of the pieces in which so many tokens of one sequence are best read.
    pub(crate) fn piece(&self, tokens: usize) -> usize {
        self.upstream.as_ref().map_or(self.batch, |upstream| upstream.piece(tokens).min(self.batch))
    }

    /// Starts steps of one of the models in turn, and shows `take` the logits of each that has any.
    pub(crate) fn run(
        &mut self,
        model: usize,
        steps: &[Step],
        mut take: impl FnMut(&mut Session, Tensor) -> Result<()>,
    ) -> Result<()> {
        let upstream = self.upstream.clone();
        let mut run = |step: &Step, hidden: &[f32]| {
            let logits = self.start(model, step, step.shape, hidden)?;
            logits.map_or(Ok(()), |logits| take(&mut self.session, logits))
        };
        match upstream {
            Some(upstream) => upstream.run(steps, run),
            None => steps.iter().try_for_each(|step| run(step, &[])),
        }
    }

    /// On a rank without the last layer, computes one step and gives the activations for the next.
    pub(crate) fn pass_on(&mut self, step: &Step, hidden: &[f32]) -> Result<Vec<f32>> {
        let result = self.start(0, step, Shape { rows: Rows::All, ..step.shape }, hidden)?;
        result.map_or(Ok(Vec::new()), |result| self.session.read(&result))
    }

    /// `hidden` is what the rank before this one computed, or what the draft layer follows.
    fn start(&mut self, model: usize, step: &Step, shape: Shape, hidden: &[f32]) -> Result<Option<Tensor>> {
        self.find_plan((model, shape))?;
        let (plan, layout) = (self.plans.last_mut().expect("it was found"), &self.models[model].layout);
        for (name, values) in &step.inputs {
            let Some(input) = plan.inputs.get(*name) else { continue };
            self.session.write(&input.part(0, &[values.len()])?, values)?;
        }
        if let Some(input) = plan.inputs.get(HIDDEN) {
            self.session.write(input, hidden)?;
        }
        if let Some((input, table)) = plan.inputs.get(NGRAM_ROWS).zip(layout.ngrams.as_ref()) {
            self.session.write(input, &table.read_each(step.get(TOKENS), step.get(HISTORY))?)?;
        }
        self.launch()
    }

    /// Gets a step ready without waiting for the one in flight, which leaves its tokens in `chosen`. That is
    /// always the same tensor.
    fn stage(&mut self, model: usize, step: &Step, chosen: &Tensor) -> Result<()> {
        self.find_plan((model, step.shape))?;
        let Plan { inputs, staging, .. } = self.plans.last_mut().expect("it was found");
        let own = staging.take().map_or_else(|| Staging::new(&mut self.session, inputs, chosen), Ok)?;
        staging.insert(own).start(&mut self.session, step)
    }

    /// Runs the last plan on the inputs that it has.
    fn launch(&mut self) -> Result<Option<Tensor>> {
        let plan = self.plans.last_mut().expect("a step is ready");
        let (rows, len) = (plan.key.1.row_count(), self.results.shape()[1]);
        if rows == 0 {
            return self.session.run(&mut plan.executable).map(|()| None);
        }
        if rows > self.results.shape()[0] {
            // Doubling bounds what plans that are still bound to smaller tensors keep alive.
            let most = self.batch.min(self.storage.capacity.slots);
            self.results =
                Tensor::zeros(self.results.device(), DType::F32, &[rows.next_power_of_two().min(most).max(rows), len])?;
        }
        let output = self.results.first(rows)?;
        plan.executable.bind(LOGITS, &output)?;
        self.session.run(&mut plan.executable).map(|()| Some(output))
    }

    /// Waits for the hidden states of the last step, which was not plain.
    fn normed(&mut self) -> Result<Vec<f32>> {
        self.session.read(self.plans.last().expect("a step was started").executable.output(NORMED)?)
    }

    /// Makes this plan the last. It is compiled now if it is not among the recent ones.
    fn find_plan(&mut self, key: (usize, Shape)) -> Result<()> {
        if let Some(index) = self.plans.iter().rposition(|plan| plan.key == key) {
            self.plans[index..].rotate_left(1);
            return Ok(());
        }
        if self.plans.len() >= self.most_plans {
            self.plans.remove(0);
        }
        let Model { layout, weights } = &self.models[key.0];
        let graph = decoder::build(layout, &self.storage.capacity, &key.1)?;
        let mut executable = self.session.compile_placed(&graph, |port| layout.place(port))?;
        let mut inputs = HashMap::new();
        for port in Vec::from_iter(executable.ports().filter(|port| ![LOGITS, NORMED].contains(&&*port.name)).cloned())
        {
            let tensor = match weights.get(&port.name).or(self.storage.tensors.get(&port.name)) {
                Some(tensor) => tensor,
                // It could neither grow nor get its old room back.
                None if port.role == Role::State => {
                    return Err(Error::new(
                        ErrorKind::OutOfMemory,
                        "the cache was lost when its device ran out of memory",
                    ));
                }
                None => {
                    let tensor = Tensor::zeros(self.session.device(), port.ty.dtype, &port.ty.shape)?;
                    inputs.entry(port.name.clone()).or_insert(tensor)
                }
            };
            executable.bind(&port.name, tensor)?;
        }
        self.plans.push(Plan { key, executable, inputs, staging: None });
        Ok(())
    }

    /// Makes the cache this large at least, and keeps the first `held` slots. After an error it is as it was.
    pub(crate) fn grow(&mut self, capacity: Capacity, held: usize) -> Result<()> {
        self.upstream.iter().try_for_each(|upstream| upstream.grow(capacity, held))?;
        // Plans are compiled for one capacity, and keep its cache alive.
        self.session.synchronize()?;
        self.plans.clear();
        self.storage.grow(&self.models[0].layout, &mut self.session, capacity, held)
    }

    /// What each device of each rank can spare for a larger cache, beside what a step of this shape needs.
    pub(crate) fn rooms(&mut self, largest: Shape) -> Result<Vec<Room>> {
        let others = self.upstream.as_ref().map(|upstream| upstream.rooms(largest)).transpose()?;
        let own = self.storage.rooms(&self.models[0].layout, &mut self.session, &largest)?;
        Ok(others.into_iter().flatten().chain(own).collect())
    }
}
