//! One sequence of tokens: its cache, and the plans that extend it.

use crate::cache::{self, Ledger, Window, hadamard};
use crate::decoder::{self, HIDDEN, LOGITS, POSITIONS, TOKENS};
use crate::ranks::pipeline::{Upstream, pieces};
use crate::{Model, Ranks, keys::MAX_SIZE, ngrams::NGRAM_ROWS};
use std::{collections::HashMap, fmt, ops::Range, sync::Arc};
use tensorite::{DType, Error, ErrorKind, Executable, Result, Session, StreamOptions, Tensor, ensure};

/// How many compiled graphs a context keeps. A chat needs three at a time: full batches, the rest, and one token.
const PLANS: usize = 8;

/// Which positions' logits [`Context::feed`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None: the tokens only enter the cache.
    None,
    /// Those of the last token, which predict the next.
    Last,
    /// Those of every token, as `[tokens, vocabulary]`.
    All,
}

impl Logits {
    fn rows(self, tokens: usize) -> usize {
        match self {
            Self::None => 0,
            Self::Last => 1,
            Self::All => tokens,
        }
    }
}

/// How a [`Context`] works.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ContextOptions {
    /// The most tokens that the sequence may hold, until it is made to [grow](Context::grow); 4,096 by default.
    pub length: usize,
    /// The most tokens that are computed at once; 512 by default. Working memory grows with it.
    pub batch: usize,
    /// The type of the cached keys and values: `F16`, the default, or `Q8_0` or `Q4_0`, which take 53% and 28% of its
    /// memory and lose some accuracy.
    pub cache: DType,
    /// Threads, fusion and profiling.
    pub stream: StreamOptions,
}

impl Default for ContextOptions {
    fn default() -> Self {
        Self { length: 4096, batch: 512, cache: DType::F16, stream: StreamOptions::default() }
    }
}

impl ContextOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let length = self.length;
        ensure!((1..=MAX_SIZE).contains(&length), "a context holds from 1 to {MAX_SIZE} tokens, not {length}");
        ensure!(self.batch > 0, "a batch holds at least one token");
        let cache = self.cache;
        ensure!(matches!(cache, DType::F16 | DType::Q8_0 | DType::Q4_0), "a cache is f16, q8_0 or q4_0, not {cache}");
        Ok(())
    }
}

/// A batch, as this process's first layer takes it.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Tokens(&'a [u32]),
    /// The activations that another rank computed, `[tokens, width]`.
    Hidden(&'a [f32]),
}

/// A graph for batches of one size, with its own inputs.
struct Plan {
    key: (usize, Logits),
    executable: Executable,
    /// By their names.
    inputs: HashMap<String, Tensor>,
}

/// A sequence of tokens that a [`Model`] has read, with what each layer keeps of them in a cache.
pub struct Context {
    model: Model,
    session: Session,
    options: ContextOptions,
    tokens: Vec<u32>,
    /// Those that the first layer has read, if it looks up n-grams. Unlike `tokens`, any rank can keep these.
    history: Vec<u32>,
    cache: HashMap<String, Tensor>,
    ledger: Ledger,
    /// The most recently used is last.
    plans: Vec<Plan>,
    /// A batch's logits on the device. They are large, so all plans share this tensor.
    batch_logits: Tensor,
    logits: Vec<f32>,
    /// The other ranks, if they hold the layers before these.
    upstream: Option<Arc<Upstream>>,
}

impl Context {
    /// An empty sequence. The cache is reserved whole; on the CPU its pages become resident only as it fills.
    pub fn new(model: &Model, options: &ContextOptions) -> Result<Self> {
        let rank = model.layout.ranks.as_ref().map_or(0, Ranks::own);
        ensure!(rank == 0, "only rank 0 makes contexts, and rank {rank} serves them");
        let mut context = Self::of_own_layers(model, options)?;
        let upstream = model.layout.ranks.as_ref().map(|ranks| Upstream::open(ranks, &context.options));
        context.upstream = upstream.transpose()?.map(Arc::new);
        Ok(context)
    }

    pub(crate) fn of_own_layers(model: &Model, options: &ContextOptions) -> Result<Self> {
        options.check()?;
        let (&ContextOptions { length, .. }, config, layout) = (options, model.config(), &model.layout);
        let mut cache = HashMap::new();
        for layer in layout.own.clone() {
            for (name, ty) in cache::tensors(&config.model, layer, options)? {
                let device = layout.holder(&name).expect("a cache belongs to a layer");
                let tensor = Tensor::zeros(device, ty.dtype, &ty.shape);
                cache.insert(name, tensor.map_err(|error| error.context(format_args!("a cache of {length} tokens")))?);
            }
            if let Some((name, size)) = hadamard::matrix(&config.model, layer, options) {
                let tensor = hadamard::tensor(layout.holder(&name).expect("it belongs to a layer"), size)?;
                cache.insert(name, tensor);
            }
        }
        Ok(Self {
            model: model.clone(),
            session: Session::with_devices(&layout.devices, &options.stream)?,
            options: options.clone(),
            tokens: Vec::new(),
            history: Vec::new(),
            cache,
            ledger: Ledger::new(Window::of(&config.model, options), cache::is_recurrent(&config.model)),
            plans: Vec::new(),
            batch_logits: Tensor::zeros(layout.result().0, DType::F32, &[1, layout.result().1])?,
            logits: Vec::new(),
            upstream: None,
        })
    }

