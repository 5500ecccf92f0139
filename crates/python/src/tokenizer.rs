//! Text to tokens and back.

use crate::errors::{Result, require};
use pyo3::prelude::*;
use std::path::PathBuf;
use tensorite::{Error, gguf::Gguf};

/// The tokenizer of a GGUF file, or of a `tokenizer.json`.
#[pyclass(frozen, module = "tensorite")]
pub(crate) struct Tokenizer(tensorite_text::Tokenizer);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Result<Self> {
        Ok(Self(py.detach(|| {
            match path.extension().is_some_and(|own| own.eq_ignore_ascii_case("json")) {
                true => std::fs::read(&path)
                    .map_err(Error::from)
                    .and_then(tensorite_text::Tokenizer::from_json)
                    .map_err(|error| error.context(path.display())),
                false => tensorite_text::Tokenizer::from_gguf(Gguf::open(&path)?.metadata()),
            }
        })?))
    }

    #[pyo3(signature = (text, *, special = false))]
    fn encode(&self, py: Python<'_>, text: &str, special: bool) -> Result<Vec<u32>> {
        Ok(py.detach(|| if special { self.0.encode_prompt(text) } else { self.0.encode(text) })?)
    }

    fn decode(&self, tokens: Vec<u32>) -> Result<String> {
        let size = self.0.vocabulary_size();
        let last = tokens.iter().max().map_or(0, |&token| token as usize);
        require!(last < size, "there is no token {last} in a vocabulary of {size}");
        Ok(self.0.decode(&tokens))
    }

    fn __len__(&self) -> usize {
        self.0.vocabulary_size()
    }
}
