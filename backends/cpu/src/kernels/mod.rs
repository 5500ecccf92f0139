//! The kernels. Each is built once, when its plan is compiled, and then only reads its own fields.
//!
//! A kernel splits its output among tasks in a way that never changes the order of a sum, so results have the same
//! bits for any number of threads.

#[macro_use]
mod cache_types;

pub(crate) mod attention;
pub(crate) mod copy;
mod layout;
pub(crate) mod map;
pub(crate) mod matmul;
pub(crate) mod recurrence;
pub(crate) mod reduce;
pub(crate) mod rope;
pub(crate) mod sample;
mod stages;

use crate::memory::Memory;
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::Token;
use std::ops::Range;
use tensorite_base::{Result, View};

/// Values for one task of a simple kernel: a few microseconds of work, within the first-level cache.
const VALUES_PER_TASK: usize = 4096;

/// What a kernel's tasks read.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub token: Token,
    pub memory: &'a Memory<'a>,
    /// The step's [`rope::Tables`], filled.
    pub tables: &'a [f32],
}

/// Bytes of scratch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub shared: usize,
    pub per_thread: usize,
}

impl Needs {
    pub(crate) fn max(self, other: Self) -> Self {
        Self { shared: self.shared.max(other.shared), per_thread: self.per_thread.max(other.per_thread) }
    }
}

pub(crate) trait CpuKernel: Send + Sync {
    fn needs(&self) -> Needs;

    /// The inputs that it can also read packed, once for each time that it reads them.
    fn packed_views(&self) -> Vec<(View, matmul::Packing)> {
        Vec::new()
    }

    /// The sines and cosines that it expects to find.
    fn tables(&self) -> Option<&rope::Tables> {
        None
    }

    /// Fails, before writing anything, if an index is out of range.
    fn run(&self, context: Context, pool: &mut Pool, shared: Scratch) -> Result<()>;
}

/// `range` in pieces of `size`, and what is left.
fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Runs a task for each piece of `0..len`.
fn for_each_piece(pool: &mut Pool, len: usize, size: usize, task: impl Fn(Range<usize>, Scratch) + Sync) {
    pool.run(len.div_ceil(size), &|index, scratch| task(index * size..len.min((index + 1) * size), scratch));
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    a / divisor * b
}