    /// Appends tokens, in batches if there are many, and gives the logits that were asked for.
    ///
    /// After an error the sequence is as it was before the call.
    pub fn feed(&mut self, tokens: &[u32], logits: Logits) -> Result<&[f32]> {
        let (held, count, length) = (self.tokens.len(), tokens.len(), self.options.length);
        let vocabulary = self.model.config().vocabulary;
        ensure!(count > 0 || logits != Logits::Last, "there are no tokens to read, and so no last token's logits");
        ensure!(count <= length, "the input is {count} tokens long, and the context holds {length}");
        ensure!(count <= length - held, "the context holds {length} tokens: {count} more do not fit after {held}");
        self.model.config().check_length(held + count)?;
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::invalid(format!("there is no token {id} in a vocabulary of {vocabulary}")));
        }
        let values = logits.rows(count).saturating_mul(vocabulary);
        self.logits.try_reserve_exact(values.saturating_sub(self.logits.len())).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory for {count} tokens' {vocabulary} logits each"))
        })?;
        self.logits.resize(values, 0.0);

        let cached = self.cached();
        let lost = self.tokens[cached..].to_vec();
        let outcome = self.read(&lost, cached, Logits::None).and_then(|()| self.read(tokens, held, logits));
        outcome.inspect_err(|_| self.ledger.distrust())?;
        self.tokens.extend_from_slice(tokens);
        Ok(&self.logits)
    }

    /// Computes tokens from the position `held` on, in batches.
    fn read(&mut self, tokens: &[u32], held: usize, logits: Logits) -> Result<()> {
        let (upstream, batch, count) = (self.upstream.clone(), self.options.batch, tokens.len());
        if count == 0 {
            return Ok(());
        }
        let mut run = |Range { start, end }, input: Input| {
            let wanted = if logits == Logits::Last && end < count { Logits::None } else { logits };
            let first_row = if logits == Logits::All { start } else { 0 };
            self.run(input, held + start, wanted, first_row)
        };
        match upstream {
            Some(upstream) => upstream.feed(tokens, held, |range, hidden| run(range, Input::Hidden(hidden))),
            None => pieces(count, batch).try_for_each(|range| run(range.clone(), Input::Tokens(&tokens[range]))),
        }?;
        self.session.synchronize()
    }

    /// Makes room for `length` tokens, unless there is that much. The tokens and their cache are kept, and a device
    /// needs little more than the larger cache's memory meanwhile.
    ///
    /// After an error, such as a lack of memory, the sequence is as it was before the call.
    pub fn grow(&mut self, length: usize) -> Result<()> {
        if length > self.options.length {
            self.upstream.iter().try_for_each(|upstream| upstream.grow(length, self.tokens.len()))?;
        }
        self.grow_own_layers(length, self.tokens.len())
    }

    pub(crate) fn grow_own_layers(&mut self, length: usize, held: usize) -> Result<()> {
        if length <= self.options.length {
            return Ok(());
        }
        let (old, new) = (self.options.clone(), ContextOptions { length, ..self.options.clone() });
        new.check()?;
        // Plans are compiled for one length, and keep its cache alive.
        self.session.synchronize()?;
        self.plans.clear();
        if let Err(error) = self.resize_cache(&new, held) {
            self.resize_cache(&old, held)?;
            return Err(error.context(format_args!("a cache of {length} tokens")));
        }
        // A ring does not depend on the length, and until it wraps, its slots are the positions.
        self.ledger.window = Window::of(&self.model.config().model, &new);
        self.options = new;
        Ok(())
    }

    /// Replaces the cache's tensors that grow, which are `[heads, slots, size]`, one at a time. The first `held` slots of
    /// each head pass through the host, which works for any device and type, and touches no other page.
    fn resize_cache(&mut self, options: &ContextOptions, held: usize) -> Result<()> {
        let mut kept = Vec::new();
        for layer in self.model.layout.own.clone() {
            for (name, ty) in cache::tensors(&self.model.config().model, layer, options)? {
                let Some(old) = self.cache.get(&name).filter(|old| old.ty() != ty) else { continue };
                let (device, old_length, length) = (old.device().clone(), old.shape()[1], ty.shape[1]);
                let row = ty.bytes()? / ty.shape[0] / length;
                let (heads, used) = (0..ty.shape[0], held * row);
                kept.resize(heads.len() * used, 0);
                for head in heads.clone() {
                    self.session.read_bytes_at(old, head * old_length * row, &mut kept[head * used..][..used])?;
                }
                if length < old_length {
                    // Going back must work on a device that is full.
                    self.cache.remove(&name);
                }
                let new = Tensor::zeros(&device, ty.dtype, &ty.shape)?;
                for head in heads {
                    self.session.write_bytes_at(&new, head * length * row, &kept[head * used..][..used])?;
                }
                self.cache.insert(name, new);
            }
        }
        Ok(())
    }

    /// On a rank without the last layer, computes one batch and gives the activations for the next.
    pub(crate) fn pass_on(&mut self, input: Input, position: usize) -> Result<&[f32]> {
        self.logits.resize(self.count(input) * self.model.config().carried(), 0.0);
        self.run(input, position, Logits::All, 0).map(|()| &self.logits[..])
    }

    fn count(&self, input: Input) -> usize {
        match input {
            Input::Tokens(tokens) => tokens.len(),
            Input::Hidden(values) => values.len() / self.model.config().carried(),
        }
    }

    /// Computes one batch, and puts its logits into `self.logits` from `first_row` on.
    fn run(&mut self, input: Input, position: usize, logits: Logits, first_row: usize) -> Result<()> {
        let count = self.count(input);
        let (rows, len) = (logits.rows(count), self.batch_logits.shape()[1]);
        let index = self.plan(count, logits)?;
        let plan = &mut self.plans[index];
        // Both fit: the vocabulary and the length are at most `MAX_SIZE`.
        let positions: Vec<_> = (position..position + count).map(|position| position as i32).collect();
        match input {
            Input::Tokens(ids) => {
                self.session.write(&plan.inputs[TOKENS], &Vec::from_iter(ids.iter().map(|&id| id as i32)))
            }
            Input::Hidden(values) => self.session.write(&plan.inputs[HIDDEN], values),
        }?;
        if let (Input::Tokens(ids), Some(table)) = (input, &self.model.layout.ngrams) {
            self.history.resize(position, 0);
            self.history.extend(ids);
            self.session.write(&plan.inputs[NGRAM_ROWS], &table.read(&self.history, position)?)?;
        }
        for (name, indices) in self.ledger.enter(position, count).into_iter().chain([(POSITIONS, positions)]) {
            self.session.write(&plan.inputs[name], &indices)?;
        }
        if rows == 0 {
            return self.session.run(&mut plan.executable);
        }
        if rows > self.batch_logits.shape()[0] {
            // Doubling bounds what plans that are still bound to smaller tensors keep alive.
            let capacity = rows.next_power_of_two().min(self.options.batch).min(self.options.length);
            self.batch_logits = Tensor::zeros(self.batch_logits.device(), DType::F32, &[capacity, len])?;
        }
        let output = self.batch_logits.first(rows)?;
        plan.executable.bind(LOGITS, &output)?;
        self.session.run(&mut plan.executable)?;
        self.session.read_into(&output, &mut self.logits[first_row * len..][..rows * len])
    }

    /// The index of the plan for such a batch, compiled now if it is not among the recent ones.
    fn plan(&mut self, tokens: usize, logits: Logits) -> Result<usize> {
        // One token is its own last.
        let logits = if tokens == 1 && logits == Logits::All { Logits::Last } else { logits };
        if let Some(index) = self.plans.iter().position(|plan| plan.key == (tokens, logits)) {
            self.plans[index..].rotate_left(1);
        } else {
            if self.plans.len() == PLANS {
                self.plans.remove(0);
            }
            let plan = self.compile(tokens, logits)?;
            self.plans.push(plan);
        }
        Ok(self.plans.len() - 1)
    }

    fn compile(&mut self, count: usize, logits: Logits) -> Result<Plan> {
        let layout = &self.model.layout;
        let graph = decoder::build(layout, &self.options, count, logits)?;
        let mut executable = self.session.compile_placed(&graph, |port| layout.place(port))?;
        let mut inputs = HashMap::new();
        for port in Vec::from_iter(executable.ports().filter(|port| port.name != LOGITS).cloned()) {
            let tensor = match self.model.weights.get(&port.name).or(self.cache.get(&port.name)) {
                Some(tensor) => tensor,
                None => {
                    let tensor = Tensor::zeros(self.session.device(), port.ty.dtype, &port.ty.shape)?;
                    inputs.entry(port.name.clone()).or_insert(tensor)
                }
            };
            executable.bind(&port.name, tensor)?;
        }
        Ok(Plan { key: (count, logits), executable, inputs })
    }

    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many of the [`tokens`](Self::tokens) the cache holds. The next [`feed`](Self::feed) first reads the others
    /// again, even if it has no tokens of its own.
    pub fn cached(&self) -> usize {
        self.ledger.reusable(self.tokens.len())
    }

    /// Forgets all but the first `len` tokens. It costs nothing if the layers keep every key. A window or a recurrent
    /// state may have to go further back: see [`cached`](Self::cached).
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
    }

    /// The most tokens that the sequence may hold.
    pub fn length(&self) -> usize {
        self.options.length
    }

    /// The model that reads the sequence.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The session that computes, for its threads, its limits and its profile.
    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} of {} tokens)", self.tokens.len(), self.options.length)
    }
}
