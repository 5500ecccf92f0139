//! Reads and writes GGUF files.
//!
//! A file is a header, which holds [`Metadata`] and a table of [`Tensor`]s, followed by the tensors' bytes.
//! [`Gguf`] reads versions 2 and 3, and [`Writer`] writes version 3. Both keep to the same [`limits`].
//! Shapes are outermost first here, the reverse of their order in the file.
//!
//! ```
//! use tensorite_base::{DType, TensorType};
//! use tensorite_gguf::{Gguf, Metadata, Writer};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("tiny.gguf");
//! let mut metadata = Metadata::new();
//! metadata.insert("general.name", "tiny");
//! let mut writer = Writer::create(&path, &metadata, [("bias", TensorType::new(DType::F32, &[1])?)])?;
//! writer.write(&1.5f32.to_le_bytes())?;
//! writer.finish()?;
//!
//! let file = Gguf::open(&path)?;
//! assert_eq!(file.metadata().require::<&str>("general.name")?, "tiny");
//! assert_eq!(file.tensor("bias").unwrap().bytes()?, 1.5f32.to_le_bytes());
//! # Ok::<(), tensorite_base::Error>(())
//! ```

// The one exception maps a file.
#![deny(unsafe_code)]

mod file;
mod header;
pub mod limits;
mod metadata;
mod sniff;
mod split;
mod tensor;
mod types;
mod value;
mod writer;

pub use file::Gguf;
pub use metadata::{FromValue, Metadata};
pub use tensor::Tensor;
pub use value::{Array, Strings, Value};
pub use writer::Writer;

/// The `general.quantization_version` of today's block layouts. A file with quantized tensors must have that key.
pub const QUANTIZATION_VERSION: u32 = 2;

const MAGIC: [u8; 4] = *b"GGUF";
