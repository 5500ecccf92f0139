//! Tensorite's C API. `include/tensorite.h` documents each function, and what its caller promises.
//!
//! The signatures carry those promises as types. A handle is an `Option` of a reference or of a `Box`, text is a
//! [`Text`](arguments::Text), and a result goes to an [`Out`](arguments::Out). Each is a pointer that may be null,
//! so the bodies are safe code. Every body runs inside [`status`](status::status), where panics stop.

mod arguments;
mod device;
mod registry;
mod status;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn tensorite_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
