//! Turns a run's bindings into [`Memory`], holding the buffers' locks for as long as the run lasts.

use crate::buffer::{Contents, CpuBuffer};
use crate::kernels::matmul::Packing;
use crate::memory::{Memory, Storage};
use std::any::Any;
use std::ops::Range;
use std::sync::{RwLockReadGuard, RwLockWriteGuard};
use tensorite_base::{Binding, Error, Program, Result, StorageId};
use tensorite_plan::Schedule;

/// How a plan's kernels can read a storage.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Unused,
    /// In the standard layout, or packed in this way.
    Panels(Packing),
    /// In the standard layout alone.
    Standard,
}

impl Use {
    pub(crate) fn and(self, other: Self) -> Self {
        if self == Self::Unused || self == other { other } else { Self::Standard }
    }
}

/// Where a plan's storages lie, and how it uses them.
pub(crate) struct Storages {
    pub program: Program,
    pub schedule: Schedule,
    pub uses: Vec<Use>,
}

struct Bound<'a> {
    storage: StorageId,
    buffer: &'a CpuBuffer,
    range: Range<usize>,
}

enum Lock<'a> {
    Shared(RwLockReadGuard<'a, Contents>),
    Exclusive(RwLockWriteGuard<'a, Contents>),
}

impl Storages {
    /// Calls `body` with the plan's memory, after unpacking any weight that its kernels cannot read packed.
    pub(crate) fn bind<R>(&self, bindings: &[Binding], arena: &mut [u8], body: impl FnOnce(&Memory) -> R) -> Result<R> {
        self.program.check_bindings(bindings)?;
        let mut bound = Vec::with_capacity(bindings.len());
        for (storage, Binding { buffer, offset }) in self.program.externals().zip(bindings) {
            let foreign = || Error::invalid(format!("storage %{} is bound to another device's buffer", storage.0));
            let buffer = (&**buffer as &dyn Any).downcast_ref().ok_or_else(foreign)?;
            bound.push(Bound { storage, buffer, range: *offset..offset + self.program.storages()[storage.0].bytes });
        }
        // Every stream takes locks in the order of their addresses, so none can wait in a circle.
        bound.sort_by_key(|bound| std::ptr::from_ref(bound.buffer));
        let by_buffer = || bound.chunk_by(|a, b| std::ptr::eq(a.buffer, b.buffer));
        loop {
            let mut locks: Vec<_> = by_buffer().map(|group| self.lock(group)).collect();
            let mut storages = self.temporaries(arena);
            let mut groups = by_buffer().zip(&mut locks);
            match groups.try_for_each(|(group, lock)| self.attach(group, lock, &mut storages)) {
                // SAFETY: the schedule was verified when it was made, and the bindings were checked above.
                Ok(()) => return Ok(body(&unsafe { Memory::new(storages) })),
                Err(packed) => {
                    drop(locks);
                    packed.buffer.exclusive().unpack(packed.range.clone());
                }
            }
        }
    }

    fn lock<'a>(&self, group: &[Bound<'a>]) -> Lock<'a> {
        if group.iter().any(|bound| self.program.writes(bound.storage)) {
            Lock::Exclusive(group[0].buffer.exclusive())
        } else {
            Lock::Shared(group[0].buffer.shared())
        }
    }

    /// All storages, with the temporaries in their places and the others empty.
    fn temporaries<'a>(&self, arena: &'a mut [u8]) -> Vec<Storage<'a>> {
        let arena = Storage::writable(arena);
        let places = self.schedule.offsets.iter().zip(self.program.storages());
        places
            .map(|(offset, storage)| offset.map_or(arena.part(0, 0, 0), |at| arena.part(at, storage.bytes, 0)))
            .collect()
    }

    /// Fills in the storages that lie in one buffer. The error is one that must be unpacked first.
    fn attach<'a, 'b, 'c>(
        &self,
        group: &'b [Bound<'c>],
        lock: &'a mut Lock,
        storages: &mut [Storage<'a>],
    ) -> Result<(), &'b Bound<'c>> {
        let (whole, packed) = match lock {
            Lock::Shared(contents) => (Storage::read_only(&contents.bytes), self.packed_lengths(group, contents)?),
            Lock::Exclusive(contents) => {
                let packed = self.packed_lengths(group, contents)?;
                (Storage::writable(&mut contents.bytes), packed)
            }
        };
        for (bound, packed) in group.iter().zip(packed) {
            storages[bound.storage.0] = whole.part(bound.range.start, bound.range.len(), packed);
        }
        Ok(())
    }

    fn packed_lengths<'b, 'c>(&self, group: &'b [Bound<'c>], contents: &Contents) -> Result<Vec<usize>, &'b Bound<'c>> {
        let length = |bound: &'b Bound<'c>| match (
            contents.packed.overlapping(bound.range.clone()).next(),
            self.uses[bound.storage.0],
        ) {
            (None, _) | (_, Use::Unused) => Ok(0),
            (Some((own, found)), Use::Panels(packing))
                if own.start == bound.range.start && own.end <= bound.range.end && found == packing =>
            {
                Ok(own.len())
            }
            _ => Err(bound),
        };
        group.iter().map(length).collect()
    }
}
