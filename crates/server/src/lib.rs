//! Serves one model over HTTP, with OpenAI's and Anthropic's APIs and a chat page.
//!
//! This crate is internal to Tensorite: `tensorite serve` is its interface.

#![forbid(unsafe_code)]

mod access;
mod answer;
mod anthropic;
mod body;
mod encoding;
mod error;
mod fields;
mod generation;
mod history;
mod listen;
mod metrics;
mod openai;
mod page;
mod rerank;
mod routes;
mod settings;
mod state;

pub use access::Access;
pub use listen::{Listening, Server, Signals};
pub use state::{Options, Served};
