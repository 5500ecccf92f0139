//! `tensorite._native`: the part of the Python package that is Rust. `python/tensorite` has the rest, and the stubs.
//!
//! Whatever may wait or compute does so without the interpreter's lock, through [`waiting`].

mod array;
mod devices;
mod encoder;
mod engine;
mod errors;
mod files;
mod metadata;
mod models;
mod ops;
mod tokenizer;
mod transforms;
mod tuning;
mod values;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        array::{Array, array, eval, from_bytes},
        devices::{devices, plans_compiled, set_default_device},
        encoder::Encoder,
        engine::{Engine, Events},
        files::{Gguf, load_safetensors, save_gguf, save_safetensors},
        models::{convert, is_encoder, locate},
        ops::{attention, concatenate, stack},
        tokenizer::Tokenizer,
        transforms::{Traced, trace, value_and_grad},
        tuning::finetune,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
