//! Arrays that become the caller's. They come from `malloc`, because `tensorite_free` is not told their size.

use bytemuck::Pod;
use std::{ffi::c_void, ptr::NonNull};
use tensorite::{Error, ErrorKind, Result};

unsafe extern "C" {
    safe fn malloc(bytes: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

/// A copy with its length, and a zero after it so that text is a C string.
pub(crate) fn owned<T: Pod>(items: &[T]) -> Result<(NonNull<T>, usize)> {
    let bytes = size_of_val(items) + size_of::<T>();
    let exhausted = || Error::new(ErrorKind::OutOfMemory, format!("no memory for a result of {bytes} bytes"));
    let start = NonNull::new(malloc(bytes).cast::<T>()).ok_or_else(exhausted)?;
    // SAFETY: the block is new, is aligned for any plain number, and has room for the items and one more.
    unsafe {
        start.as_ptr().copy_from_nonoverlapping(items.as_ptr(), items.len());
        start.add(items.len()).write(T::zeroed());
    }
    Ok((start, items.len()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensorite_free(memory: *mut c_void) {
    // SAFETY: the caller passes null, or what `owned` gave, once.
    unsafe { free(memory) }
}
