//! `include/tensorite_backend.h` in Rust. The header has the rules, and a test holds the two together.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::ptr;
use tensorite_base::{DeviceKind, Error, ErrorKind, ExtraFunction, Result};

pub(crate) const VERSION: u32 = 1;
pub(crate) const ENTRY: &str = "tensorite_backend_entry";

pub(crate) type Entry = unsafe extern "C" fn(host_version: u32) -> *const Table;
pub(crate) type Interrupt = unsafe extern "C" fn(context: *mut c_void) -> bool;

/// A back end, device, buffer, stream or plan, which only the plug-in looks into.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Handle(pub *mut c_void);

// SAFETY: the ABI ties no handle to a thread.
unsafe impl Send for Handle {}
// SAFETY: sharing the address does nothing. Each call that uses it keeps the ABI's rules for threads.
unsafe impl Sync for Handle {}

impl Handle {
    pub(crate) const NULL: Self = Self(ptr::null_mut());
}

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
#[must_use]
pub(crate) struct Status(pub i32);

/// The kinds of the statuses from 1 on.
pub(crate) const ERROR_KINDS: [ErrorKind; 8] = {
    use ErrorKind::*;
    [Invalid, Unsupported, Malformed, OutOfMemory, DeviceLost, Interrupted, Io, Internal]
};

impl Status {
    pub(crate) const OK: Self = Self(0);
    const INTERNAL: Self = Self(8);

    pub(crate) fn of(error: &Error) -> Self {
        (1..).zip(ERROR_KINDS).find(|&(_, kind)| kind == error.kind()).map_or(Self::INTERNAL, |(code, _)| Self(code))
    }

    pub(crate) fn into_result(self, message: Option<String>) -> Result<()> {
        if self == Self::OK {
            return Ok(());
        }
        let message = message.unwrap_or_else(|| "the plug-in failed, and gave no reason".into());
        Err(match (1..).zip(ERROR_KINDS).find(|&(code, _)| code == self.0) {
            Some((_, kind)) => Error::new(kind, message),
            None => Error::new(ErrorKind::Internal, format!("{message} (unknown status {})", self.0)),
        })
    }
}

/// By their numbers. An unknown kind counts as the first, so that such a device is never preferred.
pub(crate) const DEVICE_KINDS: [DeviceKind; 4] =
    [DeviceKind::Software, DeviceKind::Cpu, DeviceKind::IntegratedGpu, DeviceKind::Gpu];

#[repr(C)]
pub(crate) struct BackendInfo {
    pub size: usize,
    pub backend: Handle,
    pub name: *const c_char,
    pub guid: [u8; 16],
    pub score: u64,
}

#[repr(C)]
pub(crate) struct DeviceInfo {
    pub size: usize,
    pub device: Handle,
    pub name: *const c_char,
    pub description: *const c_char,
    pub kind: u32,
    pub capabilities: *const *const c_char,
}

#[repr(C)]
pub(crate) struct StepInfo {
    pub size: usize,
    pub label: *const c_char,
    pub bytes: u64,
    pub integer_ops: u64,
    pub float_ops: u64,
    pub instructions: *const usize,
    pub instruction_count: usize,
}

