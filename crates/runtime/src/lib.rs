//! Finds devices and runs graphs on them.
//!
//! A [`Registry`] lists [`Device`]s. A device holds [`Tensor`]s, and a [`Session`] on it compiles graphs into
//! [`Executable`]s and runs them. Applications use these through the crate `tensorite`.

#![forbid(unsafe_code)]

mod executable;
mod registry;
mod session;
mod tensor;

pub use executable::Executable;
pub use registry::{Device, Origin, Registry, Skipped};
pub use session::{ProfiledStep, Session};
pub use tensor::{Element, Tensor};
