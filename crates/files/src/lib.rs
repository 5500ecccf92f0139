//! The one way to read a text, and the one way to write a file.
//!
//! This crate is internal: any release may change it.

#[cfg(feature = "text")]
mod text;

#[cfg(feature = "text")]
pub use text::{decode_text, read_text};
