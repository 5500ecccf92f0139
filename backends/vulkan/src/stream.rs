//! Runs plans. A run with the same bindings as the plan's last replays that one's commands; any other records anew.

use crate::codes::{FAULT_ID, FAULT_START};
use crate::gpu::Gpu;
use crate::memory::{Allocation, Purpose};
use crate::pipelines::Pipelines;
use crate::plan::{Bound, Compiled};
use crate::recording::Recording;
use crate::transfer::Transfers;
use crate::{codebooks, lock};
use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use tensorite_base::{
    Binding, Buffer, Error, Limits, Plan, PlanInfo, Program, Result, StepTime, Stream, StreamOptions, ensure,
};

/// After this many runs with no wait, the stream waits, so that what it keeps alive is bounded.
const MOST_IN_FLIGHT: usize = 64;

pub(crate) struct VulkanStream {
    pipelines: Arc<Pipelines>,
    transfers: Arc<Transfers>,
    options: StreamOptions,
    /// All plans share it, since only one runs at a time.
    workspace: Arc<Allocation>,
    /// Where a shader reports an id that is out of range. It also tells this stream's plans from others.
    fault: Arc<Allocation>,
    codebooks: Allocation,
    in_flight: Vec<(Arc<Shared>, Vec<Binding>)>,
    times: Vec<StepTime>,
}

struct VulkanPlan(Arc<Shared>);

struct Shared {
    compiled: Compiled,
    /// With what it was made for, if it is whole.
    recording: Mutex<(Recording, Option<Setting>)>,
    fault: Arc<Allocation>,
}

/// All that a recording depends on. Weak references keep the addresses that are compared from being reused.
struct Setting {
    packing_epoch: u64,
    workspace: Weak<Allocation>,
    bindings: Vec<(Weak<dyn Buffer>, usize)>,
}

impl Setting {
    fn is(&self, packing_epoch: u64, workspace: &Arc<Allocation>, bindings: &[Binding]) -> bool {
        let old = self.bindings.iter().map(|(buffer, offset)| (buffer.as_ptr().addr(), *offset));
        (self.packing_epoch, self.workspace.as_ptr()) == (packing_epoch, Arc::as_ptr(workspace))
            && old.eq(bindings.iter().map(|new| (Arc::as_ptr(&new.buffer).addr(), new.offset)))
    }
}

impl Plan for VulkanPlan {
    fn info(&self) -> &PlanInfo {
        &self.0.compiled.info
    }
}

impl VulkanStream {
    pub(crate) fn new(transfers: &Arc<Transfers>, pipelines: &Arc<Pipelines>, options: &StreamOptions) -> Result<Self> {
        let fault = Allocation::new(&pipelines.gpu, size_of::<[u32; 4]>(), Purpose::Staging)?;
        fault.write(0, &[0; 16]);
        Ok(Self {
            workspace: Arc::new(Allocation::new(&pipelines.gpu, 0, Purpose::Workspace)?),
            pipelines: Arc::clone(pipelines),
            transfers: Arc::clone(transfers),
            options: options.clone(),
            fault: Arc::new(fault),
            codebooks: codebooks::upload(transfers)?,
            in_flight: Vec::new(),
            times: Vec::new(),
        })
    }

    fn gpu(&self) -> &Arc<Gpu> {
        &self.pipelines.gpu
    }

    fn wait(&self) -> Result<()> {
        self.in_flight.iter().rev().try_for_each(|(plan, _)| lock(&plan.recording).0.wait())
    }

