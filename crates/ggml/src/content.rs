//! Spells out all that translation can read of a graph or a node, but for names, which only errors show.
//!
//! So those with the same words have the same translation. The words are compared whole, and not by a hash.

use crate::abi::BufferType;
use crate::buffer::serial;
use crate::graph::{Graph, Tensor, TensorId};
use rustc_hash::FxHashMap;

/// It keeps its memory from one use to the next.
#[derive(Default)]
pub(crate) struct Speller {
    words: Vec<u64>,
    /// Tensors are numbered as they appear, since a rebuilt graph has new ones.
    numbers: FxHashMap<TensorId, u64>,
}

impl Speller {
    /// For [`translate::graph`](crate::translate::graph).
    pub(crate) fn graph(&mut self, graph: &Graph, buffer_type: &BufferType) -> &[u64] {
        let place = |tensor: &Tensor| {
            let (serial, usage) = tensor.buffer.map_or((0, 0), |buffer| (serial(buffer, buffer_type), buffer.usage));
            [serial, pair(usage, tensor.flags), tensor.address as u64]
        };
        self.clear();
        self.words.push(u64::from(graph.uid == 0));
        for node in graph.nodes() {
            self.node(node, &place);
            self.words.push(graph.uses(node.id()).map_or(u64::MAX, |uses| uses as u64));
        }
        &self.words
    }

    /// For [`translate::alone`](crate::translate::alone), to which it matters only whether a tensor has a place.
    pub(crate) fn alone(&mut self, node: &Tensor) -> &[u64] {
        self.clear();
        self.node(node, &|tensor| [u64::from(tensor.buffer.is_some())]);
        &self.words
    }

    fn clear(&mut self) {
        self.words.clear();
        self.numbers.clear();
    }

    fn node<const N: usize>(&mut self, node: &Tensor, place: &impl Fn(&Tensor) -> [u64; N]) {
        self.tensor(node, place);
        self.words.push(node.sources.iter().fold(0, |bits, source| bits << 1 | u64::from(source.is_some())));
        node.sources().for_each(|source| self.tensor(source, place));
    }

    /// Its number, and the rest if it is new.
    fn tensor<const N: usize>(&mut self, tensor: &Tensor, place: &impl Fn(&Tensor) -> [u64; N]) {
        let next = self.numbers.len() as u64;
        let number = *self.numbers.entry(tensor.id()).or_insert(next);
        self.words.push(number);
        if number != next {
            return;
        }
        let Tensor { dtype, lengths, strides, op, params, owner, offset_in_owner, .. } = tensor;
        // Most parameters are zeros at the end.
        let params = params.as_chunks::<2>().0;
        let count = params.iter().rposition(|two| *two != [0; 2]).map_or(0, |last| last + 1);
        self.words.extend([pair(dtype.cast_signed(), *op), pair(count as i32, owner.is_some().into())]);
        self.words.extend(lengths.map(i64::cast_unsigned));
        self.words.extend(strides.map(|stride| stride as u64));
        self.words.extend(params[..count].iter().map(|&[a, b]| pair(a, b)));
        self.words.extend(place(tensor));
        if let Some(owner) = owner {
            self.words.push(*offset_in_owner as u64);
            self.tensor(owner, place);
        }
    }
}

fn pair(a: i32, b: i32) -> u64 {
    u64::from(a.cast_unsigned()) << 32 | u64::from(b.cast_unsigned())
}
