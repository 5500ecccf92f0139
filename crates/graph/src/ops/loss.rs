//! Cross-entropy.

use crate::Value;
use tensorite_base::{DType, Result, ensure};

/// About how many logits a chunk has.
const CHUNK_LOGITS: usize = 1 << 19;
/// A chunk has a multiple of this many classes, so that it is whole panels of a packed weight, and a product of some size.
const CHUNK_CLASSES: usize = 512;
/// Targets are compared as `f32`, which counts exactly this far.
const MOST_CLASSES: usize = 1 << 24;

impl Value<'_> {
    /// The loss `[t]` of each row of logits `[t, classes]`, given the right classes `[t]`. A target out of range fails
    /// the run; to leave a row out, weigh its loss with zero.
    #[track_caller]
    pub fn cross_entropy(self, targets: Self) -> Result<Self> {
        self.op("cross_entropy", || {
            self.check_targets(targets)?;
            self.log_softmax()?.pick(targets)?.neg()?.squeeze(1)
        })
    }

    /// The [`cross_entropy`](Self::cross_entropy) of `self.linear(weights)`, for a chunk of classes at a time. Neither
    /// it nor its gradient ever holds all the logits. The weights may be quantized.
    #[track_caller]
    pub fn linear_cross_entropy(self, weights: Self, targets: Self) -> Result<Self> {
        self.op("linear_cross_entropy", || self.linear_cross_entropy_with(weights, targets, Ok))
    }

    /// The same, with a function of each logit applied first, such as a scale or a soft cap.
    #[track_caller]
    pub fn linear_cross_entropy_with(
        self,
        weights: Self,
        targets: Self,
        adjust: impl Fn(Self) -> Result<Self>,
    ) -> Result<Self> {
        self.op("linear_cross_entropy_with", || {
            self.check_targets(targets)?;
            let (graph, classes) = (self.graph, weights.len(0)?);
            let fits = weights.rank() == 2 && (1..=MOST_CLASSES).contains(&classes);
            ensure!(fits, "needs weights [classes, k] with 1 to {MOST_CLASSES} classes, and got {}", weights.shape());
            // Picking zeros has the device check the targets' range.
            let mut right = graph.full(&[self.len(0)?, classes], 0.0)?.pick(targets)?;
            let targets = targets.cast(DType::F32)?;
            // Chunks of classes, and not of rows, so that the gradient expands each weight once.
            let most = (graph.piece(CHUNK_LOGITS) / self.len(0)?.max(1) / CHUNK_CLASSES).max(1) * CHUNK_CLASSES;
            let (mut shifts, mut sums) = (Vec::new(), Vec::new());
            for start in (0..classes).step_by(most) {
                let len = most.min(classes - start);
                let within = (targets - start as f32)?;
                let nearest = within.clamp(0.0, (len - 1) as f32)?;
                let is_here = (within - nearest)?.abs()?.less(graph.full(&[], 0.5)?)?.unsqueeze(1)?;
                let nearest = nearest.cast(DType::I32)?;
                graph.recomputed(|| {
                    let logits = adjust(self.linear(weights.slice(0, start..start + len)?)?)?;
                    let shift = logits.max(1)?.clamp(f32::MIN, f32::MAX)?.detach()?;
                    sums.push((logits - shift)?.exp()?.sum(1)?);
                    shifts.push(shift);
                    right = (right + logits.pick(nearest)?.keep(is_here))?;
                    Ok(())
                })?;
            }
            let (shifts, sums) = (shifts[0].concat(1, &shifts[1..])?, sums[0].concat(1, &sums[1..])?);
            let shift = shifts.max(1)?;
            (((shifts - shift)?.exp()? * sums)?.sum(1)?.log()? + (shift - right))?.squeeze(1)
        })
    }

    /// The one value of each row that its id names, as `[t, 1]`.
    fn pick(self, ids: Self) -> Result<Self> {
        self.unsqueeze(2)?.get_rows(ids.unsqueeze(1)?)?.squeeze(2)
    }

    fn check_targets(self, targets: Self) -> Result<()> {
        let fits = self.rank() == 2 && targets.shape()[..] == self.shape()[..1] && targets.dtype().is_integer();
        ensure!(fits, "needs rows [t, n] and integer targets [t], and got {} and {}", self.ty(), targets.ty());
        Ok(())
    }
}
