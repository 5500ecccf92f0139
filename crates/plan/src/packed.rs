//! Which bytes of a buffer hold weights in a back end's own layout.

use std::collections::BTreeMap;
use std::ops::Range;
use tensorite_base::{Result, ensure};

/// Ranges of a buffer that never overlap, each with its packing.
#[derive(Debug)]
pub struct PackedRanges<P> {
    /// Each range's end and packing, by its start.
    by_start: BTreeMap<usize, (usize, P)>,
}

impl<P> Default for PackedRanges<P> {
    fn default() -> Self {
        Self { by_start: BTreeMap::new() }
    }
}

impl<P: Copy> PackedRanges<P> {
    /// Notes a range that overlaps no other.
    pub fn insert(&mut self, range: Range<usize>, packing: P) {
        self.by_start.insert(range.start, (range.end, packing));
    }

    /// Forgets one of the ranges.
    pub fn remove(&mut self, range: &Range<usize>) {
        self.by_start.remove(&range.start);
    }

    /// Those that overlap `range`, from the last to the first.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, P)> + '_ {
        let before_end = self.by_start.range(..if range.is_empty() { 0 } else { range.end }).rev();
        let found = before_end.map(|(&start, &(end, packing))| (start..end, packing));
        found.take_while(move |(own, _)| own.end > range.start)
    }
}

/// The whole panels of a packed range that `wanted` touches.
pub fn panels_touched(packed: &Range<usize>, panel_bytes: usize, wanted: &Range<usize>) -> Range<usize> {
    let (start, end) = (wanted.start.saturating_sub(packed.start), wanted.end.min(packed.end) - packed.start);
    packed.start + start / panel_bytes * panel_bytes..packed.start + end.next_multiple_of(panel_bytes)
}

/// The range of `len` bytes at `offset`, if a buffer of `size` holds it.
pub fn range_within(size: usize, offset: usize, len: usize) -> Result<Range<usize>> {
    let end = offset.saturating_add(len);
    ensure!(end <= size, "{len} bytes at {offset} do not fit in a buffer of {size}");
    Ok(offset..end)
}

#[test]
fn ranges_and_panels_are_found_by_their_bytes() {
    let mut packed = PackedRanges::default();
    packed.insert(10..40, 'a');
    packed.insert(40..50, 'b');
    let found = |range| String::from_iter(packed.overlapping(range).map(|(_, name)| name));
    assert_eq!([0..10, 39..41, 40..99, 20..20].map(found), ["", "ba", "b", ""]);
    assert_eq!([0..11, 25..99].map(|wanted| panels_touched(&(10..40), 10, &wanted)), [10..20, 20..40]);
}
