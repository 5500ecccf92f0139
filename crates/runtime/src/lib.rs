//! Finds devices and runs graphs on them.
//!
//! **This crate is internal, and any release may change it.** What the crate `tensorite` exports of it is promised there.
//!
//! A [`Registry`] lists [`Device`]s. A device holds [`Tensor`]s, and a [`Session`] on one or several compiles graphs
//! into [`Executable`]s and runs them.

#![deny(unsafe_code)]

mod device;
#[allow(unsafe_code, reason = "loading a plug-in runs its code")]
mod discovery;
mod executable;
mod expansion;
mod host;
mod host_floats;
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
pub use host_floats::HostFloats;
pub use info::{Fallback, MemoryUse, RunInfo, Step};
pub use profile::{Profile, ProfiledStep};
pub use registry::{Registry, Skipped};
pub use session::Session;
pub use tensor::{Element, Tensor};
