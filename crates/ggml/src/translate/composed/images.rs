//! Convolutions and the like. ggml has channels outside space, and lists parameters for the innermost axis first.

use super::{ROW, Sources, lengths};
use crate::codes::op;
use tensorite_base::{Error, Result};
use tensorite_graph::{Padding, Resize, Value, Window};

/// The strides, paddings and dilations of `N` axes, each outermost first.
fn steps<const N: usize>(s: &Sources) -> Result<[[usize; N]; 3]> {
    let mut lists = [s.sizes(0)?, s.sizes(N)?, s.sizes(2 * N)?];
    lists.iter_mut().for_each(|list| list.reverse());
    Ok(lists)
}

fn window<const N: usize>([stride, padding, dilation]: [[usize; N]; 3]) -> Window {
    Window::new().stride(&stride).padding(&padding).dilation(&dilation)
}

fn channels_last(x: Value<'_>) -> Result<Value<'_>> {
    x.permute(&[0].into_iter().chain(2..x.rank()).chain([1]).collect::<Vec<_>>())
}

fn channels_first(x: Value<'_>) -> Result<Value<'_>> {
    x.permute(&[0, x.rank() - 1].into_iter().chain(1..x.rank() - 1).collect::<Vec<_>>())
}

/// With the outermost axis split into a batch and channels.
fn with_channels(x: Value<'_>, channels: usize) -> Result<Value<'_>> {
    let [both, depth, height, width] = lengths(x);
    x.reshape(&[both / channels.max(1), channels, depth, height, width])
}

/// The windows of `[batch, channels, space..]`, as `[batch, places.., channels, kernel..]`.
fn unfold<'g, const N: usize>(mut x: Value<'g>, kernel: &[usize], steps: [[usize; N]; 3]) -> Result<Value<'g>> {
    let ([stride, padding, dilation], space) = (steps.map(|list| list[N - kernel.len()..].to_vec()), kernel.len());
    for (axis, &padding) in (2..).zip(&padding) {
        x = x.pad(axis, padding, padding, Padding::ZEROS)?;
    }
    for axis in 0..space {
        x = x.windows(2 + 2 * axis, kernel[axis], stride[axis], dilation[axis])?;
    }
    let every_other = |first: usize| (first..2 + 2 * space).step_by(2);
    x.permute(&[0].into_iter().chain(every_other(2)).chain(every_other(1)).collect::<Vec<_>>())
}

pub(super) fn columns<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (kernel, x, steps) = (s.node.source(0)?.shape, s.get(1)?, steps::<2>(s)?);
    if s.node.integer(6) != 0 { unfold(x, &kernel[2..], steps) } else { unfold(x.squeeze(0)?, &kernel[3..], steps) }
}

pub(super) fn columns_3d<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    unfold(with_channels(s.get(1)?, s.node.size(9)?)?, &s.node.source(0)?.shape[1..], steps::<3>(s)?)
}

pub(super) fn from_columns<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, [stride, channels, padding]) = (s.get(0)?, s.sizes(0)?);
    let ([.., count, width], len) = (lengths(x), s.node.output.shape[ROW]);
    let windows = x.reshape(&[count, channels, width / channels.max(1)])?.transpose(0, 1)?;
    windows.overlap_add(1, len + 2 * padding, stride, 1)?.slice(1, padding..padding + len)
}

pub(super) fn convolution<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (weights, mut x, steps) = (s.get(0)?, channels_last(s.get(1)?)?, steps::<2>(s)?);
    for axis in 0..2 {
        // ggml rounds toward zero, so a kernel that overhangs by less than a stride still has one place.
        let [_, padding, dilation] = steps.map(|list| list[axis]);
        let reach = weights.shape()[2 + axis].saturating_sub(1) * dilation + 1;
        x = x.pad(1 + axis, 0, reach.saturating_sub(x.shape()[1 + axis] + 2 * padding), Padding::ZEROS)?;
    }
    channels_first(x.conv(channels_last(weights)?, &window(steps))?)
}

