//! One sequence of tokens with its cache.

use crate::cache::{self, Capacity, Ledger, Window};
use crate::runner::{
    Runner, Sizes,
    step::{Shape, Step},
};
use crate::{Model, keys::MAX_SIZE, ranks::pipeline::pieces};
use std::{fmt, ops::Range, sync::Arc};
use tensorite::{DType, HostFloats, Result, Session, StreamOptions, ensure};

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

/// A sequence of tokens that a [`Model`] has read, with what each layer keeps of them in a cache.
pub struct Context {
    runner: Runner,
    options: ContextOptions,
    tokens: Vec<u32>,
    ledger: Ledger,
    /// Whether the cached keys have LongRoPE's second table. `None` if a change of table failed.
    is_long: Option<bool>,
    logits: HostFloats,
}

impl Context {
    /// An empty sequence. The cache is reserved whole; on the CPU its pages become resident only as it fills.
    pub fn new(model: &Model, options: &ContextOptions) -> Result<Self> {
        options.check()?;
        let own = &model.config().model;
        let sizes = Sizes { capacity: Capacity::of(own, options), batch: options.batch, plans: PLANS, drafts: false };
        Ok(Self {
            runner: Runner::new(model, sizes, &options.stream)?,
            options: options.clone(),
            tokens: Vec::new(),
            ledger: Ledger::new(Window::of(own, options), cache::is_recurrent(own)),
            is_long: Some(false),
            logits: HostFloats::new(model.layout.result().0, 0)?,
        })
    }

    /// Appends tokens, in batches if there are many, and gives the logits that were asked for.
    ///
    /// After an error the sequence is as it was before the call.
    pub fn feed(&mut self, tokens: &[u32], logits: Logits) -> Result<&[f32]> {
        let (held, count, length) = (self.tokens.len(), tokens.len(), self.options.length);
        let vocabulary = self.model().config().vocabulary;
        ensure!(count > 0 || logits != Logits::Last, "there are no tokens to read, and so no last token's logits");
        ensure!(count <= length, "the input is {count} tokens long, and the context holds {length}");
        ensure!(count <= length - held, "the context holds {length} tokens: {count} more do not fit after {held}");
        self.model().config().check_length(held + count)?;
        self.model().config().check_tokens(tokens)?;
        let values = logits.rows(count).saturating_mul(vocabulary);
        if values > self.logits.len() {
            let room = HostFloats::new(self.model().layout.result().0, values);
            self.logits =
                room.map_err(|error| error.context(format_args!("{count} tokens' {vocabulary} logits each")))?;
        }

        let (cached, is_long) = (self.cached_for(held + count), self.model().config().model.is_long(held + count));
        self.is_long.take_if(|own| *own != is_long);
        self.tokens.extend_from_slice(tokens);
        let outcome = self.read(cached..held, Logits::None).and_then(|()| self.read(held..held + count, logits));
        if let Err(error) = outcome {
            self.ledger.distrust();
            self.tokens.truncate(held);
            return Err(error);
        }
        self.is_long = Some(is_long);
        Ok(&self.logits[..values])
    }

    /// Computes the tokens at these positions, in batches.
    fn read(&mut self, positions: Range<usize>, logits: Logits) -> Result<()> {
        if positions.is_empty() {
            return Ok(());
        }
        let is_long = self.model().config().model.is_long(self.tokens.len());
        let step = |piece: Range<usize>| {
            let wanted = if logits == Logits::Last && piece.end < positions.len() { Logits::None } else { logits };
            let (past, rest) = self.tokens.split_at(positions.start + piece.start);
            let shape = Shape { is_long, ..cache::shape(self.ledger.window, piece.len(), wanted) };
            let mut step = Step { shape, inputs: self.ledger.enter(past.len(), piece.len()) };
            step.push(&self.runner.models[0].config().model, past, &rest[..piece.len()]);
            step
        };
        let steps = Vec::from_iter(pieces(positions.len(), self.runner.piece(positions.len())).map(step));
        let mut unfilled = &mut self.logits[..];
        self.runner.run(0, &steps, |session, rows| {
            session.read_into(&rows, unfilled.split_off_mut(..rows.shape().elements()).expect("there is room for all"))
        })?;
        self.runner.session.synchronize()
    }

    /// Makes room for `length` tokens, unless there is that much. The tokens and their cache are kept, and a device
    /// needs little more than the larger cache's memory meanwhile.
    ///
    /// After an error, such as a lack of memory, the sequence is as it was before the call.
    pub fn grow(&mut self, length: usize) -> Result<()> {
        if length <= self.options.length {
            return Ok(());
        }
        let (new, model) =
            (ContextOptions { length, ..self.options.clone() }, Arc::clone(&self.model().config().model));
        new.check()?;
        self.runner.grow(Capacity::of(&model, &new), self.tokens.len())?;
        // A ring does not depend on the length, and until it wraps, its slots are the positions.
        self.ledger.window = Window::of(&model, &new);
        self.options = new;
        Ok(())
    }

    /// The tokens read so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many of the [`tokens`](Self::tokens) the cache holds. The next [`feed`](Self::feed) first reads the others
    /// again, even if it has no tokens of its own.
    pub fn cached(&self) -> usize {
        self.cached_for(self.tokens.len())
    }

    /// Those of them that serve a sequence of this length, which chooses LongRoPE's table.
    fn cached_for(&self, length: usize) -> usize {
        let has_table = self.is_long == Some(self.model().config().model.is_long(length));
        if has_table { self.ledger.reusable(self.tokens.len()) } else { 0 }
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
        &self.runner.models[0]
    }

    /// The session that computes, for its threads, its limits and its profile.
    pub fn session(&mut self) -> &mut Session {
        &mut self.runner.session
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} of {} tokens)", self.tokens.len(), self.options.length)
    }
}
