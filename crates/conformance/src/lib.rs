//! The cases that every Tensorite back end must pass.
//!
//! A case is a small program with its data. The reference back end computes it, and a bound for each result is
//! derived from the operands. The device must stay within those bounds, change no other byte, and give the same
//! bits on every run and, unless it has the capability `threads_change_bits`, for any number of threads.
//!
//! ```
//! use tensorite_base::Backend;
//! use tensorite_conformance::{Options, run};
//!
//! let device = tensorite_reference::ReferenceBackend::new().devices()?.remove(0);
//! let mut options = Options::default();
//! options.op = Some("gelu".into());
//! let summary = run(&*device, &options, |case| println!("{}: {:?}", case.name, case.outcome))?;
//! assert!(summary.passed > 0 && summary.failed == 0);
//! # Ok::<(), tensorite_base::Error>(())
//! ```

#![forbid(unsafe_code)]

mod audit;
mod bench;
mod case;
mod cases;
mod data;
mod oracle;
mod random;
mod slack;
mod tolerance;
mod unfused;
mod workers;

// For the runtime's debug mode.
#[doc(hidden)]
pub use audit::{Fault, audit};

use cases::Catalog;
use std::num::NonZeroUsize;
use tensorite_base::{Device, DeviceInfo, Error, ErrorKind, Result};

/// Which cases to run, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Only the cases of this op, or of the groups `fusion`, `gradient`, `tiles`, `buffer` and `stream`.
    pub op: Option<String>,
    /// The threads of the main run. Runs with 1, 2, 3 and 7 are compared with it.
    pub threads: Option<NonZeroUsize>,
    /// Only a sample that takes seconds, for emulators and unit tests.
    pub quick: bool,
}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The device did all that was asked.
    Passed,
    /// What the device did wrong.
    Failed(String),
    /// Why the case did not run: the device declined an instruction, or memory is too small.
    Unsupported(String),
}

/// One finished case.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CaseResult {
    /// The op or group, as [`Options::op`] names it.
    pub op: &'static str,
    /// The op, then what sets the case apart. It also seeds the case's data.
    pub name: String,
    /// How it ended.
    pub outcome: Outcome,
    /// How many cases the whole run has.
    pub total: usize,
}

/// How many cases ended each way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Cases that held.
    pub passed: usize,
    /// Cases with a wrong result, an unexpected error or a panic.
    pub failed: usize,
    /// Cases that did not run.
    pub unsupported: usize,
}

impl Summary {
    /// Adds one case.
    pub fn count(&mut self, outcome: &Outcome) {
        match outcome {
            Outcome::Passed => self.passed += 1,
            Outcome::Failed(_) => self.failed += 1,
            Outcome::Unsupported(_) => self.unsupported += 1,
        }
    }
}

/// Runs the suite on a device, and reports each case as it ends. A GPU takes several at once.
///
/// A failing case is counted, not returned. The error is for an unknown op, or a device that opens no stream.
pub fn run(device: &dyn Device, options: &Options, mut on_case: impl FnMut(&CaseResult)) -> Result<Summary> {
    let entries = Catalog::chosen(options)?;
    let (mut summary, total) = (Summary::default(), entries.len());
    workers::run(device, options, entries, |op, name, outcome| {
        summary.count(&outcome);
        on_case(&CaseResult { op, name, outcome, total });
    })?;
    Ok(summary)
}

/// Whether a device's results must have the same bits for any number of threads.
///
/// ggml makes no such promise, so its back ends have the capability `threads_change_bits`. Their runs with other numbers
/// of threads are each held to the bounds instead.
#[doc(hidden)]
pub fn promises_same_bits(device: &dyn Device) -> bool {
    device.info().capability(DeviceInfo::THREADS_CHANGE_BITS).is_none()
}

/// An error that fails the case, whatever kind its cause had.
fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::Internal, message.to_string())
}
