//! What is served, and what all requests share.

use crate::error::{Refusal, Result};
use crate::{Access, body, encoding::Encoding, metrics::Metrics, settings::Generator};
use axum::http::StatusCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tensorite_engine::{Engine, SamplerOptions};
use tensorite_models::Encoder;
use tensorite_text::Tokenizer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The model behind a server.
pub enum Served {
    /// One that chats and continues texts.
    Generator {
        /// What runs it.
        engine: Engine,
        /// For the settings that a request leaves out.
        sampling: SamplerOptions,
        /// Whether it reasons where a request does not say. By default, as its template does.
        thinks: Option<bool>,
    },
    /// One that embeds or reranks.
    Encoder {
        /// What runs it.
        encoder: Box<Encoder>,
        /// Its tokenizer.
        tokenizer: Box<Tokenizer>,
        /// The most tokens in a text.
        longest: usize,
    },
}

/// How a server works.
pub struct Options {
    /// The model's name in replies.
    pub name: String,
    /// Who may call.
    pub access: Access,
    /// The most replies that run or wait.
    pub places: usize,
    /// How long a client may take to send a request, or to take more of a reply.
    pub timeout: Duration,
}

enum Model {
    Generator(Generator),
    Encoder(Encoding),
}

pub(crate) struct App {
    pub(crate) options: Options,
    pub(crate) metrics: Metrics,
    pub(crate) started: u64,
    /// A permit for each byte of the bodies that are not yet parsed.
    pub(crate) body_bytes: Arc<Semaphore>,
    places: Arc<Semaphore>,
    model: Model,
}

impl App {
    pub(crate) fn new(served: Served, options: Options) -> Self {
        let model = match served {
            Served::Generator { engine, sampling, thinks } => {
                Model::Generator(Generator::new(engine, sampling, thinks))
            }
            Served::Encoder { encoder, tokenizer, longest } => {
                Model::Encoder(Encoding::new(encoder, tokenizer, longest))
            }
        };
        let [places, body_bytes] = [options.places, body::ALL_BODIES].map(|count| Arc::new(Semaphore::new(count)));
        Self { options, metrics: Metrics::default(), started: now(), body_bytes, places, model }
    }

    pub(crate) fn generator(&self) -> Result<&Generator> {
        match &self.model {
            Model::Generator(generator) => Ok(generator),
            Model::Encoder(_) => Err(Refusal::invalid("this server's model embeds or reranks, and writes no text")),
        }
    }

    pub(crate) fn encoding(&self) -> Result<&Encoding> {
        match &self.model {
            Model::Encoder(encoding) => Ok(encoding),
            Model::Generator(_) => Err(Refusal::invalid(
                "this server's model writes text: serve an embedder or a reranker, or this one with --embeddings",
            )),
        }
    }

    pub(crate) fn longest(&self) -> usize {
        match &self.model {
            Model::Generator(generator) => generator.engine.longest(),
            Model::Encoder(encoding) => encoding.longest,
        }
    }

    pub(crate) fn health(&self) -> Result<()> {
        let health = match &self.model {
            Model::Generator(generator) => generator.engine.health(),
            Model::Encoder(encoding) => encoding.health(),
        };
        health.map_err(|error| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error))
    }

    /// Takes a place for each of a request's replies, until the permit is dropped.
    pub(crate) fn admit(&self, replies: usize) -> Result<OwnedSemaphorePermit> {
        self.health()?;
        let most = self.options.places;
        if replies > most {
            return Err(Refusal::invalid(format!(
                "the request asks for {replies} replies, and the queue holds {most}"
            )));
        }
        let full = |_| Refusal::busy(format!("the queue of {most} requests is full"));
        Arc::clone(&self.places).try_acquire_many_owned(replies as u32).map_err(full)
    }

    pub(crate) fn places_taken(&self) -> usize {
        self.options.places - self.places.available_permits()
    }
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
