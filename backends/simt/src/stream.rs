//! Runs plans: launch by launch the first time, and from then on as a recorded graph, if the driver has them.
//!
//! A kernel finds its arguments in the plan's own device memory. So new bindings cost one copy, and a run with the
//! same bindings costs one call of the driver.

use crate::args::Fault;
use crate::courier::Couriers;
use crate::gpu::lock;
use crate::kernels::Launch;
use crate::objects::{Allocation, Pinned, Queue, Recording};
use crate::plan::{Compiled, Resolved};
use crate::steps::{COUNTERS, Places};
use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;
use tensorite_base::{
    Binding, Buffer, Error, ErrorKind, Limits, Plan, PlanInfo, Program, Result, StepTime, Stream, StreamOptions,
};

/// After this many runs with no wait, the stream waits, so that what it keeps alive is bounded.
const MOST_IN_FLIGHT: usize = 64;

pub(crate) struct GpuStream {
    queue: Queue,
    couriers: Arc<Couriers>,
    options: StreamOptions,
    /// All plans share it, since only one runs at a time.
    workspace: Allocation,
    /// Zeros between launches. Its address also tells this stream's plans from others.
    counters: Arc<Allocation>,
    fault: Pinned,
    in_flight: Vec<(Arc<Shared>, Vec<Binding>)>,
    times: Vec<StepTime>,
}

struct GpuPlan(Arc<Shared>);

struct Shared {
    compiled: Compiled,
    counters: Arc<Allocation>,
    bound: Mutex<Bound>,
}

/// A plan as it last ran.
struct Bound {
    args: Allocation,
    /// The packing epoch and the workspace's address, or `None` while the arguments are not valid.
    valid_for: Option<(u64, u64)>,
    /// They are only compared, and being weak keeps their addresses from being reused.
    bindings: Vec<(Weak<dyn Buffer>, usize)>,
    launches: Vec<Launch>,
    has_run: bool,
    recording: Option<Recording>,
}

impl Plan for GpuPlan {
    fn info(&self) -> &PlanInfo {
        &self.0.compiled.info
    }
}

impl Bound {
    fn has(&self, bindings: &[Binding]) -> bool {
        let is_same = |((buffer, offset), new): (&(Weak<dyn Buffer>, usize), &Binding)| {
            buffer.as_ptr().addr() == Arc::as_ptr(&new.buffer).addr() && *offset == new.offset
        };
        self.bindings.len() == bindings.len() && self.bindings.iter().zip(bindings).all(is_same)
    }
}

impl GpuStream {
    pub(crate) fn new(couriers: &Arc<Couriers>, options: &StreamOptions) -> Result<Self> {
        let gpu = &couriers.gpu;
        let (queue, counters) = (Queue::new(gpu)?, Arc::new(Allocation::new(gpu, COUNTERS * size_of::<u32>())?));
        queue.clear(&counters)?;
        let (workspace, fault) = (Allocation::new(gpu, 0)?, Pinned::new(gpu, size_of::<Fault>())?);
        Ok(Self {
            queue,
            couriers: Arc::clone(couriers),
            options: options.clone(),
            workspace,
            counters,
            fault,
            in_flight: Vec::new(),
            times: Vec::new(),
        })
    }

    fn plan(&self, program: &Program) -> Result<Compiled> {
        Compiled::new(program, &self.queue.gpu.hardware, self.options.fuse, self.options.profile)
    }

    /// Makes memory at least this large, and says whether it had to move. After a failure it is as it was.
    fn reserve(queue: &Queue, memory: &mut Allocation, bytes: usize) -> Result<bool> {
        if bytes <= memory.bytes {
            return Ok(false);
        }
        queue.wait()?;
        *memory = Allocation::new(&queue.gpu, bytes)?;
        Ok(true)
    }

    /// Writes a plan's arguments for these places. Weights that turn out not to be packed need more memory than
    /// compiling reserved; then it grows, and the places are out of date.
    fn bind(&mut self, compiled: &Compiled, bound: &mut Bound, mut places: Places) -> Result<bool> {
        (places.args, places.counters, places.fault) =
            (bound.args.address, self.counters.address, self.fault.address());
        let encoded = compiled.encode(&self.queue.gpu.hardware, &places)?;
        if Self::reserve(&self.queue, &mut self.workspace, compiled.workspace_for(&encoded))?
            | Self::reserve(&self.queue, &mut bound.args, encoded.args.len())?
        {
            return Ok(false);
        }
        if !encoded.args.is_empty() {
            let from = encoded.args.as_ptr().expose_provenance() as u64;
            // SAFETY: there is room, and the copy is waited for. It follows any run that is in flight.
            unsafe { self.queue.copy(bound.args.address, from, encoded.args.len()) }.and(self.queue.wait())?;
        }
        if encoded.launches != bound.launches {
            (bound.launches, bound.has_run, bound.recording) = (encoded.launches, false, None);
        }
        Ok(true)
    }

