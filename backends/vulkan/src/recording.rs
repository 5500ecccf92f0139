//! Dispatches as command buffers, which are recorded once and then replayed.

use crate::codes::GRID_WIDTH;
use crate::commands::{Commands, barrier};
use crate::error::Doing;
use crate::gpu::Gpu;
use crate::memory::{Allocation, Purpose};
use crate::pipelines::Pipelines;
use crate::steps::Dispatch;
use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use std::{ops::Range, sync::Arc, time::Duration};
use tensorite_base::{Error, Result, StepTime};

/// The first batch is small, so that the GPU starts while the host records the next. Each is four times the last.
const FIRST_BATCH: usize = 24;
const LARGEST_BATCH: usize = 1024;
/// Systems reset a GPU whose submission takes seconds. A slow compute unit needs a tenth of one for this many.
const BATCH_OPERATIONS: u64 = 4 << 30;

pub(crate) struct Recording {
    /// It is dropped first, and so waits before the others are freed.
    commands: Commands,
    /// The arguments that do not fit in push constants.
    overflow: Option<Allocation>,
    clocks: Option<Clocks>,
}

/// The bytes of the arguments that go through memory.
pub(crate) fn overflow_bytes(dispatches: &[Dispatch], pushed_words: usize) -> usize {
    dispatches.iter().map(|dispatch| 4 * dispatch.args.len().saturating_sub(pushed_words)).sum()
}

/// Cuts dispatches into submissions.
fn batches(dispatches: &[Dispatch], compute_units: usize) -> Vec<Range<usize>> {
    let (mut batches, mut start, mut most, mut operations) = (Vec::new(), 0, FIRST_BATCH, 0u64);
    for (end, dispatch) in (1..).zip(dispatches) {
        operations = operations.saturating_add(dispatch.operations);
        let with_next = dispatches.get(end).map(|next| operations.saturating_add(next.operations));
        if end - start == most || with_next.is_none_or(|all| all > BATCH_OPERATIONS * compute_units as u64) {
            batches.push(start..end);
            (start, most, operations) = (end, LARGEST_BATCH.min(4 * most), 0);
        }
    }
    batches
}

impl Recording {
    /// With `timed_steps`, it notes when each of that many steps ends.
    pub(crate) fn new(gpu: &Arc<Gpu>, overflow_bytes: usize, timed_steps: Option<usize>) -> Result<Self> {
        let clocks = timed_steps.map(|steps| Clocks::new(gpu, steps as u32 + 1)).transpose()?;
        let mut own = Self { commands: Commands::new(gpu)?, overflow: None, clocks };
        own.reserve(overflow_bytes).map(|()| own)
    }

    fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.overflow.as_ref().map_or(0, |own| own.bytes) {
            self.overflow = Some(Allocation::new(&self.commands.gpu, bytes, Purpose::Arguments)?);
        }
        Ok(())
    }

    /// Replaces what was recorded, and runs it.
    ///
    /// # Safety
    /// The memory that the dispatches use, and the pipelines, live until the work has been waited for.
    pub(crate) unsafe fn start(&mut self, pipelines: &Pipelines, dispatches: &[Dispatch]) -> Result<()> {
        let handles = loop {
            match pipelines.get(dispatches.iter().map(|own| &own.variant)) {
                Ok(handles) => break handles,
                Err(missing) => pipelines.build_all(missing)?,
            }
        };
        let pushed_words = pipelines.gpu.adapter.hardware.pushed_words;
        self.commands.clear()?;
        self.reserve(overflow_bytes(dispatches, pushed_words))?;

        let mut used = 0;
        for batch in batches(dispatches, pipelines.gpu.adapter.hardware.compute_units) {
            let record = |raw: &ash::Device, buffer| {
                for index in batch {
                    let dispatch = &dispatches[index];
                    let (first, rest) = dispatch.args.split_at(pushed_words.min(dispatch.args.len()));
                    let mut words = vec![0; 2 + pushed_words];
                    words[2..][..first.len()].copy_from_slice(first);
                    if let Some(overflow) = &self.overflow {
                        let address = overflow.address + used as u64;
                        (words[0], words[1]) = (address as u32, (address >> 32) as u32);
                        overflow.write(used, bytemuck::cast_slice(rest));
                        used += size_of_val(rest);
                    }
                    let ends_step = dispatches.get(index + 1).is_none_or(|next| next.step != dispatch.step);
                    // SAFETY: the buffer is being recorded, and there is a clock for the start and for each step.
                    unsafe {
                        if let Some(clocks) = self.clocks.as_ref().filter(|_| index == 0) {
                            raw.cmd_reset_query_pool(buffer, clocks.pool, 0, clocks.count);
                            raw.cmd_write_timestamp(buffer, Stage::BOTTOM_OF_PIPE, clocks.pool, 0);
                        }
                        record_dispatch(raw, buffer, dispatch, (handles[index], pipelines.layout), &words);
                        if let Some(clocks) = self.clocks.as_ref().filter(|_| ends_step) {
                            raw.cmd_write_timestamp(
                                buffer,
                                Stage::BOTTOM_OF_PIPE,
                                clocks.pool,
                                dispatch.step as u32 + 1,
                            );
                        }
                    }
                }
            };
            // SAFETY: the caller's promise.
            unsafe { self.commands.send(record) }?;
        }
        Ok(())
    }

    /// # Safety
    /// [`start`](Self::start) succeeded last, and what it was promised holds again.
    pub(crate) unsafe fn replay(&mut self) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.commands.replay() }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.commands.wait()
    }

    /// The times of a finished run, if it was timed.
    pub(crate) fn step_times(&self) -> Result<Vec<StepTime>> {
        self.clocks.as_ref().filter(|clocks| clocks.count > 1).map_or(Ok(Vec::new()), Clocks::read)
    }
}

