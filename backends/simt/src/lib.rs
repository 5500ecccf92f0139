//! What Tensorite's CUDA and HIP back ends share: the kernels' source, and all that lies between a program and a driver.
//!
//! A back end adds its vendor's `instructions.cuh` and a [`Driver`].
//!
//! **This crate is internal, and any release may change it.**

mod args;
mod buffer;
pub mod build;
mod courier;
mod device;
mod driver;
mod fault;
mod gpu;
mod hardware;
mod host_memory;
mod kernels;
pub mod library;
mod limits;
mod mailbox;
mod objects;
mod packing;
mod plan;
mod steps;
mod stream;

pub use device::{device, usable_devices};
pub use driver::{Driver, Graph, Handle};
pub use hardware::{Capability, Hardware};
pub use kernels::{Aligned, Images, Launch};
