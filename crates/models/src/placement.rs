//! Which layers go to which device, and the memory that this takes, before anything is allocated.

use crate::cache::{Capacity, Window};
use crate::layout::{Header, Layout};
use crate::{Adapter, ContextOptions, Logits, Model, Ranks, TrainerOptions, cache, decoder, pieces, split, training};
use std::collections::{HashMap, HashSet};
use std::{fmt, ops::Range};
use tensorite::{
    Device, DeviceKind, Error, ErrorKind, Fallback, Graph, Registry, Result, RunInfo, Session, ensure, gguf::Gguf,
};

/// One part in this many of a device's free memory is left alone if layers can go elsewhere. Drivers round
/// allocations up, and other programs grow.
const HEADROOM: u64 = 20;

/// What a [`Placement`] is for.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlacementOptions {
    /// The devices that take layers, in order. With none, the registry's best.
    pub devices: Vec<Device>,
    /// The proportion of the layers for each of `devices`, which is then kept whatever fits. By default, their free
    /// memory, and a device that cannot tell counts as the mean of those that can.
    pub shares: Option<Vec<f64>>,
    /// The most layers that may lie elsewhere than on the CPU.
    pub gpu_layers: Option<usize>,
    /// The largest context that will be made. There is room for one.
    pub context: ContextOptions,
    /// The most logits that it will be asked for; [`Logits::Last`] by default.
    pub logits: Logits,
    /// An adapter to load with the model. It is checked against the file's header, and counts among the weights.
    pub adapter: Option<Adapter>,
    /// The processes that share the layers, each with the same file. The options above are then about this one's part.
    pub ranks: Option<Ranks>,
    /// Leaves room for a [`Trainer`](crate::Trainer) with these options, and not for a context. It trains `adapter`, on
    /// batches of at most `context.batch` tokens.
    pub training: Option<TrainerOptions>,
    /// Whether to load the file's layer for multi-token prediction, with which an engine speculates; true by default.
    /// Ranks and training never do.
    pub draft_layer: bool,
}

impl Default for PlacementOptions {
    fn default() -> Self {
        let (context, logits) = (ContextOptions::default(), Logits::Last);
        let (adapter, ranks, training) = (None, None, None);
        let (devices, draft_layer) = (Vec::new(), true);
        Self { devices, draft_layer, shares: None, gpu_layers: None, context, logits, adapter, ranks, training }
    }
}

impl PlacementOptions {
    fn layout(&self, header: &Header, counts: &[(Device, usize)], moved: &HashMap<String, Device>) -> Result<Layout> {
        self.adapter.iter().try_fold(Layout::new(header, counts, moved, self.training.is_some())?, Layout::adapted)
    }
}

/// One device's part of a model and a context. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// The device.
    pub device: Device,
    /// Its layers. A device that only runs what others lack has none.
    pub layers: Range<usize>,
    /// The weights.
    pub weights: u64,
    /// The KV cache when it is full, and any recurrent states.
    pub cache: u64,
    /// Activations, the kernels' scratch, logits, and what crosses between devices. In training, also the adapter's
    /// new values, their gradients and their moments.
    pub working: u64,
    /// What the device had free, if it can tell.
    pub free: Option<u64>,
}

impl Part {
    /// All that it needs.
    pub fn total(&self) -> u64 {
        self.weights.saturating_add(self.cache).saturating_add(self.working)
    }

    /// What it may not exceed. The host has no such figure: it can swap, and a cache takes pages only as it fills.
    fn limit(&self) -> Option<u64> {
        self.free.filter(|_| self.device.info().kind != DeviceKind::Cpu)
    }

