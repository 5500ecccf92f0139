//! The allocator of pages, and of slots for recurrent states.

use std::collections::BTreeSet;

/// The bounds of a [`Pool`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Bounds {
    /// What it has at first.
    pub(crate) first: usize,
    /// Up to this size, it grows sooner than forget a prefix.
    pub(crate) kept: usize,
    /// What it may grow to for running sequences.
    pub(crate) most: usize,
}

/// Numbered units of one size, each with a count of its users.
pub(super) struct Pool {
    pub(super) bounds: Bounds,
    users: Vec<u32>,
    free: BTreeSet<u32>,
}

impl Pool {
    pub(super) fn new(bounds: Bounds) -> Self {
        Self { bounds, users: vec![0; bounds.first], free: (0..bounds.first as u32).collect() }
    }

    pub(super) fn size(&self) -> usize {
        self.users.len()
    }

    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    pub(super) fn grow(&mut self, size: usize) {
        self.free.extend(self.users.len() as u32..size as u32);
        self.users.resize(size, 0);
    }

    /// The lowest free one, so that a lone sequence lies in order, and the host touches no more memory than is used.
    pub(super) fn take(&mut self) -> u32 {
        let unit = self.free.pop_first().expect("room was made");
        self.users[unit as usize] = 1;
        unit
    }

    pub(super) fn share(&mut self, unit: u32) {
        self.users[unit as usize] += 1;
    }

    pub(super) fn is_shared(&self, unit: u32) -> bool {
        self.users[unit as usize] > 1
    }

    pub(super) fn release(&mut self, unit: u32) {
        let users = &mut self.users[unit as usize];
        *users = users.checked_sub(1).expect("a unit is released once by each user");
        if *users == 0 {
            self.free.insert(unit);
        }
    }
}
