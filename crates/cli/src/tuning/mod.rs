//! The parts of `finetune`: from a file to documents, from those to batches, checkpoints, and progress.

pub(crate) mod batches;
pub(crate) mod checkpoint;
pub(crate) mod documents;
pub(crate) mod report;

/// The rank of a new adapter unless the user sets it.
pub(crate) const USUAL_RANK: usize = 16;
