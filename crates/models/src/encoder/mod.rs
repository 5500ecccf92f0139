//! From sequences of tokens to one unit vector each, or to one score.

mod batch;
mod bert;
mod config;
mod family;
mod graph;
mod outliers;

pub use config::{EncoderConfig, Pooling};
pub(crate) use family::ARCHITECTURES;

use crate::ngrams::NGRAM_ROWS;
use batch::Shape;
use config::check_use;
use graph::{LAST, Recipe, SHARES, TOKENS, TYPES, VECTORS, Weights};
use std::{cmp::Reverse, fmt, iter::repeat_n, num::NonZeroUsize};
use tensorite::gguf::Gguf;
use tensorite::{
    DType, Device, DeviceKind, Error, ErrorKind, Executable, Result, RunInfo, Session, StreamOptions, Tensor, ensure,
};

/// The tokens in a batch: on a CPU few enough for its caches, and elsewhere enough to fill the device.
const CPU_BATCH: usize = 512;
const GPU_BATCH: usize = 8192;
/// Plans are kept until their tokens, and so their working memory, add up to this many batches.
const KEPT_BATCHES: usize = 4;

/// How an [`Encoder`] works.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EncoderOptions {
    /// Overrules the pooling that the file names.
    pub pooling: Option<Pooling>,
    /// The most tokens that are computed at once, unless one sequence has more. Working memory grows with it. By
    /// default it is 512 on a CPU and 8,192 elsewhere.
    pub batch: Option<NonZeroUsize>,
    /// Other devices, for the ops that the encoder's own lacks.
    pub fallbacks: Vec<Device>,
    /// Threads, fusion and profiling.
    pub stream: StreamOptions,
}

impl EncoderOptions {
    fn batch_on(&self, device: &Device) -> usize {
        self.batch.map_or(if device.info().kind == DeviceKind::Cpu { CPU_BATCH } else { GPU_BATCH }, usize::from)
    }

    fn session_on(&self, device: &Device) -> Result<Session> {
        Session::with_devices(&[std::slice::from_ref(device), &self.fallbacks].concat(), &self.stream)
    }
}

/// A sequence's tokens, and their types unless all are of the first.
type Input<'a> = (&'a [u32], &'a [u32]);

/// A graph for batches of one shape, with its own inputs.
struct Plan {
    shape: Shape,
    executable: Executable,
    tokens: Tensor,
    types: Tensor,
    last: Tensor,
    shares: Tensor,
    ngram_rows: Option<Tensor>,
}

/// An encoder on a device, or a decoder that serves as one. The dot product of two texts' vectors says how alike their
/// meanings are. A reranker has no vectors, and [scores](Self::score) pairs of texts.
///
/// ```no_run
/// use tensorite::{Registry, gguf::Gguf};
/// use tensorite_models::{Encoder, EncoderOptions};
///
/// let gguf = Gguf::open("minilm.gguf")?;
/// let mut encoder = Encoder::load(&gguf, &Registry::new().best()?, &EncoderOptions::default())?;
/// let vectors = encoder.embed(&[vec![101, 7592, 102], vec![101, 2204, 2851, 102]])?;
/// let (hello, good_morning) = vectors.split_at(encoder.config().width);
/// let cosine: f32 = hello.iter().zip(good_morning).map(|(a, b)| a * b).sum();
/// # Ok::<(), tensorite::Error>(())
/// ```
pub struct Encoder {
    recipe: Recipe,
    batch: usize,
    weights: Weights,
    session: Session,
    /// The most recently used is last.
    plans: Vec<Plan>,
}

impl Encoder {
    /// Checks the file's metadata against its tensors, then loads them, as [`Model::load`](crate::Model::load) does.
    pub fn load(gguf: &Gguf, device: &Device, options: &EncoderOptions) -> Result<Self> {
        let (recipe, load) = Recipe::read(gguf, device, options.pooling)?;
        let (session, weights) = (options.session_on(device)?, load()?);
        tracing::debug!(config = ?recipe.config, "loaded an encoder");
        Ok(Self { recipe, batch: options.batch_on(device), weights, session, plans: Vec::new() })
    }

    /// The steps and the memory of a full batch of sequences of `length` tokens. It loads and allocates nothing.
    pub fn estimate(gguf: &Gguf, device: &Device, options: &EncoderOptions, length: usize) -> Result<RunInfo> {
        let (recipe, _) = Recipe::read(gguf, device, options.pooling)?;
        let positions = recipe.config.positions;
        ensure!((1..=positions).contains(&length), "a sequence has from 1 to {positions} tokens, not {length}");
        let graph = recipe.build(Shape::full(length, options.batch_on(device), positions))?;
        options.session_on(device)?.estimate(&graph, |_| None)
    }

    /// A unit vector for each sequence, as `[sequences, width]`. A sequence includes the marks around its text.
    ///
    /// Sequences of like length run together, so pass many at once.
    pub fn embed(&mut self, sequences: &[impl AsRef<[u32]>]) -> Result<Vec<f32>> {
        check_use(self.config().is_reranker, false)?;
        self.run_all(sequences.iter().map(|tokens| (tokens.as_ref(), &[][..])), self.config().width)
    }