    /// The bytes that are left beside the headroom, negative if it is too large.
    fn room(&self) -> i128 {
        self.limit().map_or(i128::MAX, |limit| i128::from(limit - limit / HEADROOM) - i128::from(self.total()))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, layers, weights, cache, working, free } = self;
        match layers.len() {
            0 => write!(f, "{}: no layer", device.name())?,
            1 => write!(f, "{}: layer {}", device.name(), layers.start)?,
            _ => write!(f, "{}: layers {} to {}", device.name(), layers.start, layers.end - 1)?,
        }
        let [total, weights, cache, working] = [self.total(), *weights, *cache, *working].map(size);
        write!(f, ", {total} (weights {weights}, cache {cache}, working {working})")?;
        free.map_or(Ok(()), |free| write!(f, " of {} free", size(free)))
    }
}

fn size(bytes: u64) -> String {
    match bytes {
        ..1_000_000 => format!("{:.1} kB", bytes as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.2} GB", bytes as f64 / 1e9),
    }
}

/// A model spread over devices so that it fits, from the file's header alone.
///
/// ```no_run
/// use tensorite::{Registry, gguf::Gguf};
/// use tensorite_models::{Context, Placement, PlacementOptions};
///
/// let (gguf, options) = (Gguf::open("model.gguf")?, PlacementOptions::default());
/// let placement = Placement::new(&gguf, &Registry::new(), &options)?;
/// placement.parts()?.iter().for_each(|part| println!("{part}"));
/// let context = Context::new(&placement.load()?, &options.context)?;
/// # Ok::<(), tensorite::Error>(())
/// ```
pub struct Placement<'a> {
    header: Header<'a>,
    trial: Trial,
    options: PlacementOptions,
    /// Whether the trial has planned graphs. If not, it lacks the working memory.
    is_planned: bool,
}

