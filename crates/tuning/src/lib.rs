//! Fine-tuning: from a file of texts or chats to a LoRA adapter, with validation and checkpoints.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use tensorite::{Registry, gguf::Gguf};
//! use tensorite_tuning::{Data, Options, Progress, finetune};
//!
//! let (model, data, mut options) = (Gguf::open("model.gguf")?, Data::open("chats.jsonl")?, Options::default());
//! options.epochs = Some(2);
//! finetune(model, &Registry::new(), data, "adapter.gguf".as_ref(), &options, |progress| {
//!     if let Progress::Step(step) = progress {
//!         println!("step {} of {}: loss {}", step.number, step.steps, step.loss.mean());
//!     }
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), tensorite::Error>(())
//! ```

#![forbid(unsafe_code)]

mod batches;
mod checkpoint;
mod documents;
mod entries;
mod job;
mod options;
mod progress;
mod run;

#[doc(hidden)]
pub use checkpoint::{Identity, of_adapter, path_for as checkpoint_path};
pub use documents::{Data, Format};
pub use job::finetune;
#[doc(hidden)]
pub use job::{check_output, finetune_with, place};
pub use options::Options;
#[doc(hidden)]
pub use options::USUAL_RANK;
#[doc(hidden)]
pub use progress::Host;
pub use progress::{Progress, Start, Step};
