//! Tensorite's C API. `include/tensorite.h` documents each function, and what its caller promises.
//!
//! The signatures carry those promises as types. A handle is an `Option` of a reference or of a `Box`, text is a
//! [`Text`](arguments::Text), an array is [`Items`](arguments::Items), and a result goes to an [`Out`](arguments::Out).
//! Each is a pointer that may be null, so the bodies are safe code. Every body runs inside
//! [`status`](status::status), where panics stop.

mod arguments;
mod array;
mod device;
mod encoder;
mod engine;
mod gguf;
mod graph;
mod memory;
mod model;
mod ops;
mod registry;
mod sampler;
mod session;
mod status;
mod tensor;
mod tokenizer;
mod types;
mod value;

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn tensorite_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

// The header lets any thread use any handle, and several share a const one. C cannot check that, so this does.
const _: () = {
    use tensorite::{Device, Evaluator, Executable, Graph, Lazy, Registry, Session, Tensor, gguf::Gguf};
    use tensorite_engine::{Engine, Reply};
    use tensorite_models::{Context, Encoder, Model};
    use tensorite_text::{ChatTemplate, Sampler, Tokenizer};
    const fn shared<T: Send + Sync>() {}
    const fn moved<T: Send>() {}
    shared::<(Registry, Device, Tensor, Gguf, Model, Tokenizer, ChatTemplate, Engine, Sampler, Evaluator, Lazy)>();
    // The const calls on an executable or a context read a list, and touch no plan or stream.
    moved::<(Graph, Session, Executable, Context, Encoder, Reply)>();
};
