//! The families of decoder-only language models, as data.
//!
//! This crate is internal to Tensorite, and may change in any release.
//!
//! A family is a file in `families`. It turns a Hugging Face `config.json` into GGUF's keys, and those keys into an
//! [`Architecture`]: layers made of the shared [`blocks`], and the [`Tensor`]s that they need. `tensorite-models` builds
//! graphs from the layers and checks a file against the tensors. `tensorite-convert` fills those from safetensors.

#![forbid(unsafe_code)]

mod architecture;
pub mod blocks;
mod builder;
mod draft;
mod families;
mod folder;
#[allow(missing_docs, reason = "most methods do what their names say")]
pub mod json;
#[allow(missing_docs, reason = "most methods do what their names say")]
pub mod keys;
pub mod lora;
mod origin;
pub mod rope;
mod tensors;

pub use architecture::{Architecture, Layer};
pub use draft::DRAFT_MODULES;
pub use families::Family;
pub use folder::{Folder, MAX_VOCABULARY};
pub use origin::{Change, Origin, Storage, View};
pub use tensors::{EMBEDDING, Joint, LAYER_EMBEDDING, Need, OUTPUT, POSITION_EMBEDDING, Tensor, is_table};

use builder::Builder;
