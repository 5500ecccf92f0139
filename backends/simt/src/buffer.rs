//! Buffers, which keep weights packed in tiles and show only the standard layout.

use crate::courier::Couriers;
use crate::gpu::lock;
use crate::objects::Allocation;
use crate::packing::Packing;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use tensorite_base::{Binding, Buffer, Result, Source, TensorType};
use tensorite_plan::{PackedRanges, panels_touched, range_within};

pub(crate) struct GpuBuffer {
    pub memory: Allocation,
    couriers: Arc<Couriers>,
    /// They change only with the GPU's packing epoch.
    packed: Mutex<PackedRanges<Packing>>,
}

impl GpuBuffer {
    pub(crate) fn new(couriers: &Arc<Couriers>, bytes: usize) -> Result<Self> {
        let memory = Allocation::new(&couriers.gpu, bytes)?;
        couriers.with(|courier| courier.clear(&memory))?;
        Ok(Self { memory, couriers: Arc::clone(couriers), packed: Mutex::default() })
    }

    fn address(&self, offset: usize) -> u64 {
        self.memory.address + offset as u64
    }

    /// The packed ranges that overlap `range`, from the last to the first.
    pub(crate) fn packed_in(&self, range: &Range<usize>) -> Vec<(Range<usize>, Packing)> {
        lock(&self.packed).overlapping(range.clone()).collect()
    }

    /// Restores the standard layout of all that overlaps `range`, and then takes it to be packed in this way.
    pub(crate) fn repack(&self, range: Range<usize>, packing: Option<Packing>) -> Result<()> {
        if packing.is_none() && self.packed_in(&range).is_empty() {
            return Ok(());
        }
        let mut epoch = self.memory.gpu.packing_epoch.write().unwrap_or_else(PoisonError::into_inner);
        *epoch += 1;
        for (own, packing) in self.packed_in(&range) {
            tracing::debug!(bytes = own.len(), "unpacking a weight");
            // Another stream may still be reading it.
            self.memory.gpu.synchronize()?;
            // SAFETY: a packed range is whole panels of this buffer.
            self.couriers.with(|courier| unsafe { courier.unpack(self.address(own.start), own.len(), packing) })?;
            lock(&self.packed).remove(&own);
        }
        if let Some(packing) = packing {
            lock(&self.packed).insert(range, packing);
        }
        Ok(())
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        // A failure is the device's loss, which its next use reports.
        drop(self.couriers.mailbox.deliver());
    }
}

impl Buffer for GpuBuffer {
    fn size(&self) -> usize {
        self.memory.bytes
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let range = range_within(self.size(), offset, bytes.len())?;
        self.repack(range, None)?;
        // SAFETY: the range was checked, and dropping the buffer delivers the mail.
        unsafe { self.couriers.write(self.address(offset), bytes) }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let range = range_within(self.size(), offset, bytes.len())?;
        let _unchanged = self.memory.gpu.packing_epoch.read().unwrap_or_else(PoisonError::into_inner);
        let packed = self.packed_in(&range);
        if let Some(to) = self.couriers.lender.address_of(&raw mut *bytes).filter(|_| packed.is_empty()) {
            // SAFETY: the range was checked.
            return unsafe { self.couriers.copy(to, self.address(offset), range.len()) };
        }
        // All is read as it lies, and then the panels that it touches are read again, unpacked.
        let panels = packed
            .into_iter()
            .map(|(own, packing)| (panels_touched(&own, packing.panel_bytes(), &range), Some(packing)));
        self.couriers.with(|courier| {
            [(range.clone(), None)].into_iter().chain(panels).try_for_each(|(part, packing)| {
                let take = |at: usize, piece: &[u8]| {
                    let start = part.start + at;
                    let (from, to) = (start.max(offset), (start + piece.len()).min(range.end));
                    bytes[from - offset..to - offset].copy_from_slice(&piece[from - start..to - start]);
                };
                // SAFETY: the part lies in this buffer, and is whole panels if it is packed.
                unsafe { courier.fetch(self.address(part.start), part.len(), packing, take) }
            })
        })
    }

    fn load_weight(&self, offset: usize, ty: TensorType, source: &dyn Source) -> Result<()> {
        // Tiles are made of aligned words, and no program can be bound at another offset.
        let packing = Packing::of_weight(ty).filter(|_| offset.is_multiple_of(Binding::ALIGNMENT));
        let range = range_within(self.size(), offset, ty.bytes()?)?;
        self.repack(range.clone(), packing)?;
        let mut is_usable = true;
        self.couriers.with(|courier| {
            // SAFETY: the range was checked, and a weight has a packing only if it is whole panels.
            let sent = unsafe { courier.send(source, self.address(offset), range.len(), packing) };
            is_usable = courier.has_packed_well()?;
            sent
        })?;
        // Its rows can still be read. A product packs it again, and then fails with the reason.
        if is_usable { Ok(()) } else { self.repack(range, None) }
    }
}
