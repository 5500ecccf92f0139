//! How an engine works.

use tensorite::{Result, Session};
use tensorite_models::{Adapter, ContextOptions, Model};

/// How an [`Engine`](crate::Engine) works.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The most tokens in a step, the cache's type, and threads. Its `length` is only the cache's size at first.
    pub context: ContextOptions,
    /// The most tokens in a prompt and its reply. By default, the length that the model was trained for.
    pub longest: Option<usize>,
    /// The most requests that run at once; 256 by default, and never more than a step has tokens. Others wait.
    pub sequences: usize,
    /// The most tokens in the cache, of all requests and prefixes. By default, what the devices have room for.
    pub cache_tokens: Option<usize>,
    /// Adapters that a request can name. Each takes the place of any that the model has.
    pub adapters: Vec<(String, Adapter)>,
    /// Whether to guess tokens ahead and check them together, which never changes the distribution; true by default.
    pub speculate: bool,
    /// A small model with the same tokens, which makes such guesses in place of the model's own draft layer.
    pub draft: Option<Model>,
}

impl Default for EngineOptions {
    fn default() -> Self {
        let (context, adapters) = (ContextOptions::default(), Vec::new());
        Self { context, longest: None, sequences: 256, cache_tokens: None, adapters, speculate: true, draft: None }
    }
}

impl EngineOptions {
    /// Whether guesses come from the model's own layer for multi-token prediction, if it has one.
    pub(crate) fn uses_draft_layer(&self) -> bool {
        self.will_use_draft_layer(self.draft.is_some())
    }

    /// The same, while a draft model is still to be loaded.
    #[doc(hidden)]
    pub fn will_use_draft_layer(&self, has_draft: bool) -> bool {
        self.speculate && !has_draft
    }
}

/// What has just happened to an engine's session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// It was opened.
    Opened,
    /// It has run a step with some of a prompt.
    Prompt,
    /// It has run a step of replies alone.
    Generation,
}

type Watch = Box<dyn FnMut(&mut Session, Moment) + Send>;

/// What the command needs of an engine, beyond its options. They are called on the engine's thread.
#[derive(Default)]
pub struct Hooks {
    /// Loads the model again, placed for a context of this length, when one sequence alone has outgrown a GPU.
    pub reload: Option<Box<dyn FnMut(usize) -> Result<Model> + Send>>,
    /// Sees the session, to profile or verify it.
    pub watch: Option<Watch>,
    /// Makes replies wait while there is a prompt to read, so that they all start together.
    pub prompts_first: bool,
}
