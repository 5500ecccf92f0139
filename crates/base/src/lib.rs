//! Tensorite's vocabulary: data types, ops, programs and the back-end traits.
//!
//! A [`Program`] is all that a back end sees: an ordered list of [`Instruction`]s over [`View`]s of storages.
//! A [`Backend`] lists [`Device`]s, which allocate [`Buffer`]s and open [`Stream`]s that compile and run programs.

#![forbid(unsafe_code)]

mod backend;
mod cgroup;
mod codec;
mod dtype;
mod error;
mod function;
mod guid;
mod op;
mod program;
pub mod sampling;
mod shape;
mod signature;
mod view;

pub use backend::{
    Backend, Binding, Buffer, Device, DeviceInfo, DeviceKind, DeviceMemory, ExtraFunction, HostBytes, HostMemory,
    Interrupt, Limits, Plan, PlanInfo, Source, StepInfo, StepTime, Stream, StreamOptions,
};
#[doc(hidden)]
pub use cgroup::cgroup_memory;
pub use dtype::DType;
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use function::{BinaryOp, UnaryOp};
pub use guid::Guid;
pub use op::{Attention, AttentionInputs, Gives, Mask, Op, Recurrence, ReduceOp, Rope, RopeLayout};
pub use program::{Instruction, Program, Storage, StorageKind};
pub use shape::{Dims, MAX_RANK, TensorType};
pub use view::{StorageId, View};
