//! The stream of events that answers a request.

use crate::Engine;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::{collections::VecDeque, fmt, thread, time::Duration};
use tensorite::{Error, ErrorKind, Result};
use tensorite_text::LogProbabilities;

/// One thing that happens in a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The next token, before any text that it completes. One that ends the turn is not given.
    #[non_exhaustive]
    Token {
        /// Its id.
        id: u32,
        /// Those that the request asked for.
        log_probabilities: Option<LogProbabilities>,
    },
    /// More of the answer, in whole characters.
    Text(String),
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// A call of a tool begins. Calls are numbered from 0.
    #[non_exhaustive]
    ToolCall {
        /// Its number.
        index: usize,
        /// The tool's name.
        name: String,
    },
    /// More of a call's arguments, which together are JSON text.
    #[non_exhaustive]
    ToolArguments {
        /// The call's number.
        index: usize,
        /// The next piece.
        text: String,
    },
    /// The last event, unless an error takes its place.
    Finish(Finish),
}

/// How a reply ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finish {
    /// Why.
    pub reason: FinishReason,
    /// What it took.
    pub usage: Usage,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn.
    EndOfTurn,
    /// The model ended its turn after calling tools.
    ToolCalls,
    /// The answer came to this stop string.
    Stop(String),
    /// It has the request's `max_tokens`.
    MaxTokens,
    /// With its prompt, it has the engine's `longest`.
    ContextFull,
}

/// What a request took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// All of the prompt's tokens.
    pub prompt_tokens: usize,
    /// Those of them that were in the cache, and were not read again.
    pub cached_tokens: usize,
    /// The reply's tokens, without one that ends the turn.
    pub reply_tokens: usize,
    /// Those of them that were reasoning.
    pub reasoning_tokens: usize,
    /// The tokens that speculation guessed.
    pub drafted_tokens: usize,
    /// Those of them that were right.
    pub accepted_tokens: usize,
    /// From the request to the first token, with any wait.
    pub prompt_time: Duration,
    /// From the first token to the last.
    pub reply_time: Duration,
}

#[derive(Default)]
struct Queue {
    events: VecDeque<Result<Event>>,
    /// Whether the last event has joined them.
    is_closed: bool,
    reader: Option<Waker>,
    usage: Usage,
}

#[derive(Default)]
pub(crate) struct Channel {
    queue: Mutex<Queue>,
    is_cancelled: AtomicBool,
}

impl Channel {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The events of one reply, as they come. Dropping it cancels the request.
///
/// The engine never waits for a reader: events that are not taken stay here.
pub struct Reply {
    channel: Arc<Channel>,
    /// Keeps the engine running.
    _engine: Engine,
}

/// The engine's end of a [`Reply`].
pub(crate) struct Sender(Arc<Channel>);

pub(crate) fn channel(engine: &Engine) -> (Sender, Reply) {
    let channel = Arc::<Channel>::default();
    (Sender(Arc::clone(&channel)), Reply { channel, _engine: engine.clone() })
}

impl Sender {
    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Relaxed)
    }

    pub(crate) fn report(&self, usage: Usage) {
        self.0.queue().usage = usage;
    }

    /// Nothing follows an error or the finish.
    pub(crate) fn send(&self, events: impl IntoIterator<Item = Result<Event>>) {
        let mut queue = self.0.queue();
        for event in events {
            if !queue.is_closed {
                queue.is_closed = matches!(event, Err(_) | Ok(Event::Finish(_)));
                queue.events.push_back(event);
            }
        }
        let reader = queue.reader.take();
        drop(queue);
        reader.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Sender {
    /// Even after a panic, no reader waits for ever.
    fn drop(&mut self) {
        self.send([Err(stopped())]);
    }
}

pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Internal, "the engine has stopped")
}

impl Reply {
    /// The next event without blocking, as a `Stream` of any async runtime gives it.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        let mut queue = self.channel.queue();
        if queue.events.is_empty() && !queue.is_closed {
            queue.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(queue.events.pop_front())
    }

    /// What the request has taken so far. The prompt's figures are known by the first event.
    pub fn usage(&self) -> Usage {
        self.channel.queue().usage
    }

    /// Waits for the end, and gives the answer that has not been taken yet.
    pub fn text(self) -> Result<(String, Finish)> {
        let mut answer = String::new();
        for event in self {
            match event? {
                Event::Text(text) => answer += &text,
                Event::Finish(finish) => return Ok((answer, finish)),
                _ => {}
            }
        }
        Err(Error::invalid("the reply's last event has been taken already"))
    }
}

struct Unpark(thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Iterator for Reply {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            match self.poll_next(&mut Context::from_waker(&waker)) {
                Poll::Ready(event) => return event,
                Poll::Pending => thread::park(),
            }
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.channel.is_cancelled.store(true, Relaxed);
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reply({} events waiting)", self.channel.queue().events.len())
    }
}
