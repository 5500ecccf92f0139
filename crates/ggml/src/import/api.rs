//! The public functions of ggml 1.0 that drive a back end, with the types that its headers give them.

use crate::graph::Tensor;
use crate::host::{self, VERSION, symbol};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;
use tensorite_base::{Error, Result};

/// One of ggml's objects: a registry, device, buffer type, buffer, stream, context or graph.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(NonNull<c_void>);

// SAFETY: ggml ties no object to a thread. Those that two threads must not share, streams and graphs, have one owner.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    /// The object must be alive, and start with a `T`.
    pub(super) unsafe fn first_field<T>(self) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.0.cast().read() }
    }
}

pub(super) type RawTensor = *mut Tensor<'static>;

/// `ggml_init_params`
#[repr(C)]
pub(super) struct ContextOptions {
    pub bytes: usize,
    pub memory: *mut c_void,
    pub without_data: bool,
}

macro_rules! api {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        /// Each field is the function of that name after `ggml_`. Libraries are never unloaded, so they stay valid.
        #[derive(Clone, Copy)]
        pub(super) struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Api {
            /// # Safety
            /// The library must be ggml 1.0.
            unsafe fn of(library: &Library) -> Result<Self> {
                // SAFETY: the caller's promise.
                unsafe { Ok(Self { $($name: symbol(library, concat!("ggml_", stringify!($name)))?,)+ }) }
            }
        }
    };
}

api! {
    backend_reg_name(Handle) -> *const c_char;
    backend_reg_dev_count(Handle) -> usize;
    backend_reg_dev_get(Handle, usize) -> Option<Handle>;
    backend_reg_get_proc_address(Handle, *const c_char) -> *const c_void;

    backend_dev_name(Handle) -> *const c_char;
    backend_dev_description(Handle) -> *const c_char;
    backend_dev_type(Handle) -> c_int;
    backend_dev_memory(Handle, *mut usize, *mut usize);
    backend_dev_buffer_type(Handle) -> Handle;
    backend_dev_supports_op(Handle, RawTensor) -> bool;
    backend_dev_init(Handle, *const c_char) -> Option<Handle>;

    backend_buft_get_max_size(Handle) -> usize;
    backend_buft_get_alloc_size(Handle, RawTensor) -> usize;
    backend_buft_is_host(Handle) -> bool;
    backend_buft_alloc_buffer(Handle, usize) -> Option<Handle>;
    backend_buffer_get_base(Handle) -> usize;
    backend_buffer_clear(Handle, u8);
    backend_buffer_free(Handle);

    backend_tensor_alloc(Handle, RawTensor, usize) -> c_int;
    backend_view_init(RawTensor) -> c_int;
    backend_tensor_set(RawTensor, *const u8, usize, usize);
    backend_tensor_get(RawTensor, *mut u8, usize, usize);

    backend_guid(Handle) -> *const [u8; 16];
    backend_graph_compute(Handle, Handle) -> c_int;
    backend_free(Handle);

    init(ContextOptions) -> Option<Handle>;
    free(Handle);
    graph_overhead_custom(usize, bool) -> usize;
    new_graph_custom(Handle, usize, bool) -> Handle;
    build_forward_expand(Handle, RawTensor);
}

impl Api {
    /// The ggml that a back-end library is linked with, if it is the one that we know.
    pub(super) fn behind(backend: &Library) -> Result<Self> {
        // Unix looks for a symbol in what a library needs too. Windows does not, and has one module of each name.
        let apart = if cfg!(windows) { host::loaded_libraries().next() } else { None };
        let library = apart.as_ref().unwrap_or(backend);
        host::check(library, "the library").map_err(|error| {
            Error::unsupported(format!("only back ends of ggml {VERSION}x can be used, and {error}"))
        })?;
        // SAFETY: that was checked just now.
        unsafe { Self::of(library) }
    }
}

/// # Safety
/// The pointer must be null or a C string.
pub(super) unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned() }
}
