//! Moves bytes between the host and an allocation: in place where it is mapped, and through staging memory if not.

use crate::commands::Commands;
use crate::gpu::Gpu;
use crate::loans::Loans;
use crate::lock;
use crate::memory::{Allocation, Purpose};
use crate::updates::Updates;
use ash::vk;
use std::sync::{Arc, Mutex};
use tensorite_base::Result;

/// Large enough that waiting for each piece costs little beside copying it.
pub(crate) const PIECE: usize = 4 << 20;

/// So few bytes are read where they lie even if no cache covers them. A copy would wait for all the work in flight.
const READ_IN_PLACE: usize = 1 << 10;

/// Each thread that is copying has a lane of its own.
pub(crate) struct Transfers {
    pub gpu: Arc<Gpu>,
    pub loans: Loans,
    pub updates: Mutex<Updates>,
    idle: Mutex<Vec<Lane>>,
}

struct Lane {
    commands: Commands,
    staging: Allocation,
}

impl Lane {
    /// # Safety
    /// The commands are valid.
    unsafe fn run(&mut self, record: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Result<()> {
        self.commands.clear()?;
        // SAFETY: the caller's promise, and what the commands use is borrowed until the wait is over.
        unsafe { self.commands.send(record) }?;
        self.commands.wait()
    }

    fn copy(&mut self, from: (vk::Buffer, usize), to: (vk::Buffer, usize), len: usize) -> Result<()> {
        let region = vk::BufferCopy { src_offset: from.1 as u64, dst_offset: to.1 as u64, size: len as u64 };
        // SAFETY: the callers have checked the ranges.
        unsafe { self.run(|raw, commands| raw.cmd_copy_buffer(commands, from.0, to.0, &[region])) }
    }
}

impl Transfers {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            gpu: Arc::clone(gpu),
            loans: Loans::default(),
            updates: Mutex::new(Updates::new(gpu)?),
            idle: Mutex::default(),
        })
    }

    fn with_lane(&self, work: impl FnOnce(&mut Lane) -> Result<()>) -> Result<()> {
        lock(&self.updates).send()?;
        let idle = lock(&self.idle).pop();
        let mut lane = match idle {
            Some(lane) => lane,
            None => Lane {
                commands: Commands::new(&self.gpu)?,
                staging: Allocation::new(&self.gpu, PIECE, Purpose::Staging)?,
            },
        };
        let outcome = work(&mut lane);
        lock(&self.idle).push(lane);
        outcome
    }

    pub(crate) fn clear(&self, memory: &mut Allocation) -> Result<()> {
        if memory.is_mapped() {
            // SAFETY: it is borrowed alone, so no work has it.
            unsafe { memory.as_bytes() }.fill(0);
            return Ok(());
        }
        // SAFETY: the buffer is whole words.
        self.with_lane(|lane| unsafe {
            lane.run(|raw, commands| raw.cmd_fill_buffer(commands, memory.buffer, 0, vk::WHOLE_SIZE, 0))
        })
    }

    pub(crate) fn write(&self, memory: &Allocation, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset.saturating_add(bytes.len()) <= memory.bytes);
        if memory.is_mapped() {
            return self.gpu.check().map(|()| memory.write(offset, bytes));
        }
        self.with_lane(|lane| {
            if let Some(lent) = self.loans.find(bytes) {
                return lane.copy(lent, (memory.buffer, offset), bytes.len());
            }
            (offset..).step_by(PIECE).zip(bytes.chunks(PIECE)).try_for_each(|(start, piece)| {
                lane.staging.write(0, piece);
                lane.copy((lane.staging.buffer, 0), (memory.buffer, start), piece.len())
            })
        })
    }

    pub(crate) fn read(&self, memory: &Allocation, offset: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(offset.saturating_add(bytes.len()) <= memory.bytes);
        if memory.is_cached || memory.is_mapped() && bytes.len() <= READ_IN_PLACE {
            return self.gpu.check().map(|()| memory.read(offset, bytes));
        }
        self.with_lane(|lane| {
            if let Some(lent) = self.loans.find(bytes) {
                return lane.copy((memory.buffer, offset), lent, bytes.len());
            }
            (offset..).step_by(PIECE).zip(bytes.chunks_mut(PIECE)).try_for_each(|(start, piece)| {
                let copied = lane.copy((memory.buffer, start), (lane.staging.buffer, 0), piece.len());
                copied.map(|()| lane.staging.read(0, piece))
            })
        })
    }
}
