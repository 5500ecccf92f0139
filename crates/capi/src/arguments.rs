//! Pointers and strings, on their way in and out.

use bytemuck::Pod;
use std::ffi::{CStr, CString, c_char};
use std::{alloc::Layout, marker::PhantomData, mem::MaybeUninit, path::Path, ptr::NonNull, slice};
use tensorite::{Error, MAX_RANK, Origin, Result, ensure};

/// Where the caller wants a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// The argument of this name, unless it is null.
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Error::invalid(format!("the argument `{name}` is null")))
}

/// A C string that is lent for a call. Only the C caller makes one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Text<'a>(NonNull<c_char>, PhantomData<&'a CStr>);

impl<'a> Text<'a> {
    fn bytes(self) -> &'a [u8] {
        // SAFETY: the caller passes a string that ends in a zero and outlives the call.
        unsafe { CStr::from_ptr(self.0.as_ptr()) }.to_bytes()
    }

    pub(crate) fn str(self) -> Result<&'a str> {
        utf8(self.bytes())
    }

    pub(crate) fn path(self) -> Result<&'a Path> {
        #[cfg(unix)]
        let path = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(self.bytes());
        #[cfg(not(unix))]
        let path = self.str()?;
        Ok(Path::new(path))
    }
}

/// The error shows where the text goes wrong, since it may be a whole book.
pub(crate) fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|error| {
        let (at, rest) = (error.valid_up_to(), &bytes[error.valid_up_to()..]);
        Error::invalid(format!("the text is not UTF-8 at byte {at}: \"{}\"", rest[..rest.len().min(16)].escape_ascii()))
    })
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

/// The start of an array that the C caller lends for a call.
#[repr(transparent)]
pub(crate) struct Items<'a, T>(*const T, PhantomData<&'a T>);

impl<T> Clone for Items<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Items<'_, T> {}

impl<'a, T> Items<'a, T> {
    /// # Safety
    ///
    /// Unless it is null, `start` has as many values as will be taken, and they do not change during `'a`.
    pub(crate) unsafe fn new(start: *const T) -> Self {
        Self(start, PhantomData)
    }

    /// The array, given the count that the caller passed with it. An empty one may be null.
    pub(crate) fn take(self, count: usize, name: &str) -> Result<&'a [T]> {
        let start = checked(self.0.cast_mut(), count, name)?;
        // SAFETY: it is aligned and not null, and the caller promises this many values for the length of the call.
        Ok(unsafe { slice::from_raw_parts(start.as_ptr(), count) })
    }
}

impl<'a> Items<'a, usize> {
    /// A number for each axis. A wrong count is refused before anything is read.
    pub(crate) fn axes(self, count: usize, name: &str) -> Result<&'a [usize]> {
        ensure!(count <= MAX_RANK, "the argument `{name}` has {count} axes, and the limit is {MAX_RANK}");
        self.take(count, name)
    }
}

impl<'h, T> Items<'_, Option<&'h T>> {
    /// An array of handles, none of which may be null.
    pub(crate) fn handles(self, count: usize, name: &str) -> Result<Vec<&'h T>> {
        let handles = self.take(count, name)?.iter().enumerate();
        handles.map(|(index, &handle)| required(handle, &format!("{name}[{index}]"))).collect()
    }
}

/// The start of an array for the call to fill. Only the C caller makes one.
#[repr(transparent)]
pub(crate) struct Room<'a, T>(*mut T, PhantomData<&'a mut T>);

impl<'a, T: Pod> Room<'a, T> {
    /// The array, zeroed, because the caller need not have initialized it.
    pub(crate) fn take(self, count: usize, name: &str) -> Result<&'a mut [T]> {
        let start = checked(self.0, count, name)?;
        // SAFETY: it is aligned and not null, the caller promises room that nothing else uses, and zeros are a `T`.
        unsafe {
            start.write_bytes(0, count);
            Ok(slice::from_raw_parts_mut(start.as_ptr(), count))
        }
    }
}

fn checked<T>(start: *mut T, count: usize, name: &str) -> Result<NonNull<T>> {
    if count == 0 {
        return Ok(NonNull::dangling());
    }
    ensure!(Layout::array::<T>(count).is_ok(), "the argument `{name}` cannot have {count} items");
    ensure!(start.is_aligned(), "the argument `{name}` is not aligned to {} bytes", align_of::<T>());
    required(NonNull::new(start), name)
}

/// A struct whose first field is its own size, so that later releases can add fields. Only the C caller makes one.
#[repr(transparent)]
pub(crate) struct Versioned<'a, T>(NonNull<T>, PhantomData<&'a T>);

impl<'a, T> Versioned<'a, T> {
    pub(crate) fn get(self, name: &str) -> Result<&'a T> {
        // SAFETY: every version of the struct starts with its size.
        let (size, own) = (unsafe { self.0.cast::<usize>().read() }, size_of::<T>());
        let message = "start from the header's initializer, and use a library that is as new as the header";
        ensure!(size == own, "`{name}` gives its size as {size}, not {own}: {message}");
        // SAFETY: it is the whole of this version, and the caller lends it for the call.
        Ok(unsafe { self.0.as_ref() })
    }
}

/// What one of the header's numbers stands for, in a table that has the header's order.
pub(crate) fn choice<T: Copy>(table: &[T], number: i32, what: &str) -> Result<T> {
    let found = usize::try_from(number).ok().and_then(|index| table.get(index));
    found.copied().ok_or_else(|| Error::invalid(format!("this version does not know the {what} {number}")))
}
