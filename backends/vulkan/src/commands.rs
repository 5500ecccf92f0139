//! Command buffers, which are recorded together, submitted, and kept until the device is done with them.

use crate::error::Doing;
use crate::gpu::{Gpu, Ticket};
use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use std::sync::Arc;
use tensorite_base::Result;

#[derive(Default)]
pub(crate) struct Pool {
    handle: vk::CommandPool,
    buffers: Vec<vk::CommandBuffer>,
}

impl Pool {
    /// # Safety
    /// It is this device's, and no buffer is in flight.
    pub(crate) unsafe fn destroy(self, gpu: &Gpu) {
        // SAFETY: the caller's promise.
        gpu.release(|raw| unsafe { raw.destroy_command_pool(self.handle, None) });
    }
}

pub(crate) struct Commands {
    pub gpu: Arc<Gpu>,
    pool: Pool,
    /// How many of the pool's buffers hold commands.
    recorded: usize,
    last: Ticket,
}

impl Commands {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(gpu.adapter.family);
        let create = || -> Result<_> {
            // SAFETY: the device has this family.
            let handle = unsafe { gpu.raw.create_command_pool(&info, None) }.doing("making a command pool")?;
            Ok(Pool { handle, buffers: Vec::new() })
        };
        let pool = gpu.spare_pools.take(|_| true).map_or_else(create, Ok)?;
        Ok(Self { gpu: Arc::clone(gpu), pool, recorded: 0, last: Ticket::default() })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.gpu.wait(self.last)
    }

    /// Waits, and forgets what was recorded.
    pub(crate) fn clear(&mut self) -> Result<()> {
        self.wait()?;
        self.recorded = 0;
        // SAFETY: no buffer is in flight.
        unsafe { self.gpu.raw.reset_command_pool(self.pool.handle, Default::default()) }.doing("clearing commands")
    }

    /// Records one more buffer and submits it. It starts after all earlier work, and the host sees what it writes.
    ///
    /// # Safety
    /// The commands are valid, and what they use lives until [`wait`](Self::wait) returns or this is dropped.
    pub(crate) unsafe fn send(&mut self, record: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Result<()> {
        const RECORDING: &str = "recording commands";
        let (raw, work) = (&self.gpu.raw, Stage::COMPUTE_SHADER | Stage::TRANSFER);
        let (writes, reads) =
            (Access::SHADER_WRITE | Access::TRANSFER_WRITE, Access::SHADER_READ | Access::TRANSFER_READ);
        // SAFETY: the pool is borrowed alone, the buffer is empty, and the caller promises the rest.
        unsafe {
            if self.recorded == self.pool.buffers.len() {
                let info =
                    vk::CommandBufferAllocateInfo::default().command_pool(self.pool.handle).command_buffer_count(1);
                self.pool.buffers.extend(raw.allocate_command_buffers(&info).doing(RECORDING)?);
            }
            let buffer = self.pool.buffers[self.recorded];
            // A replay may be submitted while the one before it runs.
            let info = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::SIMULTANEOUS_USE);
            raw.begin_command_buffer(buffer, &info).doing(RECORDING)?;
            barrier(raw, buffer, (work, writes), (work, writes | reads));
            record(raw, buffer);
            barrier(raw, buffer, (work, writes), (Stage::HOST, Access::HOST_READ | Access::HOST_WRITE));
            raw.end_command_buffer(buffer).doing(RECORDING)?;
            self.last = self.gpu.submit(buffer)?;
        }
        self.recorded += 1;
        Ok(())
    }

    /// Submits all that was recorded again.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub(crate) unsafe fn replay(&mut self) -> Result<()> {
        for &buffer in &self.pool.buffers[..self.recorded] {
            // SAFETY: the caller's promise.
            self.last = unsafe { self.gpu.submit(buffer) }?;
        }
        Ok(())
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // It fails only if the device is lost, and then nothing runs or nothing is freed.
        let is_reusable = self.clear().is_ok() && self.pool.buffers.len() <= 1;
        let pool = std::mem::take(&mut self.pool);
        if let Some(pool) = if is_reusable { self.gpu.spare_pools.keep(pool) } else { Some(pool) } {
            // SAFETY: no buffer is in flight.
            unsafe { pool.destroy(&self.gpu) }
        }
    }
}

/// # Safety
/// The buffer is being recorded.
pub(crate) unsafe fn barrier(raw: &ash::Device, buffer: vk::CommandBuffer, from: (Stage, Access), to: (Stage, Access)) {
    let memory = vk::MemoryBarrier::default().src_access_mask(from.1).dst_access_mask(to.1);
    // SAFETY: the caller's promise.
    unsafe { raw.cmd_pipeline_barrier(buffer, from.0, to.0, vk::DependencyFlags::empty(), &[memory], &[], &[]) }
}
