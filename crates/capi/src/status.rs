//! Errors, as a number to return and a message to fetch.

use crate::arguments::{Out, c_string, required};
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use tensorite::{ErrorKind, Result, without_line};
use tensorite_base::catch_panic;

/// `tensorite_status`.
pub(crate) type Status = i32;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a C function.
pub(crate) fn status(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = catch_panic(body) else { return 0 };
    // A thread that is ending, as in an `atexit` handler, has nowhere left to keep the message.
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(without_line(&error.to_string()))));
    match error.kind() {
        ErrorKind::Invalid => 1,
        ErrorKind::Unsupported => 2,
        ErrorKind::Malformed => 3,
        ErrorKind::OutOfMemory => 4,
        ErrorKind::DeviceLost => 5,
        ErrorKind::Interrupted => 6,
        ErrorKind::Io => 7,
        _ => 8,
    }
}

/// The body of a function with one result, which is not computed unless it has somewhere to go.
pub(crate) fn give<T>(out: Out<T>, name: &str, body: impl FnOnce() -> Result<T>) -> Status {
    status(|| {
        required(out, name)?.write(body()?);
        Ok(())
    })
}

/// The same for a new handle.
pub(crate) fn create<T>(out: Out<Box<T>>, name: &str, body: impl FnOnce() -> Result<T>) -> Status {
    give(out, name, || body().map(Box::new))
}

/// The same for an array and its length.
pub(crate) fn give_array<P>(
    (start, name): (Out<P>, &str),
    (count, count_name): (Out<usize>, &str),
    body: impl FnOnce() -> Result<(P, usize)>,
) -> Status {
    status(|| {
        let (start, count) = (required(start, name)?, required(count, count_name)?);
        let array = body()?;
        start.write(array.0);
        count.write(array.1);
        Ok(())
    })
}

/// An array that stays ours, for [`give_array`].
pub(crate) fn lent<T>(items: &[T]) -> (*const T, usize) {
    (items.as_ptr(), items.len())
}

/// The body of a `_free` function, which has no status to return.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    status(|| {
        drop(handle);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite::Error;

    fn last_error() -> CString {
        LAST_ERROR.with_borrow(CString::clone)
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message_of_its_own_thread() {
        assert_eq!(status(|| panic!("a\0b")), 8);
        assert_eq!(status(|| Ok(())), 0);
        assert_eq!(&*last_error(), c"panicked: ab");
        assert!(std::thread::spawn(last_error).join().unwrap().is_empty());
    }

    #[test]
    fn the_header_has_the_same_numbers() {
        use ErrorKind::*;
        let header = include_str!("../../../include/tensorite.h").replace('_', "");
        for kind in [Invalid, Unsupported, Malformed, OutOfMemory, DeviceLost, Interrupted, Io, Internal] {
            let line = format!("TENSORITEERROR{kind:?} = {}", status(|| Err(Error::new(kind, "")))).to_uppercase();
            assert!(header.contains(&line), "{line}");
        }
    }
}
