//! What a training loop needs besides [gradients](crate::Value::gradients): optimizers, clipping, schedules and batches.
//!
//! Optimizers add their work to a graph, and change its [`State`](crate::State)s in place. The learning rate and the
//! step's number are data, so one compiled graph serves a whole run.

mod batches;
mod optimizers;
mod schedule;

pub use batches::Batches;
pub use optimizers::{AdamW, Sgd, clip_by_norm};
pub use schedule::{Decay, Schedule};
