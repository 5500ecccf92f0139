//! What a run tells its user as it goes.

use crate::progress::note;
use anyhow::Result;
use serde_json::json;
use std::{
    io::{self, Write},
    mem,
    time::{Duration, Instant},
};
use tensorite_models::Loss;

/// The least time between two lines for people.
const PAUSE: Duration = Duration::from_secs(5);

/// What one step did.
pub(crate) struct Step {
    /// From 1.
    pub(crate) number: usize,
    pub(crate) loss: Loss,
    /// The tokens that were read, whether or not they count.
    pub(crate) inputs: usize,
    pub(crate) time: Duration,
    pub(crate) rate: f32,
    pub(crate) norm: f32,
    pub(crate) validation: Option<f64>,
}

pub(crate) struct Report {
    json: bool,
    /// The steps before this process's first, and those of the whole run.
    resumed: usize,
    steps: usize,
    started: Instant,
    shown: Instant,
    /// The loss, the inputs and the time of the steps that no line has covered yet.
    unshown: (Loss, usize, Duration),
}

impl Report {
    pub(crate) fn new(resumed: usize, steps: usize, json: bool) -> Self {
        Self { json, resumed, steps, started: Instant::now(), shown: Instant::now(), unshown: Default::default() }
    }

    pub(crate) fn add(&mut self, step: &Step) -> Result<()> {
        let (&Step { number, validation, .. }, steps) = (step, self.steps);
        let left = self.started.elapsed().as_secs_f64() / (number - self.resumed) as f64 * (steps - number) as f64;
        if self.json {
            let row = json!({
                "step": number, "steps": steps, "loss": step.loss.mean(), "validation_loss": validation,
                "learning_rate": step.rate, "gradient_norm": step.norm, "tokens": step.inputs,
                "tokens_per_second": step.inputs as f64 / step.time.as_secs_f64(), "seconds_left": left,
            });
            // The adapter is the result, so training goes on when nobody reads.
            return match writeln!(io::stdout(), "{row}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                written => Ok(written?),
            };
        }
        self.unshown.0 += step.loss;
        self.unshown.1 += step.inputs;
        self.unshown.2 += step.time;
        if number == self.resumed + 1 || number == steps || validation.is_some() || self.shown.elapsed() >= PAUSE {
            let (loss, inputs, time) = mem::take(&mut self.unshown);
            let (loss, speed, width) = (loss.mean(), inputs as f64 / time.as_secs_f64(), steps.to_string().len());
            let validation = validation.map(|loss| format!("  validation loss {loss:.4}")).unwrap_or_default();
            let left = clock(left.ceil() as u64);
            note(format_args!(
                "step {number:width$}/{steps}  loss {loss:.4}  {speed:.0} tokens/s  {left} left{validation}"
            ));
            self.shown = Instant::now();
        }
        Ok(())
    }
}

fn clock(seconds: u64) -> String {
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
