//! A queue of work on one device, or on several.

use crate::executable::{Kernels, Slice, Work};
use crate::partition::{Location, Task};
use crate::{Device, Element, Executable, ProfiledStep, RunInfo, Tensor, queue::Queue, schedule::Schedule};
use std::{fmt, sync::Arc, time::Instant};
use tensorite_base::{Binding, Error, Interrupt, Limits, Result, StepTime, StreamOptions, ensure};
use tensorite_graph::{Graph, Lowered, Port};

/// Copies between devices pass through the host in pieces of at most this size.
const COPY_PIECE: usize = 4 << 20;

/// Compiles graphs for some devices and runs them in order. Use one session for each thread that computes.
///
/// Dropping it waits for its runs. To learn whether they failed, [`synchronize`](Self::synchronize) first.
pub struct Session {
    devices: Arc<[Device]>,
    /// One for each device.
    queues: Vec<Queue>,
    /// Holds a piece of a copy.
    piece: Vec<u8>,
    /// Holds the operands and the result of a custom op.
    operands: Vec<f32>,
    #[cfg(feature = "verify")]
    verify: bool,
    opened: Instant,
    runs: usize,
    profile: Option<Vec<ProfiledStep>>,
}

impl Session {
    /// A session with the default options.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, &StreamOptions::default())
    }

    /// A session with a chosen number of threads, without fusion, or with profiling.
    pub fn with_options(device: &Device, options: &StreamOptions) -> Result<Self> {
        Self::with_devices(std::slice::from_ref(device), options)
    }

    /// A session that spreads each graph over several devices.
    ///
    /// Tensors lie on the first unless [`compile_placed`](Self::compile_placed) says otherwise. An op that its device
    /// lacks runs on the first of the others that has it, and on a software device only if no other has.
    pub fn with_devices(devices: &[Device], options: &StreamOptions) -> Result<Self> {
        ensure!(!devices.is_empty(), "a session needs at least one device");
        for (index, device) in devices.iter().enumerate() {
            ensure!(!devices[..index].contains(device), "the device {} is listed twice", device.name());
        }
        let mut queues: Vec<_> = devices.iter().map(|device| Queue::new(device, options)).collect();
        // Options that cannot work should fail here, not at the first graph.
        queues[0].with(|_| Ok(()))?;
        Ok(Self {
            devices: devices.into(),
            queues,
            piece: Vec::new(),
            operands: Vec::new(),
            #[cfg(feature = "verify")]
            verify: false,
            opened: Instant::now(),
            runs: 0,
            profile: options.profile.then(Vec::new),
        })
    }

    /// Lowers and plans a graph whose tensors lie on the first device, and reserves the memory that a run needs.
    /// The result does not depend on the graph, and runs only in this session.
    pub fn compile(&mut self, graph: &Graph) -> Result<Executable> {
        self.compile_placed(graph, |_| None)
    }

    /// Like [`compile`](Self::compile), with each port's tensor on the device that `place` gives for it.
    ///
    /// Ops run where their states and their placed inputs lie, so place the weights. A port without a place lies on
    /// the first device, and such an input is copied to the devices that need it, once in each run.
    pub fn compile_placed(&mut self, graph: &Graph, place: impl Fn(&Port) -> Option<Device>) -> Result<Executable> {
        self.compile_lowered(graph.lower()?, place)
    }

    pub(crate) fn compile_lowered(
        &mut self,
        lowered: Lowered,
        place: impl Fn(&Port) -> Option<Device>,
    ) -> Result<Executable> {
        let schedule = Schedule::new(lowered, &self.devices, place)?;
        let mut plans = Vec::new();
        let info = schedule.describe(&self.devices, |device, slice| {
            let plan = self.queues[device].with(|stream| stream.compile(slice))?;
            let info = plan.info().clone();
            plans.push(plan);
            Ok(info)
        })?;
        for task in &schedule.partition.tasks {
            match task {
                Task::Copy { what, .. } => self.piece.resize(what.bytes.len().min(COPY_PIECE).max(self.piece.len()), 0),
                Task::Run { device, bindings, .. } if bindings.iter().any(|at| at.external.is_none()) => {
                    self.queues[*device].reserve(schedule.partition.staging[*device])?;
                }
                Task::Run { .. } => {}
            }
        }
        let (instructions, steps) = (schedule.lowered.program.instructions().len(), info.steps.len());
        tracing::debug!(
            instructions,
            steps,
            slices = plans.len(),
            fallbacks = info.fallbacks.len(),
            "compiled a graph"
        );
        info.fallbacks.iter().for_each(|fallback| tracing::trace!("{fallback}"));
        Executable::new(Arc::clone(&self.devices), schedule, plans, info)
    }

    /// What [`compile_placed`](Self::compile_placed) would report, without allocating anything on a device.
    pub fn estimate(&mut self, graph: &Graph, place: impl Fn(&Port) -> Option<Device>) -> Result<RunInfo> {
        let schedule = Schedule::new(graph.lower()?, &self.devices, place)?;
        schedule.describe(&self.devices, |device, slice| self.queues[device].with(|stream| stream.estimate(slice)))
    }

    /// Starts a run on the tensors that are bound. It may return before the work ends.
    ///
    /// After a failure the graph's outputs and states are unspecified, and the session is still usable.
    pub fn run(&mut self, executable: &mut Executable) -> Result<()> {
        ensure!(Arc::ptr_eq(&self.devices, &executable.owner), "the graph was compiled by another session");
        executable.prepare()?;
        let Executable { work, bindings, info, .. } = &*executable;
        let done = &mut 0;
        let result = match work {
            Work::Whole { device, kernels } => self.start(*device, kernels, bindings, info, done),
            Work::Split(tasks) => {
                // No slice sees all the bindings.
                info.outline.program.check_bindings(bindings)?;
                tasks.iter().try_for_each(|task| self.perform(task, bindings, info, done))
            }
        };
        if result.is_ok() {
            self.queues.iter_mut().for_each(Queue::promise);
        } else {
            // Nothing of a failed run may stay in flight. What else goes wrong with it adds nothing to the cause, and
            // the queues keep the failures of earlier runs.
            self.queues.iter_mut().for_each(|queue| _ = queue.wait());
        }
        self.runs += 1;
        result
    }

    /// Does one task of a split graph, and adds its steps to those that are `done`.
    fn perform(&mut self, task: &Task<Slice>, bound: &[Binding], info: &RunInfo, done: &mut usize) -> Result<()> {
        let locate = |at: &Location| match at.external {
            Some(index) => Binding { offset: bound[index].offset + at.offset, ..bound[index].clone() },
            None => Binding { buffer: Arc::clone(self.queues[at.device].staging()), offset: at.offset },
        };
        let start = match task {
            Task::Run { device, slice, bindings } => {
                let bindings: Vec<_> = bindings.iter().map(locate).collect();
                let host = match slice {
                    Slice::Kernels(kernels) => return self.start(*device, kernels, &bindings, info, done),
                    Slice::Host(host) => host,
                };
                self.queues[*device].wait()?;
                let start = self.opened.elapsed();
                let _result = host.run(&self.devices[*device], &bindings, &mut self.operands)?;
                #[cfg(feature = "verify")]
                if self.verify {
                    crate::verify::check_custom(_result, *done, info)?;
                }
                start
            }
            Task::Copy { from, to, what } => {
                let (source, target, bytes) = (locate(from), locate(to), what.bytes.len());
                // The sender may still be writing these bytes, and the receiver still using those that they replace.
                self.queues[from.device].wait()?;
                self.queues[to.device].wait()?;
                let start = self.opened.elapsed();
                for sent in (0..bytes).step_by(COPY_PIECE) {
                    let piece = &mut self.piece[..COPY_PIECE.min(bytes - sent)];
                    let blame = |at: &Location, error| self.devices[at.device].blame(error);
                    source.buffer.read(source.offset + sent, piece).map_err(|error| blame(from, error))?;
                    target.buffer.write(target.offset + sent, piece).map_err(|error| blame(to, error))?;
                }
                start
            }
        };
        if let Some(profile) = &mut self.profile {
            let time = StepTime { start, duration: self.opened.elapsed() - start };
            profile.push(info.steps[*done].timed(time, self.runs));
        }
        *done += 1;
        Ok(())
    }

    fn start(
        &mut self,
        device: usize,
        kernels: &Kernels,
        bindings: &[Binding],
        info: &RunInfo,
        done: &mut usize,
    ) -> Result<()> {
        let (queue, steps) = (&mut self.queues[device], *done..*done + kernels.plan.info().steps.len());
        *done = steps.end;
        #[cfg(feature = "verify")]
        if self.verify {
            return crate::verify::run(queue, kernels, bindings, info, steps);
        }
        let Some(profile) = &mut self.profile else { return queue.start(&*kernels.plan, bindings) };
        let started = self.opened.elapsed();
        queue.start(&*kernels.plan, bindings)?;
        queue.wait()?;
        let times = queue.step_times().iter().map(|&time| StepTime { start: started + time.start, ..time });
        profile.extend(info.steps[steps].iter().zip(times).map(|(step, time)| step.timed(time, self.runs)));
        Ok(())
    }

    /// Turns the debug mode on or off. In it, [`run`](Self::run) compares each step with the reference back end, and
    /// fails at the first that differs by more than its rounding ([`Internal`]) or that yields NaN ([`Invalid`]).
    ///
    /// Steps stay fused, and results are those of a plain run. It is slower than the reference itself, and kernels are
    /// not profiled.
    ///
    /// [`Internal`]: tensorite_base::ErrorKind::Internal
    /// [`Invalid`]: tensorite_base::ErrorKind::Invalid
    #[cfg(feature = "verify")]
    pub fn set_verify(&mut self, verify: bool) {
        self.verify = verify;
    }

    /// Has the first device ask `interrupt` between the steps of later runs, if it can stop halfway.
    #[doc(hidden)]
    pub fn set_interrupt(&mut self, interrupt: Option<Interrupt>) -> Result<()> {
        self.queues[0].with(|stream| {
            stream.set_interrupt(interrupt);
            Ok(())
        })
    }

    /// Waits for the runs that were started, on every device even if one fails.
    ///
    /// If work fails after its [`run`](Self::run) has returned `Ok`, the next call of this, or the next read or write,
    /// gives the error.
    pub fn synchronize(&mut self) -> Result<()> {
        self.queues.iter_mut().map(Queue::synchronize).fold(Ok(()), Result::and)
    }

    /// Replaces a tensor's values, after this session's runs have ended.
    pub fn write<T: Element>(&mut self, tensor: &Tensor, values: &[T]) -> Result<()> {
        self.synchronize()?;
        tensor.write(values)
    }

    /// A tensor's values in row-major order, after this session's runs have ended.
    pub fn read<T: Element>(&mut self, tensor: &Tensor) -> Result<Vec<T>> {
        ensure!(tensor.dtype() == T::DTYPE, "a tensor {} cannot be read as {}", tensor.ty(), T::DTYPE);
        let mut values = vec![T::zeroed(); tensor.shape().elements()];
        self.read_into(tensor, &mut values)?;
        Ok(values)
    }

    /// Like [`read`](Self::read), into the caller's memory.
    pub fn read_into<T: Element>(&mut self, tensor: &Tensor, values: &mut [T]) -> Result<()> {
        self.synchronize()?;
        tensor.read(values)
    }

    /// Like [`write`](Self::write), for a tensor of any type: little-endian values, or blocks as in a GGUF file.
    pub fn write_bytes(&mut self, tensor: &Tensor, bytes: &[u8]) -> Result<()> {
        self.synchronize()?;
        tensor.write_bytes(bytes)
    }

    /// All of a tensor's bytes, as [`write_bytes`](Self::write_bytes) takes them, however the device has packed them.
    pub fn read_bytes(&mut self, tensor: &Tensor, bytes: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        tensor.read_bytes(bytes)
    }

    /// Like [`write_bytes`](Self::write_bytes), for the part of a tensor that starts at a byte.
    pub fn write_bytes_at(&mut self, tensor: &Tensor, start: usize, bytes: &[u8]) -> Result<()> {
        self.synchronize()?;
        tensor.write_bytes_at(start, bytes)
    }

    /// Like [`read_bytes`](Self::read_bytes), for the part of a tensor that starts at a byte.
    pub fn read_bytes_at(&mut self, tensor: &Tensor, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        tensor.read_bytes_at(start, bytes)
    }

    /// The first of its devices.
    pub fn device(&self) -> &Device {
        &self.devices[0]
    }

    /// The devices that it computes on, in order.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// How many host threads compute: the most of any device that has been used.
    pub fn threads(&self) -> usize {
        self.queues.iter().map(Queue::threads).fold(0, usize::max)
    }

    /// Measures a device's bandwidth and arithmetic with this session's threads, which takes about a second.
    pub fn measure_limits(&mut self, device: &Device) -> Result<Limits> {
        let index = self.devices.iter().position(|own| own == device);
        let index = index.ok_or_else(|| Error::invalid(format!("{} is not in this session", device.name())))?;
        self.queues[index].with(|stream| stream.measure_limits())
    }

    pub(crate) fn opened(&self) -> Instant {
        self.opened
    }

    /// Hands over the steps that have run since the last call. There are none unless the session profiles.
    pub fn take_profile(&mut self) -> Vec<ProfiledStep> {
        self.profile.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({} threads on {:?})", self.threads(), self.devices)
    }
}
