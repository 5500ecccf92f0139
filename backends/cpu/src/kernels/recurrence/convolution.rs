//! The short causal convolution. Memory bounds its speed.
//!
//! A task takes some channels, with one in each lane. Their latest values lie in a ring of rows, one for each token.

use super::{Epilogue, Sequences};
use crate::kernels::layout::Layout;
use crate::kernels::{Context, CpuKernel, Needs, for_each_piece};
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::{Floats, LANES, Simd};
use std::ops::Range;
use tensorite_base::Result;
use tensorite_plan::Recurrent;

/// Channels in a task. At the usual width of 4, their ring and weights fill half of the first-level cache.
const CHANNELS: usize = 512;
/// How many tokens ahead the input is fetched.
const AHEAD: usize = 2;

pub(super) struct Convolution {
    input: Layout,
    weights: Layout,
    sequences: Sequences,
    epilogue: Option<Epilogue>,
    channels: usize,
    width: usize,
    task_len: usize,
}

impl Convolution {
    pub(super) fn new(kernel: &Recurrent) -> Result<Self> {
        let [channels, width] = [0, 1].map(|axis| kernel.inputs[1].shape[axis]);
        let epilogue = Epilogue::new(kernel, channels)?;
        let task_len = CHANNELS.next_multiple_of(epilogue.as_ref().map_or(1, |own| own.stages.granule)).min(channels);
        let [input, weights] = [0, 1].map(|index| Layout::of(&kernel.inputs[index]));
        Ok(Self { input, weights, sequences: Sequences::new(kernel), epilogue, channels, width, task_len })
    }

    /// The floats in a row of scratch.
    fn stride(&self) -> usize {
        self.task_len.next_multiple_of(LANES)
    }

    fn convolve(&self, context: Context, channels: Range<usize>, mut scratch: Scratch) {
        let (width, kept, stride, len) = (self.width, self.width - 1, self.stride(), channels.len());
        let [weights, ring, by_channel] = [(); 3].map(|()| scratch.take::<f32>(width * stride));
        let [results, spare] = [(); 2].map(|()| scratch.take::<f32>(stride));
        let states = &self.sequences.states;
        let state = |slot: usize| (slot * self.channels + channels.start) * kept;
        let spread = |by_channel: &[f32], count: usize, rows: &mut [f32]| {
            for (tap, row) in rows.chunks_exact_mut(stride).take(count).enumerate() {
                row.iter_mut().zip(by_channel.chunks_exact(count)).for_each(|(value, own)| *value = own[tap]);
            }
        };
        self.weights.load(context, channels.start * width, &mut by_channel[..len * width]);
        spread(&by_channel[..len * width], width, weights);

        let tail = &mut by_channel[..len * kept];
        for sequence in self.sequences.iter(context.memory) {
            match sequence.from {
                Some(slot) => states.load(context, state(slot), tail),
                None => tail.fill(0.0),
            }
            spread(tail, kept, ring);
            let mut oldest = 0;
            for token in sequence.tokens.clone() {
                let start = token * self.channels + channels.start;
                if token + AHEAD < sequence.tokens.end {
                    self.input.prefetch(context.memory, start + AHEAD * self.channels, len);
                }
                self.input.load(context, start, &mut ring[(oldest + kept) % width * stride..][..len]);
                if let Some(epilogue) = &self.epilogue {
                    with_simd!(context.token, |s| vectorized!(s, weigh(s, ring, oldest, weights, results)));
                    // SAFETY: each task has channels of its own.
                    unsafe { epilogue.finish(context, start, &mut results[..len], spare) };
                }
                oldest = (oldest + 1) % width;
            }
            if let Some(slot) = sequence.to {
                for tap in 0..kept {
                    let row = &ring[(oldest + tap) % width * stride..];
                    tail.chunks_exact_mut(kept).zip(row).for_each(|(own, &value)| own[tap] = value);
                }
                // SAFETY: each task has channels of its own.
                unsafe { states.store(context, state(slot), tail) };
            }
        }
    }
}

/// Sums the ring's rows, from the oldest on, times those of the weights.
#[inline(always)]
fn weigh<S: Simd>(s: S, ring: &[f32], oldest: usize, weights: &[f32], results: &mut [f32]) {
    let stride = results.len();
    let results: &mut [Floats] = results.as_chunks_mut().0;
    results.fill(Floats::default());
    for (tap, weights) in weights.chunks_exact(stride).enumerate() {
        let values = &ring[(oldest + tap) * stride % ring.len()..];
        for ((sum, value), weight) in results.iter_mut().zip(values.as_chunks().0).zip(weights.as_chunks().0) {
            *sum = s.store(s.mul_add(s.load(value), s.load(weight), s.load(sum)));
        }
    }
}

impl CpuKernel for Convolution {
    fn needs(&self) -> Needs {
        let [rows, row] = [self.width, 1].map(|rows| Scratch::size::<f32>(rows.saturating_mul(self.stride())));
        Needs { shared: 0, per_thread: 3 * rows + 2 * row }
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        self.sequences.check(context.memory)?;
        for_each_piece(pool, self.channels, self.task_len, |channels, scratch| {
            self.convolve(context, channels, scratch)
        });
        Ok(())
    }
}
