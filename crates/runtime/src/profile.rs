//! Where the time goes, and how near each step comes to the hardware's limits.

use crate::{Device, ProfiledStep, Session, text::printable};
use serde_json::{Value, json};
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, fmt, io};
use tensorite_base::{Limits, StepInfo};

/// The timed steps of one or more sessions, in sections. It prints as a table for each section.
///
/// A session times its steps only if it was opened with [`profile`](tensorite_base::StreamOptions::profile).
#[derive(Clone, Debug, Default)]
pub struct Profile {
    sections: Vec<(String, Vec<ProfiledStep>)>,
    limits: Vec<(Device, Limits)>,
    /// When the oldest of the sessions was opened. All steps' times count from then.
    epoch: Option<Instant>,
}

impl Profile {
    /// An empty profile.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the steps that a session has run since they were last taken to the section of this title.
    pub fn record(&mut self, title: &str, session: &mut Session) {
        let (mut steps, opened) = (session.take_profile(), session.opened());
        if steps.is_empty() {
            return;
        }
        let old = self.epoch.unwrap_or(opened);
        let epoch = *self.epoch.insert(old.min(opened));
        if epoch < old {
            self.sections.iter_mut().flat_map(|(_, steps)| steps).for_each(|step| step.time.start += old - epoch);
        }
        steps.iter_mut().for_each(|step| step.time.start += opened - epoch);
        match self.sections.iter_mut().find(|(other, _)| other == title) {
            Some((_, earlier)) => earlier.extend(steps),
            None => self.sections.push((title.to_owned(), steps)),
        }
    }

    /// Measures the limits of the session's devices that have run a recorded step, which takes about a second for
    /// each. Steps on a device that cannot measure itself are shown without their share of the limit.
    pub fn measure_limits(&mut self, session: &mut Session) {
        for device in session.devices().to_vec() {
            let is_used = self.sections.iter().flat_map(|(_, steps)| steps).any(|step| step.device == device);
            if is_used && self.limits_of(&device).is_none() {
                match session.measure_limits(&device) {
                    Ok(limits) => self.set_limits(&device, limits),
                    Err(error) => tracing::debug!("no limits: {error}"),
                }
            }
        }
    }

    /// Compares a device's steps with limits that are already known.
    pub fn set_limits(&mut self, device: &Device, limits: Limits) {
        self.limits.retain(|(own, _)| own != device);
        self.limits.push((device.clone(), limits));
    }

    fn limits_of(&self, device: &Device) -> Option<Limits> {
        self.limits.iter().find(|(own, _)| own == device).map(|&(_, limits)| limits)
    }

    /// Writes every step in the Trace Event Format, which Perfetto and Chrome open. Each section is a track, or several
    /// if its sessions ran at the same time.
    pub fn write_trace(&self, out: impl io::Write) -> io::Result<()> {
        use io::Write;
        let mut out = io::BufWriter::new(out);
        let process = json!({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "tensorite"}});
        write!(out, "{{\"traceEvents\":[\n{process}")?;
        let mut first = 1;
        for (title, steps) in &self.sections {
            let tracks = tracks(steps);
            for (id, steps) in (first..).zip(&tracks) {
                let name = json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": id, "args": {"name": title}});
                write!(out, ",\n{name}")?;
                steps.iter().try_for_each(|step| write!(out, ",\n{}", event(id, step)))?;
            }
            first += tracks.len();
        }
        writeln!(out, "\n]}}")?;
        out.flush()
    }

    fn table(&self, title: &str, steps: &[ProfiledStep]) -> String {
        let (mut by_label, mut all) = (BTreeMap::<_, Total>::new(), Total::default());
        for step in steps {
            let limits = self.limits_of(&step.device);
            by_label.entry((step.device.name(), step.info.label.as_str())).or_default().add(step, limits);
            all.add(step, limits);
        }
        let mut rows = Vec::from_iter(by_label);
        rows.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        let mut lines = vec![
            format!("Profile of {}", printable(title)),
            "   calls         ms    time   µs/call    GB/s    GOP/s of limit  step".to_owned(),
        ];
        let several = steps.iter().any(|step| step.device != steps[0].device);
        lines.extend(rows.iter().map(|((device, label), total)| match several {
            true => total.row(&format!("{device}: {label}"), all.seconds),
            false => total.row(label, all.seconds),
        }));
        lines.push(all.row("all steps", all.seconds));
        lines.join("\n")
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.sections.is_empty() {
            return f.write_str("No step was timed.");
        }
        let tables = self.sections.iter().map(|(title, steps)| self.table(title, steps));
        let limits = self.limits.iter().map(|(device, limits)| {
            format!(
                "Limits: {:.1} GB/s, {:.0} int8 GOP/s, {:.0} float GOP/s on {}",
                limits.bytes_per_second / 1e9,
                limits.integer_ops_per_second / 1e9,
                limits.float_ops_per_second / 1e9,
                printable(device.name()),
            )
        });
        f.write_str(&Vec::from_iter(tables.chain(limits)).join("\n\n"))
    }
}

