//! `--profile`: where the time goes, and how near each step comes to the hardware's limits.

use crate::{files::Output, progress::note};
use anyhow::Result;
use serde_json::json;
use std::{collections::BTreeMap, path::Path, time::Duration};
use tensorite::{Device, Limits, ProfiledStep, Session, StepInfo};

pub(crate) struct Profile {
    trace: Option<Output>,
    sections: Vec<(String, Vec<ProfiledStep>)>,
}

impl Profile {
    pub(crate) fn new(trace: Option<&Path>) -> Result<Self> {
        Ok(Self { trace: trace.map(Output::new).transpose()?, sections: Vec::new() })
    }

    /// Keeps the steps that the session has run since they were last taken, under a title.
    pub(crate) fn record(&mut self, title: &str, session: &mut Session) {
        let steps = session.take_profile();
        match self.sections.iter_mut().find(|(other, _)| other == title) {
            Some((_, earlier)) => earlier.extend(steps),
            None if steps.is_empty() => {}
            None => self.sections.push((title.to_owned(), steps)),
        }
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
        let Some(trace) = &self.trace else { return Ok(()) };
        if self.sections.is_empty() {
            note("No step was timed.");
        }
        for (title, steps) in &self.sections {
            note(summary(title, steps, limits));
        }
        for (device, limits) in &limits.0 {
            note(format_args!(
                "\nLimits: {:.1} GB/s, {:.0} int8 GOP/s, {:.0} float GOP/s on {}",
                limits.bytes_per_second / 1e9,
                limits.integer_ops_per_second / 1e9,
                limits.float_ops_per_second / 1e9,
                device.name(),
            ));
        }
        // The Trace Event Format: a track for each section, and times in microseconds.
        trace.write(|out| {
            write!(
                out,
                "{{\"traceEvents\":[\n{}",
                json!({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "tensorite"}})
            )?;
            for (track, (title, steps)) in (1..).zip(&self.sections) {
                let name = json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": title}});
                write!(out, ",\n{name}")?;
                steps.iter().try_for_each(|step| write!(out, ",\n{}", event(track, step)))?;
            }
            writeln!(out, "\n]}}")
        })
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

fn event(track: usize, ProfiledStep { info, device, time, run, .. }: &ProfiledStep) -> serde_json::Value {
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    json!({
        "ph": "X", "name": info.label, "pid": 1, "tid": track, "ts": micros(time.start), "dur": micros(time.duration),
        "args": {
            "run": run, "device": device.name(),
            "bytes": info.bytes, "integer_ops": info.integer_ops, "float_ops": info.float_ops,
        },
    })
}

/// The sum of some steps.
#[derive(Default)]
struct Total {
    calls: u64,
    seconds: f64,
    bytes: f64,
    ops: f64,
    /// The seconds that they would take at the hardware's limits, or NaN if a device's are unknown.
    ideal: f64,
}

impl Total {
    fn add(&mut self, step: &ProfiledStep, limits: &AllLimits) {
        self.calls += 1;
        self.seconds += step.time.duration.as_secs_f64();
        self.bytes += step.info.bytes as f64;
        self.ops += step.info.integer_ops as f64 + step.info.float_ops as f64;
        self.ideal += limits.of(&step.device).map_or(f64::NAN, |limits| ideal_seconds(&step.info, limits));
    }

    fn row(&self, label: &str, of_seconds: f64) -> String {
        let per_second = |amount: f64, unit: &str| match amount / self.seconds {
            rate if rate.is_normal() => format!("{rate:.1}{unit}"),
            _ => "-".to_owned(),
        };
        format!(
            "{:>8} {:>10.2} {:>6.1}% {:>9.1} {:>7} {:>8} {:>8}  {label}",
            self.calls,
            self.seconds * 1e3,
            self.seconds / of_seconds * 100.0,
            self.seconds / self.calls as f64 * 1e6,
            per_second(self.bytes / 1e9, ""),
            per_second(self.ops / 1e9, ""),
            per_second(self.ideal * 100.0, "%"),
        )
    }
}

/// A step is bound by memory or by arithmetic, whichever takes longer.
fn ideal_seconds(step: &StepInfo, limits: Limits) -> f64 {
    let seconds = |amount: u64, rate: f64| if rate > 0.0 { amount as f64 / rate } else { 0.0 };
    let arithmetic =
        seconds(step.integer_ops, limits.integer_ops_per_second) + seconds(step.float_ops, limits.float_ops_per_second);
    arithmetic.max(seconds(step.bytes, limits.bytes_per_second))
}

fn summary(title: &str, steps: &[ProfiledStep], limits: &AllLimits) -> String {
    let (mut by_label, mut all) = (BTreeMap::<_, Total>::new(), Total::default());
    for step in steps {
        by_label.entry((step.device.name(), step.info.label.as_str())).or_default().add(step, limits);
        all.add(step, limits);
    }
    let mut rows = Vec::from_iter(by_label);
    rows.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let mut lines =
        vec![format!("\nProfile of {title}\n   calls         ms    time   µs/call    GB/s    GOP/s of limit  step")];
    let several = steps.iter().any(|step| step.device != steps[0].device);
    lines.extend(rows.iter().map(|((device, label), total)| match several {
        true => total.row(&format!("{device}: {label}"), all.seconds),
        false => total.row(label, all.seconds),
    }));
    lines.push(all.row("all steps", all.seconds));
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_held_to_the_tighter_limit() {
        let (mut step, mut limits) = (StepInfo::default(), Limits::default());
        (limits.bytes_per_second, limits.integer_ops_per_second, limits.float_ops_per_second) = (10.0, 100.0, 50.0);
        (step.bytes, step.integer_ops, step.float_ops) = (30, 100, 50);
        assert_eq!(ideal_seconds(&step, limits), 3.0);
        step.integer_ops = 400;
        assert_eq!(ideal_seconds(&step, limits), 5.0);
    }
}