#[repr(C)]
pub(crate) struct Limits {
    pub size: usize,
    pub bytes_per_second: f64,
    pub integer_ops_per_second: f64,
    pub float_ops_per_second: f64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Host {
    pub size: usize,
    pub log_enabled: unsafe extern "C" fn(u32) -> bool,
    pub log: unsafe extern "C" fn(u32, *const c_char, *const c_char),
}

#[repr(C)]
pub(crate) struct Reply {
    pub size: usize,
    pub error: unsafe extern "C" fn(*mut Self, *const c_char),
    pub backend: unsafe extern "C" fn(*mut Self, *const BackendInfo),
    pub device: unsafe extern "C" fn(*mut Self, *const DeviceInfo),
    pub step: unsafe extern "C" fn(*mut Self, *const StepInfo),
    pub plan_memory: unsafe extern "C" fn(*mut Self, usize),
    pub step_time: unsafe extern "C" fn(*mut Self, u64, u64),
    pub limits: unsafe extern "C" fn(*mut Self, *const Limits),
}

#[repr(C)]
pub(crate) struct StreamOptions {
    pub size: usize,
    pub threads: usize,
    pub fuse: u32,
    pub profile: u32,
}

#[repr(C)]
pub(crate) struct Weight {
    pub size: usize,
    pub r#type: u32,
    pub rank: u32,
    pub shape: *const usize,
    pub bytes: usize,
    pub context: *mut c_void,
    pub read: unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize) -> Status,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Table {
    pub size: usize,
    pub abi_version: u32,

    pub open: unsafe extern "C" fn(*const Host, *mut Reply) -> Status,
    pub devices: unsafe extern "C" fn(Handle, *mut Reply) -> Status,
    pub supports: unsafe extern "C" fn(Handle, *const u8, usize, *mut Reply) -> Status,
    pub allocate: unsafe extern "C" fn(Handle, usize, *mut Handle, *mut Reply) -> Status,
    pub write: unsafe extern "C" fn(Handle, usize, *const u8, usize, *mut Reply) -> Status,
    pub read: unsafe extern "C" fn(Handle, usize, *mut u8, usize, *mut Reply) -> Status,
    pub free_buffer: unsafe extern "C" fn(Handle),
    pub open_stream: unsafe extern "C" fn(Handle, *const StreamOptions, *mut Handle, *mut Reply) -> Status,
    pub compile: unsafe extern "C" fn(Handle, *const u8, usize, *mut Handle, *mut Reply) -> Status,
    pub run: unsafe extern "C" fn(Handle, Handle, *const Handle, *const usize, usize, *mut Reply) -> Status,
    pub free_plan: unsafe extern "C" fn(Handle),

    pub close: Option<unsafe extern "C" fn(Handle)>,
    pub close_device: Option<unsafe extern "C" fn(Handle)>,
    pub close_stream: Option<unsafe extern "C" fn(Handle)>,
    pub function: Option<unsafe extern "C" fn(Handle, *const c_char) -> Option<ExtraFunction>>,
    pub memory: Option<unsafe extern "C" fn(Handle, *mut u64, *mut u64) -> bool>,
    pub load_weight: Option<unsafe extern "C" fn(Handle, usize, *const Weight, *mut Reply) -> Status>,
    pub estimate: Option<unsafe extern "C" fn(Handle, *const u8, usize, *mut Reply) -> Status>,
    pub synchronize: Option<unsafe extern "C" fn(Handle, *mut Reply) -> Status>,
    pub set_interrupt: Option<unsafe extern "C" fn(Handle, Option<Interrupt>, *mut c_void)>,
    pub threads: Option<unsafe extern "C" fn(Handle) -> usize>,
    pub step_times: Option<unsafe extern "C" fn(Handle, *mut Reply)>,
    pub measure_limits: Option<unsafe extern "C" fn(Handle, *mut Reply) -> Status>,
    pub allocate_host: Option<unsafe extern "C" fn(Handle, usize, *mut *mut u8, *mut Handle, *mut Reply) -> Status>,
    pub free_host: Option<unsafe extern "C" fn(Handle)>,
}

impl Table {
    /// The functions that may not be null, which follow each other from `open` on.
    const REQUIRED: &str = "open devices supports allocate write read free_buffer open_stream compile run free_plan";

    /// A checked copy of a plug-in's table, which may be shorter or longer than ours.
    ///
    /// # Safety
    /// `table` must be null, or start with its size.
    pub(crate) unsafe fn copy_of(table: *const Self) -> Result<Self> {
        if table.is_null() {
            return Err(Error::unsupported(format!("the plug-in has no table for version {VERSION} of the ABI")));
        }
        // SAFETY: by the caller.
        let table = unsafe { read_sized(table) };
        // SAFETY: every byte of the copy is set, and any bytes are a number.
        let version = unsafe { (*table.as_ptr()).abi_version };
        if version != VERSION {
            let message = format!("the plug-in has version {version} of the ABI, and this release needs {VERSION}");
            return Err(Error::unsupported(message));
        }
        for (index, name) in Self::REQUIRED.split(' ').enumerate() {
            // SAFETY: this is one of the copy's functions, read as an address.
            if unsafe { *table.as_ptr().byte_add(offset_of!(Self, open)).cast::<usize>().add(index) } == 0 {
                return Err(Error::malformed(format!("the plug-in lacks the required function `{name}`")));
            }
        }
        // SAFETY: all other fields may be zero.
        Ok(unsafe { table.assume_init() })
    }
}

/// What we know of a struct that the other side filled, with zeros for the fields that the other side does not know.
///
/// # Safety
/// `from` must point to a struct that starts with its size.
pub(crate) unsafe fn read_sized<T>(from: *const T) -> MaybeUninit<T> {
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: no more is copied than either struct has. Only whole words are, so no address is cut in two.
    unsafe {
        let words = from.cast::<usize>().read().min(size_of::<T>()) / size_of::<usize>();
        ptr::copy_nonoverlapping(from.cast::<usize>(), copy.as_mut_ptr().cast(), words);
    }
    copy
}

/// A copy of the other side's string. Null is the empty one.
///
/// # Safety
/// `text` must be null, or end with a zero byte.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    // SAFETY: by the caller.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned() }
}

/// A string for the other side, without any zero byte, which would end it early.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

/// The other side's array, which may be null if it is empty.
///
/// # Safety
/// Unless `len` is zero, as [`std::slice::from_raw_parts`].
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: by the caller.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}
