//! Asks for the slabs whose turn comes next while others are multiplied.

use super::strip::Panel;
use crate::simd::prefetch;

const LINE: usize = 64;

/// What is left to ask for of one slab in each of some panels.
///
/// A kernel takes a [`step`](Self::step) in its inner loop. A burst of hints would wait for memory, and the arithmetic
/// behind it too.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    end: *const u8,
    /// From one panel's slab to the next one's.
    stride: usize,
    share: usize,
}

impl Ahead {
    /// The bytes for each of so many steps.
    pub(super) fn share(bytes: usize, steps: usize) -> usize {
        bytes.div_ceil(LINE * steps.max(1)) * LINE
    }

    #[inline(always)]
    pub(super) fn new<const P: usize>(panels: &[Panel; P], slab: usize, bytes: usize, share: usize) -> Self {
        let (next, len) = panels[0].upcoming(slab, bytes);
        let stride = panels[1 % P].upcoming(slab, bytes).0.addr().wrapping_sub(next.addr());
        Self { next, end: next.wrapping_add(len), stride, share }
    }

    #[inline(always)]
    pub(super) fn step<const P: usize>(&mut self) {
        if self.next < self.end {
            let until = self.next.wrapping_add(self.share);
            while self.next < until {
                (0..P).for_each(|p| prefetch(self.next.wrapping_add(self.stride.wrapping_mul(p))));
                self.next = self.next.wrapping_add(LINE);
            }
        }
    }
}
