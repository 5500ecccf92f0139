//! Places temporaries in one arena, so that those which are never live together share bytes.

use crate::Step;
use std::collections::{BTreeMap, BTreeSet};
use tensorite_base::{Error, ErrorKind, Program, Result, StorageKind};

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;
/// The step of a larger temporary fills a device by itself.
const MOST_RESTING_BYTES: usize = 128 << 10;

/// Gives each temporary that reaches memory an offset, and returns those with the arena's size. A small one keeps its
/// bytes for `rest` steps after its last.
pub(crate) fn place(program: &Program, steps: &[Step], rest: usize) -> Result<(Vec<Option<usize>>, usize)> {
    let storages = program.storages();
    let touched = |step: &Step| -> Vec<usize> {
        let all = step.kernel.views().into_iter().map(|view| view.storage.0);
        all.filter(|&storage| storages[storage].kind == StorageKind::Temporary).collect()
    };
    let touched: Vec<_> = steps.iter().map(touched).collect();
    let mut last_steps = vec![None; storages.len()];
    for (step, touched) in touched.iter().enumerate() {
        touched.iter().for_each(|&storage| last_steps[storage] = Some(step));
    }

    let too_large = || Error::new(ErrorKind::OutOfMemory, "the program's temporaries are larger than memory can be");
    let size =
        |storage: usize| storages[storage].bytes.max(1).checked_next_multiple_of(ALIGNMENT).ok_or_else(too_large);
    let mut arena = Arena::default();
    let mut offsets = vec![None; storages.len()];
    let mut endings = vec![Vec::new(); steps.len() + rest];
    for (step, touched) in touched.iter().enumerate() {
        for &storage in touched {
            if offsets[storage].is_none() {
                offsets[storage] = Some(arena.take(size(storage)?).ok_or_else(too_large)?);
            }
        }
        for &storage in touched {
            if let (Some(_), Some(offset)) = (last_steps[storage].take_if(|last| *last == step), offsets[storage]) {
                let bytes = size(storage)?;
                endings[step + if bytes <= MOST_RESTING_BYTES { rest } else { 0 }].push((offset, bytes));
            }
        }
        endings[step].iter().for_each(|&(offset, bytes)| arena.give_back(offset, bytes));
    }
    Ok((offsets, arena.size))
}

/// A best-fit allocator that grows at its end.
#[derive(Default)]
struct Arena {
    size: usize,
    /// Each gap's start and length.
    gaps: BTreeMap<usize, usize>,
    /// The same gaps, as length and start.
    by_length: BTreeSet<(usize, usize)>,
}

impl Arena {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        if let Some(&(length, start)) = self.by_length.range((bytes, 0)..).next() {
            self.close_gap(start);
            if length > bytes {
                self.give_back(start + bytes, length - bytes);
            }
            return Some(start);
        }
        let start = self.close_gap_before(self.size);
        self.size = start.checked_add(bytes)?;
        Some(start)
    }

    fn give_back(&mut self, offset: usize, bytes: usize) {
        let start = self.close_gap_before(offset);
        let length = offset + bytes + self.close_gap(offset + bytes) - start;
        self.gaps.insert(start, length);
        self.by_length.insert((length, start));
    }

    /// Removes the gap that starts here, and gives its length: 0 if there is none.
    fn close_gap(&mut self, start: usize) -> usize {
        let length = self.gaps.remove(&start).unwrap_or(0);
        self.by_length.remove(&(length, start));
        length
    }

    /// Removes the gap that ends here, and gives its start: `end` if there is none.
    fn close_gap_before(&mut self, end: usize) -> usize {
        match self.gaps.range(..end).next_back() {
            Some((&start, &length)) if start + length == end => end - self.close_gap(start),
            _ => end,
        }
    }
}
