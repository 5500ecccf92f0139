//! Allocations: each is one buffer, with memory and an address of its own.

use crate::adapter::Adapter;
use crate::error::Doing;
use crate::gpu::Gpu;
use crate::hardware::Feature;
use ash::vk::{self, MemoryPropertyFlags as Flags};
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use tensorite_base::{DeviceKind, Error, ErrorKind, Result};

/// On a discrete GPU, tensors up to this size go where the host can write them, which spares each token's inputs a
/// submission. That window may be only 256 MiB.
const SMALL: usize = 64 << 10;
/// Up to this size an allocation is a power of two and at least a page, and is kept for reuse when it is dropped.
const LARGEST_SPARE: u64 = 256 << 10;
const PAGE: u64 = 4 << 10;

const VISIBLE: Flags = Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Only the device touches it.
    Workspace,
    /// The host reads and writes it too, in place if that is possible and fast.
    Tensor,
    /// The host writes it in place, and the device reads it often.
    Arguments,
    /// The host reads and writes it in place.
    Staging,
}

pub(crate) struct Allocation {
    pub gpu: Arc<Gpu>,
    pub bytes: usize,
    block: Block,
}

/// What the driver gave. It may be larger than was asked for.
#[derive(Default)]
pub(crate) struct Block {
    pub buffer: vk::Buffer,
    pub address: u64,
    /// Whether the host's caches cover it. If not, reading it in place is a hundred times slower than a copy.
    pub is_cached: bool,
    memory: vk::DeviceMemory,
    mapping: Option<NonNull<u8>>,
    /// What it can serve again, if it is small and was made whole.
    class: Option<(Purpose, u64)>,
}

// SAFETY: the mapping is plain memory, and the functions that touch it are unsafe.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// # Safety
    /// It is this device's, and no work in flight uses it.
    pub(crate) unsafe fn destroy(self, gpu: &Gpu) {
        gpu.allocations.fetch_sub(1, Relaxed);
        // SAFETY: the caller's promise. Null handles are ignored.
        gpu.release(|raw| unsafe {
            raw.destroy_buffer(self.buffer, None);
            raw.free_memory(self.memory, None);
        });
    }
}

impl Deref for Allocation {
    type Target = Block;

    fn deref(&self) -> &Block {
        &self.block
    }
}

impl Allocation {
    pub(crate) fn new(gpu: &Arc<Gpu>, bytes: usize, purpose: Purpose) -> Result<Self> {
        gpu.check()?;
        Self::make(gpu, bytes, purpose).map_err(|error| {
            let memory = gpu.adapter.free_memory();
            error.context(format_args!("allocating {bytes} bytes while {} of {} are free", memory.free, memory.total))
        })
    }

