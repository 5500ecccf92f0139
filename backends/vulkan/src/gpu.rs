//! A logical device and its one queue. Submissions are numbered, and a timeline semaphore counts those that are done.

use crate::adapter::Adapter;
use crate::error::Doing;
use crate::hardware::Feature;
use crate::spares::Spares;
use crate::{commands, memory, nv};
use ash::{ext, khr, vk};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};
use tensorite_base::{DeviceKind, Error, ErrorKind, Result};

/// A thread that sleeps in the driver wakes tens of microseconds late, which is much of a token's time. So a wait
/// polls for about as long as a token takes.
const POLLING: Duration = Duration::from_millis(8);
/// A GPU that finishes no submission in this many seconds counts as lost. Batches are cut to take a fraction of one.
const PATIENCE: u32 = 60;

/// The number of a submission.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Ticket(u64);

pub(crate) struct Gpu {
    pub raw: ash::Device,
    pub adapter: Arc<Adapter>,
    /// How many there are, since drivers have a limit that they need not check.
    pub allocations: AtomicU32,
    /// Counts the times that any weight was packed or unpacked. It is held while work that depends on that is submitted.
    pub packing_epoch: RwLock<u64>,
    pub spare_blocks: Spares<memory::Block>,
    pub spare_pools: Spares<commands::Pool>,
    /// Submitting takes it alone.
    queue: RwLock<(vk::Queue, Ticket)>,
    progress: vk::Semaphore,
    loss: OnceLock<Error>,
    is_stalled: AtomicBool,
}

impl Gpu {
    pub(crate) fn open(adapter: &Arc<Adapter>) -> Result<Self> {
        let (raw, family) = (create_device(adapter)?, adapter.family);
        let mut gpu = Self {
            // SAFETY: the device was made with this queue.
            queue: RwLock::new((unsafe { raw.get_device_queue(family, 0) }, Ticket(0))),
            raw,
            adapter: Arc::clone(adapter),
            allocations: AtomicU32::new(0),
            packing_epoch: RwLock::new(0),
            spare_blocks: Spares::new(),
            spare_pools: Spares::new(),
            progress: vk::Semaphore::null(),
            loss: OnceLock::new(),
            is_stalled: AtomicBool::new(false),
        };
        let mut timeline = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the feature is enabled.
        gpu.progress = unsafe { gpu.raw.create_semaphore(&info, None) }.doing("making a semaphore")?;
        Ok(gpu)
    }

    /// Fails for good once the device is lost, since some drivers then accept work that they never finish.
    pub(crate) fn check(&self) -> Result<()> {
        self.loss.get().map_or(Ok(()), |loss| Err(loss.clone()))
    }

    /// Frees objects, unless the device was given up with work in flight, which may still use them.
    pub(crate) fn release(&self, free: impl FnOnce(&ash::Device)) {
        if !self.is_stalled.load(Relaxed) {
            free(&self.raw);
        }
    }

    fn watch<T>(&self, outcome: Result<T>) -> Result<T> {
        if let Some(error) = outcome.as_ref().err().filter(|error| error.kind() == ErrorKind::DeviceLost) {
            self.loss.get_or_init(|| error.clone());
        }
        outcome
    }

    /// Holds submissions back while a pipeline is built, if the driver needs that.
    pub(crate) fn while_building<T>(&self, build: impl FnOnce() -> T) -> T {
        let _queue = self.adapter.hardware.builds_apart.then(|| self.queue.read());
        build()
    }

    /// # Safety
    /// The buffer is recorded, and it and all that it uses live until the ticket has been waited for.
    pub(crate) unsafe fn submit(&self, buffer: vk::CommandBuffer) -> Result<Ticket> {
        self.check()?;
        let (queue, last) = &mut *self.queue.write().unwrap_or_else(PoisonError::into_inner);
        let (buffers, semaphores, values) = ([buffer], [self.progress], [last.0 + 1]);
        let mut timeline = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default().command_buffers(&buffers).signal_semaphores(&semaphores);
        // SAFETY: the caller's promise, and the queue is locked.
        let submitted = unsafe { self.raw.queue_submit(*queue, &[info.push_next(&mut timeline)], vk::Fence::null()) };
        self.watch(submitted.doing("submitting work"))?;
        last.0 += 1;
        Ok(*last)
    }

