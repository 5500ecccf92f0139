//! The embedded kernels, and a launch of one.

use crate::args;
use crate::hardware::Kernels;
use bytemuck::Zeroable;
use std::ffi::CStr;
use tensorite_base::{Error, Result};

/// The driver reads an image's headers in place.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

static IMAGES: &[(Kernels, &str, &Aligned<[u8]>)] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

pub(crate) fn are_embedded() -> bool {
    !IMAGES.is_empty()
}

pub(crate) fn image(kernels: Kernels, module: &str) -> Result<&'static [u8]> {
    let found = IMAGES.iter().find(|image| (image.0, image.1) == (kernels, module));
    found
        .map(|image| &image.2.0)
        .ok_or_else(|| Error::unsupported(format!("it was built without the {kernels} kernels")))
}

/// A kernel: the file that it is in, and its name there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Function(pub &'static str, pub &'static CStr);

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Launch {
    pub function: Function,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub parameter: args::Launch,
}

impl Launch {
    /// A launch of one job, which wants `scratch` bytes of shared memory after its arguments.
    pub(crate) fn new<Args>(function: Function, blocks: u32, threads: u32, scratch: usize, args: u64) -> Self {
        let parameter = args::Launch { args, starts: [0, u32::MAX, u32::MAX, u32::MAX], ..Zeroable::zeroed() };
        Self { function, blocks, threads, shared_bytes: (Self::args_bytes::<Args>() + scratch) as u32, parameter }
    }

    /// The shared memory that a block's copy of its arguments takes.
    pub(crate) const fn args_bytes<Args>() -> usize {
        size_of::<Args>().next_multiple_of(128)
    }
}
