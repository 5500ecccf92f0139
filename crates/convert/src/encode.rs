//! Encodes weights on several threads, and writes them in order.
//!
//! Weights are cut into pieces, which are dealt to the threads in turn and collected in the same turn. A thread can be
//! only a few pieces ahead of the writer, so memory is a few megabytes a thread, whatever the model's size.

use crate::Weight;
use std::{ops::Range, sync::mpsc, thread};
use tensorite_base::{DType, Error, ErrorKind, Result};
use tensorite_gguf::Writer;
use tensorite_quant::{dequantize, quantize};

/// Values in a piece: a multiple of every block, and few enough to stay in the cache from reading to encoding.
const PIECE: usize = 1 << 17;
/// Pieces that a thread may have waiting for the writer.
const AHEAD: usize = 8;
/// More threads than this would only wait for the writer.
const MAX_THREADS: usize = 256;
/// From here on, values round to an infinite `f16`.
const F16_OVERFLOW: f32 = 65520.0;

pub(crate) fn write_all(
    weights: &[Weight<'_>],
    dtypes: &[DType],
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
            let work = move || pieces().skip(turn).step_by(threads).all(|piece| sender.send(piece.encode()).is_ok());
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
    fn encode(&self) -> Result<Vec<u8>> {
        let (from, len) = (self.weight.ty.dtype, self.values.len());
        let mut buffer = vec![0; bytes(from, len)];
        self.weight.source.read_at(bytes(from, self.values.start), &mut buffer)?;
        if from != self.dtype {
            let mut values = vec![0.0; len];
            dequantize(from, &buffer, &mut values)?;
            self.check(&values)?;
            buffer.resize(bytes(self.dtype, len), 0);
            quantize(self.dtype, &values, &mut buffer)?;
        }
        Ok(buffer)
    }

    /// Refuses values that would silently become something else.
    fn check(&self, values: &[f32]) -> Result<()> {
        let (lost, advice) = match self.dtype {
            DType::F16 => (values.iter().find(|x| x.is_finite() && x.abs() >= F16_OVERFLOW), "use bf16 or f32"),
            dtype if dtype.is_quantized() => (values.iter().find(|x| !x.is_finite()), "the model is damaged"),
            _ => return Ok(()),
        };
        lost.map_or(Ok(()), |value| {
            let (name, dtype) = (&self.weight.name, self.dtype);
            Err(Error::invalid(format!("the tensor {name:?} holds {value}, which {dtype} cannot store: {advice}")))
        })
    }
}

/// The size of a whole number of blocks.
fn bytes(dtype: DType, values: usize) -> usize {
    values / dtype.block_len() * dtype.block_bytes()
}