    pub(crate) fn wait(&self, ticket: Ticket) -> Result<()> {
        const WAITING: &str = "waiting for the GPU";
        self.check()?;
        let (semaphores, values, started) = ([self.progress], [ticket.0], Instant::now());
        // SAFETY: the semaphore is alive.
        let finished = || self.watch(unsafe { self.raw.get_semaphore_counter_value(self.progress) }.doing(WAITING));
        let kind = self.adapter.report.kind;
        while kind == DeviceKind::Gpu && started.elapsed() < POLLING && finished()? < ticket.0 {
            std::thread::yield_now();
        }
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        let mut watchdog = Watchdog::default();
        loop {
            // SAFETY: the semaphore is alive.
            match unsafe { self.raw.wait_semaphores(&info, 1_000_000_000) } {
                // Another thread may have seen the loss that this wait does not.
                Err(vk::Result::TIMEOUT) => self.check()?,
                outcome => return self.watch(outcome.doing(WAITING)),
            }
            tracing::debug!(ticket = ticket.0, seconds = started.elapsed().as_secs(), "still {WAITING}");
            // A software driver may be that slow.
            if watchdog.gives_up(finished()?) && kind != DeviceKind::Software {
                self.is_stalled.store(true, Relaxed);
                let message = format!("the GPU has finished nothing for {PATIENCE} seconds");
                return self.watch(Err(Error::new(ErrorKind::DeviceLost, message)));
            }
        }
    }

    /// Waits for the work of every stream.
    pub(crate) fn wait_for_all(&self) -> Result<()> {
        let last = self.queue.read().unwrap_or_else(PoisonError::into_inner).1;
        self.wait(last)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: all else that was made from the device held this, and waited for its work.
        self.release(|raw| unsafe {
            std::iter::from_fn(|| self.spare_blocks.take(|_| true)).for_each(|block| block.destroy(self));
            std::iter::from_fn(|| self.spare_pools.take(|_| true)).for_each(|pool| pool.destroy(self));
            raw.destroy_semaphore(self.progress, None);
            raw.destroy_device(None);
        });
    }
}

/// Counts seconds of waiting. A clock would also count those that the machine slept through.
#[derive(Default)]
struct Watchdog {
    finished: u64,
    idle: u32,
}

impl Watchdog {
    /// Is told after each second how many submissions are done.
    fn gives_up(&mut self, finished: u64) -> bool {
        *self = Self { finished, idle: if finished == self.finished { self.idle + 1 } else { 0 } };
        self.idle >= PATIENCE
    }
}

#[test]
fn a_slow_gpu_is_waited_for_and_a_stalled_one_is_not() {
    let (mut watchdog, patience) = (Watchdog::default(), u64::from(PATIENCE));
    assert!(!(0..10 * patience).any(|second| watchdog.gives_up(second / (patience - 1))));
    assert_eq!((0..10 * patience).position(|_| watchdog.gives_up(100)), Some(PATIENCE as usize));
}

/// Enables only what the chosen shaders use, so that the validation layers show any use of a feature that is off.
fn create_device(adapter: &Adapter) -> Result<ash::Device> {
    let Adapter { physical, hardware, .. } = adapter;
    let basics = vk::PhysicalDeviceFeatures::default().shader_int64(hardware.has(Feature::Int64));
    let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
    let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
        .buffer_device_address(true)
        .timeline_semaphore(true)
        .shader_float16(hardware.has(Feature::F16))
        .vulkan_memory_model(hardware.has(Feature::Coopmat))
        .vulkan_memory_model_device_scope(hardware.has(Feature::Coopmat));
    let mut control = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
        .subgroup_size_control(adapter.has_subgroup_control)
        .compute_full_subgroups(adapter.has_full_subgroups);
    let mut dots = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default().shader_integer_dot_product(true);
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
    let mut matrices2 = nv::Features::new(true);
    let optional: [(bool, _, &mut dyn vk::ExtendsDeviceCreateInfo); 4] = [
        (physical.has(ext::subgroup_size_control::NAME), ext::subgroup_size_control::NAME, &mut control),
        (hardware.has(Feature::IntDot), khr::shader_integer_dot_product::NAME, &mut dots),
        (hardware.has(Feature::Coopmat), khr::cooperative_matrix::NAME, &mut matrices),
        (hardware.has(Feature::Coopmat2), nv::NAME, &mut matrices2),
    ];

    let queues = [vk::DeviceQueueCreateInfo::default().queue_family_index(adapter.family).queue_priorities(&[1.0])];
    let mut info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_features(&basics)
        .push_next(&mut v11)
        .push_next(&mut v12);
    let mut extensions = Vec::from_iter(Some(khr::portability_subset::NAME).filter(|name| physical.has(name)));
    for (_, name, features) in optional.into_iter().filter(|own| own.0) {
        extensions.push(name);
        info = info.push_next(features);
    }
    // Its shader is SPIR-V 1.6, which gives a workgroup's size in a way that needs this.
    let mut maintenance = vk::PhysicalDeviceMaintenance4Features::default().maintenance4(true);
    if hardware.has(Feature::Coopmat2) {
        info = info.push_next(&mut maintenance);
    }
    let names: Vec<_> = extensions.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the device offers all that is asked for.
    unsafe { physical.instance.raw.create_device(physical.handle, &info.enabled_extension_names(&names), None) }
        .doing("opening the device")
}
