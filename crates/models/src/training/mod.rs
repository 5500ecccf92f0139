//! Training an adapter while the model's own weights stay as they are, quantized or not.

mod banks;
mod batch;
mod graphs;

pub use batch::Example;

use crate::decoder::{POSITIONS, TOKENS};
use crate::layout::Layout;
use crate::{Adapter, Model, Ranks, ngrams::NGRAM_ROWS, plan::Plan};
use batch::{Batch, Shape};
use graphs::{COUNT, GRADIENT, LOSS, MOMENTS, NORM, RATE, ROWS, STEP, TARGETS, WEIGHTS};
use std::{collections::BTreeMap, fmt, ops::AddAssign};
use tensorite::train::AdamW;
use tensorite::{Array, DType, Device, Port, Result, RunInfo};
use tensorite::{Session, StreamOptions, Tensor, ensure};

/// How many compiled graphs a trainer keeps. Most batches are nearly full, and so have one of a few shapes.
const PLANS: usize = 12;

/// All that is kept for a parameter, by the endings of its name.
const ENDINGS: [&str; 4] = ["", GRADIENT, MOMENTS[0], MOMENTS[1]];

/// How a [`Trainer`] works.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TrainerOptions {
    /// The optimizer's settings.
    pub optimizer: AdamW,
    /// A step's gradient is scaled down to this norm if it is longer; 1 by default.
    pub clip: f32,
    /// Whether each layer is computed again for its gradients, so that only its input is kept; true by default.
    pub recompute: bool,
    /// Threads, fusion and profiling.
    pub stream: StreamOptions,
    /// The processes that train together, each with the whole model and batches of its own. All must take each step.
    pub ranks: Option<Ranks>,
}

impl Default for TrainerOptions {
    fn default() -> Self {
        Self { optimizer: AdamW::default(), clip: 1.0, recompute: true, stream: StreamOptions::default(), ranks: None }
    }
}

/// The cross-entropy of some tokens, in nats. Those of several batches add up with `+=`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Loss {
    /// The sum over the tokens.
    pub sum: f64,
    /// How many tokens count.
    pub tokens: usize,
}

impl Loss {
    /// The loss of an average token.
    pub fn mean(self) -> f64 {
        self.sum / self.tokens as f64
    }
}

impl AddAssign for Loss {
    fn add_assign(&mut self, other: Self) {
        (self.sum, self.tokens) = (self.sum + other.sum, self.tokens + other.tokens);
    }
}

/// Trains an [`Adapter`] with AdamW, on the devices of its model.
///
/// ```no_run
/// use tensorite::{Registry, gguf::Gguf};
/// use tensorite_models::{Adapter, Example, Model, Trainer, TrainerOptions};
///
/// let model = Model::load(&Gguf::open("model.gguf")?, &Registry::new().best()?)?;
/// let start = Adapter::untrained(model.config(), 16, 32.0, 0)?;
/// let mut trainer = Trainer::new(&model, &start, &TrainerOptions::default())?;
/// let batch = [Example::new(vec![1, 4093, 198, 2], Some(2..4))?];
/// for _ in 0..10 {
///     println!("{}", trainer.accumulate(&batch)?.mean());
///     trainer.step(1e-3)?;
/// }
/// trainer.adapter()?.save("adapter.gguf")?;
/// # Ok::<(), tensorite::Error>(())
/// ```
pub struct Trainer {
    /// Its adapter's tensors are the parameters.
    model: Model,
    session: Session,
    recompute: bool,
    ranks: Option<Ranks>,
    parameters: Vec<String>,
    /// The parameters and their moments. Like the gradients, they are parts of the tensors that `update` is bound to.
    state: BTreeMap<String, Tensor>,
    gradients: BTreeMap<String, Tensor>,
    /// How many tokens' gradients have been summed since the last step.
    pending: usize,
    steps: usize,
    update: Plan,
    /// By shape, and by whether they give gradients. The most recently used is last.
    plans: Vec<((Shape, bool), Plan)>,
}

impl Trainer {
    /// A trainer that starts from this adapter, in place of any that the model has.
    pub fn new(model: &Model, start: &Adapter, options: &TrainerOptions) -> Result<Self> {
        ensure!(options.clip > 0.0, "gradients are clipped to a positive norm, not to {}", options.clip);
        ensure!(model.layout.ranks.is_none(), "training needs the whole model, and this one shares its layers");
        let layout = with_floats(Layout::clone(&model.layout).adapted(start)?);
        let parameters = banks::parameters(&layout)?;
        let banks = banks::of(&layout, &parameters);
        let (mut whole, mut state, mut gradients) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        for (bank, ending) in banks.iter().flat_map(|bank| ENDINGS.map(|ending| (bank, ending))) {
            let tensor = Tensor::zeros(&bank.device, DType::F32, &bank.shape())?;
            let parts = if ending == GRADIENT { &mut gradients } else { &mut state };
            for (name, first) in &bank.parameters {
                parts.insert(format!("{name}{ending}"), tensor.part(*first, &layout.weights[name].ty.shape)?);
            }
            whole.insert(format!("{}{ending}", bank.name), tensor);
        }
        let mut session = Session::with_devices(&layout.devices, &options.stream)?;
        for (name, array) in start.inputs() {
            session.write_bytes(&state[&name], array.cast(DType::F32)?.as_bytes())?;
        }
        let update = Plan::new(&mut session, &graphs::update(&banks, options)?, |name| whole.get(name))?;
        let model = model.adapted(layout, parameters.iter().map(|name| (name.clone(), state[name].clone())));
        let (recompute, ranks, plans) = (options.recompute, options.ranks.clone(), Vec::new());
        Ok(Self { model, session, recompute, ranks, parameters, state, gradients, pending: 0, steps: 0, update, plans })
    }

