//! The gated delta rule and Mamba: a matrix for each head, taken through a sequence a [`Chunk`] at a time.
//!
//! The matrix is cut into strips of 16 rows, each of which stays in the first-level cache for a chunk. For one token,
//! reading and writing the states is the bound, so a few tokens work on them where they lie.
//! For a prompt it is arithmetic: three products for each value of a
//! state and each token with the delta rule, and two without.

use super::chunk::{ByToken, Chunk, Order, TOKENS, exponentiate};
use super::{Epilogue, Sequence, Sequences};
use crate::kernels::layout::Layout;
use crate::kernels::{Context, CpuKernel, Needs, VALUES_PER_TASK, for_each_piece, pieces};
use crate::pool::Pool;
use crate::region::Scratch;
use crate::simd::{Floats, LANES, transpose};
use std::ops::Range;
use tensorite_base::Result;
use tensorite_plan::Recurrent;

/// From this many tokens on, it pays to transpose the state and back.
const MANY_TOKENS: usize = 16;

pub(super) struct Matrix {
    queries: Layout,
    keys: Layout,
    log_decays: Layout,
    values: Layout,
    rates: Layout,
    sequences: Sequences,
    epilogue: Option<Epilogue>,
    scale: f32,
    is_delta: bool,
    /// Whether a head's columns have one decay.
    shares_decay: bool,
    /// Whether a head's matrix lies in memory as whole vectors, one after another.
    has_dense_states: bool,
    heads: usize,
    rows: usize,
    columns: usize,
}

/// A task's scratch. Rows are padded to whole vectors.
struct Work<'a> {
    chunk: Chunk<'a>,
    strips: &'a mut [Floats],
    /// A strip on its way to or from [`Order::ByColumns`].
    by_rows: &'a mut [Floats],
    /// A token's query, key and decays.
    inputs: [&'a mut [Floats]; 3],
    /// A row for each token of the chunk: its values, and then its results.
    values: &'a mut [Floats],
    spare: &'a mut [f32],
}

impl Matrix {
    pub(super) fn new(kernel: &Recurrent, scale: f32, is_delta: bool) -> Result<Self> {
        let [queries, keys, log_decays, values, rates] = std::array::from_fn(|index| &kernel.inputs[index]);
        let (rows, columns) = (values.shape.row_len(), keys.shape.row_len());
        Ok(Self {
            queries: Layout::of(queries),
            keys: Layout::of(keys),
            log_decays: Layout::of(log_decays),
            values: Layout::of(values),
            rates: Layout::of(rates),
            sequences: Sequences::new(kernel),
            epilogue: Epilogue::new(kernel, rows)?,
            scale,
            is_delta,
            shares_decay: log_decays.strides[log_decays.rank() - 1] == 0,
            has_dense_states: columns > 0
                && columns.is_multiple_of(LANES)
                && Layout::of(&kernel.states).is_dense(rows * columns),
            heads: rates.shape[1..].iter().product(),
            rows,
            columns,
        })
    }

    /// The vectors in a row, and the strips in a matrix.
    fn sizes(&self) -> (usize, usize) {
        (self.columns.div_ceil(LANES), self.rows.div_ceil(LANES))
    }

    fn follow(&self, context: Context, head: usize, sequence: &Sequence, work: &mut Work) {
        let ((vectors, strips), tokens) = (self.sizes(), &sequence.tokens);
        let order =
            if tokens.len() >= MANY_TOKENS && self.rows >= LANES / 2 { Order::ByColumns } else { Order::ByRows };
        // The slot in which the work is done, unless that is scratch.
        let home = sequence.to.filter(|_| order == Order::ByRows && self.has_dense_states);
        // A sequence with no tokens still moves its state.
        for first in (tokens.start..tokens.end.max(tokens.start + 1)).step_by(TOKENS) {
            let own = first..tokens.end.min(first + TOKENS);
            self.load_chunk(context, head, own.clone(), work);
            for (index, rows) in pieces(0..self.rows, LANES).enumerate() {
                let place = if tokens.len() <= TOKENS { 0 } else { index };
                let start = |slot: usize| ((slot * self.heads + head) * self.rows + rows.start) * self.columns;
                let strip = match home {
                    // SAFETY: each task has heads of its own.
                    Some(slot) => unsafe {
                        self.sequences.states.vectors_mut(context, start(slot), rows.len() * vectors)
                    },
                    None => &mut work.strips[place * LANES * vectors..][..LANES * vectors],
                };
                if own.start == tokens.start && (home.is_none() || home != sequence.from) {
                    match (sequence.from, order) {
                        (None, _) => strip.fill(Floats::default()),
                        (Some(slot), Order::ByRows) => self.load_rows(context, start(slot), rows.len(), strip),
                        (Some(slot), Order::ByColumns) => {
                            self.load_rows(context, start(slot), rows.len(), work.by_rows);
                            transpose(context.token, work.by_rows, LANES, strip);
                        }
                    }
                }
                if !own.is_empty() {
                    let mut values: ByToken = array!(token < TOKENS => work.values[token * strips + index]);
                    let chunk = &work.chunk;
                    with_simd!(context.token, |s| vectorized!(
                        s,
                        chunk.advance(s, order, rows.len(), strip, &mut values)
                    ));
                    (0..own.len()).for_each(|token| work.values[token * strips + index] = values[token]);
                }
                if let Some(slot) = sequence.to.filter(|_| own.end == tokens.end && home.is_none()) {
                    if order == Order::ByColumns {
                        transpose(context.token, strip, LANES * vectors, work.by_rows);
                    }
                    let by_rows = if order == Order::ByRows { &*strip } else { &*work.by_rows };
                    for (offset, values) in self.spans(rows.len()) {
                        let values = &by_rows.as_flattened()[values];
                        // SAFETY: each task has heads of its own.
                        unsafe { self.sequences.states.store(context, start(slot) + offset, values) };
                    }
                }
            }
            let Some(epilogue) = &self.epilogue else { continue };
            for (token, results) in own.zip(work.values.chunks_exact_mut(strips)) {
                let results = &mut results.as_flattened_mut()[..self.rows];
                results.iter_mut().for_each(|result| *result *= self.scale);
                // SAFETY: each task has heads of its own.
                unsafe { epilogue.finish(context, (token * self.heads + head) * self.rows, results, work.spare) };
            }
        }
    }