    fn start(&self, plan: &Shared, bindings: &[Binding]) -> Result<()> {
        let (recording, setting) = &mut *lock(&plan.recording);
        loop {
            let epoch = self.gpu().packing_epoch.read().unwrap_or_else(PoisonError::into_inner);
            if setting.as_ref().is_some_and(|own| own.is(*epoch, &self.workspace, bindings)) {
                // SAFETY: it was made for this very memory, which the caller keeps in flight.
                return unsafe { recording.replay() };
            }
            match plan.compiled.bind(
                self.gpu(),
                bindings,
                self.workspace.address,
                self.fault.address,
                self.codebooks.address,
            )? {
                Bound::MustUnpack(ranges) => {
                    drop(epoch);
                    ranges.iter().try_for_each(|(buffer, range)| buffer.unpack(range))?;
                }
                Bound::Ready(dispatches) => {
                    // Building takes seconds, for which no other thread could load a weight.
                    if let Err(missing) = self.pipelines.get(dispatches.iter().map(|own| &own.variant)) {
                        drop(epoch);
                        self.pipelines.build_all(missing)?;
                        continue;
                    }
                    *setting = None;
                    // SAFETY: the caller keeps the bindings in flight, and the stream waits before it frees its own.
                    unsafe { recording.start(&self.pipelines, &dispatches) }?;
                    let bindings = bindings.iter().map(|own| (Arc::downgrade(&own.buffer), own.offset)).collect();
                    *setting =
                        Some(Setting { packing_epoch: *epoch, workspace: Arc::downgrade(&self.workspace), bindings });
                    return Ok(());
                }
            }
        }
    }

    /// Reads and clears what `report` of `shaders/common/layout.glsl` reports.
    fn take_fault(&self) -> Result<()> {
        let mut words = [0u32; 4];
        self.fault.read(0, bytemuck::cast_slice_mut(&mut words));
        self.fault.write(0, &[0; 16]);
        let [low, high, count, fault] = words;
        let id = i64::from(high) << 32 | i64::from(low);
        ensure!(fault as usize != FAULT_START, "starts must rise from 0 to at most {count} tokens, and one is {id}");
        ensure!(fault as usize != FAULT_ID, "id {id} names none of {count} rows, experts, pages or slots");
        Ok(())
    }
}

impl Stream for VulkanStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        let compiled = Compiled::new(program, &self.gpu().adapter.hardware, &self.options)?;
        if compiled.workspace_bytes > self.workspace.bytes {
            self.wait()?;
            self.workspace = Arc::new(Allocation::new(self.gpu(), compiled.workspace_bytes, Purpose::Workspace)?);
        }
        let timed_steps = self.options.profile.then_some(compiled.info.steps.len());
        let recording = Mutex::new((Recording::new(self.gpu(), compiled.overflow_bytes, timed_steps)?, None));
        tracing::debug!(steps = compiled.info.steps.len(), memory = compiled.info.memory, "compiled");
        Ok(Box::new(VulkanPlan(Arc::new(Shared { compiled, recording, fault: Arc::clone(&self.fault) }))))
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        Ok(Compiled::new(program, &self.gpu().adapter.hardware, &self.options)?.info)
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        let own = (plan as &dyn Any).downcast_ref::<VulkanPlan>().filter(|own| Arc::ptr_eq(&own.0.fault, &self.fault));
        let VulkanPlan(plan) = own.ok_or_else(|| Error::invalid("the plan is another stream's"))?;
        if self.in_flight.len() == MOST_IN_FLIGHT {
            self.wait()?;
            self.in_flight.clear();
        }
        lock(&self.transfers.updates).send()?;
        // Even after a failure, some of its batches may be running.
        self.in_flight.push((Arc::clone(plan), bindings.to_vec()));
        self.start(plan, bindings)
    }

    fn synchronize(&mut self) -> Result<()> {
        let waited = self.wait();
        let Some((last, _)) = std::mem::take(&mut self.in_flight).pop() else { return Ok(()) };
        waited?;
        if let (recording, Some(_)) = &*lock(&last.recording) {
            self.times = recording.step_times()?;
        }
        self.take_fault()
    }

    fn step_times(&self) -> &[StepTime] {
        &self.times
    }

    fn measure_limits(&mut self) -> Result<Limits> {
        self.wait()?;
        crate::limits::measure(&self.pipelines)
    }
}

impl Drop for VulkanStream {
    fn drop(&mut self) {
        // It fails only if the device is lost, and then nothing runs.
        let _ = self.wait();
        // Hosts close their streams, but may keep their devices until the process ends.
        self.pipelines.save();
    }
}
