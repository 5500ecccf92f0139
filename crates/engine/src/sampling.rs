//! Sampling where the logits lie: one small graph changes some of them, and draws a token from each row.
//!
//! Its inputs are written while the model's step runs, and its results can be read while the next one does.

use crate::shortlist::{Shortlist, shortlist};
use std::collections::hash_map::{Entry, HashMap};
use tensorite::backend::sampling::Draw;
use tensorite::{DType, Device, DeviceKind, ErrorKind, Executable, Graph, Result, Session, Tensor};
use tensorite_text::{Change, Changes, Sampler};

/// Each size is another plan, so the changes are padded to this times a power of 8, and the lists to a power of 2.
const FEWEST_CHANGES: usize = 64;
const SHORTEST_LIST: usize = 8;

/// What the device found in one row.
pub(crate) struct Drawn {
    /// Negative if the row failed.
    pub(crate) token: i32,
    pub(crate) list: Option<Shortlist>,
}

/// The rows, the changes, and the length of each row's list.
type Key = [usize; 3];

struct Plan {
    executable: Executable,
    /// The places of the logits that change, and the three terms of each change.
    places: Tensor,
    terms: Tensor,
}

pub(crate) struct DeviceSampler {
    /// The logits in a row that have a token, and all that it has.
    vocabulary: usize,
    width: usize,
    plans: HashMap<Key, Plan>,
    /// All plans share these, which have room for the most rows.
    draws: Tensor,
    masks: Tensor,
    tokens: Tensor,
    /// What the next run is to do.
    rows: Vec<Draw>,
    changes: Vec<(usize, Change)>,
    listed: Option<usize>,
    scratch: Changes,
    started: Option<Key>,
}

impl DeviceSampler {
    /// `None` if the device lacks the op.
    pub(crate) fn new(
        session: &mut Session,
        device: &Device,
        [rows, vocabulary, width]: [usize; 3],
    ) -> Result<Option<Self>> {
        match session.estimate(&graph([1, FEWEST_CHANGES, 0], vocabulary, width)?, |_| Some(device.clone())) {
            Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
            other => other?,
        };
        Ok(Some(Self {
            vocabulary,
            width,
            plans: HashMap::new(),
            draws: Tensor::zeros(device, DType::I32, &[rows, Draw::WORDS])?,
            masks: Tensor::zeros(device, DType::I32, &[rows, vocabulary.div_ceil(32)])?,
            tokens: Tensor::zeros(device, DType::I32, &[rows])?,
            rows: Vec::new(),
            changes: Vec::new(),
            listed: None,
            scratch: Changes::new(vocabulary),
            started: None,
        }))
    }

    /// Where each row's token will be.
    pub(crate) fn tokens(&self) -> &Tensor {
        &self.tokens
    }

    /// Whether it gives log-probabilities. If the logits lie in the host's memory, it is quicker to read them.
    pub(crate) fn lists(&self) -> bool {
        self.tokens.device().info().kind > DeviceKind::Cpu
    }

    /// Asks for so many of each row's likeliest tokens too.
    pub(crate) fn list(&mut self, len: Option<usize>) {
        self.listed = self.listed.max(len.filter(|_| self.lists()));
    }

    /// Says how a row is to be drawn, as [`Sampler::sample_at`] would. The last run must have been waited for.
    pub(crate) fn set(
        &mut self,
        row: usize,
        sampler: &Sampler,
        (history, prompt): (&[u32], usize),
        allowed: Option<&[u32]>,
    ) -> Result<()> {
        let Some(mut draw) = sampler.draw_at(history.len()) else { return Ok(()) };
        if let Some(allowed) = allowed {
            let words = self.vocabulary.div_ceil(32);
            self.masks.write_bytes_at(row * words * size_of::<u32>(), bytemuck::cast_slice(&allowed[..words]))?;
            draw.is_masked = true;
        }
        self.rows.resize(self.rows.len().max(row + 1), Draw::GREEDY);
        self.rows[row] = draw;
        self.changes.extend(self.scratch.after(sampler, history, prompt).iter().map(|&change| (row, change)));
        Ok(())
    }

    /// Forgets what was asked for.
    pub(crate) fn clear(&mut self) {
        self.rows.clear();
        self.changes.clear();
        (self.listed, self.started) = (None, None);
    }

