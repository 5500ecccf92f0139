//! The bytes that a running plan works on, shared among its threads.
//!
//! The plan's checker proves that what one instruction of a step writes, no other touches. It is left to each kernel
//! to give its tasks different parts of the output. Every range is checked against its storage.

use std::marker::PhantomData;
use std::ops::Range;
use tensorite_base::StorageId;

/// A slice of which each task writes a part of its own.
#[derive(Clone, Copy)]
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it hands out references only through unsafe methods, whose callers keep the threads apart.
unsafe impl<T: Send + Sync> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing else may read or write the range while the result lives.
    #[inline(always)]
    pub(crate) unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing may write the range while the result lives.
    #[inline(always)]
    unsafe fn shared_part(&self, range: Range<usize>) -> &'a [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the slice, and nobody writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

/// One storage's bytes.
#[derive(Clone, Copy)]
pub(crate) struct Storage<'a> {
    bytes: Disjoint<'a, u8>,
    writable: bool,
    /// How many bytes at the start are packed in panels.
    packed: usize,
}

impl<'a> Storage<'a> {
    pub(crate) fn read_only(bytes: &'a [u8]) -> Self {
        let bytes = Disjoint { start: bytes.as_ptr().cast_mut(), len: bytes.len(), borrow: PhantomData };
        Self { bytes, writable: false, packed: 0 }
    }

    pub(crate) fn writable(bytes: &'a mut [u8]) -> Self {
        Self { bytes: Disjoint::new(bytes), writable: true, packed: 0 }
    }

    /// `len` bytes from `offset`, of which the first `packed` are in panels.
    pub(crate) fn part(&self, offset: usize, len: usize, packed: usize) -> Self {
        assert!(offset.saturating_add(len) <= self.bytes.len);
        let bytes = Disjoint { start: self.bytes.start.wrapping_add(offset), len, borrow: PhantomData };
        Self { bytes, writable: self.writable, packed }
    }
}

/// A program's storages, bound for one run.
pub(crate) struct Memory<'a>(Vec<Storage<'a>>);

impl<'a> Memory<'a> {
    /// # Safety
    /// Only the steps of a verified schedule may use it, with bindings that their program has checked.
    pub(crate) unsafe fn new(storages: Vec<Storage<'a>>) -> Self {
        Self(storages)
    }

    /// Bytes of a step's input. An input that is also the output must be read one value or dense run at a time,
    /// and let go of before the output is written.
    #[inline(always)]
    pub(crate) fn read(&self, storage: StorageId, offset: usize, len: usize) -> &[u8] {
        // SAFETY: by the contract of `new`, no other task writes a step's inputs.
        unsafe { self.0[storage.0].bytes.shared_part(offset..offset + len) }
    }

    /// Asks for some bytes to be brought to the cache.
    #[inline(always)]
    pub(crate) fn prefetch(&self, storage: StorageId, offset: usize, len: usize) {
        let start = self.0[storage.0].bytes.start.wrapping_add(offset);
        (0..len).step_by(64).for_each(|line| crate::simd::prefetch(start.wrapping_add(line)));
    }

    /// Bytes of a step's output.
    ///
    /// # Safety
    /// No other task of the step may touch them.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, storage: StorageId, offset: usize, len: usize) -> &'a mut [u8] {
        let storage = &self.0[storage.0];
        assert!(storage.writable);
        // SAFETY: the caller answers for the other tasks, and the contract of `new` for everything else.
        unsafe { storage.bytes.part(offset..offset + len) }
    }

    /// Whether the byte at this offset belongs to a packed panel.
    #[inline(always)]
    pub(crate) fn is_packed(&self, storage: StorageId, offset: usize) -> bool {
        offset < self.0[storage.0].packed
    }
}
