//! The one way to read a text, and the one way to write a file.
//!
//! This crate is internal: any release may change it.

#![forbid(unsafe_code)]

mod draft;
mod output;
mod place;
#[cfg(feature = "text")]
mod text;

pub use output::Output;
pub use place::{is_same_file, is_stream};
#[cfg(feature = "text")]
pub use text::{decode_text, read_text};