    /// Where the runs of so many rows lie in a state, and where among padded rows.
    fn spans(&self, rows: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let (columns, padded) = (self.columns, self.columns.next_multiple_of(LANES));
        let spans = pieces(0..rows, if columns == padded { LANES } else { 1 });
        spans.map(move |rows| (rows.start * columns, rows.start * padded..rows.start * padded + rows.len() * columns))
    }

    fn load_rows(&self, context: Context, start: usize, rows: usize, strip: &mut [Floats]) {
        if rows * self.columns < strip.len() * LANES {
            strip.fill(Floats::default());
        }
        for (offset, values) in self.spans(rows) {
            self.sequences.states.load(context, start + offset, &mut strip.as_flattened_mut()[values]);
        }
    }

    fn load_chunk(&self, context: Context, head: usize, tokens: Range<usize>, work: &mut Work) {
        let Work { chunk, inputs: [query, key, decays], values, .. } = work;
        let (rows, columns) = (self.rows, self.columns);
        chunk.clear(tokens.len());
        for (token, values) in tokens.zip(values.chunks_exact_mut(self.sizes().1)) {
            let (index, mut rate) = (token * self.heads + head, [0.0]);
            let sources =
                [(&self.queries, columns, &mut **query), (&self.keys, columns, key), (&self.values, rows, values)];
            for (source, len, into) in sources {
                source.load(context, index * len, &mut into.as_flattened_mut()[..len]);
                if token + TOKENS < self.sequences.tokens {
                    source.prefetch(context.memory, (index + TOKENS * self.heads) * len, len);
                }
            }
            let count = if self.shares_decay { columns.min(1) } else { columns };
            decays.as_flattened_mut()[columns..].fill(0.0);
            self.log_decays.load(context, index * columns, &mut decays.as_flattened_mut()[..count]);
            self.rates.load(context, index, &mut rate);
            with_simd!(context.token, |s| vectorized!(s, {
                exponentiate(s, decays, self.shares_decay);
                chunk.push(s, [query, key, decays], rate[0]);
            }));
        }
    }
}

impl CpuKernel for Matrix {
    fn needs(&self) -> Needs {
        let (vectors, strips) = self.sizes();
        let state = (LANES * vectors).saturating_mul(strips);
        let parts = [state, LANES * vectors, 3 * vectors, TOKENS * strips, strips].map(Scratch::size::<Floats>);
        Needs { shared: 0, per_thread: Chunk::bytes(vectors) + parts.iter().sum::<usize>() }
    }

    fn run(&self, context: Context, pool: &mut Pool, _: Scratch) -> Result<()> {
        self.sequences.check(context.memory)?;
        let (vectors, strips) = self.sizes();
        let per_head = (self.rows * self.columns).saturating_mul(self.sequences.tokens);
        for_each_piece(pool, self.heads, VALUES_PER_TASK.div_ceil(per_head.max(1)), |heads, mut scratch| {
            let mut work = Work {
                chunk: Chunk::new(&mut scratch, vectors, self.is_delta),
                strips: scratch.take(LANES * vectors * strips),
                by_rows: scratch.take(LANES * vectors),
                inputs: [(); 3].map(|()| scratch.take(vectors)),
                values: scratch.take(TOKENS * strips),
                spare: scratch.take(LANES * strips),
            };
            work.inputs.iter_mut().chain([&mut work.values]).for_each(|padded| padded.fill(Floats::default()));
            for head in heads {
                self.sequences.iter(context.memory).for_each(|own| self.follow(context, head, &own, &mut work));
            }
        });
        Ok(())
    }
}
