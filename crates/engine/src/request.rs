//! What is asked of an engine.

use std::fmt;
use tensorite::{Result, ensure};
use tensorite_text::{Chat, Grammar, Message, ReplyParser, SamplerOptions};

/// What a reply follows.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a request has one, and a box would burden every caller")]
pub enum Prompt {
    /// A conversation, which the model's template lays out.
    Chat(Chat),
    /// A text to continue. Control tokens in it are read as such.
    Text(String),
    /// Tokens to continue.
    Tokens(Vec<u32>),
    #[doc(hidden)]
    LaidOut(LaidOut),
}

/// What [`Processor::lay_out`](crate::Processor::lay_out) has made of a prompt.
#[derive(Clone)]
pub struct LaidOut {
    pub(crate) tokens: Vec<u32>,
    pub(crate) parser: ReplyParser,
}

impl fmt::Debug for LaidOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tokens.fmt(f)
    }
}

/// Fails if a prompt of so many tokens is too long for a context.
pub fn check_length(tokens: usize, longest: usize) -> Result<()> {
    ensure!(tokens <= longest, "the prompt has {tokens} tokens, but the context holds {longest}");
    Ok(())
}

/// A prompt, and how to reply to it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What the reply follows.
    pub prompt: Prompt,
    /// How tokens are chosen. By default, as [the model says](crate::Processor::sampling).
    pub sampling: Option<SamplerOptions>,
    /// The most tokens in the reply.
    pub max_tokens: Option<usize>,
    /// The answer ends before the first of these that it has. They are not looked for in reasoning or in calls of tools.
    pub stop: Vec<String>,
    /// What the answer must be: JSON of a schema, a match of an expression, or a sentence of a grammar. A chat's
    /// reasoning stays free, and its calls are held to their tools' schemas in any case.
    pub grammar: Option<Grammar>,
    /// The name of one of the [engine's adapters](crate::EngineOptions::adapters).
    pub adapter: Option<String>,
    /// Gives each token its log-probability, and so many of the likeliest tokens with theirs.
    pub log_probabilities: Option<usize>,
}

impl Request {
    /// With no limit, and the model's own way of sampling.
    pub fn new(prompt: Prompt) -> Self {
        let stop = Vec::new();
        Self { prompt, sampling: None, max_tokens: None, stop, grammar: None, adapter: None, log_probabilities: None }
    }

    /// For the assistant's next turn.
    pub fn chat(messages: &[Message]) -> Self {
        Self::new(Prompt::Chat(messages.into()))
    }
}
