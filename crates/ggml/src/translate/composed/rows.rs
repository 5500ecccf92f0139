//! Ops on whole rows and matrices.

use super::{ROW, Sources, lengths};
use tensorite_base::{DType, Error, Result, ensure};
use tensorite_graph::Value;

/// ggml divides by the greater of a row's length and `eps`, and an RMS norm by the root of their squares' sum. With the
/// usual `eps`, the two differ only in rows that are shorter than a hundred-millionth.
pub(super) fn l2_norm<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, eps, width) = (s.get(0)?, s.node.float(0), s.node.output.shape[ROW] as f32);
    if eps <= 1e-12 { x.rms_norm(eps * eps / width)? * width.sqrt().recip() } else { x.l2_norm(eps) }
}

/// Channels are outside space here, and the last group may be short.
pub(super) fn group_norm<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (x, groups) = (s.get(0)?, s.node.size(0)?);
    let [batch, channels, height, width] = lengths(x);
    ensure!(groups > 0, "there are no groups");
    let size = channels.div_ceil(groups);
    let normed = |x: Value<'g>, count: usize, size: usize| {
        let rows = x.reshape(&[batch, count, size * height * width])?;
        rows.layer_norm(s.node.float(1))?.reshape(&x.shape())
    };
    let (count, rest) = (channels / size, channels % size);
    let whole = normed(x.slice(1, ..count * size)?, count, size)?;
    if rest == 0 { Ok(whole) } else { whole.concat(1, &[normed(x.slice(1, count * size..)?, 1, rest)?]) }
}

/// It compares the indices that ARGMAX gives, which `f32` holds exactly.
pub(super) fn count_equal<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [a, b] = s.first()?;
    a.cast(DType::F32)?.equal(b.cast(DType::F32)?)?.reshape(&[a.shape().elements()])?.sum(0)
}

pub(super) fn triangle<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let x = s.get(0)?;
    match s.node.integer(0) {
        0 => x.triu(0),
        1 => x.triu(1),
        2 => x.tril(0),
        3 => x.tril(-1),
        other => Err(Error::unsupported(format!("ggml's triangle {other} is not supported"))),
    }
}

pub(super) fn diagonal<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    s.get(0)?.broadcast(&s.node.output.shape)?.tril(0)?.triu(0)
}

/// The `x` of `a · x = b`, for a lower triangle `a`.
pub(super) fn solve_triangle<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    /// The upper half of `x` needs only the upper half of the rest, and then leaves a problem of half the size.
    fn solve<'g>(a: Value<'g>, b: Value<'g>) -> Result<Value<'g>> {
        let half = a.shape()[ROW] / 2;
        if half == 0 {
            return b / a;
        }
        let (upper, lower) = (a.slice(2, ..half)?, a.slice(2, half..)?);
        let first = solve(upper.slice(ROW, ..half)?, b.slice(2, ..half)?)?;
        let rest = (b.slice(2, half..)? - lower.slice(ROW, ..half)?.matmul(first))?;
        first.concat(2, &[solve(lower.slice(ROW, half..)?, rest)?])
    }
    solve(s.get(0)?, s.get(1)?)
}
