//! Reads and writes a view's values as `f32`, by their index in row-major order, whatever its strides and type.

use super::Context;
use super::cache_types::CacheType;
use crate::memory::Memory;
use crate::region::Scratch;
use crate::simd::{Floats, LANES, Simd, Token};
use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use std::ops::Range;
use tensorite_base::{DType, Result, StorageId, View, ensure};
use tensorite_plan::{axes_of, merge_axes};

/// A view with its axes merged wherever they step evenly, so that most are one long run.
#[derive(Clone)]
pub(super) struct Layout {
    pub storage: StorageId,
    pub dtype: DType,
    pub len: usize,
    offset: usize,
    /// The values in the innermost run, and the bytes from one of its blocks to the next.
    run: (usize, usize),
    /// The other axes' lengths and strides, innermost first.
    outer: Vec<(usize, usize)>,
    rows: Option<Box<Rows>>,
}

/// The choice of a table's rows by ids.
#[derive(Clone)]
struct Rows {
    ids: Layout,
    /// Ids that choose from the same table.
    ids_per_batch: usize,
    row_len: usize,
    stride: usize,
    count: usize,
}

/// Values that lie at even distances.
pub(super) struct Run {
    /// Their indices, counted from the start of the request.
    pub values: Range<usize>,
    pub offset: usize,
    pub stride: usize,
}

impl Layout {
    pub(super) fn of(view: &View) -> Self {
        let (block_len, block_bytes) = (view.dtype.block_len(), view.dtype.block_bytes());
        let mut axes = merge_axes(&axes_of(view));
        let (blocks, stride) = if axes.is_empty() { (1, block_bytes) } else { axes.remove(0) };
        let View { storage, dtype, offset, .. } = *view;
        let len = view.shape.elements();
        Self { storage, dtype, len, offset, run: (blocks * block_len, stride), outer: axes, rows: None }
    }

    /// The rows of a table that `ids` name. [`check_ids`](Self::check_ids) must pass before any is touched.
    pub(super) fn of_rows(table: &View, ids: &View) -> Self {
        let axis = ids.rank() - 1;
        let mut chosen = *table;
        (chosen.shape[axis], chosen.strides[axis]) = (ids.shape[axis], 0);
        let rows = Rows {
            ids: Self::of(ids),
            ids_per_batch: ids.shape[axis],
            row_len: table.shape[axis + 1..].iter().product(),
            stride: table.strides[axis],
            count: table.shape[axis],
        };
        Self { rows: Some(rows.into()), ..Self::of(&chosen) }
    }

    /// The bytes of scratch that [`check_ids`](Self::check_ids) needs.
    pub(super) fn check_bytes(&self) -> usize {
        Scratch::size::<i64>(self.rows.as_ref().map_or(0, |rows| rows.ids_per_batch))
    }

    /// Fails if an id is out of range. Otherwise says whether they all differ, so that tasks may write at once.
    pub(super) fn check_ids(&self, memory: &Memory, scratch: &mut Scratch) -> Result<bool> {
        let Some(rows) = self.rows.as_ref().filter(|rows| rows.ids.len > 0) else { return Ok(true) };
        let batch: &mut [i64] = scratch.take(rows.ids_per_batch);
        let mut distinct = true;
        for first in (0..rows.ids.len).step_by(batch.len()) {
            for (index, id) in batch.iter_mut().enumerate() {
                *id = rows.ids.integer(memory, first + index);
                ensure!((0..rows.count as i64).contains(id), "row {id} is not in a table of {} rows", rows.count);
            }
            batch.sort_unstable();
            distinct &= batch.windows(2).all(|pair| pair[0] != pair[1]);
        }
        Ok(distinct)
    }

