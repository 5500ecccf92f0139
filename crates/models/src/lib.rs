//! Language models on Tensorite: decoders such as Llama, Qwen, Gemma and gpt-oss, and BERT.
//!
//! A [`Model`] is a file's weights on a device, or on several as a [`Placement`] spreads them. A [`Context`] is one
//! sequence of tokens with its attention cache. An [`Encoder`] turns texts into vectors. An [`Adapter`] changes a
//! model, and a [`Trainer`] learns one from examples. [`Quality`] and [`Importance`] measure a model on a text.
//!
//! ```no_run
//! use tensorite::{Registry, gguf::Gguf};
//! use tensorite_models::{Context, ContextOptions, Logits, Model};
//!
//! let model = Model::load(&Gguf::open("model.gguf")?, &Registry::new().best()?)?;
//! let mut context = Context::new(&model, &ContextOptions::default())?;
//! let logits = context.feed(&[1, 4093, 198], Logits::Last)?;
//! assert_eq!(logits.len(), model.config().vocabulary);
//! # Ok::<(), tensorite::Error>(())
//! ```

#![forbid(unsafe_code)]

mod adapter;
mod cache;
mod config;
mod context;
mod decoder;
mod encoder;
mod importance;
mod layout;
mod loading;
mod logits;
mod model;
mod modules;
mod ngrams;
mod pieces;
mod placement;
mod plan;
mod quality;
mod ranks;
mod runner;
mod split;
mod stored;
mod training;
mod weights;

use tensorite_families::keys;

pub use adapter::Adapter;
pub use config::Config;
pub use context::{Context, ContextOptions, Logits};
pub use encoder::{Encoder, EncoderConfig, EncoderOptions, Pooling};
pub use importance::Importance;
#[doc(hidden)]
pub use logits::{check_logits, damaged_logits};
pub use model::Model;
pub use placement::{Part, Placement, PlacementOptions};
pub use quality::{Comparison, Estimate, Quality};
pub use ranks::{Ranks, Transport};
#[doc(hidden)]
pub use runner::{PAGE, PENDING, PagedRunner, Room, Segment, Variant};
pub use training::{Example, Loss, Trainer, TrainerOptions};
