//! The loop that turns a prompt into a streamed reply.

use crate::compute::{Sequence, check_logits};
use crate::{profile::Profile, progress::note, terminal};
use anyhow::{Result, ensure};
use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};
use tensorite_text::{Channel, ReplyDecoder, Sampler, Tokenizer};

/// The context's first length, unless the user sets it, the model was trained for less, or a prompt needs more.
pub(crate) const USUAL_LENGTH: usize = 4096;

/// The room that is sought for a reply before it begins.
pub(crate) const USUAL_REPLY: usize = 1024;

pub(crate) struct Generator<'a> {
    pub(crate) tokenizer: &'a Tokenizer,
    pub(crate) sampler: Sampler,
    pub(crate) sequence: Sequence<'a>,
    pub(crate) profile: Profile,
    /// The most tokens in a reply.
    pub(crate) limit: Option<usize>,
}

impl Generator<'_> {
    /// Whether a prompt leaves fair room for a reply.
    pub(crate) fn leaves_room(&self, prompt: usize) -> bool {
        let longest = self.sequence.longest;
        prompt + self.limit.unwrap_or(USUAL_REPLY).min(longest / 4) <= longest
    }

    /// Streams what follows a prompt to standard output, reports the speed, and returns the answer.
    ///
    /// A reply that begins a turn loses the space that SentencePiece puts before its first word.
    pub(crate) fn reply(&mut self, prompt: &[u32], begins_turn: bool) -> Result<String> {
        tracing::debug!("the prompt is {prompt:?}");
        self.check(prompt.len())?;
        let Self { tokenizer, sampler, sequence, profile, .. } = self;
        let (longest, context) = (sequence.longest, sequence.context());

        // The last token is read even if it is cached, because its logits are not.
        let common = context.tokens().iter().zip(prompt).take_while(|(cached, new)| cached == new).count();
        context.truncate(common.min(prompt.len() - 1));
        let cached = context.cached();
        let mut history = prompt.to_vec();
        let mut step = |sequence: &mut Sequence, history: &[u32]| {
            sequence.extend(history, |logits| {
                // Logits past the vocabulary are padding.
                let logits = &logits[..logits.len().min(tokenizer.vocabulary_size())];
                check_logits(logits)?;
                Ok(sampler.sample(logits, history)?)
            })
        };

        let started = Instant::now();
        let mut token = step(sequence, &history)?;
        let reading = started.elapsed();
        profile.record("the prompt", sequence.context().session());

        let started = Instant::now();
        let (mut printer, mut decoder) = (Printer::default(), ReplyDecoder::new(tokenizer, prompt));
        let end = prompt.len().saturating_add(self.limit.unwrap_or(usize::MAX));
        while history.len() < end && !tokenizer.ends_turn(token) {
            let (channel, piece) = decoder.push(token);
            let is_first = begins_turn && history.len() == prompt.len();
            printer.print(channel, piece.strip_prefix(' ').filter(|_| is_first).unwrap_or(&piece))?;
            history.push(token);
            if history.len() < end && history.len() <= longest {
                token = step(sequence, &history)?;
            } else {
                break;
            }
        }
        let generating = started.elapsed();
        profile.record("generation", sequence.context().session());
        let (channel, rest) = decoder.finish();
        printer.print(channel, &rest)?;
        let text = printer.finish()?;

        if (longest + 1..end).contains(&history.len()) {
            note(format_args!("The reply stops here: the context of {longest} tokens is full (-c sets it)."));
        }
        let reused = if cached > 0 { format!(" after {cached} cached") } else { String::new() };
        note(format_args!(
            "[prompt: {} tokens{reused}{} | reply: {} tokens{}]",
            prompt.len() - cached,
            speed(prompt.len() - cached, reading),
            history.len() - prompt.len(),
            speed(sequence.context().tokens().len() - prompt.len(), generating),
        ));
        Ok(text)
    }

    /// Why a prompt of this many tokens cannot be read, if it cannot.
    pub(crate) fn check(&self, prompt: usize) -> Result<()> {
        let longest = self.sequence.longest;
        ensure!(prompt > 0, "the prompt is empty");
        ensure!(
            prompt <= longest,
            "the prompt has {prompt} tokens, but the context holds {longest}: shorten it, or raise -c"
        );
        Ok(())
    }
}

/// Sends the answer to standard output, and a reply's other channels to standard error, each under its name.
#[derive(Default)]
struct Printer {
    answer: String,
    /// The channel that has a line open on standard error.
    aside: Option<Channel>,
}

impl Printer {
    fn print(&mut self, channel: Channel, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if self.aside.take_if(|open| *open != channel).is_some() {
            note("");
        }
        let label = match &channel {
            Channel::Answer => {
                self.answer += text;
                return show(text);
            }
            _ if self.aside.is_some() => String::new(),
            Channel::Tool(name) => format!("[to {name}] "),
            _ => "[reasoning] ".into(),
        };
        self.aside = Some(channel);
        // As with notes, nobody need listen.
        let _ = io::stderr().write_all(terminal::printable(&(label + text)).as_bytes());
        Ok(())
    }

    fn finish(self) -> io::Result<String> {
        self.aside.iter().for_each(|_| note(""));
        show("\n").map(|()| self.answer)
    }
}

/// A terminal gets control characters as text, and a pipe gets exactly what the model said.
fn show(text: &str) -> io::Result<()> {
    let mut out = io::stdout();
    let shown = out.is_terminal().then(|| terminal::printable(text));
    out.write_all(shown.as_deref().unwrap_or(text).as_bytes())?;
    out.flush()
}

fn speed(tokens: usize, time: Duration) -> String {
    if tokens == 0 { String::new() } else { format!(", {:.1} tokens/s", tokens as f64 / time.as_secs_f64()) }
}
