//! The tables through which ggml 1.0 calls a back end, as its `ggml-backend-impl.h` lays them out.
//!
//! ggml passes back the objects that it was given, alive and not null, so the signatures take references. Each
//! object's `context` has the type that this crate keeps there. Optional functions that we lack are [`Absent`].

use crate::graph::{Graph, Tensor};
use std::ffi::{c_char, c_int, c_void};

pub(crate) const API_VERSION: c_int = 3;

pub(crate) type Absent = Option<extern "C" fn()>;
pub(crate) type AbortCallback = unsafe extern "C" fn(*mut c_void) -> bool;

pub(crate) mod status {
    pub(crate) const ALLOC_FAILED: i32 = -2;
    pub(crate) const FAILED: i32 = -1;
    pub(crate) const SUCCESS: i32 = 0;
    pub(crate) const ABORTED: i32 = 1;
}

pub(crate) mod device_type {
    pub(crate) const CPU: i32 = 0;
    pub(crate) const GPU: i32 = 1;
    pub(crate) const INTEGRATED_GPU: i32 = 2;
}

pub(crate) mod usage {
    pub(crate) const WEIGHTS: i32 = 1;
    pub(crate) const COMPUTE: i32 = 2;
}

/// `ggml_backend_reg`
#[repr(C)]
pub(crate) struct Registry {
    pub api_version: c_int,
    pub name: extern "C" fn(&Self) -> *const c_char,
    pub device_count: extern "C" fn(&Self) -> usize,
    pub device: extern "C" fn(&Self, usize) -> Option<&Device>,
    pub proc_address: unsafe extern "C" fn(&Self, *const c_char) -> *const c_void,
    pub context: &'static crate::registry::Context,
}

/// `ggml_backend_feature`
#[repr(C)]
pub(crate) struct Feature {
    pub name: Option<&'static c_char>,
    pub value: Option<&'static c_char>,
}

/// `ggml_backend_device`
#[repr(C)]
pub(crate) struct Device {
    pub name: extern "C" fn(&Self) -> *const c_char,
    pub description: extern "C" fn(&Self) -> *const c_char,
    pub memory: unsafe extern "C" fn(&Self, *mut usize, *mut usize),
    pub kind: extern "C" fn(&Self) -> c_int,
    pub properties: unsafe extern "C" fn(&Self, *mut Properties),
    pub open: extern "C" fn(&'static Self, *const c_char) -> Option<Box<Stream>>,
    pub buffer_type: extern "C" fn(&'static Self) -> &'static BufferType,
    pub host_buffer_type: extern "C" fn(&'static Self) -> Option<&'static BufferType>,
    pub buffer_from_pointer: Absent,
    pub supports_op: extern "C" fn(&Self, &Tensor) -> bool,
    pub supports_buffer_type: extern "C" fn(&'static Self, *const BufferType) -> bool,
    pub offload_op: Absent,
    pub events: [Absent; 3],
    pub registry: &'static Registry,
    pub context: &'static crate::device::Context,
}

/// `ggml_backend_dev_props`
#[repr(C)]
pub(crate) struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub kind: c_int,
    pub id: *const c_char,
    pub asynchronous: bool,
    pub host_buffers: bool,
    pub buffers_from_pointers: bool,
    pub events: bool,
    pub mapped_files: bool,
}

/// `ggml_backend_buffer_type`
#[repr(C)]
pub(crate) struct BufferType {
    pub name: extern "C" fn(&Self) -> *const c_char,
    pub allocate: extern "C" fn(&'static Self, usize) -> *mut Buffer,
    pub allocate_for_tensors: Absent,
    pub alignment: extern "C" fn(&Self) -> usize,
    pub largest: extern "C" fn(&Self) -> usize,
    pub sizes: [Absent; 2],
    pub is_host: Option<extern "C" fn(&Self) -> bool>,
    pub device: &'static Device,
    pub context: usize,
}

/// `ggml_backend_buffer_i`. The host's empty buffers have none of these.
#[repr(C)]
#[derive(Default)]
pub(crate) struct BufferFunctions {
    pub free: Option<unsafe extern "C" fn(&Buffer)>,
    pub base: Option<unsafe extern "C" fn(&Buffer) -> usize>,
    pub init_tensor: Absent,
    pub fill_tensor: Absent,
    pub set_tensor: Option<unsafe extern "C" fn(&Buffer, &Tensor, *const u8, usize, usize)>,
    pub get_tensor: Option<unsafe extern "C" fn(&Buffer, &Tensor, *mut u8, usize, usize)>,
    pub strided_copies: [Absent; 2],
    pub copy_tensor: Absent,
    pub clear: Option<unsafe extern "C" fn(&Buffer, u8)>,
    pub reset: Absent,
    pub batched_copies: [Absent; 3],
}

/// `ggml_backend_buffer`. It may be another back end's, so the pointers stay raw.
#[repr(C)]
pub(crate) struct Buffer {
    pub functions: BufferFunctions,
    pub buffer_type: *const BufferType,
    pub context: *mut c_void,
    pub size: usize,
    pub usage: c_int,
}

/// `ggml_backend`
#[repr(C)]
pub(crate) struct Stream {
    pub guid: &'static [u8; 16],
    pub name: extern "C" fn(&Self) -> *const c_char,
    pub free: extern "C" fn(Box<Self>),
    pub asynchronous_copies: [Absent; 5],
    pub synchronize: Absent,
    pub plans: [Absent; 4],
    pub compute: extern "C" fn(&mut Self, &Graph) -> c_int,
    pub events: [Absent; 2],
    pub optimize: Absent,
    pub device: &'static Device,
    pub context: Box<crate::stream::Context>,
}
