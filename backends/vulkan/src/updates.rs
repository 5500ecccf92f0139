//! Small writes, which wait for the next work and go to the device together.
//!
//! A host sets several inputs for each token, and a round trip for each would take a tenth of the token's time.

use crate::commands::Commands;
use crate::gpu::Gpu;
use ash::vk;
use std::sync::Arc;
use tensorite_base::Result;

/// What Vulkan lets a command carry.
const MOST_BYTES: usize = 64 << 10;
const MOST_WAITING: usize = 32;

struct Update {
    buffer: vk::Buffer,
    offset: usize,
    bytes: Vec<u8>,
}

pub(crate) struct Updates {
    commands: Commands,
    /// No two overlap, so they need no barriers between them.
    waiting: Vec<Update>,
}

impl Updates {
    pub(crate) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { commands: Commands::new(gpu)?, waiting: Vec::new() })
    }

    pub(crate) fn can_take(offset: usize, len: usize) -> bool {
        (1..=MOST_BYTES).contains(&len) && offset.is_multiple_of(4) && len.is_multiple_of(4)
    }

    /// # Safety
    /// [`can_take`](Self::can_take) holds, the range is in the buffer, and that lives until it is [forgotten](Self::forget).
    pub(crate) unsafe fn add(&mut self, buffer: vk::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.commands.gpu.check()?;
        let overlaps = |own: &Update| {
            own.buffer == buffer && own.offset < offset + bytes.len() && offset < own.offset + own.bytes.len()
        };
        if self.waiting.len() == MOST_WAITING || self.waiting.iter().any(overlaps) {
            self.send()?;
        }
        self.waiting.push(Update { buffer, offset, bytes: bytes.to_vec() });
        Ok(())
    }

    /// Submits those that wait, so that all later work sees them.
    pub(crate) fn send(&mut self) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        self.commands.clear()?;
        // SAFETY: what `add` was promised.
        unsafe {
            self.commands.send(|raw, commands| {
                for own in &self.waiting {
                    raw.cmd_update_buffer(commands, own.buffer, own.offset as u64, &own.bytes);
                }
            })?;
        }
        self.waiting.clear();
        Ok(())
    }

    /// After this, nothing here touches the buffer.
    pub(crate) fn forget(&mut self, buffer: vk::Buffer) {
        self.waiting.retain(|own| own.buffer != buffer);
        // It fails only if the device is lost, and then nothing runs or nothing is freed.
        let _ = self.commands.wait();
    }
}