    /// A reranker's score for each pair of a query and a document: the higher, the more relevant. A pair is its tokens
    /// and their types, as `Tokenizer::encode_pair` gives them.
    ///
    /// Scores are logits, unless the model's authors ask for a sigmoid.
    pub fn score(&mut self, pairs: &[(impl AsRef<[u32]>, impl AsRef<[u32]>)]) -> Result<Vec<f32>> {
        check_use(self.config().is_reranker, true)?;
        let (pairs, known) = (pairs.iter().map(|pair| (pair.0.as_ref(), pair.1.as_ref())), self.config().token_types);
        for (index, (tokens, types)) in pairs.clone().enumerate() {
            ensure!(tokens.len() == types.len(), "pair {index} has {} tokens and {} types", tokens.len(), types.len());
            // A model of one type tells none apart.
            if let Some(kind) = types.iter().find(|&&kind| known > 1 && kind as usize >= known) {
                return Err(Error::invalid(format!(
                    "pair {index} has a token of type {kind}, and there are {known} types"
                )));
            }
        }
        self.run_all(pairs, 1)
    }

    /// `width` values for each sequence.
    fn run_all<'a>(&mut self, sequences: impl Iterator<Item = Input<'a>>, width: usize) -> Result<Vec<f32>> {
        let EncoderConfig { vocabulary, positions, .. } = *self.config();
        let mut queue = Vec::from_iter(sequences.enumerate());
        for &(index, (tokens, _)) in &queue {
            let len = tokens.len();
            ensure!((1..=positions).contains(&len), "sequence {index} has {len} tokens, not from 1 to {positions}");
            crate::config::check_tokens(tokens, vocabulary)?;
        }
        let (mut vectors, count) = (Vec::new(), queue.len());
        vectors.try_reserve_exact(count.saturating_mul(width)).map_err(|_| {
            Error::new(ErrorKind::OutOfMemory, format!("no memory for {count} vectors of {width} values"))
        })?;
        vectors.resize(count * width, 0.0);

        queue.sort_by_key(|(_, (tokens, _))| Reverse(tokens.len()));
        let mut rest = &queue[..];
        while let Some(shape) = Shape::next(rest.iter().map(|(_, (tokens, _))| tokens.len()), self.batch, positions) {
            let batch;
            (batch, rest) = rest.split_at(shape.count);
            let results = self.run(shape, batch.iter().map(|&(_, sequence)| sequence))?;
            for (&(index, _), vector) in batch.iter().zip(results.chunks(width)) {
                vectors[index * width..][..width].copy_from_slice(vector);
            }
        }
        Ok(vectors)
    }

    fn run<'a>(&mut self, shape: Shape, sequences: impl Iterator<Item = Input<'a>>) -> Result<Vec<f32>> {
        let (mut ids, mut kinds, mut last, mut shares) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (tokens, types) in sequences {
            let (len, padding) = (tokens.len(), shape.length - tokens.len());
            // Both fit: the vocabulary and the positions are at most `MAX_SIZE`.
            ids.extend(tokens.iter().map(|&id| id as i32).chain(repeat_n(0, padding)));
            kinds.extend(types.iter().map(|&kind| kind as i32).chain(repeat_n(0, shape.length - types.len())));
            last.extend(repeat_n(len as i32 - 1, shape.length));
            shares.extend(repeat_n((len as f32).recip(), len).chain(repeat_n(0.0, padding)));
        }
        let index = self.plan(shape)?;
        let plan = &mut self.plans[index];
        self.session.write(&plan.tokens, &ids)?;
        self.session.write(&plan.types, &kinds)?;
        self.session.write(&plan.last, &last)?;
        self.session.write(&plan.shares, &shares)?;
        if let Some((table, rows)) = self.recipe.ngrams().zip(plan.ngram_rows.as_ref()) {
            self.session.write(rows, &table.read_packed(&ids, |at| at.is_multiple_of(shape.length))?)?;
        }
        self.session.run(&mut plan.executable)?;
        self.session.read(plan.executable.output(VECTORS)?)
    }

    /// The index of the plan for such a batch, compiled now if it is not among the recent ones.
    fn plan(&mut self, shape: Shape) -> Result<usize> {
        if let Some(index) = self.plans.iter().position(|plan| plan.shape == shape) {
            self.plans[index..].rotate_left(1);
        } else {
            let room = self.batch.saturating_mul(KEPT_BATCHES).saturating_sub(shape.tokens());
            while self.plans.iter().map(|plan| plan.shape.tokens()).sum::<usize>() > room {
                self.plans.remove(0);
            }
            let plan = self.compile(shape)?;
            self.plans.push(plan);
        }
        Ok(self.plans.len() - 1)
    }

    fn compile(&mut self, shape: Shape) -> Result<Plan> {
        let mut executable = self.session.compile(&self.recipe.build(shape)?)?;
        for (name, tensor) in self.weights.iter() {
            executable.bind(name, tensor)?;
        }
        let rows = executable.ports().find(|port| port.name == NGRAM_ROWS).map(|port| port.ty);
        let mut input = |name, dtype, shape: &[usize]| -> Result<_> {
            let tensor = Tensor::zeros(self.session.device(), dtype, shape)?;
            executable.bind(name, &tensor).map(|()| tensor)
        };
        let tokens = input(TOKENS, DType::I32, &[shape.tokens()])?;
        let types = input(TYPES, DType::I32, &[shape.tokens()])?;
        let last = input(LAST, DType::I32, &[shape.count, shape.length])?;
        let shares = input(SHARES, DType::F32, &[shape.count, shape.length, 1])?;
        let ngram_rows = rows.map(|ty| input(NGRAM_ROWS, ty.dtype, &ty.shape)).transpose()?;
        Ok(Plan { shape, executable, tokens, types, last, shares, ngram_rows })
    }

    /// The sizes.
    pub fn config(&self) -> &EncoderConfig {
        &self.recipe.config
    }

    /// The session that computes, for its threads, its limits and its profile.
    pub fn session(&mut self) -> &mut Session {
        &mut self.session
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encoder").field("config", self.config()).field("session", &self.session).finish_non_exhaustive()
    }
}
