//! Encodes weights on several threads, and writes them in order.
//!
//! Weights are cut into pieces, which are dealt to the threads in turn and collected in the same turn. A thread can be
//! only a few pieces ahead of the writer, so memory is a few megabytes a thread, whatever the model's size.

use crate::{Importance, Weight};
use std::{ops::Range, sync::mpsc, thread};
use tensorite_base::{DType, Error, ErrorKind, Result};
use tensorite_gguf::Writer;
use tensorite_quant::{dequantize, quantize, quantize_with_importance};

/// Values in a piece: a multiple of every block, and few enough to stay in the cache from reading to encoding.
const PIECE: usize = 1 << 17;
/// Pieces that a thread may have waiting for the writer.
const AHEAD: usize = 8;
/// More threads than this would only wait for the writer.
const MAX_THREADS: usize = 256;
/// From here on, values round to an infinite `f16`.
const F16_OVERFLOW: f32 = 65520.0;
/// Beyond this, values are more than half a step from the largest `f8_e4m3`.
const F8_OVERFLOW: f32 = 464.0;

pub(crate) fn write_all(
    weights: &[Weight<'_>],
    dtypes: &[DType],
    importance: Option<&Importance>,
    threads: usize,
    writer: &mut Writer,
    progress: &dyn Fn(u64, u64),
) -> Result<()> {
    let pieces = || {
        weights.iter().zip(dtypes).flat_map(|(weight, &dtype)| {
            let len = weight.ty.shape.elements();
            (0..len).step_by(PIECE).map(move |start| Piece { weight, dtype, values: start..len.min(start + PIECE) })
        })
    };
    let total = pieces().map(|piece| bytes(piece.dtype, piece.values.len()) as u64).sum();
    let threads = threads.min(MAX_THREADS).min(pieces().count());

    thread::scope(|scope| {
        let mut results = Vec::new();
        for turn in 0..threads {
            let (sender, receiver) = mpsc::sync_channel(AHEAD);
            results.push(receiver);
            // Sending fails once the writer has given up, which ends the thread.
            let work =
                move || pieces().skip(turn).step_by(threads).all(|piece| sender.send(piece.encode(importance)).is_ok());
            thread::Builder::new().spawn_scoped(scope, work)?;
        }
        let mut done = 0;
        progress(done, total);
        for (_, results) in pieces().zip(results.iter().cycle()) {
            let encoded =
                results.recv().map_err(|_| Error::new(ErrorKind::Internal, "an encoding thread stopped"))??;
            writer.write(&encoded)?;
            done += encoded.len() as u64;
            progress(done, total);
        }
        Ok(())
    })
}

struct Piece<'a> {
    weight: &'a Weight<'a>,
    dtype: DType,
    values: Range<usize>,
}

impl Piece<'_> {
    fn encode(&self, importance: Option<&Importance>) -> Result<Vec<u8>> {
        let (from, len) = (self.weight.ty.dtype, self.values.len());
        let mut buffer = vec![0; bytes(from, len)];
        self.weight.source.read_at(bytes(from, self.values.start), &mut buffer)?;
        if from != self.dtype {
            let mut values = vec![0.0; len];
            dequantize(from, &buffer, &mut values)?;
            self.check(&values)?;
            buffer.resize(bytes(self.dtype, len), 0);
            match importance
                .filter(|importance| self.dtype.is_quantized() && importance.len(&self.weight.name).is_some())
            {
                Some(importance) => self.quantize_by_rows(&values, importance, &mut buffer)?,
                None => quantize(self.dtype, &values, &mut buffer)?,
            }
        }
        Ok(buffer)
    }

    /// A piece can begin and end inside a row, and span several experts, each of which has its own importance.
    fn quantize_by_rows(&self, values: &[f32], importance: &Importance, into: &mut [u8]) -> Result<()> {
        let Weight { name, ty, .. } = self.weight;
        let (row, matrix) = (ty.shape.row_len(), ty.shape.iter().rev().take(2).product::<usize>());
        let mut done = 0;
        while done < values.len() {
            let (at, left) = (self.values.start + done, values.len() - done);
            let columns = left.min(row - at % row);
            let len = if columns < row { columns } else { left.min(matrix - at % matrix) / row * row };
            let costs = importance.read(name, at / matrix * row + at % row, columns)?;
            let into = &mut into[bytes(self.dtype, done)..bytes(self.dtype, done + len)];
            quantize_with_importance(self.dtype, &values[done..done + len], &costs, into)?;
            done += len;
        }
        Ok(())
    }

    /// Refuses values that would silently become something else.
    fn check(&self, values: &[f32]) -> Result<()> {
        let (lost, advice) = match self.dtype {
            DType::F16 => (first(values, |x| x.is_finite() & (x.abs() >= F16_OVERFLOW)), "use bf16 or f32"),
            DType::F8_E4M3 => (first(values, |x| x.is_nan() | (x.abs() > F8_OVERFLOW)), "use q8_0"),
            dtype if dtype.is_quantized() => (first(values, |x| !x.is_finite()), "the model is damaged"),
            _ => return Ok(()),
        };
        lost.map_or(Ok(()), |value| {
            let (name, dtype) = (&self.weight.name, self.dtype);
            Err(Error::invalid(format!("the tensor {name:?} holds {value}, which {dtype} cannot store: {advice}")))
        })
    }
}

/// The first value that is `wrong`. Nearly always there is none, and a scan that cannot stop early is vectorised.
fn first(values: &[f32], wrong: impl Fn(f32) -> bool) -> Option<f32> {
    let any = values.iter().fold(false, |any, &value| any | wrong(value));
    any.then(|| values.iter().copied().find(|&value| wrong(value)))?
}

/// The size of a whole number of blocks.
fn bytes(dtype: DType, values: usize) -> usize {
    values / dtype.block_len() * dtype.block_bytes()
}
