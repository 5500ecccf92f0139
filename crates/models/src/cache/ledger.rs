//! Which of a sequence's past a cache still holds, and where the next batch goes. It knows no device.
//!
//! A ring loses old keys, and a recurrent state cannot be undone. After a rewind, a context therefore goes on from the
//! latest point that all its layers can reach, and reads the tokens from there again.

use super::{SNAPSHOTS, Window};
use crate::runner::step::{STATES, WINDOW_KEYS};

/// The recurrent layers' states after some number of tokens.
#[derive(Clone, Copy)]
struct Snapshot {
    slot: usize,
    position: usize,
    /// Whether a batch of several tokens starts or ends here. Turns and drafts do, and those are what is rewound to.
    is_boundary: bool,
}

pub(crate) struct Ledger {
    pub(crate) window: Option<Window>,
    /// The first position that the rings still hold.
    oldest: usize,
    /// In the order of their positions. `None` if no layer is recurrent.
    snapshots: Option<Vec<Snapshot>>,
}

impl Ledger {
    pub(crate) fn new(window: Option<Window>, is_recurrent: bool) -> Self {
        Self { window, oldest: 0, snapshots: is_recurrent.then(Vec::new) }
    }

    /// How many of a sequence's first `len` tokens need not be read again.
    pub(crate) fn reusable(&self, len: usize) -> usize {
        let has_keys =
            |&at: &usize| self.window.is_none_or(|window| (at + 1).saturating_sub(window.len) >= self.oldest);
        let points = match &self.snapshots {
            Some(snapshots) => snapshots.iter().map(|snapshot| snapshot.position).collect(),
            None => vec![len],
        };
        points.into_iter().rev().filter(|&at| at <= len).find(has_keys).unwrap_or(0)
    }

    /// After a batch that failed, and so may have overwritten anything that it could.
    pub(crate) fn distrust(&mut self) {
        self.snapshots.iter_mut().for_each(Vec::clear);
        if self.window.is_some_and(|window| window.ring.is_some()) {
            self.oldest = usize::MAX;
        }
    }

    /// Enters a batch, and gives the graph's inputs that place it. All numbers fit, as a context's length does.
    pub(crate) fn enter(&mut self, position: usize, count: usize) -> Vec<(&'static str, Vec<i32>)> {
        let (mut inputs, positions) = (Vec::new(), position..position + count);
        let [ranges_name, slots_name, pages_name, _] = WINDOW_KEYS;
        if position == 0 {
            self.oldest = 0;
        }
        if let Some(Window { len, ring }) = self.window {
            let first_key = |at: usize| (at + 1).saturating_sub(len);
            // In a ring, keys are counted from the start of the first page that the batch sees.
            let base = ring.map_or(0, |ring| first_key(position) / ring.page * ring.page);
            let ranges = positions.clone().flat_map(|at| [first_key(at), at].map(|key| (key - base) as i32));
            inputs.push((ranges_name, ranges.collect()));
            if let Some(ring) = ring {
                self.oldest = self.oldest.max(positions.end.saturating_sub(ring.slots()));
                inputs.push((slots_name, positions.map(|at| (at % ring.slots()) as i32).collect()));
                inputs.push((
                    pages_name,
                    (0..ring.pages).map(|page| ((base / ring.page + page) % ring.pages) as i32).collect(),
                ));
            }
        }
        if let Some(snapshots) = &mut self.snapshots {
            let slots = advance(snapshots, position, count);
            inputs.extend(STATES.into_iter().skip(1).zip(slots.map(|slot| vec![slot])));
        }
        inputs
    }
}

/// The slots that a batch starts from and ends in. A state is kept by ending elsewhere, so a snapshot costs no copy.
fn advance(snapshots: &mut Vec<Snapshot>, position: usize, count: usize) -> [i32; 2] {
    snapshots.retain(|snapshot| snapshot.position <= position);
    let from = snapshots.last().map_or(-1, |latest| latest.slot as i32);
    snapshots.last_mut().into_iter().for_each(|latest| latest.is_boundary |= count > 1);
    let free = (0..SNAPSHOTS).find(|&slot| snapshots.iter().all(|snapshot| snapshot.slot != slot));
    let passing = snapshots.pop_if(|latest| !latest.is_boundary).map(|latest| latest.slot);
    let slot = passing.or(free).unwrap_or_else(|| snapshots.remove(0).slot);
    snapshots.push(Snapshot { slot, position: position + count, is_boundary: count > 1 });
    [from, slot as i32]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Ring;

    #[test]
    fn a_rewind_goes_back_to_the_edge_of_a_recent_batch() {
        let mut ledger = Ledger::new(None, true);
        for (position, count) in [(0, 8), (8, 3), (11, 1), (12, 1), (13, 4), (17, 1), (18, 1)] {
            ledger.enter(position, count);
        }
        assert_eq!([19, 18, 16, 12, 10].map(|len| ledger.reusable(len)), [19, 17, 13, 11, 0]);
    }

    #[test]
    fn a_ring_can_be_rewound_while_it_has_the_window_before_that_point() {
        let mut ledger = Ledger::new(Some(Window { len: 8, ring: Some(Ring { page: 16, pages: 2 }) }), false);
        (0..10).for_each(|batch| drop(ledger.enter(5 * batch, 5)));
        assert_eq!([50, 25, 24].map(|len| ledger.reusable(len)), [50, 25, 0]);
        ledger.distrust();
        assert_eq!(ledger.reusable(50), 0);
    }
}
