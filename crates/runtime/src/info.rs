//! What a run does and needs, for users to see.

use crate::Device;
use crate::listing::{Outline, Part};
use std::{fmt, sync::Arc};
use tensorite_base::{Op, StepInfo, TensorType};

/// How a [`Session`](crate::Session) runs a graph. It prints as a table, and [`to_dot`](Self::to_dot) draws it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunInfo {
    /// The kernel launches and the copies between devices, in order.
    pub steps: Vec<Step>,
    /// The ops that run elsewhere because their device lacks them, in order.
    pub fallbacks: Vec<Fallback>,
    /// What each of the session's devices holds, in the session's order.
    pub memory: Vec<MemoryUse>,
    pub(crate) outline: Arc<Outline>,
}

/// A kernel launch, a custom op, or a copy between devices.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The device that computes, that holds the custom op's operands, or that receives the copy.
    pub device: Device,
    /// The device that sends, if this is a copy.
    pub source: Option<Device>,
    /// What it does. Its instructions are counted in the whole graph's program.
    pub info: Arc<StepInfo>,
    pub(crate) part: Part,
}

/// An op that one device lacks and another runs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fallback {
    /// The op.
    pub op: Op,
    /// The types of its operands.
    pub inputs: Vec<TensorType>,
    /// The names of the graph's inputs, states and outputs that it touches.
    pub ports: Vec<String>,
    /// The device that lacks it.
    pub from: Device,
    /// The device that runs it.
    pub to: Device,
    /// Why, in the words of the device that lacks it.
    pub reason: String,
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types = self.inputs.iter().map(TensorType::to_string).collect::<Vec<_>>().join(", ");
        let (op, from, to) = (self.op.name(), self.from.name(), self.to.name());
        write!(f, "{op} of {types} runs on {to}, not on {from}: {}", self.reason)
    }
}

/// The bytes that a graph needs on one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The device.
    pub device: Device,
    /// The inputs that lie there, weights included.
    pub inputs: u64,
    /// The states that lie there.
    pub states: u64,
    /// The outputs that lie there.
    pub outputs: u64,
    /// Temporaries and the kernels' scratch. A session's graphs share them, so it needs only the largest.
    pub working: u64,
    /// Room for what crosses between devices. A session's graphs share this too.
    pub staging: u64,
}
