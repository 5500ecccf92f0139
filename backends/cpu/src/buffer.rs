//! Buffers, which keep weights packed in panels and show only the standard layout.

use crate::kernels::matmul::Packing;
use crate::region::Region;
use crate::topology::Topology;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use tensorite_base::{Buffer, Result, Source, TensorType, ensure};

/// With less than this of a matrix for each node, a huge page would often lie on the wrong one.
const LEAST_SHARE_IN_HUGE_PAGES: usize = 8 << 20;

pub(crate) struct CpuBuffer {
    size: usize,
    topology: Arc<Topology>,
    contents: RwLock<Contents>,
}

pub(crate) struct Contents {
    pub bytes: Region,
    /// The packed ranges, by their start. They never overlap.
    packed: BTreeMap<usize, Packed>,
}

/// Whole panels, one after another.
#[derive(Clone, Copy)]
pub(crate) struct Packed {
    pub packing: Packing,
    pub len: usize,
}

impl CpuBuffer {
    pub(crate) fn new(size: usize, topology: Arc<Topology>) -> Result<Self> {
        let bytes = Region::new(size)?;
        topology.memory_node.into_iter().for_each(|node| bytes.prefer_node(node));
        Ok(Self { size, topology, contents: RwLock::new(Contents { bytes, packed: BTreeMap::new() }) })
    }

    // Any bytes are valid contents, so a lock that a panic poisoned is still good.
    pub(crate) fn shared(&self) -> RwLockReadGuard<'_, Contents> {
        self.contents.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn exclusive(&self) -> RwLockWriteGuard<'_, Contents> {
        self.contents.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn range(&self, offset: usize, len: usize) -> Result<Range<usize>> {
        let end = offset.saturating_add(len);
        ensure!(end <= self.size, "{len} bytes at {offset} do not fit in a buffer of {}", self.size);
        Ok(offset..end)
    }
}

impl Contents {
    /// The packed ranges that overlap `range`, with their starts.
    pub(crate) fn packed_in(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Packed)> + '_ {
        let before_end = self.packed.range(..if range.is_empty() { 0 } else { range.end }).rev();
        before_end
            .map(|(&start, &packed)| (start, packed))
            .take_while(move |(start, packed)| start + packed.len > range.start)
    }

    /// Restores the standard layout of all that overlaps `range`.
    pub(crate) fn unpack(&mut self, range: Range<usize>) {
        for (start, Packed { packing, len }) in self.packed_in(range).collect::<Vec<_>>() {
            tracing::debug!(bytes = len, "unpacking a weight");
            let mut packed = vec![0; packing.panel_bytes()];
            for panel in self.bytes[start..][..len].chunks_exact_mut(packed.len()) {
                packed.copy_from_slice(panel);
                packing.unpack(&packed, panel);
            }
            self.packed.remove(&start);
        }
    }
}

impl Buffer for CpuBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        let mut contents = self.exclusive();
        contents.unpack(range.clone());
        contents.bytes[range].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let range = self.range(offset, bytes.len())?;
        let contents = self.shared();
        bytes.copy_from_slice(&contents.bytes[range.clone()]);
        for (start, Packed { packing, len }) in contents.packed_in(range.clone()) {
            let size = packing.panel_bytes();
            let mut rows = vec![0; size];
            let first = start + offset.saturating_sub(start) / size * size;
            for panel in (first..range.end.min(start + len)).step_by(size) {
                packing.unpack(&contents.bytes[panel..][..size], &mut rows);
                let (from, to) = (panel.max(offset), (panel + size).min(range.end));
                bytes[from - offset..to - offset].copy_from_slice(&rows[from - panel..to - panel]);
            }
        }
        Ok(())
    }

    fn load_weight(&self, offset: usize, ty: TensorType, source: &dyn Source) -> Result<()> {
        let range = self.range(offset, ty.bytes()?)?;
        let mut contents = self.exclusive();
        contents.unpack(range.clone());
        let nodes = self.topology.nodes();
        let matrices = if nodes > 1 { ty.shape.iter().rev().skip(2).product::<usize>().max(1) } else { 1 };
        let huge = nodes == 1 || range.len() / matrices / nodes >= LEAST_SHARE_IN_HUGE_PAGES;
        contents.bytes.advise_huge_pages(range.clone(), huge);
        let Some(packing) = Packing::of_weight(ty) else { return source.read_at(0, &mut contents.bytes[range]) };
        let (matrix, panel) = (range.len() / matrices, packing.panel_bytes());
        let len = range.len() / panel * panel;
        contents.packed.insert(offset, Packed { packing, len });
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