    /// Starts on the rows that were set, if any were. It leaves the logits as they are.
    pub(crate) fn start(&mut self, session: &mut Session, logits: &Tensor) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let (rows, device) = (logits.shape()[0], logits.device());
        let sizes = [0].into_iter().chain((0..).map(|power| FEWEST_CHANGES << (3 * power)));
        let changes = { sizes }.find(|&size| size >= self.changes.len()).expect("they grow");
        let listed = self.listed.map_or(0, |len| len.next_power_of_two().max(SHORTEST_LIST).min(self.vocabulary));
        let key = [rows, changes, listed];
        let Plan { executable, places, terms } = match self.plans.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Plan {
                executable: session
                    .compile_placed(&graph(key, self.vocabulary, self.width)?, |_| Some(device.clone()))?,
                places: Tensor::zeros(device, DType::I32, &[changes])?,
                terms: Tensor::zeros(device, DType::F32, &[changes, 3])?,
            }),
        };
        self.rows.resize(rows, Draw::GREEDY);
        let words = Vec::from_iter(self.rows.iter().map(|draw| draw.to_words()));
        self.draws.write_bytes_at(0, bytemuck::cast_slice(&words))?;
        if changes > 0 {
            // A change that is repeated stores the same value again.
            let (own, all): (Vec<_>, Vec<_>) = (self.changes.iter().cycle().take(changes))
                .map(|&(row, own)| ((row * self.width + own.token as usize) as i32, [own.bias, own.factor, own.last]))
                .unzip();
            places.write_bytes_at(0, bytemuck::cast_slice(&own)).and_then(|()| executable.bind("places", places))?;
            terms.write_bytes_at(0, bytemuck::cast_slice(&all)).and_then(|()| executable.bind("terms", terms))?;
        }
        executable.bind("logits", &logits.part(0, &[rows * self.width, 1])?)?;
        for (name, tensor) in [("draws", &self.draws), ("masks", &self.masks), ("tokens", &self.tokens)] {
            executable.bind(name, &tensor.first(rows)?)?;
        }
        session.run(executable).map(|()| self.started = Some(key))
    }

    /// Each row's result, once the run has been waited for. Later work may be in flight.
    pub(crate) fn finish(&self) -> Result<Vec<Drawn>> {
        let Some(key @ [rows, _, listed]) = self.started else { return Ok(Vec::new()) };
        let (mut tokens, mut values) = (vec![0; rows], vec![0.0; if listed > 0 { rows * (2 * listed + 2) } else { 0 }]);
        self.tokens.read_bytes_at(0, bytemuck::cast_slice_mut(&mut tokens))?;
        if listed > 0 {
            self.plans[&key].executable.output("lists")?.read_bytes_at(0, bytemuck::cast_slice_mut(&mut values))?;
        }
        let mut lists = values.chunks(2 * listed + 2).map(Shortlist::new);
        Ok(tokens.into_iter().map(|token| Drawn { token, list: lists.next() }).collect())
    }
}

fn graph([rows, changes, listed]: Key, vocabulary: usize, width: usize) -> Result<Graph> {
    let graph = Graph::new();
    let state = graph.state("logits", DType::F32, &[rows * width, 1])?;
    let logits = || state.read()?.reshape(&[rows, width])?.slice(1, ..vocabulary);
    let mut undo = None;
    if changes > 0 {
        let (places, terms) =
            (graph.input("places", DType::I32, &[changes])?, graph.input("terms", DType::F32, &[changes, 3])?);
        let (old, term) = (state.read()?.get_rows(places)?, |column| terms.slice(1, column..column + 1));
        // Infinity would be taken for a damaged model's, or would turn a ban into NaN.
        let biased = (old + term(0))?;
        let scaled = ((biased.relu()? / term(1))? - (biased.neg()?.relu()? * term(1))?)?.clamp(f32::MIN, f32::MAX)?;
        state.set_rows((scaled + term(2))?.clamp(f32::NEG_INFINITY, f32::MAX)?, places)?;
        undo = Some((old, places));
    }
    let draws = graph.input("draws", DType::I32, &[rows, Draw::WORDS])?;
    let tokens = logits()?.sample(draws, graph.input("masks", DType::I32, &[rows, vocabulary.div_ceil(32)])?)?;
    graph.output("tokens", tokens)?;
    undo.into_iter().try_for_each(|(old, places)| state.set_rows(old, places))?;
    if listed > 0 {
        graph.output("lists", shortlist(logits()?, listed, tokens)?)?;
    }
    Ok(graph)
}
