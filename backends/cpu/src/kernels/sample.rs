//! Draws a token from each row of logits. A task takes a row.

use super::layout::Layout;
use super::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece};
use crate::pool::Pool;
use crate::region::Scratch;
use tensorite_base::{Result, View, sampling::Draw};

pub(crate) struct Sample {
    /// The logits, the draws and the masks.
    inputs: [Layout; 3],
    output: Layout,
    width: usize,
}

impl Sample {
    pub(crate) fn new(inputs: &[View], output: &View) -> Self {
        let width = inputs[0].shape.row_len();
        Self { inputs: [0, 1, 2].map(|index| Layout::of(&inputs[index])), output: Layout::of(output), width }
    }
}

impl CpuKernel for Sample {
    fn needs(&self) -> Needs {
        Needs {
            shared: 0,
            per_thread: Scratch::size::<f32>(self.width) + Scratch::size::<u32>(self.width.div_ceil(32)),
        }
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        let Self { inputs: [ref logits, ref draws, ref masks], ref output, width } = *self;
        for_each_piece(pool, output.len, VALUES_PER_TASK.div_ceil(width), |rows, mut scratch| {
            let (spare, allowed) = (scratch.take(width), scratch.take::<u32>(width.div_ceil(32)));
            for row in rows {
                let word = |index| draws.integer(context.memory, row * Draw::WORDS + index) as i32;
                let draw = Draw::from_words(std::array::from_fn(word));
                if draw.is_masked {
                    for (index, word) in (row * allowed.len()..).zip(allowed.iter_mut()) {
                        *word = masks.integer(context.memory, index) as u32;
                    }
                }
                let token = draw.sample(logits.fetch(context, row * width, spare), allowed);
                let (offset, _) = output.locate(context.memory, row);
                // SAFETY: each task has rows of its own.
                unsafe { context.memory.write(output.storage, offset, 4) }.copy_from_slice(&token.to_le_bytes());
            }
        });
        Ok(())
    }
}
