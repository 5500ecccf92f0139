//! Which slots of the draft layer's cache hold keys.
//!
//! It has the same pages as the other layers, so it shares prefixes as they do. But it skips the steps in which guesses
//! cannot pay, and those slots keep what some other sequence left there.

use super::{PAGE, Segment};

/// For each page, a bit for each slot.
#[derive(Default)]
pub(super) struct Drafted(Vec<u64>);

const _: () = assert!(PAGE == u64::BITS as usize);

impl Drafted {
    /// Notes whether the draft layer has the segment's tokens now.
    pub(super) fn mark(&mut self, segment: &Segment, is_held: bool) {
        for at in segment.past.len()..segment.past.len() + segment.tokens.len() {
            let (page, bit) = (segment.pages[at / PAGE] as usize, at % PAGE);
            self.0.resize(self.0.len().max(page + 1), 0);
            self.0[page] = self.0[page] & !(1 << bit) | u64::from(is_held) << bit;
        }
    }

    /// The position from which it has all of the segment's past.
    pub(super) fn first(&self, segment: &Segment) -> usize {
        let len = segment.past.len();
        let after_gap = |index: usize| {
            let held = self.0.get(segment.pages[index] as usize).copied().unwrap_or(0);
            let gaps = !held & u64::MAX >> ((index + 1) * PAGE).saturating_sub(len);
            gaps.checked_ilog2().map(|bit| index * PAGE + bit as usize + 1)
        };
        (0..len.div_ceil(PAGE)).rev().find_map(after_gap).unwrap_or(0)
    }
}
