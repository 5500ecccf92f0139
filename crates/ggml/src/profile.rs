//! Where the time of each plan goes, for whoever sets `TENSORITE_GGML_PROFILE`.

use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::rc::Rc;
use std::time::Duration;
use tensorite_base::{Error, Plan, Result, StepTime};

const VARIABLE: &str = "TENSORITE_GGML_PROFILE";

pub(crate) struct Profile {
    file: File,
    plans: Vec<Runs>,
}

struct Runs {
    plan: Rc<dyn Plan>,
    count: u32,
    /// Of each step, over all runs but the first, unless that is the only one.
    times: Vec<Duration>,
}

impl Profile {
    pub(crate) fn if_wanted() -> Result<Option<Self>> {
        let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()) else { return Ok(None) };
        let file = File::options().append(true).create(true).open(&path);
        let file = file.map_err(|error| Error::from(error).context(format_args!("{VARIABLE}: {}", path.display())))?;
        Ok(Some(Self { file, plans: Vec::new() }))
    }

    pub(crate) fn record(&mut self, plan: &Rc<dyn Plan>, steps: &[StepTime]) {
        let index = self.plans.iter().rposition(|runs| Rc::ptr_eq(&runs.plan, plan)).unwrap_or_else(|| {
            self.plans.push(Runs {
                plan: Rc::clone(plan),
                count: 0,
                times: vec![Duration::ZERO; plan.info().steps.len()],
            });
            self.plans.len() - 1
        });
        let runs = &mut self.plans[index];
        runs.count += 1;
        // The first run also loads kernels.
        if runs.count == 2 {
            runs.times.fill(Duration::ZERO);
        }
        runs.times.iter_mut().zip(steps).for_each(|(time, step)| *time += step.duration);
    }

    /// Appends a table for each plan so far, and forgets them.
    pub(crate) fn write(&mut self) -> Result<()> {
        let tables: String = self.plans.drain(..).map(|runs| runs.table()).collect();
        self.file.write_all(tables.as_bytes()).map_err(|error| Error::from(error).context(VARIABLE))
    }
}

impl Runs {
    /// The mean run, with a row for each kind of step in the order in which they first come.
    fn table(&self) -> String {
        let (steps, mut rows) = (&self.plan.info().steps, Vec::<(&str, usize, f64, u64)>::new());
        let runs = self.count.max(2) - 1;
        for (step, time) in steps.iter().zip(&self.times) {
            let index = rows.iter().position(|row| row.0 == step.label).unwrap_or_else(|| {
                rows.push((&step.label, 0, 0.0, 0));
                rows.len() - 1
            });
            let (_, count, micros, bytes) = &mut rows[index];
            (*count, *bytes) = (*count + 1, bytes.saturating_add(step.bytes));
            *micros += time.as_secs_f64() * 1e6 / f64::from(runs);
        }
        let total: f64 = rows.iter().map(|row| row.2).sum();
        let mut text = format!("{} steps in {total:.0} us, the mean of {runs} runs\n", steps.len());
        text += "count         us        MB  step\n";
        for (label, count, micros, bytes) in rows {
            _ = writeln!(text, "{count:5} {micros:10.1} {:9.2}  {label}", bytes as f64 / 1e6);
        }
        text + "\n"
    }
}
