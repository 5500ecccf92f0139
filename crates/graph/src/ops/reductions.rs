//! Ops that look along an axis: sums, norms and sorting.

use crate::{Padding, Value};
use tensorite_base::{DType, Op, ReduceOp, Result, ensure};

impl Value<'_> {
    /// The sum over an axis, which keeps a length of 1.
    #[track_caller]
    pub fn sum(self, axis: usize) -> Result<Self> {
        self.compute(Op::Reduce { op: ReduceOp::Sum, axis }, [])
    }

    /// The mean over an axis, which keeps a length of 1.
    #[track_caller]
    pub fn mean(self, axis: usize) -> Result<Self> {
        self.op("mean", || {
            let len = self.len(axis)?;
            self.sum(axis)? * (len as f32).recip()
        })
    }

    /// The greatest value on an axis, which keeps a length of 1.
    #[track_caller]
    pub fn max(self, axis: usize) -> Result<Self> {
        self.compute(Op::Reduce { op: ReduceOp::Max, axis }, [])
    }

    /// The least value on an axis, which keeps a length of 1.
    #[track_caller]
    pub fn min(self, axis: usize) -> Result<Self> {
        self.op("min", || self.neg()?.max(axis)?.neg())
    }

    /// The running sum along an axis.
    #[track_caller]
    pub fn cumsum(self, axis: usize) -> Result<Self> {
        self.op("cumsum", || {
            // Each round doubles how far back the sums reach, and is parallel on any device.
            let (len, mut sums, mut reach) = (self.len(axis)?, self.cast(DType::F32)?, 1);
            while reach < len {
                sums = (sums + sums.slice(axis, ..len - reach)?.pad(axis, reach, 0, Padding::ZEROS))?;
                reach *= 2;
            }
            Ok(sums)
        })
    }

    /// Each innermost row divided by `sqrt(mean(x²) + eps)`.
    #[track_caller]
    pub fn rms_norm(self, eps: f32) -> Result<Self> {
        self.compute(Op::RmsNorm { eps }, [])
    }

    /// Each innermost row less its mean, divided by `sqrt(variance + eps)`.
    #[track_caller]
    pub fn layer_norm(self, eps: f32) -> Result<Self> {
        self.op("layer_norm", || (self - self.mean(self.last_axis()?))?.rms_norm(eps))
    }

    /// Each innermost row divided by its Euclidean length, or by `eps` if that is more.
    #[track_caller]
    pub fn l2_norm(self, eps: f32) -> Result<Self> {
        self.op("l2_norm", || self / self.sqr()?.sum(self.last_axis()?)?.sqrt()?.clamp(eps, f32::INFINITY))
    }

    /// [`layer_norm`](Self::layer_norm) of `[batch, space.., channels]` over all space and each group of channels.
    #[track_caller]
    pub fn group_norm(self, groups: usize, eps: f32) -> Result<Self> {
        self.op("group_norm", || {
            let shape = self.shape();
            let is_even = shape.len() >= 2 && groups > 0 && shape.row_len().is_multiple_of(groups);
            ensure!(is_even, "{shape} is not [batch, space.., channels] with channels for {groups} groups");
            let (places, width) = (shape[1..shape.len() - 1].iter().product(), shape.row_len() / groups);
            let grouped = self.reshape(&[shape[0], places, groups, width])?.transpose(1, 2)?;
            let normed = grouped.regroup(2..4, &[places * width])?.layer_norm(eps)?;
            normed.reshape(&grouped.shape())?.transpose(1, 2)?.reshape(&shape)
        })
    }

    /// The softmax of each innermost row.
    #[track_caller]
    pub fn softmax(self) -> Result<Self> {
        self.compute(Op::Softmax, [])
    }

    /// The logarithm of the softmax, with no underflow on the way.
    #[track_caller]
    pub fn log_softmax(self) -> Result<Self> {
        self.op("log_softmax", || {
            let axis = self.last_axis()?;
            let shifted = (self - self.max(axis)?.detach())?;
            shifted - shifted.exp()?.sum(axis)?.log()
        })
    }

    /// The `i32` indices of each innermost row's `k` largest values, largest first.
    #[track_caller]
    pub fn top_k(self, k: usize) -> Result<Self> {
        self.compute(Op::TopK { k }, [])
    }

    /// An `i32` token from each row of these logits. See [`Op::Sample`].
    #[doc(hidden)]
    #[track_caller]
    pub fn sample(self, draws: Self, masks: Self) -> Result<Self> {
        self.compute(Op::Sample, [draws, masks])
    }

    /// The index of each innermost row's first largest value. The axis keeps a length of 1.
    #[track_caller]
    pub fn argmax(self) -> Result<Self> {
        self.op("argmax", || self.top_k(1))
    }

    /// The indices that sort each innermost row. Equal values keep their order.
    #[track_caller]
    pub fn argsort(self, descending: bool) -> Result<Self> {
        self.op("argsort", || if descending { self } else { self.neg()? }.top_k(self.shape().row_len()))
    }

    /// Each innermost row in order.
    #[track_caller]
    pub fn sort(self, descending: bool) -> Result<Self> {
        self.op("sort", || self.unsqueeze(self.rank())?.get_rows(self.argsort(descending)?)?.squeeze(self.rank()))
    }
}