    fn make(gpu: &Arc<Gpu>, bytes: usize, purpose: Purpose) -> Result<Self> {
        let (adapter, raw) = (&gpu.adapter, &gpu.raw);
        // Buffers are cleared in words, and none may be empty.
        let size = (bytes as u64).max(1).saturating_add(15) & !15;
        let class = (size <= LARGEST_SPARE).then(|| (purpose, size.next_power_of_two().max(PAGE)));
        if let Some(block) = gpu.spare_blocks.take(|block| block.class == class) {
            return Ok(Self { gpu: Arc::clone(gpu), bytes, block });
        }
        let (size, count) = (class.map_or(size, |class| class.1), gpu.allocations.fetch_add(1, Relaxed));
        let mut allocation = Self { gpu: Arc::clone(gpu), bytes, block: Block::default() };
        let own = &mut allocation.block;

        let no_room = |reason: String| Error::new(ErrorKind::OutOfMemory, reason);
        if size > adapter.largest_allocation {
            return Err(no_room(format!("the driver allows {} at once", adapter.largest_allocation)));
        } else if count >= adapter.properties.limits.max_memory_allocation_count {
            return Err(no_room(format!("the driver allows only {count} allocations")));
        }
        let usage = vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
            | vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        // SAFETY: the size is within the limits, and the memory is of a type and size that the buffer asked for.
        // Dropping `allocation` frees whatever was made.
        unsafe {
            let info = vk::BufferCreateInfo::default().size(size).usage(usage);
            own.buffer = raw.create_buffer(&info, None).doing("making a buffer")?;
            let needs = raw.get_buffer_memory_requirements(own.buffer);
            let mut outcome = Err(no_room("no heap is that large".to_owned()));
            for (index, flags) in candidates(adapter, &needs, purpose) {
                let mut addressed =
                    vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
                let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
                let memory = raw.allocate_memory(&info.push_next(&mut addressed), None).doing("asking for memory");
                outcome = memory.map(|memory| (memory, flags));
                if outcome.is_ok() {
                    break;
                }
            }
            let flags;
            (own.memory, flags) = outcome?;
            raw.bind_buffer_memory(own.buffer, own.memory, 0).doing("binding memory")?;
            own.address = raw.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(own.buffer));
            if flags.contains(VISIBLE) {
                let mapping = raw.map_memory(own.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty());
                own.mapping = NonNull::new(mapping.doing("mapping memory")?.cast());
                own.is_cached = flags.contains(Flags::HOST_CACHED);
            }
        }
        own.class = class;
        Ok(allocation)
    }

    pub(crate) fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }

    /// Where these bytes are for the host. It panics unless they are mapped.
    pub(crate) fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        let mapping = self.mapping.filter(|_| offset.saturating_add(len) <= self.bytes);
        mapping.expect("the bytes are in mapped memory").as_ptr().wrapping_add(offset)
    }

    /// The bytes of a mapped allocation.
    ///
    /// # Safety
    /// No work in flight uses them while they are borrowed.
    pub(crate) unsafe fn as_bytes(&mut self) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(0, self.bytes), self.bytes) }
    }

    /// Copies into a mapped allocation. As with any device, work in flight may see either the old bytes or the new.
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range was checked, and no reference to it is alive while `self` is shared.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.pointer(offset, bytes.len()), bytes.len()) }
    }

    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: as for `write`.
        unsafe { ptr::copy_nonoverlapping(self.pointer(offset, bytes.len()), bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let block = std::mem::take(&mut self.block);
        if let Some(block) = if block.class.is_some() { self.gpu.spare_blocks.keep(block) } else { Some(block) } {
            // SAFETY: work in flight keeps what it uses alive.
            unsafe { block.destroy(&self.gpu) }
        }
    }
}

/// The memory types to try, best first, each with those of its properties that will be used.
fn candidates(adapter: &Adapter, needs: &vk::MemoryRequirements, purpose: Purpose) -> Vec<(u32, Flags)> {
    let (local, cached) = (Flags::DEVICE_LOCAL, Flags::HOST_CACHED);
    let is_worth_mapping = adapter.report.kind != DeviceKind::Gpu || needs.size <= SMALL as u64;
    let maps = purpose == Purpose::Tensor && is_worth_mapping && adapter.hardware.has(Feature::Mapping);
    let own = if maps { vec![VISIBLE | cached, VISIBLE, Flags::empty()] } else { vec![Flags::empty()] };
    let mut wishes: Vec<_> = match purpose {
        Purpose::Tensor | Purpose::Workspace => own.iter().map(|&wish| (local | wish, Flags::empty())).collect(),
        Purpose::Arguments => [local | VISIBLE, VISIBLE].map(|wish| (wish, Flags::empty())).into(),
        Purpose::Staging => [VISIBLE | cached, VISIBLE].map(|wish| (wish, Flags::empty())).into(),
    };
    // The host's memory is an integrated GPU's too, and may be most of it.
    if adapter.report.kind == DeviceKind::IntegratedGpu && matches!(purpose, Purpose::Tensor | Purpose::Workspace) {
        wishes.extend(own.iter().map(|&wish| (wish, local)));
    }
    let find = |(wish, unwanted): (Flags, Flags)| {
        let types = (0..).zip(adapter.memory.memory_types_as_slice()).filter(|&(index, own)| {
            let fits = adapter.memory.memory_heaps[own.heap_index as usize].size >= needs.size;
            let suits = own.property_flags.contains(wish) && !own.property_flags.intersects(unwanted);
            needs.memory_type_bits >> index & 1 == 1 && fits && suits
        });
        // Drivers list the types that have no more than was asked for first.
        types.map(|(index, _)| (index, wish)).next()
    };
    wishes.into_iter().filter_map(find).collect()
}
