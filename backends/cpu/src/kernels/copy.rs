//! Copies that must not pass through `f32`: between equal types, and to or from integers.

use super::layout::{Layout, Run};
use super::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece};
use crate::pool::Pool;
use crate::region::Scratch;
use bytemuck::bytes_of;
use std::ops::Range;
use tensorite_base::{DType, Result, View};

pub(crate) struct ExactCopy {
    from: Layout,
    to: Layout,
    /// A view copied onto itself needs no work, and its bytes could not be borrowed for both ends.
    in_place: bool,
}

impl ExactCopy {
    pub(crate) fn new(from: &View, to: &View) -> Self {
        Self { from: Layout::of(from), to: Layout::of(to), in_place: from == to }
    }

    fn copy_bytes(&self, Context { memory, .. }: Context, range: Range<usize>) {
        let (block_len, block_bytes) = (self.to.dtype.block_len(), self.to.dtype.block_bytes());
        for from in self.from.runs(memory, range.start, range.len()) {
            for Run { values, offset, stride } in
                self.to.runs(memory, range.start + from.values.start, from.values.len())
            {
                let (first, blocks) = (values.start / block_len, values.len() / block_len);
                if from.stride == 0 && stride == block_bytes {
                    // SAFETY: each task has values of its own.
                    let into = unsafe { memory.write(self.to.storage, offset, blocks * block_bytes) };
                    repeat(memory.read(self.from.storage, from.offset, block_bytes), into);
                    continue;
                }
                let dense = from.stride == block_bytes && stride == block_bytes;
                let (count, bytes) = if dense { (1, blocks * block_bytes) } else { (blocks, block_bytes) };
                for index in 0..count {
                    let source = memory.read(self.from.storage, from.offset + (first + index) * from.stride, bytes);
                    // SAFETY: each task has values of its own.
                    unsafe { memory.write(self.to.storage, offset + index * stride, bytes) }.copy_from_slice(source);
                }
            }
        }
    }

    fn convert(&self, context: Context, index: usize) {
        let memory = context.memory;
        let (from, to) = (&self.from, &self.to);
        let mut float = [0.0];
        let integer = if from.dtype.is_integer() {
            from.integer(memory, index)
        } else {
            from.load(context, index, &mut float);
            float[0] as i64
        };
        let narrow = integer.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        let bytes = match to.dtype {
            DType::I32 => bytes_of(&narrow),
            DType::I64 => bytes_of(&integer),
            // SAFETY: each task has values of its own.
            _ => return unsafe { to.store(context, index, &[integer as f32]) },
        };
        // SAFETY: likewise.
        unsafe { memory.write(to.storage, to.locate(memory, index).0, bytes.len()) }.copy_from_slice(bytes);
    }
}

/// Fills `into` with a block, doubling the filled part with each copy.
fn repeat(block: &[u8], into: &mut [u8]) {
    into[..block.len()].copy_from_slice(block);
    let mut done = block.len();
    while done < into.len() {
        into.copy_within(..done.min(into.len() - done), done);
        done *= 2;
    }
}

impl CpuKernel for ExactCopy {
    fn needs(&self) -> Needs {
        Needs::default()
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        if self.from.dtype != self.to.dtype {
            for_each_piece(pool, self.to.len, VALUES_PER_TASK, |range, _| {
                range.for_each(|at| self.convert(context, at))
            });
        } else if !self.in_place {
            for_each_piece(pool, self.to.len, 4 * VALUES_PER_TASK, |range, _| self.copy_bytes(context, range));
        }
        Ok(())
    }
}