impl<'a> Placement<'a> {
    /// Splits the layers among the devices. What one cannot hold goes to the others, and then to the registry's CPU,
    /// which also runs the ops that they lack. If that is not enough, the error gives the sizes.
    pub fn new(gguf: &'a Gguf, registry: &Registry, options: &PlacementOptions) -> Result<Self> {
        let header = Header::read(gguf)?.with_draft(options.draft_layer && options.training.is_none());
        let header = header.shared_with(options.ranks.as_ref())?;
        options.context.check()?;
        let can_train = options.adapter.is_some() && options.ranks.is_none();
        ensure!(options.training.is_none() || can_train, "training needs an adapter, and all layers in one process");
        let named = if options.devices.is_empty() { vec![registry.best()?] } else { options.devices.clone() };
        // Our own CPU back end has every op, which one of ggml's may not.
        let cpus = named.iter().chain(registry.devices()).filter(|device| device.info().kind == DeviceKind::Cpu);
        let cpu = cpus.min_by_key(|device| device.guid() != tensorite::guids::CPU);
        let mut counts = split::initial(&named, cpu, options, header.own.len())?;

        // A lone CPU leaves nothing to decide. Planning would serve only the warning below, if memory is short,
        // which the header tells for a context but not for training.
        if let [(cpu, _)] = &counts[..]
            && cpu.info().kind == DeviceKind::Cpu
            && options.training.is_none()
        {
            let trial = Trial::unplanned(&header, cpu, options)?;
            if trial.parts.iter().all(|part| part.free.is_none_or(|free| part.total() <= free / 2)) {
                return Ok(Self { header, trial, options: options.clone(), is_planned: false });
            }
        }

        // A device that has given up layers takes no more, so this ends.
        let mut full = vec![options.shares.is_some(); counts.len()];
        let mut trial = Trial::new(&header, &counts, options)?;
        while let Some((from, to, layers)) = trial.relief(&full, options.training.is_some())? {
            (counts[from].1, counts[to].1, full[from]) = (counts[from].1 - layers, counts[to].1 + layers, true);
            trial = Trial::new(&header, &counts, options)?;
        }

        trial.parts.retain(|part| part.total() > 0);
        if trial.parts.iter().any(|part| part.limit().is_some_and(|limit| part.total() > limit)) {
            let purpose = match options.training {
                Some(_) => format!("for training on batches of {} tokens", options.context.batch),
                None => format!("with a context of {} tokens", options.context.length),
            };
            let parts = Vec::from_iter(trial.parts.iter().map(Part::to_string));
            let message = format!("the model does not fit {purpose}: {}", parts.join("; "));
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        for part in trial.parts.iter().filter(|part| part.free.is_some_and(|free| part.total() > free)) {
            tracing::warn!("the system may have to swap, or run out of memory: {part}");
        }
        Ok(Self { header, trial, options: options.clone(), is_planned: true })
    }

    /// The devices that are used, in the order of their layers.
    pub fn devices(&self) -> Vec<Device> {
        self.trial.parts.iter().map(|part| part.device.clone()).collect()
    }

    /// What each of the [`devices`](Self::devices) holds. For a lone CPU, this may have to plan the graphs first.
    pub fn parts(&self) -> Result<Vec<Part>> {
        if self.is_planned {
            return Ok(self.trial.parts.clone());
        }
        let counts = Vec::from_iter(self.trial.parts.iter().map(|part| (part.device.clone(), part.layers.len())));
        Ok(Trial::new(&self.header, &counts, &self.options)?.parts)
    }

    /// How a context or a trainer would run a full batch: the steps on each device, to print or draw. Nothing is
    /// allocated.
    pub fn estimate(&self) -> Result<RunInfo> {
        let (PlacementOptions { context, logits, .. }, layout) = (&self.options, &self.trial.layout);
        let mut session = Session::with_devices(&layout.devices, &context.stream)?;
        if let Some(options) = &self.options.training {
            return training::estimate(&mut session, layout, context.batch, options).map(|[batch, _]| batch);
        }
        let graph = graph(layout, context, context.batch.min(context.length), *logits)?;
        session.estimate(&graph, |port| layout.place(port))
    }

    /// Each kind of op, in a single token or a full batch, that its layer's device lacks. If single tokens need it,
    /// its weights and cache lie on the device that runs it.
    pub fn fallbacks(&self) -> &[Fallback] {
        &self.trial.fallbacks
    }

    /// Loads the weights, as [`Model::load`] does.
    pub fn load(self) -> Result<Model> {
        let model = Model::new(&self.header, self.trial.layout)?;
        self.options.adapter.iter().try_fold(model, |model, adapter| model.with_adapter(adapter))
    }
}

impl fmt::Debug for Placement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Placement").field(&self.devices()).finish()
    }
}

/// One way to split the layers, measured by planning the graphs that a context will run.
struct Trial {
    layout: Layout,
    parts: Vec<Part>,
    fallbacks: Vec<Fallback>,
}

impl Trial {
    /// Its parts are in the order of `counts`.
    fn new(header: &Header, counts: &[(Device, usize)], options: &PlacementOptions) -> Result<Self> {
        let ContextOptions { length, batch, stream, .. } = &options.context;
        let (mut moved, mut fallbacks) = (HashMap::new(), Vec::new());
        let mut layout = options.layout(header, counts, &moved)?;
        let mut session = Session::with_devices(&layout.devices, stream)?;
        let mut estimate = |layout: &Layout, tokens, logits| {
            session.estimate(&graph(layout, &options.context, tokens, logits)?, |port| layout.place(port))
        };

        // A weight or cache that an op must fetch would be copied for every token, so it moves to the op, once.
        let single = loop {
            let single = estimate(&layout, 1, Logits::Last)?;
            let before = moved.len();
            for fallback in &single.fallbacks {
                for name in fallback.ports.iter().filter(|&name| layout.holder(name).is_some()) {
                    moved.entry(pieces::weight_of(name).to_owned()).or_insert(fallback.to.clone());
                }
            }
            fallbacks.extend_from_slice(&single.fallbacks);
            if moved.len() == before {
                break single;
            }
            layout = options.layout(header, counts, &moved)?;
        };
        let runs = match &options.training {
            Some(training) => training::estimate(&mut session, &layout, *batch, training)?,
            None => {
                let batch = estimate(&layout, *batch.min(length), options.logits)?;
                fallbacks.extend_from_slice(&batch.fallbacks);
                [single, batch]
            }
        };
        let mut seen = HashSet::new();
        fallbacks.retain(|fallback| seen.insert(fallback.to_string()));

        let mut start = header.own.start;
        let parts = counts.iter().map(|(device, count)| {
            start += count;
            let mut part = part(device, start - count..start, &layout, &runs)?;
            if options.training.is_some() {
                (part.working, part.cache) = (part.working.saturating_add(part.cache), 0);
            }
            Ok(part)
        });
        Ok(Self { parts: parts.collect::<Result<_>>()?, layout, fallbacks })
    }