    /// Computes the examples at once, and adds their gradients to those for the next [`step`](Self::step). Working
    /// memory grows with their tokens. Examples do not see each other.
    pub fn accumulate(&mut self, examples: &[Example]) -> Result<Loss> {
        let loss = self.run(examples, true)?;
        self.pending += loss.tokens;
        Ok(loss)
    }

    /// The examples' loss, with nothing learnt from them.
    pub fn evaluate(&mut self, examples: &[Example]) -> Result<Loss> {
        self.run(examples, false)
    }

    /// Moves the adapter along the mean gradient of all tokens since the last step, and gives that gradient's norm
    /// before clipping. If the norm is not finite, neither is the adapter now.
    pub fn step(&mut self, rate: f32) -> Result<f32> {
        ensure!(rate.is_finite() && rate >= 0.0, "the learning rate is {rate}, and must be finite and not negative");
        if let Some(ranks) = &self.ranks {
            self.pending = sum_over(ranks, &mut self.session, &self.gradients, self.pending, true)?;
        }
        ensure!(self.pending > 0, "a step needs gradients: accumulate some first");
        for (name, value) in [(RATE, rate), (STEP, self.steps as f32 + 1.0), (COUNT, self.pending as f32)] {
            self.update.write(&mut self.session, name, &[value])?;
        }
        let norm = self.update.run(&mut self.session, NORM)?;
        (self.steps, self.pending) = (self.steps + 1, 0);
        Ok(norm)
    }

    fn run(&mut self, examples: &[Example], learns: bool) -> Result<Loss> {
        let batch = Batch::new(examples, &self.model.config().model)?;
        examples.iter().try_for_each(|example| self.model.config().check_length(example.inputs().len()))?;
        let key = (batch.shape, learns);
        if let Some(index) = self.plans.iter().position(|(own, _)| *own == key) {
            self.plans[index..].rotate_left(1);
        } else {
            self.plans.drain(..self.plans.len().saturating_sub(PLANS - 1));
            let parameters = if learns { &self.parameters[..] } else { &[] };
            let graph = graphs::loss(&self.model.layout, batch.shape, parameters, self.recompute)?;
            let plan =
                Plan::new(&mut self.session, &graph, |name| self.model.weights.get(name).or(self.gradients.get(name)));
            let tokens = batch.shape.tokens;
            self.plans.push((key, plan.map_err(|error| error.context(format_args!("a batch of {tokens} tokens")))?));
        }

        let (session, (_, plan)) = (&mut self.session, self.plans.last_mut().expect("it was just put there"));
        if let Some(table) = &self.model.layout.ngrams {
            plan.write(session, NGRAM_ROWS, &table.read_packed(&batch.tokens, |at| batch.positions[at] == 0)?)?;
        }
        for (name, ids) in
            [(TOKENS, batch.tokens), (POSITIONS, batch.positions), (ROWS, batch.rows), (TARGETS, batch.targets)]
        {
            plan.write(session, name, &ids)?;
        }
        plan.write(session, WEIGHTS, &batch.weights)?;
        let tokens = batch.weights.iter().filter(|&&weight| weight > 0.0).count();
        Ok(Loss { sum: plan.run(session, LOSS)?.into(), tokens })
    }

    /// How many steps have been taken.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// A copy of the adapter as it is now.
    pub fn adapter(&mut self) -> Result<Adapter> {
        let copies = self
            .parameters
            .iter()
            .map(|name| Ok((name.as_str(), Array::download(&mut self.session, &self.state[name])?)));
        let copies = copies.collect::<Result<_>>()?;
        Ok(Adapter::of_inputs(self.model.config().architecture, self.model.layout.alpha, copies))
    }

    /// A copy of the parameters and the optimizer's moments. Between steps, that and [`steps`](Self::steps) are all
    /// that a trainer remembers. A parameter has its name in the adapter, and its moments have that name with
    /// `.first_moment` and `.second_moment`.
    pub fn state(&mut self) -> Result<Vec<(String, Array)>> {
        self.state
            .iter()
            .map(|(name, tensor)| Ok((name.clone(), Array::download(&mut self.session, tensor)?)))
            .collect()
    }

