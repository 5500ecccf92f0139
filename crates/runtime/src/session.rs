//! A queue of work on one device.

use crate::{Device, Element, Executable, Tensor};
use std::{fmt, sync::Arc, time::Instant};
use tensorite_base::{Limits, Result, StepInfo, StepTime, Stream, StreamOptions, ensure};
use tensorite_graph::{Graph, Lowered};

/// One step of one run, timed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProfiledStep {
    /// What it did.
    pub info: Arc<StepInfo>,
    /// When it ran, counted from the opening of the session.
    pub time: StepTime,
    /// How many runs of the session came before its own.
    pub run: usize,
}

/// Compiles graphs for a device and runs them in order. Use one session for each thread that computes.
pub struct Session {
    device: Arc<Device>,
    stream: Box<dyn Stream>,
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
        Ok(Self {
            device: Arc::new(device.clone()),
            stream: device.raw().open_stream(options)?,
            opened: Instant::now(),
            runs: 0,
            profile: options.profile.then(Vec::new),
        })
    }

    /// Lowers and plans a graph. The result does not depend on the graph, and runs only in this session.
    pub fn compile(&mut self, graph: &Graph) -> Result<Executable> {
        let Lowered { program, ports, externals, .. } = graph.lower()?;
        let plan = self.stream.compile(&program)?;
        let (instructions, steps, memory) = (program.instructions().len(), plan.info().steps.len(), plan.info().memory);
        tracing::debug!(instructions, steps, memory, "compiled a graph");
        let mut executable = Executable::new(Arc::clone(&self.device), plan, ports, externals);
        if self.profile.is_some() {
            executable.steps = executable.info().steps.iter().cloned().map(Arc::new).collect();
        }
        Ok(executable)
    }

    /// Starts a run on the tensors that are bound. It may return before the work ends.
    pub fn run(&mut self, executable: &mut Executable) -> Result<()> {
        ensure!(Arc::ptr_eq(&self.device, &executable.owner), "the graph was compiled by another session");
        executable.prepare()?;
        let started = self.opened.elapsed();
        self.stream.run(&*executable.plan, &executable.bindings)?;
        if let Some(profile) = &mut self.profile {
            self.stream.synchronize()?;
            profile.extend(executable.steps.iter().zip(self.stream.step_times()).map(|(info, time)| ProfiledStep {
                info: Arc::clone(info),
                time: StepTime { start: started + time.start, duration: time.duration },
                run: self.runs,
            }));
        }
        self.runs += 1;
        Ok(())
    }

    /// Waits for the runs that were started.
    pub fn synchronize(&mut self) -> Result<()> {
        self.stream.synchronize()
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

    /// The device that it computes on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How many host threads compute.
    pub fn threads(&self) -> usize {
        self.stream.threads()
    }

    /// Measures the device's bandwidth and arithmetic with this session's threads, which takes about a second.
    pub fn measure_limits(&mut self) -> Result<Limits> {
        self.stream.measure_limits()
    }

    /// Hands over the steps that have run since the last call. There are none unless the session profiles.
    pub fn take_profile(&mut self) -> Vec<ProfiledStep> {
        self.profile.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({} threads on {})", self.threads(), self.device.name())
    }
}