    /// Everything on one device, with the sizes that the header alone gives: all but the working memory.
    fn unplanned(header: &Header, device: &Device, options: &PlacementOptions) -> Result<Self> {
        let layout = options.layout(header, &[(device.clone(), header.own.len())], &HashMap::new())?;
        let mut part = part(device, header.own.clone(), &layout, &[])?;
        for layer in header.own.clone() {
            for (_, ty) in
                cache::tensors(&header.config.model, layer, &Capacity::of(&header.config.model, &options.context))?
            {
                part.cache = part.cache.saturating_add(ty.bytes()? as u64);
            }
        }
        Ok(Self { layout, parts: vec![part], fallbacks: Vec::new() })
    }

    /// A part that is too large, one that is not `full` to take from it, and how many layers to move.
    fn relief(&self, full: &[bool], trains: bool) -> Result<Option<(usize, usize, usize)>> {
        let parts = || self.parts.iter().enumerate();
        let Some((from, part)) = parts().find(|(_, part)| part.room() < 0 && !part.layers.is_empty()) else {
            return Ok(None);
        };
        let takers = parts().filter(|&(index, part)| !full[index] && part.room() > 0);
        let taker = takers.max_by_key(|(_, part)| (part.device.info().kind != DeviceKind::Cpu, part.room()));
        let heaviest = self.layout.layer_bytes()?.into_iter().fold(1, u64::max);
        // What a trainer works with grows with its layers, as a cache does.
        let layer = heaviest.saturating_add(if trains { part.working } else { part.cache } / part.layers.len() as u64);
        // Half of the excess at a time, since the embedding or the head may leave with the layers.
        let layers = (part.room().unsigned_abs() / u128::from(layer) / 2).clamp(1, part.layers.len() as u128);
        Ok(taker.map(|(to, _)| (from, to, layers as usize)))
    }
}

/// That of a context's batch.
fn graph(layout: &Layout, options: &ContextOptions, tokens: usize, logits: Logits) -> Result<Graph> {
    let model = &layout.config.model;
    decoder::build(layout, &Capacity::of(model, options), &cache::shape(Window::of(model, options), tokens, logits))
}

/// What a device needs to run these graphs. The last one's states count as the cache.
fn part(device: &Device, layers: Range<usize>, layout: &Layout, runs: &[RunInfo]) -> Result<Part> {
    let own = layout.weights.values().filter(|weight| weight.device == *device);
    let weights = own.map(|weight| Ok(weight.ty.bytes()? as u64)).sum::<Result<u64>>()?;
    let (mut cache, mut shared, mut staging, mut separate) = (0, 0, 0, 0u64);
    for used in runs.iter().flat_map(|run| &run.memory).filter(|used| used.device == *device) {
        (cache, shared, staging) = (used.states, used.working.max(shared), used.staging.max(staging));
        separate = separate.saturating_add(used.inputs.saturating_sub(weights)).saturating_add(used.outputs);
    }
    let working = separate.saturating_add(shared).saturating_add(staging);
    let free = device.raw().memory().map(|memory| memory.free);
    Ok(Part { device: device.clone(), layers, weights, cache, working, free })
}
