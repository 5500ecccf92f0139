//! The engine, its requests, and their events as tuples.

use crate::errors::{Result, require};
use crate::waiting::{PATIENCE, Unforked, aside, lock};
use crate::{devices::registry, models::Loading};
use pyo3::{IntoPyObjectExt, prelude::*};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::{collections::BTreeMap, path::PathBuf, thread};
use tensorite::gguf::Gguf;
use tensorite_engine::{Chat, EngineOptions, Event, FinishReason, Grammar, Hooks, Processor, Prompt, Reply, Request};
use tensorite_models::{Config, Placement};

#[pyclass(frozen, module = "tensorite._native")]
pub(crate) struct Engine {
    engine: Unforked<tensorite_engine::Engine>,
    #[pyo3(get)]
    devices: Vec<String>,
}

#[derive(FromPyObject)]
enum GivenPrompt {
    Text(String),
    /// JSON, and whether to think.
    Chat(String, Option<bool>),
    Tokens(Vec<u32>),
}

/// The keys of `tensorite.Options`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<u64>,
    stop: Option<Vec<String>>,
    schema: Option<String>,
    regex: Option<String>,
    grammar: Option<String>,
    logprobs: Option<usize>,
}

impl Options {
    /// A request with all but its prompt.
    fn request(self, processor: &Processor) -> Result<Request> {
        let mut own = processor.sampling()?;
        own.temperature = self.temperature.unwrap_or(own.temperature);
        own.top_k = self.top_k.unwrap_or(own.top_k);
        own.top_p = self.top_p.unwrap_or(own.top_p);
        own.min_p = self.min_p.unwrap_or(own.min_p);
        own.repeat_penalty = self.repeat_penalty.unwrap_or(own.repeat_penalty);
        own.presence_penalty = self.presence_penalty.unwrap_or(own.presence_penalty);
        own.frequency_penalty = self.frequency_penalty.unwrap_or(own.frequency_penalty);
        own.seed = self.seed;
        for (token, bias) in self.logit_bias.into_iter().flatten() {
            let size = processor.tokenizer().vocabulary_size();
            require!((token as usize) < size, "logit_bias names token {token}, and the model has {size}");
            own.logit_bias.push((token, bias));
        }
        let forms = [self.schema.as_deref().map(Grammar::json_schema), self.regex.as_deref().map(Grammar::regex)];
        let mut forms = forms.into_iter().flatten().chain(self.grammar.as_deref().map(Grammar::lark));
        let mut request = Request::new(Prompt::Tokens(Vec::new()));
        (request.sampling, request.max_tokens, request.log_probabilities) = (Some(own), self.max_tokens, self.logprobs);
        (request.stop, request.grammar) = (self.stop.unwrap_or_default(), forms.next().transpose()?);
        require!(forms.next().is_none(), "give only one of schema, regex and grammar");
        Ok(request)
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, loading: Loading) -> Result<Self> {
        let mut placing = loading.placement(py)?;
        aside(py, move || {
            let (gguf, mut options) = (Gguf::open(&path)?, EngineOptions::default());
            let (trained, processor) =
                (Config::from_gguf(&gguf)?.trained_context, Processor::from_gguf(gguf.metadata())?);
            (options.longest, options.speculate) = (loading.context_length.map(usize::from), loading.speculate);
            options.context = placing.context.clone();
            options.context.length = options.longest.unwrap_or(options.context.length.min(trained));
            let mut load = move |length| {
                placing.context.length = length;
                Placement::new(&Gguf::open(&path)?, registry(), &placing)?.load()
            };
            let model = load(options.context.length)?;
            let devices = model.devices().iter().map(|device| device.name().into()).collect();
            let hooks = Hooks { reload: Some(Box::new(load)), ..Hooks::default() };
            let engine = tensorite_engine::Engine::with_hooks(model, Some(processor), options, hooks)?;
            Ok(Self { engine: Unforked::new(engine), devices })
        })
    }

    fn submit(&self, py: Python<'_>, prompts: Vec<GivenPrompt>, options: Options) -> Result<Vec<Events>> {
        let engine = self.engine.get()?.clone();
        let blank = py.detach(|| options.request(engine.processor().expect("it was given one")))?;
        let request = move |given| {
            let mut request = blank.clone();
            request.prompt = match given {
                GivenPrompt::Text(text) => Prompt::Text(text),
                GivenPrompt::Tokens(tokens) => Prompt::Tokens(tokens),
                GivenPrompt::Chat(json, thinks) => {
                    let mut chat = Chat::from_json(&json)?;
                    thinks.into_iter().for_each(|thinks| chat.set_thinking(thinks));
                    Prompt::Chat(chat)
                }
            };
            Ok(request)
        };
        let replies = aside(py, move || {
            engine.submit_all(prompts.into_iter().map(request).collect::<tensorite::Result<Vec<_>>>()?)
        })?;
        Ok(replies.into_iter().map(|reply| Events(Unforked::new(Mutex::new(Some(reply))))).collect())
    }

    /// How many requests are running or waiting.
    fn requests(&self) -> Result<usize> {
        let stats = self.engine.get()?.stats();
        Ok(stats.running + stats.waiting)
    }
}

/// A reply's events. Each is its kind and its fields.
#[pyclass(frozen, module = "tensorite._native")]
pub(crate) struct Events(Unforked<Mutex<Option<Reply>>>);

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

#[pymethods]
impl Events {
    /// Waits for an event, and gives all that have come. There are none after the last.
    fn take<'py>(&self, py: Python<'py>) -> Result<Vec<Bound<'py, PyAny>>> {
        let (waker, mut events) = (Waker::from(Arc::new(Unpark(thread::current()))), Vec::new());
        loop {
            let polled = lock(self.0.get()?).as_mut().map(|reply| reply.poll_next(&mut Context::from_waker(&waker)));
            match polled {
                Some(Poll::Ready(Some(event))) => events.extend(tuple(py, event?)?),
                Some(Poll::Pending) if events.is_empty() => {
                    py.detach(|| thread::park_timeout(PATIENCE));
                    py.check_signals()?;
                }
                _ => return Ok(events),
            }
        }
    }

    /// Cancels the request, unless it has ended.
    fn close(&self) {
        _ = self.0.get().map(|reply| lock(reply).take());
    }
}

fn tuple(py: Python<'_>, event: Event) -> PyResult<Option<Bound<'_, PyAny>>> {
    match event {
        Event::Token { id, log_probabilities, .. } => {
            ("token", id, log_probabilities.map(|found| (found.chosen, found.top))).into_bound_py_any(py)
        }
        Event::Text(text) => ("text", text).into_bound_py_any(py),
        Event::Reasoning(text) => ("reasoning", text).into_bound_py_any(py),
        Event::ToolCall { name, .. } => ("call", name).into_bound_py_any(py),
        Event::ToolArguments { index, text, .. } => ("arguments", index, text).into_bound_py_any(py),
        Event::Finish(finish) => {
            let reason = match finish.reason {
                FinishReason::ToolCalls => "tool_calls",
                FinishReason::MaxTokens | FinishReason::ContextFull => "length",
                _ => "stop",
            };
            let usage = finish.usage;
            let (tokens, times) =
                ([usage.prompt_tokens, usage.cached_tokens, usage.reply_tokens], [usage.prompt_time, usage.reply_time]);
            ("finish", reason, tokens, times.map(|time| time.as_secs_f64())).into_bound_py_any(py)
        }
        _ => return Ok(None),
    }
    .map(Some)
}