    /// Goes on from a [`state`](Self::state) after so many steps. `find` gives each of its arrays by name. If one is
    /// missing or does not fit, the trainer stays as it was.
    pub fn restore(&mut self, steps: usize, find: impl Fn(&str) -> Result<Array>) -> Result<()> {
        ensure!(self.pending == 0, "a trainer is restored between steps, and this one holds gradients");
        let checked = self.state.iter().map(|(name, tensor)| {
            let array = find(name)?;
            ensure!(array.ty() == tensor.ty(), "{name} is {}, and should be {}", array.ty(), tensor.ty());
            Ok((tensor, array))
        });
        for (tensor, array) in checked.collect::<Result<Vec<_>>>()? {
            self.session.write_bytes(tensor, array.as_bytes())?;
        }
        self.steps = steps;
        Ok(())
    }

    /// Gives every rank the state and the steps of rank 0, as after it was [restored](Self::restore). All call this.
    pub fn follow_first_rank(&mut self) -> Result<()> {
        if let Some(ranks) = &self.ranks {
            self.steps = sum_over(ranks, &mut self.session, &self.state, self.steps, ranks.own() == 0)?;
        }
        Ok(())
    }

    /// The graphs that have been compiled, with their steps and fallbacks: the optimizer's, then those of batches.
    pub fn runs(&self) -> impl Iterator<Item = &RunInfo> {
        [&self.update].into_iter().chain(self.plans.iter().map(|(_, plan)| plan)).map(|plan| plan.executable.info())
    }

    /// The bytes that it holds on a device: the model, the adapter with its gradients and moments, and the working
    /// memory for the batches so far.
    pub fn memory(&self, device: &Device) -> u64 {
        let moments = self.state.iter().filter(|(name, _)| !self.model.weights.contains_key(*name));
        let tensors = self.model.weights.iter().chain(moments).chain(&self.gradients).map(|(_, tensor)| tensor);
        let held =
            tensors.filter(|it| it.device() == device).map(|it| it.ty().bytes().expect("it was allocated") as u64);
        let uses = self.runs().flat_map(|run| &run.memory).filter(|used| used.device == *device);
        let (working, staging) = uses.fold((0, 0), |most, used| (used.working.max(most.0), used.staging.max(most.1)));
        held.sum::<u64>() + working + staging
    }

    /// The session that computes, for its threads, its limits and its profile.
    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trainer({} tensors after {} steps)", self.parameters.len(), self.steps)
    }
}

/// An adapter is trained in `f32`, whatever it is stored in.
fn with_floats(mut layout: Layout) -> Layout {
    let adapter = layout.weights.iter_mut().filter(|(name, _)| crate::adapter::changed_by(name).is_some());
    adapter.for_each(|(_, weight)| weight.ty.dtype = DType::F32);
    layout
}

/// How a trainer of the layout's adapter would run its largest batch of so many tokens, and then its optimizer, whose
/// states are all that it keeps. Nothing is allocated.
pub(crate) fn estimate(
    session: &mut Session,
    layout: &Layout,
    tokens: usize,
    options: &TrainerOptions,
) -> Result<[RunInfo; 2]> {
    let (layout, tokens) = (&with_floats(layout.clone()), batch::padded(tokens)?);
    let parameters = banks::parameters(layout)?;
    let loss = graphs::loss(
        layout,
        Shape { tokens, rows: tokens, is_packed: true, is_long: false },
        &parameters,
        options.recompute,
    )?;
    let of_weight = |port: &Port| layout.holder(port.name.trim_end_matches(GRADIENT)).cloned();
    let banks = banks::of(layout, &parameters);
    let of_bank = |port: &Port| {
        let bank = banks.iter().find(|bank| port.name.split('.').next() == Some(&bank.name))?;
        Some(bank.device.clone())
    };
    Ok([session.estimate(&loss, of_weight)?, session.estimate(&graphs::update(&banks, options)?, of_bank)?])
}

/// Replaces some tensors by their sums over the ranks that `take_part`, and gives the sum of a count. It is all one
/// message, so that the network's latency is met once.
fn sum_over(
    ranks: &Ranks,
    session: &mut Session,
    tensors: &BTreeMap<String, Tensor>,
    count: usize,
    take_part: bool,
) -> Result<usize> {
    let mut values = vec![count as f32];
    tensors.values().try_for_each(|tensor| session.read::<f32>(tensor).map(|own| values.extend(own)))?;
    if !take_part {
        values.fill(0.0);
    }
    ranks.sum(&mut values)?;
    let mut rest = &values[1..];
    for tensor in tensors.values() {
        session.write(tensor, rest.split_off(..tensor.shape().elements()).expect("it was read"))?;
    }
    Ok(values[0] as usize)
}
