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

    /// The rows for the last token of each n-gram. One that is short begins its sequence.
    fn read(&self, ngrams: &[Vec<u32>]) -> Result<Vec<f32>> {
        let mut values = vec![0.0; ngrams.len() * self.ngrams.width()];
        let mut bytes = vec![0; self.row.bytes()?];
        let rows = ngrams.iter().flat_map(|ngram| self.ngrams.rows(&ngram[..ngram.len() - 1], ngram[ngram.len() - 1]));
        for (row, into) in rows.zip(values.chunks_mut(self.ngrams.row_len)) {
            self.bytes.read_at(row as usize * bytes.len(), &mut bytes)?;
            tensorite_quant::dequantize(self.row.dtype, &bytes, into)?;
        }
        Ok(values)
    }

    /// The rows for a step's tokens, given its [`HISTORY`](crate::runner::step::HISTORY).
    pub(crate) fn read_each(&self, tokens: &[i32], history: &[i32]) -> Result<Vec<f32>> {
        let ngram =
            |(before, token): (&[i32], &i32)| before.iter().chain([token]).flat_map(|&id| u32::try_from(id)).collect();
        self.read(&Vec::from_iter(history.chunks(self.ngrams.longest() - 1).zip(tokens).map(ngram)))
    }

    /// The rows for a batch of whole sequences, end to end. `starts_anew` tells the place of each first token.
    pub(crate) fn read_packed(&self, tokens: &[i32], starts_anew: impl Fn(usize) -> bool) -> Result<Vec<f32>> {
        let mut start = 0;
        let ngram = |place: usize| {
            start =
                if starts_anew(place) { place } else { start.max((place + 1).saturating_sub(self.ngrams.longest())) };
            tokens[start..=place].iter().map(|&id| id as u32).collect()
        };
        self.read(&Vec::from_iter((0..tokens.len()).map(ngram)))
    }
}
