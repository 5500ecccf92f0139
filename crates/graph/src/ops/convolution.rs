//! Convolution and pooling. Channels are innermost, so a window is a few long runs and a kernel is a matrix.

use crate::{Value, layout::reach};
use tensorite_base::{Result, ensure};

/// How a kernel moves over each axis of space. A list holds one number for each axis, or one for all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Window {
    stride: Vec<usize>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
}

impl Window {
    /// A stride and a dilation of 1, and no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// How far the kernel moves between results.
    #[must_use]
    pub fn stride(self, stride: &[usize]) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// How far it may reach past each end. For ends that differ, use [`Value::pad`].
    #[must_use]
    pub fn padding(self, padding: &[usize]) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// How far apart its places are.
    #[must_use]
    pub fn dilation(self, dilation: &[usize]) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    fn axes(&self, kernel: &[usize]) -> Result<Vec<Axis>> {
        for list in [&self.stride, &self.padding, &self.dilation] {
            ensure!(list.len() <= 1 || list.len() == kernel.len(), "{list:?} does not fit a kernel {kernel:?}");
        }
        let axis = |(index, &size): (usize, &usize)| {
            let pick = |list: &[usize], default| list.get(index).or(list.first()).copied().unwrap_or(default);
            let (stride, dilation) = (pick(&self.stride, 1), pick(&self.dilation, 1));
            Ok(Axis { size, stride, dilation, padding: pick(&self.padding, 0), reach: reach(size, stride, dilation)? })
        };
        kernel.iter().enumerate().map(axis).collect()
    }
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
    reach: usize,
}

