//! What `--profile` and `--verify` report when a command ends.

use crate::{compute::DeviceArgs, files::Output, progress::note};
use anyhow::Result;
use std::sync::{Arc, Mutex};
use tensorite::{Device, Limits, Session};
use tensorite_engine::{Hooks, Moment};

pub(crate) struct Profile {
    trace: Option<Output>,
    /// An engine's thread adds to them too.
    steps: Arc<Mutex<tensorite::Profile>>,
    verifies: bool,
}

impl Profile {
    pub(crate) fn new(args: &DeviceArgs) -> Result<Self> {
        let trace = args.profile.as_deref().map(Output::new).transpose()?;
        Ok(Self { trace, steps: Arc::default(), verifies: args.verify })
    }

    /// Keeps the steps that the session has run since they were last taken, under a title.
    pub(crate) fn record(&mut self, title: &str, session: &mut Session) {
        self.steps.lock().expect("no holder panics").record(title, session);
    }

    /// Has an engine verify or record its steps. Those for which there is no title are left out.
    pub(crate) fn hooks(&self, title: impl Fn(Moment) -> Option<String> + Send + 'static) -> Hooks {
        let (steps, verifies, is_on) = (Arc::clone(&self.steps), self.verifies, self.is_on());
        let watch = move |session: &mut Session, moment| match is_on.then(|| title(moment)).flatten() {
            _ if moment == Moment::Opened => session.set_verify(verifies),
            Some(title) => steps.lock().expect("no holder panics").record(&title, session),
            None => drop(session.take_profile()),
        };
        Hooks { watch: Some(Box::new(watch)), ..Hooks::default() }
    }

    /// Whether there is a profile to make.
    pub(crate) fn is_on(&self) -> bool {
        self.trace.is_some()
    }

    /// The devices' limits, measured now if there is a profile to compare with them.
    pub(crate) fn limits(&self, session: &mut Session, devices: &[Device]) -> AllLimits {
        AllLimits::measure(session, if self.is_on() { devices } else { &[] })
    }

    /// Prints a summary of each section, and writes the trace.
    pub(crate) fn finish(self, limits: &AllLimits) -> Result<()> {
        if self.verifies {
            note("No step differs from the reference or yields NaN.");
        }
        let Some(trace) = &self.trace else { return Ok(()) };
        let mut steps = self.steps.lock().expect("no holder panics");
        limits.0.iter().for_each(|(device, limits)| steps.set_limits(device, *limits));
        note(format_args!("\n{steps}"));
        trace.write(|out| steps.write_trace(out))
    }
}

/// The limits of those devices that can measure them.
#[derive(Default)]
pub(crate) struct AllLimits(Vec<(Device, Limits)>);

impl AllLimits {
    /// A device that cannot measure itself is no reason to withhold the timings.
    pub(crate) fn measure(session: &mut Session, devices: &[Device]) -> Self {
        let measured = devices.iter().filter_map(|device| {
            let limits = session.measure_limits(device);
            Some((device.clone(), limits.inspect_err(|error| tracing::debug!("no limits: {error}")).ok()?))
        });
        Self(measured.collect())
    }

    pub(crate) fn of(&self, device: &Device) -> Option<Limits> {
        self.0.iter().find(|(own, _)| own == device).map(|&(_, limits)| limits)
    }
}