    /// The byte offset of a value, and how many from there on are in the same run.
    #[inline]
    pub(super) fn locate(&self, memory: &Memory, index: usize) -> (usize, usize) {
        let (run_len, stride) = self.run;
        let (mut rest, within) = if index < run_len { (0, index) } else { (index / run_len, index % run_len) };
        let mut offset = self.offset + (within >> self.dtype.block_len().trailing_zeros()) * stride;
        for &(len, stride) in &self.outer {
            let (above, here) = if rest < len { (0, rest) } else { (rest / len, rest % len) };
            (offset, rest) = (offset + here * stride, above);
        }
        match &self.rows {
            None => (offset, run_len - within),
            Some(rows) => {
                let id = rows.ids.integer(memory, index / rows.row_len) as usize;
                (offset + id * rows.stride, (run_len - within).min(rows.row_len - index % rows.row_len))
            }
        }
    }

    /// The runs of the `len` values from `start`, which lie on the edges of blocks.
    #[inline]
    pub(super) fn runs<'a>(&'a self, memory: &'a Memory, start: usize, len: usize) -> impl Iterator<Item = Run> + 'a {
        let mut done = 0;
        std::iter::from_fn(move || {
            let (offset, left) = (done < len).then(|| self.locate(memory, start + done))?;
            let values = done..len.min(done + left);
            done = values.end;
            Some(Run { values, offset, stride: self.run.1 })
        })
    }

    pub(super) fn run_len(&self) -> usize {
        self.run.0
    }

    /// Asks for the values from `start`, as far as they are one dense run.
    #[inline]
    pub(super) fn prefetch(&self, memory: &Memory, start: usize, len: usize) {
        if self.dtype == DType::F32 && self.run.1 == size_of::<f32>() {
            let (offset, left) = self.locate(memory, start);
            memory.prefetch(self.storage, offset, len.min(left) * size_of::<f32>());
        }
    }

    /// Whether it is `f32`, and each piece of this length from the start on is one dense run.
    pub(super) fn is_dense(&self, len: usize) -> bool {
        self.dtype == DType::F32 && self.run.1 == size_of::<f32>() && self.run.0.is_multiple_of(len)
    }

    /// Vectors from the value `start` on, which lie in one [dense](Self::is_dense) run.
    ///
    /// # Safety
    /// No other task of the step may touch these values.
    pub(super) unsafe fn vectors_mut<'a>(&self, context: Context<'a>, start: usize, count: usize) -> &'a mut [Floats] {
        let (offset, left) = self.locate(context.memory, start);
        assert!(count * LANES <= left);
        // SAFETY: the caller's promise.
        cast_slice_mut(unsafe { context.memory.write(self.storage, offset, count * size_of::<Floats>()) })
    }

    /// One value of an integer view.
    pub(super) fn integer(&self, memory: &Memory, index: usize) -> i64 {
        let bytes = memory.read(self.storage, self.locate(memory, index).0, self.dtype.block_bytes());
        if self.dtype == DType::I32 { pod_read_unaligned::<i32>(bytes).into() } else { pod_read_unaligned(bytes) }
    }

    /// The values from `start`: borrowed if they are dense `f32`, and otherwise loaded into `spare`.
    #[inline]
    pub(super) fn fetch<'a>(&self, context: Context<'a>, start: usize, spare: &'a mut [f32]) -> &'a [f32] {
        let (offset, left) = self.locate(context.memory, start);
        if self.dtype == DType::F32 && self.run.1 == size_of::<f32>() && left >= spare.len() {
            return cast_slice(context.memory.read(self.storage, offset, size_of_val(spare)));
        }
        self.load(context, start, spare);
        spare
    }

    pub(super) fn load(&self, Context { token, memory, .. }: Context, start: usize, into: &mut [f32]) {
        let (block_len, block_bytes) = (self.dtype.block_len(), self.dtype.block_bytes());
        for Run { values, offset, stride } in self.runs(memory, start, into.len()) {
            let into = &mut into[values];
            let read =
                |block: usize, blocks: usize| memory.read(self.storage, offset + block * stride, blocks * block_bytes);
            if stride == block_bytes {
                decode(token, self.dtype, read(0, into.len() >> block_len.trailing_zeros()), into);
            } else if self.dtype == DType::F32 && stride == 0 {
                into.fill(pod_read_unaligned(read(0, 1)));
            } else if self.dtype == DType::F32 {
                into.iter_mut().enumerate().for_each(|(index, value)| *value = pod_read_unaligned(read(index, 1)));
            } else {
                let blocks = into.chunks_exact_mut(block_len).enumerate();
                blocks.for_each(|(index, block)| decode(token, self.dtype, read(index, 1), block));
            }
        }
    }

    /// Whether it is `f32` rows of this length whose columns are dense, as in a transposed matrix.
    pub(super) fn has_dense_columns(&self, row_len: usize) -> bool {
        let is_dense = self.outer.first().is_some_and(|axis| axis.1 == size_of::<f32>());
        is_dense && self.dtype == DType::F32 && self.run.0 == row_len && self.rows.is_none()
    }

    /// With [dense columns](Self::has_dense_columns): `len` values from `start`, and those below them in up to 15
    /// more rows. It reads each cache line once, where loading row by row would read it for each.
    pub(super) fn load_tile<const N: usize>(&self, context: Context, start: usize, len: usize, tile: &mut [[f32; N]]) {
        let ((row_len, stride), height) = (self.run, self.outer[0].0);
        match tile.first_chunk_mut::<LANES>().filter(|_| start / row_len % height + LANES <= height) {
            Some(tile) => {
                let offset = self.locate(context.memory, start).0;
                for column in 0..len.min(N) {
                    let values: Floats = pod_read_unaligned(context.memory.read(
                        self.storage,
                        offset + column * stride,
                        size_of::<Floats>(),
                    ));
                    tile.iter_mut().zip(values).for_each(|(row, value)| row[column] = value);
                }
            }
            None => (0..).zip(tile).for_each(|(row, into)| self.load(context, start + row * row_len, &mut into[..len])),
        }
    }

    /// # Safety
    /// No other task of the step may touch these values.
    pub(super) unsafe fn store(&self, Context { token, memory, .. }: Context, start: usize, from: &[f32]) {
        let (block_len, block_bytes) = (self.dtype.block_len(), self.dtype.block_bytes());
        for Run { values, offset, stride } in self.runs(memory, start, from.len()) {
            let together = if stride == block_bytes { values.len() } else { block_len };
            let bytes = (together >> block_len.trailing_zeros()) * block_bytes;
            for (index, from) in from[values].chunks(together).enumerate() {
                // SAFETY: these are the bytes of the caller's values, and an output's values share no bytes.
                encode(token, self.dtype, from, unsafe { memory.write(self.storage, offset + index * stride, bytes) });
            }
        }
    }
}

