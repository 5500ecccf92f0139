//! Small things that were given back, kept for the next who wants one: making any of them is a call into the kernel.

use crate::lock;
use std::collections::VecDeque;
use std::sync::Mutex;

const MOST: usize = 64;

pub(crate) struct Spares<T>(Mutex<VecDeque<T>>);

impl<T> Spares<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    /// The newest that suits.
    pub(crate) fn take(&self, suits: impl Fn(&T) -> bool) -> Option<T> {
        let mut all = lock(&self.0);
        all.iter().rposition(suits).and_then(|index| all.remove(index))
    }

    /// Gives back the oldest if there are then too many, for the caller to destroy.
    #[must_use]
    pub(crate) fn keep(&self, spare: T) -> Option<T> {
        let mut all = lock(&self.0);
        all.push_back(spare);
        if all.len() > MOST { all.pop_front() } else { None }
    }
}

#[test]
fn the_oldest_go_and_the_newest_serve() {
    let spares = Spares::new();
    assert_eq!(Vec::from_iter((0..MOST + 2).filter_map(|spare| spares.keep(spare))), [0, 1]);
    assert_eq!([0; 3].map(|_| spares.take(|&spare| spare < 4)), [Some(3), Some(2), None]);
}
