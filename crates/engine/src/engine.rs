//! The handle that callers share. It checks each request on the caller's thread, and passes it to the engine's.

use crate::job::{Order, Rules};
use crate::reply::{self, stopped};
use crate::{EngineOptions, FinishReason, Hooks, Processor, Prompt, Reply, Request, worker::Worker, writer::Writer};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::{fmt, thread, time::Instant};
use tensorite::{Error, ErrorKind, Result, ensure};
use tensorite_models::{Config, Model};
use tensorite_text::{Sampler, SamplerOptions, StopStrings};

/// Grammars are followed by recursion. Only the pages in use take memory.
const STACK: usize = 128 << 20;
/// The most of a position's likeliest tokens that a request may ask for.
const MOST_LOG_PROBABILITIES: usize = 256;

/// What an engine is doing, and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The requests that are being computed.
    pub running: usize,
    /// Those that wait for their turn, or for room.
    pub waiting: usize,
    /// The tokens in the pages that running requests hold.
    pub tokens_in_use: usize,
    /// The tokens that the cache has room for now.
    pub cache_tokens: usize,
    /// The steps so far.
    pub steps: u64,
    /// The tokens in them: of prompts, of replies and of drafts.
    pub computed_tokens: u64,
    /// The positions whose logits the host read whole, to sample or to give log-probabilities.
    pub fetched_rows: u64,
    /// The most requests that have run at once.
    pub most_running: usize,
    /// How often a request was set aside for lack of room.
    pub preemptions: u64,
}

/// What both threads see.
pub(crate) struct Shared {
    pub(crate) processor: Option<Processor>,
    pub(crate) longest: usize,
    pub(crate) config: Config,
    /// What has made the engine useless.
    pub(crate) failure: OnceLock<Error>,
    adapters: Vec<String>,
    stats: Mutex<Stats>,
}

impl Shared {
    /// How many of a row's logits have a token. Those past the tokenizer's are padding.
    pub(crate) fn tokens(&self) -> usize {
        self.processor.as_ref().map_or(usize::MAX, |own| own.tokenizer().vocabulary_size()).min(self.config.vocabulary)
    }

    pub(crate) fn publish(&self, stats: Stats) {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}

/// Runs a model for any number of requests, on a thread of its own.
///
/// Clones share it. It ends when the last clone and the last [`Reply`] are dropped.
#[derive(Clone)]
pub struct Engine {
    shared: Arc<Shared>,
    thread: Arc<Thread>,
}

/// Its fields are dropped in order: the first tells the thread to end, and the second waits for that.
struct Thread {
    orders: mpsc::Sender<Vec<Order>>,
    handle: Joined,
}

struct Joined(Option<thread::JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        // A waker may own a reply, and so drop it on the engine's own thread. A panic has reached the replies already.
        if let Some(handle) = self.0.take().filter(|handle| handle.thread().id() != thread::current().id()) {
            _ = handle.join();
        }
    }
}

impl Engine {
    /// Loads a model on the best device: a GGUF file, a folder of safetensors, or `hf:OWNER/REPO[@REVISION][:TYPE]`.
    #[cfg(feature = "hub")]
    pub fn open(name: &str) -> Result<Self> {
        Self::open_with(name, EngineOptions::default())
    }

    /// Likewise, with options.
    #[cfg(feature = "hub")]
    pub fn open_with(name: &str, options: EngineOptions) -> Result<Self> {
        use tensorite::{Registry, gguf::Gguf};
        use tensorite_hub::{Hub, Name};
        use tensorite_models::{Placement, PlacementOptions};

        let (path, mut placing) = (Hub::from_env().locate(&Name::parse(name)?, &())?.gguf, PlacementOptions::default());
        let gguf = Gguf::open(&path)?;
        let (trained, processor) = (Config::from_gguf(&gguf)?.trained_context, Processor::from_gguf(gguf.metadata())?);
        let first = options.context.length.min(options.longest.unwrap_or(trained));
        (placing.context, placing.draft_layer) = (options.context.clone(), options.uses_draft_layer());
        let mut load = move |length| {
            placing.context.length = length;
            Placement::new(&Gguf::open(&path)?, &Registry::new(), &placing)?.load()
        };
        let model = load(first)?;
        Self::with_hooks(model, Some(processor), options, Hooks { reload: Some(Box::new(load)), ..Hooks::default() })
    }

    /// An engine for a model that is loaded. Without a processor, prompts and replies are tokens, and no token ends a turn.
    pub fn new(model: Model, processor: Option<Processor>, options: EngineOptions) -> Result<Self> {
        Self::with_hooks(model, processor, options, Hooks::default())
    }

