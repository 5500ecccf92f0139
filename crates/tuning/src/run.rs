//! The loop: steps, validation and checkpoints. Ranks take a step's batches in turn.

use crate::{Host, Options, Progress, Start, Step, batches::Batches, checkpoint::Checkpoint};
use std::time::Instant;
use tensorite::{Array, Error, ErrorKind, Result, ensure, train::Schedule};
use tensorite_models::{Adapter, Example, Loss, Trainer};

pub(crate) struct Run<'a> {
    pub(crate) options: &'a Options,
    pub(crate) batches: &'a Batches,
    pub(crate) schedule: Schedule,
    pub(crate) validation: &'a [Vec<Example>],
    pub(crate) checkpoint: &'a Checkpoint,
    pub(crate) host: &'a mut dyn Host,
}

impl Run<'_> {
    /// Takes the steps that the trainer has left. The first rank gets the adapter.
    pub(crate) fn finish(&mut self, trainer: &mut Trainer, start: Start) -> Result<Option<Adapter>> {
        let (Start { resumed, steps, .. }, options) = (start, self.options);
        self.tell(trainer, Progress::Started(start))?;
        if resumed == 0
            && let Some(loss) = self.validate(trainer)?
        {
            self.tell(trainer, Progress::Baseline(loss))?;
        }
        let (mut saved, each) = (Instant::now(), options.batches_in_step());
        let mut queue = self.batches.all().skip(resumed.saturating_mul(each));
        for number in resumed + 1..=steps {
            let mut step = self.learn(trainer, queue.by_ref().take(each))?;
            if number == resumed + 1 {
                self.host.stepped_once(trainer);
            }
            // A whole run's profile would grow without bound.
            trainer.session().take_profile();
            if number.is_multiple_of(options.validate_every) || number == steps {
                step.validation_loss = self.validate(trainer)?;
            }
            if options.is_own(0) && number < steps && saved.elapsed() >= options.checkpoint_every {
                self.checkpoint.save(trainer)?;
                saved = Instant::now();
            }
            self.tell(trainer, Progress::Step(step))?;
        }
        let adapter = options.is_own(0).then(|| trainer.adapter()).transpose()?;
        let is_finite = |array: &Array| array.as_slice::<f32>().is_ok_and(|all| all.iter().all(|it| it.is_finite()));
        let is_sound = adapter.iter().flat_map(Adapter::tensors).all(|(_, array)| is_finite(array));
        self.check(is_sound, "the adapter", steps, steps).map(|()| adapter)
    }

    /// If the caller stops the run, no whole step is lost.
    fn tell(&mut self, trainer: &mut Trainer, progress: Progress) -> Result<()> {
        if !self.options.is_own(0) || self.host.progress(progress).is_continue() {
            return Ok(());
        }
        if trainer.steps() > 0 {
            self.checkpoint.save(trainer)?;
        }
        Err(Error::new(ErrorKind::Interrupted, format!("training was stopped after step {}", trainer.steps())))
    }

    /// One step of the optimizer on these batches.
    fn learn(&mut self, trainer: &mut Trainer, batches: impl Iterator<Item = Vec<Example>>) -> Result<Step> {
        let (started, number) = (Instant::now(), trainer.steps() + 1);
        let (mut loss, mut tokens) = (Loss::default(), 0);
        for (index, batch) in batches.enumerate() {
            if self.options.is_own(index) {
                self.tell(trainer, Progress::Batch)?;
                loss += trainer.accumulate(&batch)?;
            }
            tokens += batch.iter().map(|example| example.inputs().len()).sum::<usize>();
        }
        let (loss, learning_rate) = (self.total(loss)?, self.schedule.rate(trainer.steps()));
        self.check(loss.sum.is_finite(), "the loss", number, number - 1)?;
        let gradient_norm = trainer.step(learning_rate)?;
        self.check(gradient_norm.is_finite(), "the gradient", number, number - 1)?;
        let (steps, time) = (self.schedule.steps, started.elapsed());
        Ok(Step { number, steps, loss, tokens, time, learning_rate, gradient_norm, validation_loss: None })
    }

    /// The mean loss of what is held out, if anything is.
    fn validate(&mut self, trainer: &mut Trainer) -> Result<Option<f64>> {
        let (mut loss, options) = (Loss::default(), self.options);
        for (_, batch) in self.validation.iter().enumerate().filter(|&(index, _)| options.is_own(index)) {
            self.tell(trainer, Progress::Batch)?;
            loss += trainer.evaluate(batch)?;
        }
        let loss = self.total(loss)?;
        self.check(loss.sum.is_finite(), "the validation loss", trainer.steps(), trainer.steps())?;
        Ok((loss.tokens > 0).then(|| loss.mean()))
    }

    /// `updates` is how many the weights had had when `what` was computed.
    fn check(&self, is_finite: bool, what: &str, step: usize, updates: usize) -> Result<()> {
        let cause = || match updates {
            0 => "the model, or the adapter that it starts from, may be damaged".into(),
            _ => format!("try a lower {}, with {}", self.options.name("--lr"), self.options.name("--restart")),
        };
        ensure!(is_finite, "{what} is not finite at step {step}, so no adapter is written: {}", cause());
        Ok(())
    }

    /// The loss of all ranks' batches.
    fn total(&self, mut loss: Loss) -> Result<Loss> {
        if let Some(ranks) = &self.options.ranks {
            let mut both = [loss.sum as f32, loss.tokens as f32];
            ranks.sum(&mut both)?;
            (loss.sum, loss.tokens) = (both[0].into(), both[1] as usize);
        }
        Ok(loss)
    }
}