/// # Safety
/// The buffer is being recorded, and the pipeline is the dispatch's.
unsafe fn record_dispatch(
    raw: &ash::Device,
    buffer: vk::CommandBuffer,
    dispatch: &Dispatch,
    (pipeline, layout): (vk::Pipeline, vk::PipelineLayout),
    pushed: &[u32],
) {
    let (groups, width) = (dispatch.args[0], GRID_WIDTH as u32);
    // SAFETY: the caller's promise. Every device allows a grid this wide, and the encoder has bounded its height.
    unsafe {
        if dispatch.waits {
            let (stage, writes) = (Stage::COMPUTE_SHADER, Access::SHADER_WRITE);
            barrier(raw, buffer, (stage, writes), (stage, writes | Access::SHADER_READ));
        }
        raw.cmd_bind_pipeline(buffer, vk::PipelineBindPoint::COMPUTE, pipeline);
        raw.cmd_push_constants(buffer, layout, vk::ShaderStageFlags::COMPUTE, 0, bytemuck::cast_slice(pushed));
        raw.cmd_dispatch(buffer, groups.min(width), groups.div_ceil(width), 1);
    }
}

/// Timestamps, which the device writes.
struct Clocks {
    gpu: Arc<Gpu>,
    pool: vk::QueryPool,
    count: u32,
}

impl Clocks {
    fn new(gpu: &Arc<Gpu>, count: u32) -> Result<Self> {
        if gpu.adapter.clock_bits == 0 {
            return Err(Error::unsupported("this device has no clock, so it cannot profile"));
        }
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(count);
        // SAFETY: the queue has timestamps.
        let pool = unsafe { gpu.raw.create_query_pool(&info, None) }.doing("making timestamps")?;
        Ok(Self { gpu: Arc::clone(gpu), pool, count })
    }

    fn read(&self) -> Result<Vec<StepTime>> {
        let (adapter, mut ticks) = (&self.gpu.adapter, vec![0u64; self.count as usize]);
        // SAFETY: there is room for all of them.
        unsafe { self.gpu.raw.get_query_pool_results(self.pool, 0, &mut ticks, vk::QueryResultFlags::TYPE_64) }
            .doing("reading timestamps")?;
        let between = |from: u64, to: u64| {
            let ticks = to.wrapping_sub(from) & u64::MAX >> 64u32.saturating_sub(adapter.clock_bits);
            Duration::from_nanos((ticks as f64 * f64::from(adapter.properties.limits.timestamp_period)) as u64)
        };
        let step = |pair: &[u64]| StepTime { start: between(ticks[0], pair[0]), duration: between(pair[0], pair[1]) };
        Ok(ticks.windows(2).map(step).collect())
    }
}

impl Drop for Clocks {
    fn drop(&mut self) {
        // SAFETY: the recording's commands have been waited for.
        self.gpu.release(|raw| unsafe { raw.destroy_query_pool(self.pool, None) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipelines::Variant;

    #[test]
    fn batches_grow_unless_they_would_take_long() {
        let lengths = |count, operations| {
            let variant = Variant { shader: "map", constants: Vec::new() };
            let dispatch = Dispatch { variant, args: Vec::new(), waits: false, step: 0, operations };
            batches(&vec![dispatch; count], 8).iter().map(Range::len).collect::<Vec<_>>()
        };
        assert_eq!(lengths(0, 0), []);
        assert_eq!(lengths(2000, 0), [24, 96, 384, 1024, 472]);
        assert_eq!(lengths(5, 4 * BATCH_OPERATIONS), [2, 2, 1]);
        assert_eq!(lengths(3, 7 * BATCH_OPERATIONS), [1, 1, 1]);
    }
}
