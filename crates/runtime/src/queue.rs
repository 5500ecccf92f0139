//! What a session keeps for each of its devices.

use crate::{Device, partition::Target};
use std::{mem, sync::Arc};
use tensorite_base::{
    Binding, Buffer, DeviceKind, Error, ErrorKind, Instruction, Plan, Result, StepTime, Stream, StreamOptions,
};

impl Device {
    /// Names the device in an error that is about the device itself, unless its back end has.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let its_own = matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::OutOfMemory);
        let named = error.to_string().starts_with(&format!("{}:", self.name()));
        if its_own && !named { error.context(self.name()) } else { error }
    }
}

impl Target for Device {
    fn name(&self) -> &str {
        self.name()
    }

    fn is_software(&self) -> bool {
        self.info().kind == DeviceKind::Software
    }

    fn supports(&self, instruction: &Instruction) -> Result<()> {
        self.raw().supports(instruction)?;
        let bytes = instruction.views().map(|view| view.span().len()).max().unwrap_or(0);
        match self.info().largest_buffer() {
            Some(largest) if bytes > largest => {
                Err(Error::unsupported(format!("a tensor has {bytes} bytes, and its buffers may have {largest}")))
            }
            _ => Ok(()),
        }
    }
}

/// A device's stream, and its buffer for what crosses between devices.
pub(crate) struct Queue {
    device: Device,
    options: StreamOptions,
    /// Opened at its first use, so a device that is only there to fall back on costs nothing until then.
    stream: Option<Box<dyn Stream>>,
    /// Whether work was started since the last wait.
    busy: bool,
    /// Whether some of that work belongs to a run that has returned `Ok`.
    promised: bool,
    /// The first failure of such work, until [`synchronize`](Self::synchronize) reports it.
    failure: Option<Error>,
    /// Nothing in it outlasts a run, so all the session's graphs share it.
    staging: Option<Arc<dyn Buffer>>,
}

impl Queue {
    pub(crate) fn new(device: &Device, options: &StreamOptions) -> Self {
        Self {
            device: device.clone(),
            options: options.clone(),
            stream: None,
            busy: false,
            promised: false,
            failure: None,
            staging: None,
        }
    }

    #[cfg(feature = "verify")]
    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Does something with the stream.
    pub(crate) fn with<T>(&mut self, action: impl FnOnce(&mut dyn Stream) -> Result<T>) -> Result<T> {
        let blame = |error| self.device.blame(error);
        let stream = match &mut self.stream {
            Some(stream) => stream,
            closed => closed.insert(self.device.raw().open_stream(&self.options).map_err(blame)?),
        };
        action(&mut **stream).map_err(blame)
    }

    pub(crate) fn start(&mut self, plan: &dyn Plan, bindings: &[Binding]) -> Result<()> {
        self.busy = true;
        self.with(|stream| stream.run(plan, bindings))
    }

    /// Notes that the run which started the work in flight has returned `Ok`.
    pub(crate) fn promise(&mut self) {
        self.promised = self.busy;
    }

    /// Waits, on behalf of the run in progress. A failure that may be an earlier run's is also kept for whoever asks
    /// for that run's results.
    pub(crate) fn wait(&mut self) -> Result<()> {
        let (busy, promised) = (mem::take(&mut self.busy), mem::take(&mut self.promised));
        let waited = if busy { self.with(|stream| stream.synchronize()) } else { Ok(()) };
        if promised && let Err(error) = &waited {
            self.failure.get_or_insert_with(|| error.clone());
        }
        waited
    }

    /// Waits, and reports the first failure since the last call: once, so a lost device does not hold up the others.
    pub(crate) fn synchronize(&mut self) -> Result<()> {
        let waited = self.wait();
        self.failure.take().map_or(waited, Err)
    }

    /// Makes the staging buffer this large at least. After a failure the old one still serves the older graphs.
    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<()> {
        if self.staging.as_ref().is_none_or(|staging| staging.size() < bytes) {
            // Work in flight keeps the old one alive.
            self.staging = Some(self.device.raw().allocate(bytes).map_err(|error| self.device.blame(error))?);
        }
        Ok(())
    }

    pub(crate) fn staging(&self) -> &Arc<dyn Buffer> {
        self.staging.as_ref().expect("compiling reserves it for each graph that uses it")
    }

    pub(crate) fn threads(&self) -> usize {
        self.stream.as_ref().map_or(0, |stream| stream.threads())
    }

    pub(crate) fn step_times(&self) -> &[StepTime] {
        self.stream.as_ref().map_or(&[], |stream| stream.step_times())
    }
}

impl Drop for Queue {
    /// Tensors outlive their session, and another may read them next.
    fn drop(&mut self) {
        if let Err(error) = self.synchronize() {
            tracing::warn!("a run of a session that was dropped has failed: {error}");
        }
    }
}
