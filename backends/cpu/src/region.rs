//! Host memory: zeroed, page-aligned, and not resident until it is touched.

use bytemuck::Pod;
use memmap2::MmapMut;
use std::ops::{Deref, DerefMut, Range};
use tensorite_base::{Error, ErrorKind, Result};

const HUGE_PAGE: usize = 2 << 20;
const CACHE_LINE: usize = 64;

/// An allocation. A large one starts on a huge page's boundary.
pub(crate) struct Region {
    map: MmapMut,
    range: Range<usize>,
}

impl Region {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let slack = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let map = MmapMut::map_anon(bytes.saturating_add(slack)).map_err(|error| {
            Error::new(ErrorKind::OutOfMemory, format!("cpu: cannot allocate {bytes} bytes: {error}"))
        })?;
        let start = map.as_ptr().align_offset(slack.max(1));
        Ok(Self { map, range: start..start + bytes })
    }

    /// Makes the region at least this large, forgetting its contents if it must grow.
    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.len() {
            *self = Self::new(bytes)?;
            self.advise_huge_pages(0..bytes, true);
        }
        Ok(())
    }

    pub(crate) fn prefer_node(&self, node: usize) {
        crate::system::prefer_node(&self.map, node);
    }

    /// Huge pages suit bytes that will all be used: fewer page faults when they are filled, and fewer TLB misses ever
    /// after. Some systems give them unasked, so they can be declined too.
    pub(crate) fn advise_huge_pages(&self, range: Range<usize>, wanted: bool) {
        let whole = range.start.next_multiple_of(HUGE_PAGE)..range.end / HUGE_PAGE * HUGE_PAGE;
        if !whole.is_empty() {
            crate::system::advise_huge_pages(&self.map, self.range.start + whole.start, whole.len(), wanted);
        }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.range.clone()]
    }
}

/// Scratch memory, handed out as typed slices that each start on a cache line. They hold stale values.
pub(crate) struct Scratch<'a>(pub &'a mut [u8]);

impl<'a> Scratch<'a> {
    /// The bytes that [`take`](Self::take) uses up, or too many to allocate if that overflows.
    pub(crate) fn size<T>(count: usize) -> usize {
        // The cap is beyond any memory, and leaves room to add up the sizes of one kernel.
        let cap = usize::try_from(1u64 << 56).unwrap_or(isize::MAX as usize);
        count.saturating_mul(size_of::<T>()).min(cap).next_multiple_of(CACHE_LINE)
    }

    #[inline]
    pub(crate) fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let (taken, rest) = std::mem::take(&mut self.0).split_at_mut(Self::size::<T>(count));
        self.0 = rest;
        bytemuck::cast_slice_mut(&mut taken[..count * size_of::<T>()])
    }
}