    #[doc(hidden)]
    pub fn with_hooks(
        model: Model,
        processor: Option<Processor>,
        mut options: EngineOptions,
        hooks: Hooks,
    ) -> Result<Self> {
        ensure!(options.sequences > 0, "an engine runs at least one request at a time");
        options.sequences = options.sequences.min(options.context.batch);
        let adapters = Vec::from_iter(options.adapters.iter().map(|(name, _)| name.clone()));
        for (index, name) in adapters.iter().enumerate() {
            ensure!(!adapters[..index].contains(name), "two adapters have the name {name:?}");
        }
        let config = model.config().clone();
        let longest = options.longest.unwrap_or(config.trained_context).min(config.longest());
        let (failure, stats) = (OnceLock::new(), Mutex::default());
        let shared = Arc::new(Shared { processor, longest, config, failure, adapters, stats });

        let ((orders, received), (ready, is_ready), own) = (mpsc::channel(), mpsc::channel(), Arc::clone(&shared));
        let work = move || match Worker::new(model, &own, options, hooks) {
            Ok(worker) => {
                _ = ready.send(Ok(()));
                worker.serve(&received);
            }
            Err(error) => _ = ready.send(Err(error)),
        };
        let handle = thread::Builder::new().name("tensorite-engine".into()).stack_size(STACK).spawn(work);
        let handle = handle.map_err(|error| Error::new(ErrorKind::Io, format!("cannot start a thread: {error}")))?;
        let thread = Arc::new(Thread { orders, handle: Joined(Some(handle)) });
        is_ready.recv().map_err(|_| stopped())?.map(|()| Self { shared, thread })
    }

    /// Queues a request. What is wrong with the request itself is an error here, before any work.
    ///
    /// This call lays out the prompt and compiles any grammar, so an async caller should run it where it may block.
    pub fn submit(&self, request: Request) -> Result<Reply> {
        Ok(self.submit_all([request])?.remove(0))
    }

    /// Queues several requests together, or none of them.
    pub fn submit_all(&self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Reply>> {
        self.health()?;
        let (orders, replies) = requests.into_iter().map(|request| self.order(request)).collect::<Result<_>>()?;
        self.thread.orders.send(orders).map_err(|_| stopped())?;
        Ok(replies)
    }

    fn order(&self, request: Request) -> Result<(Order, Reply)> {
        let Shared { processor, longest, config, adapters, .. } = &*self.shared;
        let Request { prompt, sampling, max_tokens, stop, grammar, adapter, log_probabilities } = request;
        let (tokens, writer, constraint) = match (processor, prompt) {
            (Some(processor), prompt) => {
                let (tokens, parser, grammar) = processor.prepare(&prompt, grammar)?;
                let constraint = grammar.map(|grammar| processor.grammars()?.compile(&grammar)).transpose()?;
                (tokens, Some(Writer { parser, stop: StopStrings::new(stop)? }), constraint)
            }
            (None, Prompt::Tokens(tokens)) if stop.is_empty() && grammar.is_none() => (tokens, None, None),
            _ => {
                return Err(Error::invalid(
                    "a text, a stop string or a grammar needs a tokenizer, and the engine has none",
                ));
            }
        };
        ensure!(!tokens.is_empty(), "the prompt is empty");
        crate::check_length(tokens.len(), *longest)?;
        config.check_tokens(&tokens)?;
        let find = |name: String| {
            let unknown = || Error::invalid(format!("there is no adapter {name:?}; the engine has {adapters:?}"));
            adapters.iter().position(|own| *own == name).map(|index| index + 1).ok_or_else(unknown)
        };
        let adapter = adapter.map_or(Ok(0), find)?;
        if let Some(top) = log_probabilities {
            let most = MOST_LOG_PROBABILITIES;
            ensure!(top <= most, "the log-probabilities of {top} tokens were asked for; the limit is {most}");
        }
        let own = || processor.as_ref().map_or_else(|| Ok(SamplerOptions::default()), Processor::sampling);
        let sampler = Sampler::new(sampling.map_or_else(own, Ok)?)?;
        // The last token is never read, so it needs no room.
        let room = longest - tokens.len() + 1;
        let asked = max_tokens.filter(|&most| most <= room);
        let limit = asked.map_or((room, FinishReason::ContextFull), |most| (most, FinishReason::MaxTokens));
        let (rules, (sender, reply)) = (Rules { sampler, constraint, log_probabilities, limit }, reply::channel(self));
        Ok((Order { tokens, adapter, writer, rules, sender, submitted: Instant::now() }, reply))
    }

    /// The model's tokenizer and template, if it was given them.
    pub fn processor(&self) -> Option<&Processor> {
        self.shared.processor.as_ref()
    }

    /// The most tokens in a prompt and its reply.
    pub fn longest(&self) -> usize {
        self.shared.longest
    }

    /// The figures as of the latest step.
    pub fn stats(&self) -> Stats {
        *self.shared.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An error if no request can succeed any more, as after a device is lost.
    pub fn health(&self) -> Result<()> {
        let has_stopped = self.thread.handle.0.as_ref().is_none_or(thread::JoinHandle::is_finished);
        self.shared.failure.get().cloned().or(has_stopped.then(stopped)).map_or(Ok(()), Err)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.stats()).finish()
    }
}
