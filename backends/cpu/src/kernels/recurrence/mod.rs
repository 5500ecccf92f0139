//! Recurrences: [`matrix`] for the gated delta rule and Mamba, and their short [`convolution`].
//!
//! A task takes some heads or channels through every sequence in turn. So no two tasks share a part of a state,
//! whichever slots the sequences name.

mod chunk;
mod convolution;
mod matrix;

use super::layout::Layout;
use super::stages::{Piece, Stages};
use super::{Context, CpuKernel, rope};
use crate::memory::Memory;
use std::ops::Range;
use tensorite_base::{Error, Recurrence, Result, ensure};
use tensorite_plan::Recurrent;

pub(crate) fn select(kernel: &Recurrent) -> Result<Box<dyn CpuKernel>> {
    Ok(match kernel.recurrence {
        Recurrence::Linear { scale } => Box::new(matrix::Matrix::new(kernel, scale, false)?),
        Recurrence::Delta { scale } => Box::new(matrix::Matrix::new(kernel, scale, true)?),
        Recurrence::Convolution => Box::new(convolution::Convolution::new(kernel)?),
        other => return Err(Error::unsupported(format!("the CPU back end has no kernel for {other:?}"))),
    })
}

/// The sequences, and the slots of their states.
struct Sequences {
    states: Layout,
    starts: Layout,
    from: Layout,
    to: Layout,
    stores_states: bool,
    tokens: usize,
    slots: usize,
}

struct Sequence {
    tokens: Range<usize>,
    from: Option<usize>,
    to: Option<usize>,
}

impl Sequences {
    fn new(kernel: &Recurrent) -> Self {
        let [states, starts, from, to] = [&kernel.states, &kernel.starts, &kernel.from, &kernel.to].map(Layout::of);
        let (tokens, slots) = (kernel.inputs[0].shape[0], kernel.states.shape[0]);
        Self { states, starts, from, to, stores_states: kernel.stores_states, tokens, slots }
    }

    /// A sequence's first token, the one after its last, and its two slots.
    fn ids(&self, memory: &Memory, index: usize) -> [i64; 4] {
        let [start, from, to] = [&self.starts, &self.from, &self.to].map(|ids| ids.integer(memory, index));
        let is_last = index + 1 == self.starts.len;
        [start, if is_last { self.tokens as i64 } else { self.starts.integer(memory, index + 1) }, from, to]
    }

    fn check(&self, memory: &Memory) -> Result<()> {
        let Self { tokens, slots, .. } = *self;
        for index in 0..self.starts.len {
            let [start, end, from, to] = self.ids(memory, index);
            let fits = (index > 0 || start == 0) && start <= end && end <= tokens as i64;
            ensure!(fits, "sequence {index} starts at token {start} and ends at {end}, of {tokens}");
            for slot in [from, to] {
                ensure!((-1..slots as i64).contains(&slot), "sequence {index} names slot {slot}, of {slots}");
            }
        }
        Ok(())
    }

    /// They must have passed the [`check`](Self::check).
    fn iter<'a>(&'a self, memory: &'a Memory) -> impl Iterator<Item = Sequence> + 'a {
        (0..self.starts.len).map(|index| self.ids(memory, index)).map(|[start, end, from, to]| Sequence {
            tokens: start as usize..end as usize,
            from: from.try_into().ok(),
            to: to.try_into().ok().filter(|_| self.stores_states),
        })
    }
}

/// What becomes of the results.
struct Epilogue {
    stages: Stages,
    sink: Layout,
}

impl Epilogue {
    /// The kernel's, if it gives results. A task has `row_len` neighbouring ones at most.
    fn new(kernel: &Recurrent, row_len: usize) -> Result<Option<Self>> {
        let Some(chain) = &kernel.results else { return Ok(None) };
        let mut tables = rope::Tables::default();
        let stages = Stages::new(&chain.stages, &mut tables)?;
        if chain.sink.rows.is_some()
            || !chain.sink.view.dtype.is_float()
            || tables.len() > 0
            || !row_len.is_multiple_of(stages.granule)
        {
            return Err(Error::unsupported("a recurrence's epilogue must stay within a head, and store floats"));
        }
        Ok(Some(Self { stages, sink: Layout::of(&chain.sink.view) }))
    }

    /// # Safety
    /// No other task may touch these results.
    unsafe fn finish(&self, context: Context, start: usize, values: &mut [f32], spare: &mut [f32]) {
        self.stages.apply(context, Piece { start, values, gate: &[], spare });
        // SAFETY: the caller's promise.
        unsafe { self.sink.store(context, start, values) };
    }
}
