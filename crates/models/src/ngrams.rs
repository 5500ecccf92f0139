//! A table of n-grams' embeddings. It can be larger than all other weights together, and a token needs only a few of
//! its rows, so it stays in the file. The host reads a batch's rows, and a graph takes them as an input.

use tensorite::{Result, Source, TensorType, gguf};
use tensorite_families::blocks::NGrams;

/// The input that has each token's rows, end to end.
pub(crate) const NGRAM_ROWS: &str = "ngram_rows";

pub(crate) struct NGramTable {
    ngrams: NGrams,
    /// The type of one row.
    row: TensorType,
    bytes: Box<dyn Source + Send>,
}

impl NGramTable {
    /// The tensor has been checked to have every head's rows. Its file stays open.
    pub(crate) fn open(ngrams: &NGrams, tensor: gguf::Tensor<'_>) -> Result<Self> {
        let row = TensorType::new(tensor.ty()?.dtype, &[ngrams.row_len])?;
        Ok(Self { ngrams: ngrams.clone(), row, bytes: Box::new(tensor.detach()?) })
    }

    /// The rows for a sequence's tokens from `first` on. They also depend on a few tokens before that.
    pub(crate) fn read(&self, sequence: &[u32], first: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; (sequence.len() - first) * self.ngrams.width()];
        let mut bytes = vec![0; self.row.bytes()?];
        let rows = (first..sequence.len()).flat_map(|at| self.ngrams.rows(&sequence[..at], sequence[at]));
        for (row, into) in rows.zip(values.chunks_mut(self.ngrams.row_len)) {
            self.bytes.read_at(row as usize * bytes.len(), &mut bytes)?;
            tensorite_quant::dequantize(self.row.dtype, &bytes, into)?;
        }
        Ok(values)
    }

    /// The rows for a batch of whole sequences, end to end. `starts_anew` tells the place of each first token.
    pub(crate) fn read_packed(&self, tokens: &[i32], starts_anew: impl Fn(usize) -> bool) -> Result<Vec<f32>> {
        let (mut values, mut sequence) = (Vec::new(), Vec::new());
        for (place, &token) in tokens.iter().enumerate() {
            if starts_anew(place) {
                sequence.clear();
            }
            sequence.push(token as u32);
            values.extend(self.read(&sequence, sequence.len() - 1)?);
        }
        Ok(values)
    }
}
