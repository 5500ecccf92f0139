//! The parts of a reply: reasoning, text and calls of tools.
//!
//! [`formats`] describes how each family marks them. The [`parser`] reads a reply by that description, the [`grammar`]
//! holds a reply to it, and [`write`] puts calls in a prompt by it.

mod channels;
pub(crate) mod formats;
pub(crate) mod grammar;
mod parser;
pub(crate) mod pattern;
pub(crate) mod tools;
mod variants;
pub(crate) mod write;

pub use channels::{Channel, ReplyDecoder};
pub use parser::{ReplyEvent, ReplyParser};

use formats::{Calls, Thought};
use pattern::Controls;
use tools::Tools;

/// What one reply may hold, and how it is marked.
pub(crate) struct Expected {
    pub(crate) thought: Option<&'static Thought>,
    pub(crate) calls: &'static Calls,
    pub(crate) controls: Controls,
    pub(crate) tools: Tools,
    /// Whether a grammar gives the answer's form. Such an answer is never searched for calls.
    pub(crate) is_held: bool,
}