    fn start(&mut self, plan: &Shared, bindings: &[Binding]) -> Result<()> {
        let (gpu, bound) = (Arc::clone(&self.queue.gpu), &mut *lock(&plan.bound));
        let _unchanged = loop {
            let epoch = gpu.packing_epoch.read().unwrap_or_else(PoisonError::into_inner);
            let now = Some((*epoch, self.workspace.address));
            if bound.valid_for == now && bound.has(bindings) {
                break epoch;
            }
            bound.valid_for = None;
            match plan.compiled.resolve(&gpu, bindings, self.workspace.address)? {
                Resolved::MustUnpack(buffer, range) => {
                    drop(epoch);
                    buffer.repack(range, None)?;
                }
                Resolved::Places(places) => {
                    bound.valid_for = self.bind(&plan.compiled, bound, places)?.then_some(now).flatten();
                    bound.bindings = bindings.iter().map(|own| (Arc::downgrade(&own.buffer), own.offset)).collect();
                }
            }
        };
        if std::mem::replace(&mut bound.has_run, true) && bound.recording.is_none() && bound.launches.len() > 1 {
            bound.recording = match Recording::new(&gpu, &bound.launches) {
                // It can still run as it did the first time.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => None,
                recording => recording?,
            };
        }
        self.couriers.mailbox.deliver()?;
        // SAFETY: the arguments were made for these bindings, and the caller keeps them and the plan in flight.
        unsafe {
            bound.recording.as_ref().map_or_else(|| self.queue.launch(&bound.launches), |own| self.queue.replay(own))
        }
    }

    /// A profiled plan's arguments start with the time at which each step began, and at which the last ended.
    fn read_times(&mut self, plan: &Shared) -> Result<()> {
        let mut clocks = vec![0u64; plan.compiled.info.steps.len() + 1];
        let (to, from) = (clocks.as_mut_ptr().expose_provenance() as u64, lock(&plan.bound).args.address);
        // SAFETY: both have this many bytes, and the copy is waited for.
        unsafe { self.queue.copy(to, from, size_of_val(&clocks[..])) }.and(self.queue.wait())?;
        let tick = self.queue.gpu.hardware.nanoseconds_per_tick;
        let between = |from: u64, to: u64| Duration::from_nanos((to.saturating_sub(from) as f64 * tick) as u64);
        let step = |pair: &[u64]| StepTime { start: between(clocks[0], pair[0]), duration: between(pair[0], pair[1]) };
        self.times = clocks.windows(2).map(step).collect();
        Ok(())
    }
}

impl Stream for GpuStream {
    fn compile(&mut self, program: &Program) -> Result<Box<dyn Plan>> {
        let compiled = self.plan(program)?;
        Self::reserve(&self.queue, &mut self.workspace, compiled.workspace_bytes)?;
        let args = Allocation::new(&self.queue.gpu, compiled.args_bytes)?;
        let bound = Bound {
            args,
            valid_for: None,
            bindings: Vec::new(),
            launches: Vec::new(),
            has_run: false,
            recording: None,
        };
        tracing::debug!(steps = compiled.info.steps.len(), memory = compiled.info.memory, "compiled");
        Ok(Box::new(GpuPlan(Arc::new(Shared { compiled, counters: Arc::clone(&self.counters), bound: bound.into() }))))
    }

    fn estimate(&mut self, program: &Program) -> Result<PlanInfo> {
        Ok(self.plan(program)?.info)
    }

    fn run(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        let own =
            (plan as &dyn Any).downcast_ref::<GpuPlan>().filter(|own| Arc::ptr_eq(&own.0.counters, &self.counters));
        let GpuPlan(plan) = own.ok_or_else(|| Error::invalid("the plan is another stream's"))?;
        if self.in_flight.len() == MOST_IN_FLIGHT {
            self.queue.wait()?;
            self.in_flight.clear();
        }
        // Even after a failure, some of its launches may be running.
        let started = self.start(plan, bindings);
        self.in_flight.push((Arc::clone(plan), bindings.to_vec()));
        started
    }

    fn synchronize(&mut self) -> Result<()> {
        let Some((last, _)) = self.in_flight.last() else { return Ok(()) };
        let last = Arc::clone(last);
        self.queue.wait()?;
        self.in_flight.clear();
        if self.options.profile {
            self.read_times(&last)?;
        }
        // SAFETY: the queue is idle.
        bytemuck::from_bytes_mut::<Fault>(unsafe { self.fault.bytes() }).take()
    }

    fn step_times(&self) -> &[StepTime] {
        &self.times
    }

    fn measure_limits(&mut self) -> Result<Limits> {
        crate::limits::measure(&self.queue)
    }
}