const WHOLE_BLOCKS: &str = "a checked program has whole blocks of a float or quantized type here";

#[inline]
pub(super) fn decode(token: Token, dtype: DType, bytes: &[u8], into: &mut [f32]) {
    if dtype == DType::F32 {
        return cast_slice_mut(into).copy_from_slice(bytes);
    }
    let in_vectors = match into.as_chunks_mut() {
        (vectors, []) => with_cache_type!(dtype, |C| with_simd!(token, |s| decode_vectors::<_, C>(s, bytes, vectors))),
        _ => None,
    };
    in_vectors.unwrap_or_else(|| tensorite_quant::dequantize(dtype, bytes, into).expect(WHOLE_BLOCKS));
}

fn decode_vectors<S: Simd, C: CacheType>(s: S, bytes: &[u8], vectors: &mut [Floats]) {
    vectorized!(s, {
        for (pair, bytes) in vectors.chunks_mut(2).zip(bytes.chunks(C::PAIR_BYTES)) {
            pair[0] = s.store(C::vector(s, bytes, 0));
            if let Some(second) = pair.get_mut(1) {
                *second = s.store(C::vector(s, bytes, 1));
            }
        }
    })
}

#[inline]
fn encode(token: Token, dtype: DType, from: &[f32], bytes: &mut [u8]) {
    match dtype {
        DType::F32 => bytes.copy_from_slice(cast_slice(from)),
        DType::F16 if from.len().is_multiple_of(LANES) => with_simd!(token, |s| {
            vectorized!(s, {
                for (halves, from) in bytes.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0) {
                    *halves = s.store_f16(s.load(from));
                }
            })
        }),
        _ => tensorite_quant::round(dtype, from, bytes).expect(WHOLE_BLOCKS),
    }
}
