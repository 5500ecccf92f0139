//! Tensorite's C ABI for back ends: [`export!`] one from a library, or load one as a [`Plugin`].
//!
//! `include/tensorite_backend.h` defines the ABI. No Rust type, panic or allocator crosses it, so the two sides may
//! come from different compilers, releases or languages.
//!
//! ```no_run
//! use tensorite_base::Backend;
//! use tensorite_plugin::Plugin;
//!
//! // SAFETY: this is a library that we trust.
//! let plugin = unsafe { Plugin::load("lib/tensorite/libtensorite_cpu.so".as_ref()) }?;
//! for device in plugin.devices()? {
//!     println!("{} of {}", device.info().name, plugin.guid());
//! }
//! # Ok::<(), tensorite_base::Error>(())
//! ```

mod abi;
mod export;
mod host;
mod inspect;
mod library;
mod log;
#[cfg(test)]
mod tests;

pub use host::Plugin;

/// What [`export!`] expands to, and what the bridge to ggml opens libraries with. It is no part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::export::{Export, table};
    pub use crate::library::Inspected;
    pub use tensorite_base::Backend;
}

/// Compiles the Rust in the guide.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/backends.md")]
struct Guide;
