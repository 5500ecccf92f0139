//! An encoder that requests take turns at.

use crate::error::{Refusal, Result, blocking};
use crate::state::App;
use axum::http::StatusCode;
use std::sync::{Arc, OnceLock};
use tensorite::{Error, ErrorKind};
use tensorite_models::{Encoder, EncoderConfig};
use tensorite_text::Tokenizer;
use tokio::sync::Mutex;

/// The most texts in a request, as in OpenAI's API.
pub(crate) const MOST_TEXTS: usize = 2048;
/// A turn ends after so many tokens, so that others get theirs, and a client that has left costs no more.
const TURN: usize = 16_384;

pub(crate) struct Encoding {
    pub(crate) tokenizer: Box<Tokenizer>,
    pub(crate) config: EncoderConfig,
    pub(crate) longest: usize,
    encoder: Arc<Mutex<Box<Encoder>>>,
    failure: OnceLock<Error>,
}

/// A sequence's tokens, and their types if it is a pair.
pub(crate) type Sequence = (Vec<u32>, Vec<u32>);

impl Encoding {
    pub(crate) fn new(encoder: Box<Encoder>, tokenizer: Box<Tokenizer>, longest: usize) -> Self {
        let config = encoder.config().clone();
        Self { tokenizer, config, longest, encoder: Arc::new(Mutex::new(encoder)), failure: OnceLock::new() }
    }

    pub(crate) fn health(&self) -> tensorite::Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The error for the entry of `field` that has `excess` tokens too many.
    pub(crate) fn too_long(&self, field: &str, index: usize, excess: usize) -> Refusal {
        let (length, longest) = (self.longest + excess, self.longest);
        let problem = format!("makes {length} tokens, and the limit is {longest}; \"truncate\": true cuts a text");
        Refusal::of_field(&format!("{field}[{index}]"), problem)
    }
}

/// The vectors or the scores of all the sequences, and the count of their tokens.
pub(crate) async fn run(app: &App, sequences: Vec<Sequence>) -> Result<(Vec<f32>, usize)> {
    let (encoding, mut values, mut tokens) = (app.encoding()?, Vec::new(), 0);
    let (mut sequences, reranks) = (sequences.into_iter().peekable(), encoding.config.is_reranker);
    while sequences.peek().is_some() {
        let (mut turn, start) = (Vec::new(), tokens);
        while let Some(sequence) = sequences.next_if(|_| tokens - start < TURN) {
            tokens += sequence.0.len();
            turn.push(sequence);
        }
        let mut encoder = Arc::clone(&encoding.encoder).lock_owned().await;
        let compute = move || match reranks {
            true => Ok(encoder.score(&turn)),
            false => Ok(encoder.embed(&Vec::from_iter(turn.iter().map(|sequence| &sequence.0)))),
        };
        values.extend(blocking(compute).await?.inspect_err(|error| {
            if error.kind() == ErrorKind::DeviceLost {
                encoding.failure.get_or_init(|| error.clone());
            }
        })?);
        app.metrics.count_encoded(tokens - start);
    }
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, "the model gave a result that is not finite"));
    }
    Ok((values, tokens))
}
