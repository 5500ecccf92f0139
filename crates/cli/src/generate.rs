//! The loop that turns a prompt into a streamed reply, and the context that it keeps between prompts.

use crate::{compute::Compute, profile::Profile, progress::note};
use anyhow::{Result, ensure};
use std::{
    io::{self, Write},
    time::{Duration, Instant},
};
use tensorite_models::{Context, Logits};
use tensorite_text::{Sampler, Tokenizer};

/// The context's length unless the user sets it, the model was trained for less, or a prompt needs more.
pub(crate) const USUAL_LENGTH: usize = 4096;

/// The room that is sought for a reply when the user sets no limit.
pub(crate) const USUAL_REPLY: usize = 1024;

pub(crate) struct Generator<'a> {
    pub(crate) compute: &'a Compute,
    pub(crate) tokenizer: &'a Tokenizer,
    pub(crate) sampler: Sampler,
    pub(crate) context: Context,
    pub(crate) profile: Profile,
    /// The length that the context may grow to.
    pub(crate) longest: usize,
    /// The most tokens in a reply.
    pub(crate) limit: Option<usize>,
}

impl Generator<'_> {
    /// Whether a prompt leaves fair room for a reply.
    pub(crate) fn leaves_room(&self, prompt: usize) -> bool {
        prompt + self.limit.unwrap_or(USUAL_REPLY).min(self.longest / 4) <= self.longest
    }

    /// Streams what follows a prompt to standard output, reports the speed, and returns the text.
    ///
    /// A reply that begins a turn loses the space that SentencePiece puts before its first word.
    pub(crate) fn reply(&mut self, prompt: &[u32], begins_turn: bool) -> Result<String> {
        tracing::debug!("the prompt is {prompt:?}");
        self.make_room(prompt.len())?;
        let Self { tokenizer, sampler, context, profile, .. } = self;

        // The last token is read even if it is cached, because its logits are not.
        let common = context.tokens().iter().zip(prompt).take_while(|(cached, new)| cached == new).count();
        let cached = common.min(prompt.len() - 1);
        context.truncate(cached);
        let mut history = prompt.to_vec();
        let mut step = |context: &mut Context, history: &[u32]| -> Result<u32> {
            let logits = context.feed(&history[context.tokens().len()..], Logits::Last)?;
            // Logits past the vocabulary are padding.
            Ok(sampler.sample(&logits[..logits.len().min(tokenizer.vocabulary_size())], history)?)
        };

        let started = Instant::now();
        let mut token = step(context, &history)?;
        let reading = started.elapsed();
        profile.record("the prompt", context.session());

        let (started, mut out) = (Instant::now(), io::stdout());
        let (mut text, mut decoder) = (String::new(), tokenizer.decoder());
        let end = prompt.len().saturating_add(self.limit.unwrap_or(usize::MAX));
        while history.len() < end && !tokenizer.ends_turn(token) {
            let piece = decoder.push(token);
            let is_first = begins_turn && history.len() == prompt.len();
            let piece = piece.strip_prefix(' ').filter(|_| is_first).unwrap_or(&piece);
            out.write_all(piece.as_bytes())?;
            out.flush()?;
            text += piece;
            history.push(token);
            if history.len() < end && history.len() <= context.length() {
                token = step(context, &history)?;
            } else {
                break;
            }
        }
        let generating = started.elapsed();
        profile.record("generation", context.session());
        writeln!(out, "{}", decoder.finish())?;

        if (context.length() + 1..end).contains(&history.len()) {
            note(format_args!(
                "The reply stops here: the context of {} tokens is full (-c sets it).",
                context.length()
            ));
        }
        let reused = if cached > 0 { format!(" after {cached} cached") } else { String::new() };
        note(format_args!(
            "[prompt: {} tokens{reused}{} | reply: {} tokens{}]",
            prompt.len() - cached,
            speed(prompt.len() - cached, reading),
            history.len() - prompt.len(),
            speed(context.tokens().len() - prompt.len(), generating),
        ));
        Ok(text)
    }

    /// Why a prompt of this many tokens cannot be read, if it cannot.
    pub(crate) fn check(&self, prompt: usize) -> Result<()> {
        let longest = self.longest;
        ensure!(prompt > 0, "the prompt is empty");
        ensure!(
            prompt <= longest,
            "the prompt has {prompt} tokens, but the context holds {longest}: shorten it, or raise -c"
        );
        Ok(())
    }

    fn make_room(&mut self, prompt: usize) -> Result<()> {
        self.check(prompt)?;
        let wanted = prompt.saturating_add(self.limit.unwrap_or(USUAL_REPLY)).min(self.longest);
        if wanted > self.context.length() {
            // A new context starts with an empty cache, so it grows in few, large steps.
            let length = wanted.max(2 * self.context.length()).min(self.longest);
            // The old cache goes first: a device may have no room for both.
            self.context = self.compute.context(self.context.model(), 1)?;
            self.context = self.compute.context(self.context.model(), length)?;
        }
        Ok(())
    }
}

fn speed(tokens: usize, time: Duration) -> String {
    if tokens == 0 { String::new() } else { format!(", {:.1} tokens/s", tokens as f64 / time.as_secs_f64()) }
}
