//! What a run tells its user as it goes.

use crate::progress::note;
use serde_json::json;
use std::{
    io::{self, Write},
    mem,
    path::PathBuf,
    time::{Duration, Instant},
};
use tensorite_models::Loss;
use tensorite_tuning::{Progress, Start, Step};

/// The least time between two lines for people.
const PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Report {
    json: bool,
    checkpoint: PathBuf,
    /// The steps before this process's first.
    resumed: usize,
    started: Instant,
    shown: Instant,
    /// The loss, the inputs and the time of the steps that no line has covered yet.
    unshown: (Loss, usize, Duration),
}

impl Report {
    pub(super) fn new(json: bool, checkpoint: PathBuf) -> Self {
        let now = Instant::now();
        Self { json, checkpoint, resumed: 0, started: now, shown: now, unshown: Default::default() }
    }

    pub(super) fn add(&mut self, progress: Progress) -> io::Result<()> {
        match progress {
            Progress::Started(Start { weights, steps, resumed, tokens, held_out, chats, texts, .. }) => {
                note(format_args!(
                    "Training {weights} weights for {steps} steps on {tokens} tokens (chats: {chats}, texts: {texts}), \
                     with {held_out} tokens held out."
                ));
                if resumed > 0 {
                    note(format_args!("Resuming after step {resumed} from {}.", self.checkpoint.display()));
                }
                self.resumed = resumed;
            }
            Progress::Baseline(loss) => note(format_args!("Before training, the validation loss is {loss:.4}.")),
            Progress::Step(step) => return self.step(&step),
            _ => return Ok(()),
        }
        self.started = Instant::now();
        Ok(())
    }

    fn step(&mut self, step: &Step) -> io::Result<()> {
        let &Step { number, steps, validation_loss: validation, .. } = step;
        let left = self.started.elapsed().as_secs_f64() / (number - self.resumed) as f64 * (steps - number) as f64;
        if self.json {
            let row = json!({
                "step": number, "steps": steps, "loss": step.loss.mean(), "validation_loss": validation,
                "learning_rate": step.learning_rate, "gradient_norm": step.gradient_norm, "tokens": step.tokens,
                "tokens_per_second": step.tokens as f64 / step.time.as_secs_f64(), "seconds_left": left,
            });
            // The adapter is the result, so training goes on when nobody reads.
            return match writeln!(io::stdout(), "{row}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
                written => written,
            };
        }
        self.unshown.0 += step.loss;
        self.unshown.1 += step.tokens;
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
