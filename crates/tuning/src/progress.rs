//! What a run tells its caller.

use crate::checkpoint::Identity;
use std::{ops::ControlFlow, time::Duration};
use tensorite::Result;
use tensorite_models::{Loss, Placement, Trainer};

/// What a run has just done.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress {
    /// It has read the data, and loaded the model and any checkpoint.
    Started(Start),
    /// It has measured the mean loss of what is held out, before the first step.
    Baseline(f64),
    /// It is about to compute a batch. A step or a validation may have many, and this is a chance to stop between them.
    Batch,
    /// It has taken a step of the optimizer.
    Step(Step),
}

/// What a run is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Start {
    /// The adapter's values.
    pub weights: usize,
    /// The steps of the whole run.
    pub steps: usize,
    /// Those of them that a checkpoint has brought.
    pub resumed: usize,
    /// The tokens in one pass over the data.
    pub tokens: usize,
    /// The tokens that are held out.
    pub held_out: usize,
    /// How many of the documents that are learnt are chats, or prompts with their completions.
    pub chats: usize,
    /// How many are texts.
    pub texts: usize,
}

/// What one step did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// From 1.
    pub number: usize,
    /// The steps of the whole run.
    pub steps: usize,
    /// That of its batches.
    pub loss: Loss,
    /// The tokens that were read, whether or not they count.
    pub tokens: usize,
    /// What it took, without validation.
    pub time: Duration,
    /// Its learning rate.
    pub learning_rate: f32,
    /// The gradient's norm, before clipping.
    pub gradient_norm: f32,
    /// The mean loss of what is held out, if that was measured after this step.
    pub validation_loss: Option<f64>,
}

/// What the command needs of a run, beyond its progress.
pub trait Host {
    /// Among ranks, only the first is told.
    fn progress(&mut self, progress: Progress) -> ControlFlow<()>;

    /// Sees where the layers will lie, before they are loaded.
    fn placed(&mut self, _placement: &Placement<'_>) -> Result<()> {
        Ok(())
    }

    /// Sees what must be the same on all ranks.
    fn identified(&mut self, _identity: &Identity) -> Result<()> {
        Ok(())
    }

    /// Sees the trainer before it computes anything.
    fn opened(&mut self, _trainer: &mut Trainer) {}

    /// Sees it after this process's first step.
    fn stepped_once(&mut self, _trainer: &mut Trainer) {}
}

impl<F: FnMut(Progress) -> ControlFlow<()>> Host for F {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        self(progress)
    }
}
