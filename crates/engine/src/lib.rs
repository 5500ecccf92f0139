//! Generates text for many requests at once: continuous batching over a paged KV cache, with prefixes reused and with
//! speculation.
//!
//! An [`Engine`] takes a [`Request`] from any thread, and gives a [`Reply`], which is a stream of [`Event`]s.
//!
//! ```no_run
//! use tensorite_engine::{Engine, Event, Message, Request};
//!
//! let engine = Engine::open("hf:HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! for event in engine.submit(Request::chat(&[Message::user("Name three rivers.")]))? {
//!     if let Event::Text(text) = event? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), tensorite::Error>(())
//! ```

#![forbid(unsafe_code)]

mod drafter;
mod engine;
mod job;
mod memory;
mod options;
mod processor;
mod reply;
mod request;
mod sampling;
mod scheduler;
mod shortlist;
mod speculation;
mod worker;
mod writer;

#[cfg(all(doctest, feature = "hub"))]
#[doc = include_str!("../../../docs/engine.md")]
struct Manual;

pub use engine::{Engine, Stats};
pub use options::EngineOptions;
#[doc(hidden)]
pub use options::{Hooks, Moment};
pub use processor::Processor;
pub use reply::{Event, Finish, FinishReason, Reply, Usage};
#[doc(hidden)]
pub use request::{LaidOut, check_length};
pub use request::{Prompt, Request};
pub use tensorite_text::{Chat, Grammar, Message, SamplerOptions};