pub(super) fn convolution_3d<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    // The other two show in the shapes.
    let [channels, _batch, _outputs] = s.sizes(9)?;
    let operand = |source| channels_last(with_channels(s.get(source)?, channels)?);
    channels_first(operand(1)?.conv(operand(0)?, &window(steps::<3>(s)?))?)
}

/// The weights are `[channels, out, kernel..]`.
fn transposed<'g>(x: Value<'g>, weights: Value<'g>, window: &Window) -> Result<Value<'g>> {
    channels_first(channels_last(x)?.conv_transpose(channels_last(weights.transpose(0, 1)?)?, window)?)
}

pub(super) fn transposed_1d<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    transposed(s.get(1)?.squeeze(0)?, s.get(0)?.squeeze(0)?, &window(steps::<1>(s)?))
}

pub(super) fn transposed_2d<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    transposed(s.get(1)?, s.get(0)?, &Window::new().stride(&[s.node.size(0)?]))
}

pub(super) fn pool<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, is_1d) = (s.get(0)?, s.node.tensor.op == op::POOL_1D);
    let [batch, channels, height, width] = lengths(x);
    let [k0, k1, s0, s1, p0, p1] = if is_1d { s.sizes(1).map(|[k, s, p]| [k, 1, s, 1, p, 0]) } else { s.sizes(1) }?;
    let (kernel, window) = ([k1, k0], Window::new().stride(&[s1, s0]).padding(&[p1, p0]));
    let x = x.reshape(&[batch * channels, height, width, 1])?;
    match s.node.integer(0) {
        // A window that is all padding gives the least finite number.
        0 => x.max_pool(&kernel, &window)?.clamp(f32::MIN, f32::INFINITY),
        // Only in one dimension does padding not count.
        1 if is_1d => {
            let share = s.graph.full(&[1, 1, width, 1], 1.0)?.avg_pool(&kernel, &window)?;
            (x.avg_pool(&kernel, &window) / share)?.keep(share)
        }
        1 => x.avg_pool(&kernel, &window),
        other => Err(Error::unsupported(format!("ggml's pooling {other} is not supported"))),
    }
}

pub(super) fn resize<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    const ALIGNED: i32 = 1 << 8;
    const ANTIALIASED: i32 = 1 << 9;
    let (mut x, mode) = (s.get(0)?, s.node.integer(0));
    let method = match (mode & 0xff, mode & !0xff) {
        (0, 0) => Resize::Nearest,
        (1, 0) => Resize::Linear,
        (1, ALIGNED) => Resize::LinearAligned,
        (1, ANTIALIASED) => Resize::LinearAntialiased,
        (2, 0) => Resize::Cubic,
        (2, ALIGNED) => Resize::CubicAligned,
        _ => return Err(Error::unsupported(format!("ggml's way {mode} of scaling is not supported"))),
    };
    for (axis, &len) in s.node.output.shape.iter().enumerate() {
        let own = x.shape()[axis];
        if own != len && (axis < 2 || method == Resize::Nearest) {
            // ggml divides in f32, which now and then lands below a whole number that the exact ratio reaches.
            let source = |index: usize| ((index as f32 / (len as f32 / own as f32)) as usize).min(own - 1) as i32;
            x = x.take(axis, s.graph.indices(&[len], &(0..len).map(source).collect::<Vec<_>>())?)?;
        } else if own != len {
            x = x.resize(axis, len, method)?;
        }
    }
    Ok(x)
}

pub(super) fn pad<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let padding = if s.node.integer(8) == 0 { Padding::ZEROS } else { Padding::Circular };
    (0..4).try_fold(s.get(0)?, |x, inner| match s.sizes(2 * inner)? {
        [0, 0] => Ok(x),
        [before, after] => x.pad(ROW - inner, before, after, padding),
    })
}

pub(super) fn reflect<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    s.get(0)?.pad(ROW, s.node.size(0)?, s.node.size(1)?, Padding::Reflect)
}

pub(super) fn roll<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    (0..4).try_fold(s.get(0)?, |x, inner| x.roll(ROW - inner, s.node.integer(inner) as isize))
}
