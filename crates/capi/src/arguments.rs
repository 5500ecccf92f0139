//! Pointers and strings, on their way in and out.

use std::ffi::{CStr, CString, c_char};
use std::{marker::PhantomData, mem::MaybeUninit, path::Path, ptr::NonNull};
use tensorite::{Error, Origin, Result};

/// Where the caller wants a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The argument of this name, unless it is null.
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(format!("the argument `{name}` is null")))
}

/// A C string that is lent for a call. Only the C caller makes one.
#[repr(transparent)]
pub(crate) struct Text<'a>(NonNull<c_char>, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    fn bytes(self) -> &'a [u8] {
        // SAFETY: the caller passes a string that ends in a zero and outlives the call.
        unsafe { CStr::from_ptr(self.0.as_ptr()) }.to_bytes()
    }

    pub(crate) fn str(self) -> Result<&'a str> {
        let bytes = self.bytes();
        str::from_utf8(bytes).map_err(|_| Error::invalid(format!("\"{}\" is not UTF-8", bytes.escape_ascii())))
    }

    pub(crate) fn path(self) -> Result<&'a Path> {
        #[cfg(unix)]
        let path = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(self.bytes());
        #[cfg(not(unix))]
        let path = self.str()?;
        Ok(Path::new(path))
    }
}

/// The text without any zero, which would end it early.
pub(crate) fn c_string(text: impl AsRef<[u8]>) -> CString {
    CString::new(Vec::from_iter(text.as_ref().iter().copied().filter(|&byte| byte != 0))).unwrap_or_default()
}

/// On Unix a path keeps its bytes, so that the caller can open it.
pub(crate) fn c_origin(origin: &Origin) -> CString {
    match origin {
        Origin::File(path) if cfg!(unix) => c_string(path.as_os_str().as_encoded_bytes()),
        _ => c_string(origin.to_string()),
    }
}