impl Value<'_> {
    /// The convolution of `[batch, space.., channels]`, over one to three axes of space, with
    /// `weights: [out, kernel.., channels / groups]`. It gives `[batch, space.., out]`.
    ///
    /// The weights' shape tells the number of groups, so a last length of 1 makes it depthwise. As in PyTorch, the
    /// kernel is not flipped.
    #[track_caller]
    pub fn conv(self, weights: Self, window: &Window) -> Result<Self> {
        self.op("conv", || {
            let (x, w) = (self.shape(), weights.shape());
            let wanted = "[batch, space.., channels] and [out, kernel.., channels / groups]";
            let groups = x.row_len().checked_div(w.row_len()).filter(|&groups| groups * w.row_len() == x.row_len());
            let groups =
                groups.filter(|&groups| x.len() == w.len() && x.len() > 2 && w[0].checked_rem(groups) == Some(0));
            ensure!(groups.is_some(), "needs {wanted}, and got {x} and {w}");
            let (groups, kernel, width) = (groups.unwrap_or(1), &w[1..w.len() - 1], w.row_len());
            let patches = self.patches(kernel, window, 0.0)?;
            let (places, taps) = (&patches.shape()[..x.len() - 1], kernel.iter().product::<usize>());
            let rows = places.iter().product();
            let result = if groups == 1 {
                // Unlike a copy, a function can be the product's prologue, and then the patches never reach memory.
                let patches = if patches.shape().elements() == x.elements() { patches } else { (patches * 1.0)? };
                patches.reshape(&[rows, taps * width])?.linear(weights.reshape(&[w[0], taps * width])?)?
            } else if width == 1 && w[0] == groups {
                let channels_last: Vec<_> = (1..w.len() - 1).chain([0]).collect();
                let weights = weights.squeeze(w.len() - 1)?.permute(&channels_last)?;
                (patches * weights)?.reshape(&[rows, taps, groups])?.sum(1)?
            } else {
                let patches = patches.reshape(&[rows, taps, groups, width])?.permute(&[2, 0, 1, 3])?;
                let weights = weights.reshape(&[groups, w[0] / groups, taps * width])?;
                patches.reshape(&[groups, rows, taps * width])?.linear(weights)?.transpose(0, 1)?
            };
            result.reshape(&[places, &[w[0]]].concat())
        })
    }

    /// The transpose of [`conv`](Self::conv) in one group, with `weights: [out, kernel.., channels]`. An axis of length
    /// `n` grows to `(n - 1) · stride + (kernel - 1) · dilation + 1 - 2 · padding`.
    #[track_caller]
    pub fn conv_transpose(self, weights: Self, window: &Window) -> Result<Self> {
        self.op("conv_transpose", || {
            let (x, w) = (self.shape(), weights.shape());
            let fits = (3..=5).contains(&x.len()) && x.len() == w.len() && x.row_len() == w.row_len();
            ensure!(fits, "needs [batch, space.., channels] and [out, kernel.., channels], and got {x} and {w}");
            let (space, kernel) = (x.len() - 2, &w[1..w.len() - 1]);
            // Each input gives a whole kernel of results, which then overlap. No product is spent on zeros.
            let spread = self.linear(weights.reshape(&[w[..=space].iter().product(), w.row_len()])?)?;
            let spread = spread.regroup(space + 1..space + 2, &w[..=space])?;
            let paired = (1..=space).flat_map(|axis| [axis, axis + space + 1]);
            let mut y = spread.permute(&[0].into_iter().chain(paired).chain([space + 1]).collect::<Vec<_>>())?;
            for (axis, Axis { stride, dilation, padding, reach, .. }) in (1..).zip(window.axes(kernel)?) {
                let len = x[axis].checked_sub(1).map_or(0, |last| last.saturating_mul(stride).saturating_add(reach));
                ensure!(padding <= len / 2, "a padding of {padding} is more than half the length {len} of the result");
                y = y.overlap_add(axis, len, stride, dilation)?.slice(axis, padding..len - padding)?;
            }
            Ok(y)
        })
    }

    /// The greatest value in each window of `[batch, space.., channels]`. The stride is 1 unless `window` has another.
    #[track_caller]
    pub fn max_pool(self, kernel: &[usize], window: &Window) -> Result<Self> {
        self.op("max_pool", || self.pool(kernel, window, f32::NEG_INFINITY, Self::max))
    }

    /// The mean of each window, likewise. Padding counts as zeros.
    #[track_caller]
    pub fn avg_pool(self, kernel: &[usize], window: &Window) -> Result<Self> {
        self.op("avg_pool", || self.pool(kernel, window, 0.0, Self::mean))
    }

    /// One axis at a time, which reads each value fewer times and copies no window.
    fn pool(self, kernel: &[usize], window: &Window, fill: f32, fold: fn(Self, usize) -> Result<Self>) -> Result<Self> {
        let (padded, axes) = self.padded(kernel, window, fill)?;
        (1..).zip(axes).try_fold(padded, |x, (axis, Axis { size, stride, dilation, .. })| {
            fold(x.windows(axis, size, stride, dilation)?, axis + 1)?.squeeze(axis + 1)
        })
    }

    /// What a kernel sees of `[batch, space.., channels]` at each place: `[batch, places.., kernel.., channels]`, with
    /// `fill` as the padding.
    #[track_caller]
    pub fn patches(self, kernel: &[usize], window: &Window, fill: f32) -> Result<Self> {
        self.op("patches", || {
            let (mut x, axes) = self.padded(kernel, window, fill)?;
            for (index, Axis { size, stride, dilation, .. }) in axes.into_iter().enumerate() {
                x = x.windows(2 * index + 1, size, stride, dilation)?;
            }
            let last = 2 * kernel.len() + 1;
            let order = [0].into_iter().chain((1..last).step_by(2)).chain((2..last).step_by(2)).chain([last]);
            x.permute(&order.collect::<Vec<_>>())
        })
    }

    fn padded(self, kernel: &[usize], window: &Window, fill: f32) -> Result<(Self, Vec<Axis>)> {
        let x = self.shape();
        let fits = (1..=3).contains(&kernel.len()) && x.len() == kernel.len() + 2;
        ensure!(fits, "{x} is not [batch, space.., channels] for a kernel {kernel:?} of one to three axes");
        let axes = window.axes(kernel)?;
        for (axis, &len) in axes.iter().zip(&x[1..]) {
            let fits = axis.reach <= len.saturating_add(axis.padding.saturating_mul(2));
            ensure!(fits, "a kernel {kernel:?} reaches past {x} and its padding");
        }
        let widths: Vec<_> = axes.iter().map(|axis| [axis.padding; 2]).collect();
        Ok((self.pad_axes(1, &widths, fill)?, axes))
    }
}
