//! Where a GGUF tensor's values lie in a Hugging Face folder.
//!
//! Every rearrangement that converters make is a strided view of one stored tensor, or a few of those end to end.

use std::ops::Range;

/// Some values of a stored tensor, in the order of a GGUF tensor's.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    /// The stored tensor, without the `model.` that most have before their names.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// How it is stored.
    pub storage: Storage,
    /// What is taken of it, end to end.
    pub views: Vec<View>,
    /// What becomes of each value.
    pub change: Change,
}

/// How a folder holds a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// As floats.
    Floats,
    /// As this many tensors, which GGUF stacks. The name has `{}` for each one's number.
    Numbered(usize),
    /// As any number of tensors, each with some of the rows. The name has `{}` for each one's number, unless there is
    /// only one. Rows past the shape's are padding.
    Shards,
    /// As two matrices of that shape, whose rows GGUF joins. The name has `{}` for each of these words.
    SideBySide([&'static str; 2]),
    /// As `NAME_blocks` and `NAME_scales`. The shape and the views count blocks of 32 values.
    Mxfp4,
}

/// A function of each value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Change {
    /// None.
    #[default]
    Same,
    /// For a norm's gain that is stored as its distance from 1.
    PlusOne,
    /// `-exp(x)`, for a rate of decay that is stored as its logarithm.
    NegatedExp,
}

/// Strides over a tensor's values.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// The first value.
    pub offset: usize,
    /// Each axis's length and stride, outermost first.
    pub axes: Vec<(usize, usize)>,
}

/// Sizes saturate here. No file has a tensor of such a shape, so that view is never read.
impl Origin {
    pub(crate) fn new(name: String, shape: &[usize]) -> Self {
        let view = View { offset: 0, axes: strided(shape, 1) };
        Self { name, shape: shape.into(), storage: Storage::Floats, views: vec![view], change: Change::Same }
    }

    pub(crate) fn stored(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    pub(crate) fn changed(self, change: Change) -> Self {
        Self { change, ..self }
    }

    /// Replaces an axis by several.
    pub(crate) fn split(self, axis: usize, lens: &[usize]) -> Self {
        self.each(|view| _ = view.axes.splice(axis..=axis, strided(lens, view.axes[axis].1)))
    }

    pub(crate) fn swap(self, a: usize, b: usize) -> Self {
        self.each(|view| view.axes.swap(a, b))
    }

    pub(crate) fn slice(self, axis: usize, range: Range<usize>) -> Self {
        self.each(|view| {
            view.offset = view.offset.saturating_add(range.start.saturating_mul(view.axes[axis].1));
            view.axes[axis].0 = range.len();
        })
    }

    /// Followed by other values of the same tensor.
    pub(crate) fn then(mut self, other: Self) -> Self {
        self.views.extend(other.views);
        self
    }

    fn each(mut self, change: impl Fn(&mut View)) -> Self {
        self.views.iter_mut().for_each(change);
        self
    }
}

fn strided(lens: &[usize], innermost: usize) -> Vec<(usize, usize)> {
    let stride = |axis: usize| lens[axis + 1..].iter().fold(innermost, |stride, &len| stride.saturating_mul(len));
    lens.iter().enumerate().map(|(axis, &len)| (len, stride(axis))).collect()
}
