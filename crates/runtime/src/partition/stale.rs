//! The bytes of one storage that one device lacks.

use std::{collections::BTreeMap, ops::Range};

/// Disjoint ranges, each with the device that has its latest contents: `start` to `(end, source)`.
///
/// A change adds at most three entries and removes all others that it visits, so its amortized cost is a lookup.
#[derive(Clone, Debug, Default)]
pub(super) struct Stale(BTreeMap<usize, (usize, usize)>);

impl Stale {
    /// Whether any of these bytes is stale.
    pub(super) fn meets(&self, bytes: Range<usize>) -> bool {
        !bytes.is_empty() && self.0.range(..bytes.end).next_back().is_some_and(|(_, &(end, _))| end > bytes.start)
    }

    /// Notes that `source` has written these bytes.
    pub(super) fn insert(&mut self, bytes: Range<usize>, source: usize) {
        self.remove(bytes.clone());
        if !bytes.is_empty() {
            self.0.insert(bytes.start, (bytes.end, source));
        }
    }

    /// Makes these bytes current, and gives the parts that were not, with their sources.
    pub(super) fn remove(&mut self, bytes: Range<usize>) -> Vec<(Range<usize>, usize)> {
        if !self.meets(bytes.clone()) {
            return Vec::new();
        }
        for edge in [bytes.start, bytes.end] {
            if let Some((_, entry)) = self.0.range_mut(..edge).next_back().filter(|(_, (end, _))| *end > edge) {
                let tail = *entry;
                entry.0 = edge;
                self.0.insert(edge, tail);
            }
        }
        self.0.extract_if(bytes, |_, _| true).map(|(start, (end, source))| (start..end, source)).collect()
    }
}