/// The steps in as few lists as keep them from overlapping. Perfetto drops an event that overlaps another on its track.
fn tracks(steps: &[ProfiledStep]) -> Vec<Vec<&ProfiledStep>> {
    let (mut steps, mut tracks) = (Vec::from_iter(steps), Vec::<Vec<&ProfiledStep>>::new());
    steps.sort_by_key(|step| step.time.start);
    for step in steps {
        let has_ended = |last: &&ProfiledStep| last.time.start + last.time.duration <= step.time.start;
        match tracks.iter_mut().find(|track| track.last().is_some_and(has_ended)) {
            Some(track) => track.push(step),
            None => tracks.push(vec![step]),
        }
    }
    tracks
}

fn event(track: usize, ProfiledStep { info, device, time, run, .. }: &ProfiledStep) -> Value {
    // Readers turn microseconds back into whole nanoseconds, and may round the next step's start down by one.
    let shortened = time.duration.saturating_sub(Duration::from_nanos(1));
    let [start, duration] = [time.start, shortened].map(|time| time.as_nanos() as f64 / 1e3);
    let args = json!({
        "run": run, "device": device.name(),
        "bytes": info.bytes, "integer_ops": info.integer_ops, "float_ops": info.float_ops,
    });
    json!({"ph": "X", "name": info.label, "pid": 1, "tid": track, "ts": start, "dur": duration, "args": args})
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
    fn add(&mut self, step: &ProfiledStep, limits: Option<Limits>) {
        self.calls += 1;
        self.seconds += step.time.duration.as_secs_f64();
        self.bytes += step.info.bytes as f64;
        self.ops += step.info.integer_ops as f64 + step.info.float_ops as f64;
        self.ideal += limits.map_or(f64::NAN, |limits| ideal_seconds(&step.info, limits));
    }

    fn row(&self, label: &str, of_seconds: f64) -> String {
        let per_second = |amount: f64, unit: &str| match amount / self.seconds {
            rate if rate.is_normal() => format!("{rate:.1}{unit}"),
            _ => "-".to_owned(),
        };
        format!(
            "{:>8} {:>10.2} {:>6.1}% {:>9.1} {:>7} {:>8} {:>8}  {}",
            self.calls,
            self.seconds * 1e3,
            self.seconds / of_seconds * 100.0,
            self.seconds / self.calls as f64 * 1e6,
            per_second(self.bytes / 1e9, ""),
            per_second(self.ops / 1e9, ""),
            per_second(self.ideal * 100.0, "%"),
            printable(label),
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

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite_base::{DeviceKind, StepTime};
    use tensorite_faulty::{FaultyBackend, FaultyDevice};

    #[test]
    fn events_on_a_track_never_overlap_however_they_are_rounded() {
        let mut registry = crate::Registry::default();
        registry.register(FaultyBackend(vec![FaultyDevice::new("a", DeviceKind::Gpu, 1)]));
        let step = |start| {
            let time = StepTime { start: Duration::from_nanos(start), duration: Duration::from_nanos(1001) };
            ProfiledStep { info: Default::default(), device: registry.devices()[0].clone(), time, run: 0 }
        };
        // Two sessions at once, each with no pause between its steps.
        let both =
            Vec::from_iter([0, 500].iter().flat_map(|shift| (0..1000).map(move |at| shift + at * 1001)).map(step));
        let profile =
            Profile { sections: vec![("both".into(), both), ("one".into(), vec![step(7)])], ..Profile::new() };
        let mut trace = Vec::new();
        profile.write_trace(&mut trace).unwrap();
        let trace: Value = serde_json::from_slice(&trace).unwrap();

        let on = |track: usize| trace["traceEvents"].as_array().unwrap().iter().filter(move |it| it["tid"] == track);
        for (track, (title, count)) in (1..).zip([("both", 1000), ("both", 1000), ("one", 1)]) {
            let events = Vec::from_iter(on(track));
            assert!(events[0]["args"]["name"] == title && events.len() == 1 + count, "{track}");
            for round in [f64::trunc, f64::round] {
                let nanos = |event: &Value, key| round(event[key].as_f64().unwrap() * 1e3);
                assert!(events[1..].is_sorted_by(|a, b| nanos(a, "ts") + nanos(a, "dur") <= nanos(b, "ts")));
            }
        }
    }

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
