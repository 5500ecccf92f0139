//! Embeddings and reranking.

use crate::devices::{fallback, warn};
use crate::errors::{Result, require};
use crate::models::Loading;
use crate::waiting::{Unforked, aside, computing, ctrl_c, lock};
use numpy::PyArray1;
use pyo3::prelude::*;
use std::{path::PathBuf, sync::Mutex};
use tensorite::{ensure, gguf::Gguf};
use tensorite_models::{EncoderConfig, EncoderOptions};
use tensorite_text::Tokenizer;

/// Texts are computed this many at a time: enough that most find others of their length.
const WINDOW: usize = 2048;

#[pyclass(frozen, module = "tensorite._native")]
pub(crate) struct Encoder {
    encoder: Unforked<Mutex<tensorite_models::Encoder>>,
    tokenizer: Tokenizer,
    /// The most tokens in a sequence.
    limit: usize,
    #[pyo3(get)]
    width: usize,
    #[pyo3(get)]
    devices: Vec<String>,
}

impl Encoder {
    /// `encode` also says whether it has cut the text.
    fn run<'py, T>(
        &self,
        py: Python<'py>,
        texts: &[String],
        encode: impl Fn(&str) -> tensorite::Result<(T, bool)> + Sync,
        compute: impl Fn(&mut tensorite_models::Encoder, &[T]) -> tensorite::Result<Vec<f32>> + Sync,
    ) -> Result<Bound<'py, PyArray1<f32>>> {
        let (encoder, mut values, mut cut) = (self.encoder.get()?, Vec::new(), 0);
        for window in texts.chunks(WINDOW) {
            py.check_signals()?;
            let (found, cuts) = computing(py, || {
                let (inputs, cuts): (Vec<_>, Vec<_>) =
                    window.iter().map(|text| encode(text)).collect::<tensorite::Result<_>>()?;
                Ok((compute(&mut lock(encoder), &inputs)?, cuts))
            })?;
            require!(found.iter().all(|value| value.is_finite()), "the model gave a result that is not finite");
            values.extend(found);
            cut += cuts.iter().filter(|&&is_cut| is_cut).count();
        }
        if cut > 0 {
            warn(py, format!("{cut} of {} texts were cut to {} tokens", texts.len(), self.limit))?;
        }
        Ok(PyArray1::from_vec(py, values))
    }
}

#[pymethods]
impl Encoder {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, loading: Loading) -> Result<Self> {
        require!(loading.adapter.is_none(), "embeddings and scores cannot be computed with an adapter");
        let (placement, mut options) = (loading.placement(py)?, EncoderOptions::default());
        let devices = placement.devices;
        options.fallbacks = devices[1..].iter().cloned().chain(fallback(&devices)).collect();
        options.stream = placement.context.stream;
        aside(py, move || {
            let gguf = Gguf::open(path)?;
            let EncoderConfig { truncation, positions, width, .. } = EncoderConfig::from_gguf(&gguf)?;
            let limit = loading.context_length.map_or(truncation, usize::from);
            ensure!(
                limit <= positions,
                "the context length is {limit}, and the model reads at most {positions} tokens"
            );
            let mut encoder = tensorite_models::Encoder::load(&gguf, &devices[0], &options)?;
            encoder.session().set_interrupt(Some(Box::new(ctrl_c())))?;
            let (tokenizer, devices) = (Tokenizer::from_gguf(gguf.metadata())?, vec![devices[0].name().into()]);
            Ok(Self { encoder: Unforked::new(Mutex::new(encoder)), tokenizer, limit, width, devices })
        })
    }

    fn embed<'py>(&self, py: Python<'py>, texts: Vec<String>) -> Result<Bound<'py, PyArray1<f32>>> {
        let encode =
            |text: &str| self.tokenizer.encode_sequence(text, self.limit).map(|it| (it.tokens, it.dropped > 0));
        self.run(py, &texts, encode, |encoder, inputs| encoder.embed(inputs))
    }

    fn rerank<'py>(&self, py: Python<'py>, query: &str, documents: Vec<String>) -> Result<Bound<'py, PyArray1<f32>>> {
        let encode = |document: &str| {
            self.tokenizer
                .encode_pair(query, document, self.limit)
                .map(|it| ((it.tokens, it.types), it.dropped != [0; 2]))
        };
        self.run(py, &documents, encode, |encoder, inputs| encoder.score(inputs))
    }
}
