//! Buffers, which keep weights packed in panels and show only the standard layout.

use crate::kernels::matmul::Packing;
use crate::region::Region;
use crate::topology::Topology;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use tensorite_base::{Buffer, Result, Source, TensorType};
use tensorite_plan::{PackedRanges, panels_touched, range_within};

/// With less than this of a matrix for each node, a huge page would often lie on the wrong one.
const LEAST_SHARE_IN_HUGE_PAGES: usize = 8 << 20;

pub(crate) struct CpuBuffer {
    size: usize,
    topology: Arc<Topology>,
    contents: RwLock<Contents>,
}

pub(crate) struct Contents {
    pub bytes: Region,
    /// Each is whole panels, one after another.
    pub packed: PackedRanges<Packing>,
}

impl CpuBuffer {
    pub(crate) fn new(size: usize, topology: Arc<Topology>) -> Result<Self> {
        let bytes = Region::new(size)?;
        topology.memory_node.into_iter().for_each(|node| bytes.prefer_node(node));
        Ok(Self { size, topology, contents: RwLock::new(Contents { bytes, packed: PackedRanges::default() }) })
    }

    // Any bytes are valid contents, so a lock that a panic poisoned is still good.
    pub(crate) fn shared(&self) -> RwLockReadGuard<'_, Contents> {
        self.contents.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn exclusive(&self) -> RwLockWriteGuard<'_, Contents> {
        self.contents.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Contents {
    /// Restores the standard layout of all that overlaps `range`.
    pub(crate) fn unpack(&mut self, range: Range<usize>) {
        for (own, packing) in self.packed.overlapping(range).collect::<Vec<_>>() {
            tracing::debug!(bytes = own.len(), "unpacking a weight");
            let mut packed = vec![0; packing.panel_bytes()];
            for panel in self.bytes[own.clone()].chunks_exact_mut(packed.len()) {
                packed.copy_from_slice(panel);
                packing.unpack(&packed, panel);
            }
            self.packed.remove(&own);
        }
    }
}

impl Buffer for CpuBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = range_within(self.size, offset, bytes.len())?;
        let mut contents = self.exclusive();
        contents.unpack(range.clone());
        contents.bytes[range].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let range = range_within(self.size, offset, bytes.len())?;
        let contents = self.shared();
        bytes.copy_from_slice(&contents.bytes[range.clone()]);
        for (own, packing) in contents.packed.overlapping(range.clone()) {
            let size = packing.panel_bytes();
            let mut rows = vec![0; size];
            for panel in panels_touched(&own, size, &range).step_by(size) {
                packing.unpack(&contents.bytes[panel..][..size], &mut rows);
                let (from, to) = (panel.max(offset), (panel + size).min(range.end));
                bytes[from - offset..to - offset].copy_from_slice(&rows[from - panel..to - panel]);
            }
        }
        Ok(())
    }

    fn load_weight(&self, offset: usize, ty: TensorType, source: &dyn Source) -> Result<()> {
        let range = range_within(self.size, offset, ty.bytes()?)?;
        let mut contents = self.exclusive();
        contents.unpack(range.clone());
        let nodes = self.topology.nodes();
        let matrices = if nodes > 1 { ty.shape.iter().rev().skip(2).product::<usize>().max(1) } else { 1 };
        let huge = nodes == 1 || range.len() / matrices / nodes >= LEAST_SHARE_IN_HUGE_PAGES;
        contents.bytes.advise_huge_pages(range.clone(), huge);
        let Some(packing) = Packing::of_weight(ty) else { return source.read_at(0, &mut contents.bytes[range]) };
        let (matrix, panel) = (range.len() / matrices, packing.panel_bytes());
        let len = range.len() / panel * panel;
        contents.packed.insert(offset..offset + len, packing);
        let (panels, last_rows) = contents.bytes[range].split_at_mut(len);
        source.read_at(len, last_rows)?;
        crate::loading::load(
            &self.topology,
            packing,
            source,
            panels,
            if matrix.is_multiple_of(panel) { matrix } else { len },
        )
    }
}
