//! Orders dispatches so that few barriers part them.
//!
//! The dispatches between two barriers are a wave, and run side by side. For one token most take less time than the
//! barrier does, so each joins the earliest wave that comes after all whose bytes conflict with its own.

use super::call::Touch;
use super::encoder::Dispatch;

/// How many of the latest waves may still be joined. It keeps the search linear.
const REACH: usize = 16;
/// Past this many ranges in a wave, a barrier costs less than comparing them.
const MOST_TOUCHES: usize = 256;

#[derive(Default)]
struct Wave {
    dispatches: Vec<Dispatch>,
    touches: Vec<Touch>,
}

#[derive(Default)]
pub(super) struct Waves {
    all: Vec<Wave>,
    /// How many can no longer be joined.
    closed: usize,
}

impl Waves {
    pub(super) fn add(&mut self, mut dispatch: Dispatch, touches: Vec<Touch>) {
        let (first, end) = (self.closed.max(self.all.len().saturating_sub(REACH)), self.all.len());
        let conflicts = |&wave: &usize| {
            self.all[wave].touches.iter().any(|other| touches.iter().any(|own| own.conflicts_with(other)))
        };
        let earliest = (first..end).rfind(conflicts).map_or(first, |wave| wave + 1);
        let wave = (earliest..end).find(|&wave| self.all[wave].touches.len() <= MOST_TOUCHES).unwrap_or(end);
        if wave == end {
            self.all.push(Wave::default());
            dispatch.waits = end > 0;
        }
        self.all[wave].dispatches.push(dispatch);
        self.all[wave].touches.extend(touches);
    }

    /// Makes all later dispatches wait for those so far.
    pub(super) fn close(&mut self) {
        self.closed = self.all.len();
    }

    pub(super) fn into_dispatches(self) -> Vec<Dispatch> {
        self.all.into_iter().flat_map(|wave| wave.dispatches).collect()
    }
}
