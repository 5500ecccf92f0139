//! Jinja as Transformers runs it for chat templates: Python's values, in a sandbox that cannot harm the host.
//!
//! # Why not a library
//!
//! A template comes with a downloaded model, and runs inside the host's process. MiniJinja, the usual engine, counts
//! instructions, but gives no way to bound the memory of values, the recursion that prints or compares them, or the
//! depth of dropping them and the syntax tree. A stack overflow cannot be caught. Here three rules close those ways:
//!
//! - Every string, list, dict and scope holds a lease on the render's memory, which it extends before it grows.
//! - Every loop pays steps, in the interpreter and in the built-in functions alike.
//! - Every recursion is counted, and runs on a stack of our own. A container knows its depth and refuses to get deeper
//!   than a limit. Only scopes and namespaces can form cycles, and they are emptied one by one at the end.
//!
//! Each byte of text also remembers whether it came from the input, so that messages cannot pass for the template.
//!
//! # Limits
//!
//! Past one of these, the result is an error that names it. Parsing takes up to about 200 times the source's size.
//!
//! | What | Limit |
//! |---|---|
//! | The source | 1 MiB, 100 levels of nesting, 1,000 operators in a row, names of 256 bytes |
//! | Steps | 10 million, and 20,000 for each value and 32 for each byte of the input |
//! | Memory of values | 64 MiB, and 4,096 bytes for each value and 64 for each byte of the input |
//! | A string, and the output | 2 MiB, and 256 bytes for each value and 8 for each byte of the input |
//! | Recursion | 1,000 levels, of which a macro's call takes a few; values nest 200 deep |
//! | Numbers | Integers of 128 bits, ranges of 100,000 items, formats of 400 digits |
//!
//! These are errors too: `include`, `import`, `extends` and `autoescape`; `lipsum`; the filters `filesizeformat`,
//! `pprint`, `striptags`, `urlize`, `wordwrap` and `xmlattr`; sets, bytes, `translate`, `format_map` and the methods
//! of numbers.
//!
//! This crate is internal: any release may change it.

#![forbid(unsafe_code)]

/// Returns an [`Error`] with this message.
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::Error::new(format!($($message)*))) };
}

mod budget;
mod builtins;
mod run;
mod syntax;
mod value;

pub use budget::Limits;

use serde_json::{Map, Value as Json};
use std::{fmt, thread};

/// The largest template, in bytes. The largest in use has about 150,000.
const LARGEST_SOURCE: usize = 1 << 20;

/// Holds the deepest recursion that the limits allow, also without optimisation. Only the pages in use take memory.
const STACK: usize = 16 << 20;

type Result<T> = std::result::Result<T, Error>;

/// A parsed template.
pub struct Template(Vec<syntax::Statement>);

/// What a template may read.
#[derive(Clone, Copy)]
pub struct Variables<'a> {
    /// Strings that count as the template's own words, such as `eos_token`.
    pub own: &'a [(&'a str, &'a str)],
    /// Everything else. It hides a name in `own`.
    pub input: &'a Map<String, Json>,
}

/// What a template printed.
#[derive(Debug)]
pub struct Rendered {
    /// The text.
    pub text: String,
    /// For each of its bytes, whether it stems from a string of the input.
    pub from_input: Vec<bool>,
    /// How many steps it took.
    pub steps: usize,
}

impl Template {
    /// Parses a template. Any line end is read as `\n`.
    pub fn new(source: &str) -> Result<Self> {
        if source.len() > LARGEST_SOURCE {
            fail!("it has {} bytes; the limit is {LARGEST_SOURCE}", source.len());
        }
        on_own_stack(|| syntax::parse(source).map(Self))
    }

    /// Runs the template within the limits that suit the size of the input.
    pub fn render(&self, variables: Variables) -> Result<Rendered> {
        self.render_within(variables, Limits::of(variables.input.values()))
    }

    /// Runs the template within these limits.
    pub fn render_within(&self, variables: Variables, limits: Limits) -> Result<Rendered> {
        on_own_stack(|| run::render(&self.0, variables, &budget::Budget::new(limits)))
    }
}

/// The caller's stack may be small, or nearly full.
fn on_own_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| match thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work) {
        Ok(worker) => worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(error) => fail!("its thread cannot start: {error}"),
    })
}

/// Why a template cannot be parsed or run.
#[derive(Debug)]
pub struct Error(Box<(Option<usize>, String)>);

impl Error {
    /// A message may quote a value of any size.
    const LONGEST: usize = 1000;

    fn new(mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(Self::LONGEST));
        Self(Box::new((None, message)))
    }

    /// Names the line, unless a statement further in has done so.
    fn at(mut self, line: usize) -> Self {
        self.0.0.get_or_insert(line);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            (Some(line), message) => write!(f, "line {line}: {message}"),
            (None, message) => f.write_str(message),
        }
    }
}

impl std::error::Error for Error {}
