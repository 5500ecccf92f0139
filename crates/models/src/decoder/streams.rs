//! The blocks that work on all of a token's streams: hyper-connections, and the embeddings of its n-grams.
//!
//! Between branches, the streams lie end to end in `[tokens, streams · width]`.

use super::{Decoder, Scope};
use crate::cache::NGRAM_TAIL;
use tensorite::{Padding, Result, Value};

/// Keeps the slope of a root finite.
const LEAST_MATCH: f32 = 1e-6;

impl<'g> Decoder<'g> {
    /// The norm of each stream, in the same shape.
    pub(super) fn stream_norm(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        let apart = self.apart(x)?;
        apart.rms_norm(self.model.norm_eps)?.mul(self.gain(module)?.reshape(&apart.shape()[1..])?)?.reshape(&x.shape())
    }

    /// The gated mean of the streams, `[tokens, width]`, and their norm.
    pub(super) fn read_streams(&self, x: Value<'g>, connection: &str) -> Result<[Value<'g>; 2]> {
        let normed = self.stream_norm(x, &format!("{connection}_norm"))?;
        let narrow = self.over_streams(normed, &format!("{connection}_down"))?.silu()?;
        let gated = self.linear(narrow, &format!("{connection}_up"))?.sigmoid()?.mul(normed)?;
        Ok([self.apart(gated)?.mean(1)?.squeeze(1)?, normed])
    }

    /// What a block's result adds to each stream. The weights are from 0 to 2.
    pub(super) fn write_streams(&self, result: Value<'g>, normed: Value<'g>, connection: &str) -> Result<Value<'g>> {
        let weights = (self.over_streams(normed, &format!("{connection}_inject"))?.sigmoid()? * 2.0)?;
        result.unsqueeze(1)?.mul(weights.unsqueeze(2)?)?.reshape(&normed.shape())
    }

    /// A product that is a mean over the streams, and not their sum.
    fn over_streams(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        self.linear(x, module)? * (self.model.width as f32 / self.model.hidden() as f32)
    }

    fn apart(&self, x: Value<'g>) -> Result<Value<'g>> {
        x.reshape(&[x.shape()[0], self.model.hidden() / self.model.width, self.model.width])
    }
}

impl<'g> Scope<'_, 'g> {
    /// A value from the table's rows, which each stream takes as far as it matches a key from them.
    pub(super) fn ngrams(&self, x: Value<'g>) -> Result<Value<'g>> {
        let decoder = self.decoder;
        let (ngrams, rows) = decoder.model.ngrams.as_ref().zip(decoder.layer_inputs).expect("the model has them");
        let norm = |y, part| decoder.stream_norm(y, &self.named(&format!("ple_norm_{part}")));
        let products = norm(self.linear(rows, "ple_key")?, "key")?.mul(norm(x, "query")?)?;
        let matches = (decoder.apart(products)?.sum(2)? * (decoder.model.width as f32).sqrt().recip())?;
        let gates = matches.abs()?.clamp(LEAST_MATCH, f32::INFINITY)?.sqrt()?.mul(matches.sign()?)?.sigmoid()?;
        let taken = self.linear(rows, "ple_value")?.unsqueeze(1)?.mul(gates)?.reshape(&x.shape())?;

        // Zeros between the taps make the dilated convolution a plain one.
        let spaced =
            self.required("ple_conv1d.weight").unsqueeze(2)?.pad(2, 0, ngrams.longest() - 1, Padding::ZEROS)?;
        let weights = spaced.reshape(&[x.shape()[1], ngrams.taps * ngrams.longest()])?.slice(1, ..ngrams.span())?;
        self.convolve(norm(taken, "conv")?, weights, NGRAM_TAIL)?.silu()?.add(taken)
    }
}
