//! The ggml that loaded us: finding it, checking that it is the one we know, and its log.

use crate::abi::{Buffer, BufferFunctions, BufferType};
use crate::codes::{glu, op, unary};
use crate::graph::Tensor;
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::io::Write;
use tensorite_base::{DType, Error, Result};

/// ggml changes its tables between minor versions without changing their version number.
pub(crate) const VERSION: &str = "1.0.";
/// What ggml puts before each tensor in a context.
const OBJECT_HEADER: usize = 32;
const LOG_ERROR: c_int = 4;

type Log = unsafe extern "C" fn(c_int, *const c_char, ...);
type Name = unsafe extern "C" fn(c_int) -> *const c_char;
pub(crate) type NewBuffer =
    unsafe extern "C" fn(&'static BufferType, BufferFunctions, *mut c_void, usize) -> *mut Buffer;

/// The host's functions. It outlives its plug-ins, so they stay valid.
#[derive(Clone, Copy)]
pub(crate) struct Host {
    pub new_buffer: NewBuffer,
    pub log: Option<Log>,
}

impl Host {
    /// The host, or `None` after saying why it is refused.
    pub(crate) fn find() -> Option<Self> {
        // SAFETY: this symbol is in every ggml, and is only looked for.
        let library = loaded_libraries().find(|library| unsafe { symbol::<Name>(library, "ggml_op_name") }.is_ok());
        // SAFETY: every ggml that has this function gives it this type.
        let log = library.as_ref().and_then(|library| unsafe { symbol(library, "ggml_log_internal") }.ok());
        let found = library.ok_or_else(|| Error::unsupported("the program has no shared library ggml-base"));
        let new_buffer = found.and_then(|library| {
            check(&library, "the host")?;
            // SAFETY: this is the function's type in ggml 1.0.
            unsafe { symbol(&library, "ggml_backend_buffer_init") }
        });
        let refuse = |error: &Error| write_log(log, format_args!("this plug-in needs ggml {VERSION}x, and {error}"));
        new_buffer.inspect_err(refuse).ok().map(|new_buffer| Self { new_buffer, log })
    }

    pub(crate) fn report(&self, error: impl Display) {
        write_log(self.log, error);
    }
}

fn write_log(log: Option<Log>, message: impl Display) {
    let line = format!("tensorite: {message}\n");
    match log {
        // SAFETY: the format takes one string.
        Some(log) => unsafe { log(LOG_ERROR, c"%s".as_ptr(), c_string(&line).as_ptr()) },
        // With no log to write to, this is the only way to tell the user.
        None => drop(std::io::stderr().write_all(line.as_bytes())),
    }
}

/// The text without any NUL in it.
pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

/// Where ggml may be. Python loads it without making its symbols global, so the library's name comes first.
#[cfg(unix)]
pub(crate) fn loaded_libraries() -> impl Iterator<Item = Library> {
    use libloading::os::unix;
    let names = if cfg!(target_vendor = "apple") {
        ["libggml-base.1.dylib", "libggml-base.0.dylib", "libggml-base.dylib"]
    } else {
        ["libggml-base.so.1", "libggml-base.so.0", "libggml-base.so"]
    };
    // SAFETY: with this flag nothing is loaded, so no code runs.
    let open = |name| unsafe { unix::Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.ok();
    names.into_iter().filter_map(open).chain([unix::Library::this()]).map(Library::from)
}

#[cfg(windows)]
pub(crate) fn loaded_libraries() -> impl Iterator<Item = Library> {
    use libloading::os::windows;
    let loaded = ["ggml-base.dll", "libggml-base.dll"].map(windows::Library::open_already_loaded);
    loaded.into_iter().chain([windows::Library::this()]).flatten().map(Library::from)
}

/// # Safety
/// The symbol, if there is one, must be a function of type `F`.
pub(crate) unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name) };
    found
        .map(|function| *function)
        .map_err(|_| Error::unsupported(format!("the one that was found has no function {name}")))
}

/// Compares all that can be asked of a ggml with what this crate assumes. The error calls its owner `who`.
pub(crate) fn check(library: &Library, who: &str) -> Result<()> {
    fn expect<T: PartialEq + Display>(what: impl Display, found: T, wanted: T) -> Result<()> {
        if found == wanted {
            return Ok(());
        }
        Err(Error::unsupported(format!("{what} is {found} instead of {wanted}")))
    }
    // SAFETY: the types are those of ggml.h, where strings are static or null. The tables of names are not checked
    // for range by ggml, so they are read upwards, no further than the first difference.
    unsafe {
        let text =
            |text: *const c_char| text.as_ref().map_or("none".into(), |_| CStr::from_ptr(text).to_string_lossy());
        let version = text(symbol::<unsafe extern "C" fn() -> *const c_char>(library, "ggml_version")?());
        if !version.starts_with(VERSION) {
            return Err(Error::unsupported(format!("{who} has ggml {version}")));
        }
        let overhead = symbol::<unsafe extern "C" fn() -> usize>(library, "ggml_tensor_overhead")?();
        expect(format_args!("{who}'s tensor size"), overhead.saturating_sub(OBJECT_HEADER), size_of::<Tensor>())?;

        for (what, function, codes) in [
            ("op", "ggml_op_name", op::ALL),
            ("unary op", "ggml_unary_op_name", unary::ALL),
            ("gated op", "ggml_glu_op_name", glu::ALL),
        ] {
            let name = symbol::<Name>(library, function)?;
            for &(number, wanted) in codes {
                expect(format_args!("{who}'s {what} {number}"), &*text(name(number)), wanted)?;
            }
        }

        let type_name = symbol::<Name>(library, "ggml_type_name")?;
        let type_size = symbol::<unsafe extern "C" fn(c_int) -> usize>(library, "ggml_type_size")?;
        let mut dtypes = DType::ALL.to_vec();
        dtypes.sort_by_key(|dtype| dtype.id());
        for dtype in dtypes {
            let number = dtype.id() as c_int;
            expect(format_args!("{who}'s type {number}"), &*text(type_name(number)).to_lowercase(), dtype.name())?;
            expect(format_args!("{who}'s block size of {dtype}"), type_size(number), dtype.block_bytes())?;
        }
    }
    Ok(())
}
