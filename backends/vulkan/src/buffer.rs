//! Buffers, which keep weights packed and show only the standard layout.

use crate::lock;
use crate::memory::{Allocation, Purpose};
use crate::packing::Packing;
use crate::transfer::{PIECE, Transfers};
use crate::updates::Updates;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use tensorite_base::{Binding, Buffer, Result, Source, TensorType};
use tensorite_plan::{PackedRanges, panels_touched, range_within};

pub(crate) struct VulkanBuffer {
    pub memory: Allocation,
    transfers: Arc<Transfers>,
    /// The packed weights, which change only with the GPU's packing epoch.
    weights: Mutex<PackedRanges<Packing>>,
}

impl VulkanBuffer {
    pub(crate) fn new(transfers: &Arc<Transfers>, bytes: usize) -> Result<Self> {
        let mut memory = Allocation::new(&transfers.gpu, bytes, Purpose::Tensor)?;
        transfers.clear(&mut memory)?;
        Ok(Self { memory, transfers: Arc::clone(transfers), weights: Mutex::default() })
    }

    /// The packed weights that overlap `range`.
    pub(crate) fn weights_in(&self, range: &Range<usize>) -> Vec<(Range<usize>, Packing)> {
        lock(&self.weights).overlapping(range.clone()).collect()
    }

    /// Restores the standard layout of every weight that overlaps `range`.
    pub(crate) fn unpack(&self, range: &Range<usize>) -> Result<()> {
        if self.weights_in(range).is_empty() {
            return Ok(());
        }
        let mut epoch = self.memory.gpu.packing_epoch.write().unwrap_or_else(PoisonError::into_inner);
        *epoch += 1;
        // Any stream may still be reading them.
        self.memory.gpu.wait_for_all()?;
        for (weight, packing) in self.weights_in(range) {
            tracing::debug!(bytes = weight.len(), "unpacking a weight");
            self.fetch_panels(weight.clone(), packing, |start, bytes| {
                self.transfers.write(&self.memory, start, bytes)
            })?;
            lock(&self.weights).remove(&weight);
        }
        Ok(())
    }

    /// Gives whole panels to `take` in the standard layout, a batch at a time, with its offset.
    fn fetch_panels(
        &self,
        panels: Range<usize>,
        packing: Packing,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let batch = packing.batch_bytes().min(panels.len());
        let (mut packed, mut standard) = (vec![0; batch], vec![0; batch]);
        panels.clone().step_by(batch).try_for_each(|start| {
            let len = batch.min(panels.end - start);
            self.transfers.read(&self.memory, start, &mut packed[..len])?;
            packing.unpack(&packed[..len], &mut standard);
            take(start, &standard[..len])
        })
    }
}

impl Drop for VulkanBuffer {
    fn drop(&mut self) {
        if !self.memory.is_mapped() {
            lock(&self.transfers.updates).forget(self.memory.buffer);
        }
    }
}

impl Buffer for VulkanBuffer {
    fn size(&self) -> usize {
        self.memory.bytes
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.unpack(&range_within(self.size(), offset, bytes.len())?)?;
        if !self.memory.is_mapped() && Updates::can_take(offset, bytes.len()) {
            // SAFETY: the range was checked, and dropping the buffer forgets it.
            return unsafe { lock(&self.transfers.updates).add(self.memory.buffer, offset, bytes) };
        }
        self.transfers.write(&self.memory, offset, bytes)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let range = range_within(self.size(), offset, bytes.len())?;
        let _unchanged = self.memory.gpu.packing_epoch.read().unwrap_or_else(PoisonError::into_inner);
        self.transfers.read(&self.memory, offset, bytes)?;
        for (weight, packing) in self.weights_in(&range) {
            let panels = panels_touched(&weight, packing.panel_bytes(), &range);
            self.fetch_panels(panels, packing, |start, found| {
                let (from, to) = (start.max(offset), range.end.min(start + found.len()));
                bytes[from - offset..to - offset].copy_from_slice(&found[from - start..to - start]);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn load_weight(&self, offset: usize, ty: TensorType, source: &dyn Source) -> Result<()> {
        let range = range_within(self.size(), offset, ty.bytes()?)?;
        self.unpack(&range)?;
        // Pieces must be aligned, and no program can be bound at another offset.
        let packing = Packing::of_weight(ty).filter(|_| offset.is_multiple_of(Binding::ALIGNMENT));
        if let Some(packing) = packing {
            let mut epoch = self.memory.gpu.packing_epoch.write().unwrap_or_else(PoisonError::into_inner);
            *epoch += 1;
            lock(&self.weights).insert(range.clone(), packing);
        }
        let batch = packing.map_or(PIECE, Packing::batch_bytes);
        let mut standard = vec![0; batch.min(range.len())];
        let mut packed = vec![0; packing.map_or(0, |_| standard.len())];
        (0..range.len()).step_by(batch).try_for_each(|start| {
            let bytes = &mut standard[..batch.min(range.len() - start)];
            source.read_at(start, bytes)?;
            let Some(packing) = packing else { return self.transfers.write(&self.memory, offset + start, bytes) };
            packing.pack(bytes, &mut packed);
            self.transfers.write(&self.memory, offset + start, &packed[..bytes.len()])
        })
    }
}
