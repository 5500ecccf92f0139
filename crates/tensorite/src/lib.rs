//! A fast tensor library for quantized models.
//!
//! Describe a computation as a [`Graph`], compile it in a [`Session`] on a [`Device`], bind [`Tensor`]s to it, and
//! run it as often as you like. Shapes are written outermost first, as in NumPy.
//!
//! ```
//! # #[cfg(feature = "cpu")] {
//! use tensorite::{DType, Graph, Registry, Session, Tensor};
//!
//! // y = x · wᵀ
//! let graph = Graph::new();
//! let x = graph.input("x", DType::F32, &[1, 3])?;
//! let w = graph.input("w", DType::F32, &[2, 3])?;
//! graph.output("y", x.linear(w)?)?;
//!
//! let device = Registry::new().best()?;
//! let mut session = Session::new(&device)?;
//! let mut product = session.compile(&graph)?;
//! product.bind("x", &Tensor::from_slice(&device, &[1, 3], &[1.0f32, 2.0, 3.0])?)?;
//! product.bind("w", &Tensor::from_slice(&device, &[2, 3], &[1.0f32, 0.0, 1.0, 0.0, 10.0, 0.0])?)?;
//! session.run(&mut product)?;
//!
//! assert_eq!(session.read::<f32>(product.output("y")?)?, [4.0, 20.0]);
//! # }
//! # Ok::<(), tensorite::Error>(())
//! ```
//!
//! # Features
//!
//! | Feature | Device | |
//! |---|---|---|
//! | `cpu` (default) | `cpu` | Tuned kernels for the host's processor, chosen at run time |
//! | `cuda` | `cuda0`, ... | NVIDIA GPUs. Building its kernels needs nvcc; running them, only the driver |
//! | `vulkan` | `vulkan0`, ... | Any vendor's GPUs. Building its shaders needs a C++ compiler; running them, a driver |
//! | `reference` | `reference` | Plain loops with `f64` sums, to check other devices against. Adds `Session::set_verify` |
//!
//! For training, see [`Value::gradients`] and [`train`].
//!
//! A [`Lazy`] array builds and runs its graph by itself, and reads like NumPy. An [`Array`] holds values on the host.
//! The features `ndarray` and `safetensors` add conversions to it.

// The exceptions map a file and load plug-ins.
#![deny(unsafe_code)]

mod array;
pub mod guids;
mod lazy;
mod registry;
#[cfg(feature = "safetensors")]
mod safetensors;
pub mod train;

#[cfg(feature = "safetensors")]
pub use self::safetensors::Safetensors;
pub use array::Array;
pub use half::{bf16, f16};
pub use lazy::{Axes, Evaluator, Index, Lazy, Traced, compile, grad, value_and_grad};
pub use registry::Registry;
pub use tensorite_base::{
    Attention, BinaryOp, DType, DeviceInfo, DeviceKind, DeviceMemory, Dims, Error, ErrorKind, Gives, Guid, Limits,
    MAX_RANK, Mask, Op, Recurrence, ReduceOp, Result, Rope, RopeLayout, Source, StepInfo, StepTime, StreamOptions,
    TensorType, UnaryOp, ensure,
};
pub use tensorite_gguf as gguf;
#[doc(hidden)]
pub use tensorite_graph::without_line;
pub use tensorite_graph::{CustomOp, Graph, Operand, Padding, Port, Resize, Role, Sequences, State, Value, Window};
#[doc(hidden)]
pub use tensorite_runtime::HostFloats;
pub use tensorite_runtime::{
    Device, Element, Executable, Fallback, MemoryUse, Origin, Profile, ProfiledStep, RunInfo, Session, Skipped, Step,
    Tensor,
};

#[cfg(all(doctest, feature = "cpu"))]
#[doc = include_str!("../../../docs/guide.md")]
struct Guide;

#[cfg(all(doctest, feature = "cpu"))]
#[doc = include_str!("../../../docs/gradients.md")]
struct Gradients;

/// What a back end implements, and the programs that it is given.
pub mod backend {
    pub use tensorite_base::{
        AttentionInputs, Backend, Binding, Buffer, Device, ExtraFunction, Instruction, Interrupt, Plan, PlanInfo,
        Program, Storage, StorageId, StorageKind, Stream, View, sampling,
    };
}
