//! How far each pool of the cache may grow. Pools never shrink, so the devices' room is shared out beforehand.

use crate::scheduler::{Bounds, Geometry, PAGES, STATES, WINDOW_PAGES};
use tensorite_models::Room;

/// The checkpoints that are kept for prefixes, beside what running sequences need.
const CHECKPOINTS: usize = 32;
/// Pages that only hold prefixes get one part in this many of the room.
const PREFIX_SHARE: usize = 4;
/// Where no layer keeps every key, a page is only an entry of the prefix index. So many are kept.
const FREE_PAGES: usize = 1 << 14;
/// With these, slots and places in a page table still fit 32 bits.
const MOST_PAGES: usize = 1 << 20;

/// For pools that have the sizes `first`, and up to so many sequences at once, with at most `pages` in all.
pub(crate) fn bounds(
    first: [usize; 3],
    mut rooms: Vec<Room>,
    geometry: Geometry,
    sequences: usize,
    pages: Option<usize>,
) -> [Bounds; 3] {
    // A sequence needs a second state while a draft is checked, or a checkpoint is left.
    let mut wanted = [pages.unwrap_or(usize::MAX).min(MOST_PAGES), 0, 0];
    wanted[WINDOW_PAGES] = first[WINDOW_PAGES] + (sequences + CHECKPOINTS) * geometry.window_pages();
    wanted[STATES] = if geometry.is_recurrent { 2 * sequences + CHECKPOINTS } else { 0 };
    let mut all = [Bounds::default(); 3];
    for pool in [STATES, WINDOW_PAGES, PAGES] {
        // Each leaves half to those that follow, if they lie on its device.
        let share = |room: &Room| if room.costs[..pool].iter().any(|&cost| cost > 0.0) { 0.5 } else { 1.0 };
        let costly = rooms.iter().filter(|room| room.costs[pool] > 0.0);
        let fitting = costly.map(|room| (room.bytes * share(room) / room.costs[pool]) as usize).min();
        let added = wanted[pool].min(MOST_PAGES).saturating_sub(first[pool]).min(fitting.unwrap_or(usize::MAX));
        rooms.iter_mut().for_each(|room| room.bytes -= added as f32 * room.costs[pool]);
        let most = first[pool] + added;
        let kept = match pool {
            PAGES if pages.is_some() => most,
            PAGES if fitting.is_none() => FREE_PAGES,
            PAGES => most / PREFIX_SHARE,
            WINDOW_PAGES => (CHECKPOINTS * geometry.window_pages()).min(most / PREFIX_SHARE),
            _ => CHECKPOINTS.min(most / 2),
        };
        all[pool] = Bounds { first: first[pool], kept, most };
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pools_together_fit_the_fullest_device() {
        let geometry = Geometry { page: 64, window: Some(1024), is_recurrent: true };
        let rooms = vec![Room { bytes: 1e9, costs: [1e6, 5e6, 6e7] }, Room { bytes: 9e9, costs: [1e6, 0.0, 0.0] }];
        let added = bounds([64, 25, 4], rooms, geometry, 256, None).map(|pool| pool.most - pool.first);
        assert_eq!(added, [260, 52, 8]);
    }
}
