//! Finds devices and runs graphs on them.
//!
//! A [`Registry`] lists [`Device`]s. A device holds [`Tensor`]s, and a [`Session`] on one or several compiles graphs
//! into [`Executable`]s and runs them. Applications use these through the crate `tensorite`.

#![deny(unsafe_code)]

mod device;
#[allow(unsafe_code, reason = "loading a plug-in runs its code")]
mod discovery;
mod executable;
mod host;
mod info;
mod listing;
mod partition;
mod profile;
mod queue;
mod registry;
mod schedule;
mod session;
mod tensor;
mod text;
#[cfg(feature = "verify")]
mod verify;

pub use device::{Device, Origin};
pub use executable::Executable;
pub use info::{Fallback, MemoryUse, RunInfo, Step};
pub use profile::Profile;
pub use registry::{Registry, Skipped};
pub use session::{ProfiledStep, Session};
pub use tensor::{Element, Tensor};
