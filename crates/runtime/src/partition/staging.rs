//! Room for the bytes that pass between slices.
//!
//! A temporary that only one slice touches stays that slice's own, for its back end to place or fuse away. A tensor is
//! used where it lies. All else gets a part of its device's staging buffer, which is used again after its last slice.

use super::Location;
use super::route::{Externals, Route, is_custom};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use tensorite_base::{Instruction, Program, StorageId};

/// Views move by multiples of this, so that they stay as aligned as they were when a device accepted them.
const ALIGNMENT: usize = 256;

/// The part of a storage that a device holds, and where.
#[derive(Clone)]
pub(super) struct Replica {
    pub(super) bytes: Range<usize>,
    pub(super) at: Location,
}

pub(super) struct Staging {
    /// By storage and device.
    replicas: BTreeMap<(StorageId, usize), Replica>,
    /// The size of each device's buffer.
    pub(super) sizes: Vec<usize>,
}

/// The bytes of a replica that are touched, and the first and last leg that touch them.
struct Use {
    bytes: Range<usize>,
    legs: [usize; 2],
}

impl Staging {
    pub(super) fn place(program: &Program, externals: &Externals, route: &Route, devices: usize) -> Self {
        let mut staging = Self { replicas: BTreeMap::new(), sizes: vec![0; devices] };
        for (index, (storage, external)) in program.storages().iter().zip(externals).enumerate() {
            if let &Some((external, home)) = external {
                let at = Location { device: home.device, external: Some(external), offset: 0 };
                staging.replicas.insert((StorageId(index), home.device), Replica { bytes: 0..storage.bytes, at });
            }
        }

        let mut uses = uses(program, externals, route);
        uses.retain(|key, _| !staging.replicas.contains_key(key));
        // Within a leg, what starts is placed before what ends is freed.
        let events = uses.iter().flat_map(|(&key, used)| [(used.legs[0], false, key), (used.legs[1], true, key)]);
        let mut free = vec![BTreeSet::new(); devices];
        let mut blocks = BTreeMap::new();
        for (_, ends, key @ (_, device)) in BTreeSet::from_iter(events) {
            if ends {
                free[device].extend(blocks.remove(&key));
                continue;
            }
            let Range { start, end } = uses[&key].bytes;
            let bytes = start / ALIGNMENT * ALIGNMENT..end;
            let size = bytes.len().div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT);
            // The smallest free block that is large enough, or a new one. Layers repeat their sizes, so this is tight.
            let top = &mut staging.sizes[device];
            let (size, offset) = free[device].range((size, 0)..).next().copied().unwrap_or((size, *top));
            free[device].remove(&(size, offset));
            *top = offset.saturating_add(size).max(*top);
            blocks.insert(key, (size, offset));
            staging.replicas.insert(key, Replica { bytes, at: Location { device, external: None, offset } });
        }
        staging
    }

    /// `None` for a temporary that is private to a slice.
    pub(super) fn replica(&self, storage: StorageId, device: usize) -> Option<Replica> {
        self.replicas.get(&(storage, device)).cloned()
    }
}

/// How each device uses each storage that is not private to a slice.
fn uses(program: &Program, externals: &Externals, route: &Route) -> BTreeMap<(StorageId, usize), Use> {
    let views =
        |leg: usize| program.instructions()[route.legs[leg].instructions.clone()].iter().flat_map(Instruction::views);
    let mut shared: Vec<_> = externals.iter().map(Option::is_some).collect();
    // No back end places the temporaries of a custom op.
    for view in program.instructions().iter().filter(|own| is_custom(own)).flat_map(Instruction::views) {
        shared[view.storage.0] = true;
    }
    let mut first_leg = vec![None; shared.len()];
    for leg in 0..route.legs.len() {
        views(leg).for_each(|view| shared[view.storage.0] |= *first_leg[view.storage.0].get_or_insert(leg) != leg);
    }

    let mut uses = BTreeMap::new();
    for (index, leg) in route.legs.iter().enumerate() {
        let touched = views(index).map(|view| (view.storage, leg.device, view.span()));
        let sent = leg.moves.iter().map(|sent| (sent.storage, sent.from, sent.bytes.clone()));
        for (storage, device, bytes) in touched.chain(sent).filter(|(storage, ..)| shared[storage.0]) {
            let used = uses.entry((storage, device)).or_insert(Use { bytes: bytes.clone(), legs: [index; 2] });
            used.bytes = used.bytes.start.min(bytes.start)..used.bytes.end.max(bytes.end);
            used.legs[1] = index;
        }
    }
    uses
}
