//! A finished conversation as tokens, with the places of the assistant's replies: what a model is trained on.
//!
//! A reply's place follows from laying out the chat up to it, but doing so for each takes time in the square of their
//! number. So in a long chat the last reply is laid out in full, and each earlier one is traced back from the next, by
//! laying out just those two exchanges. The earliest of each such stretch is checked against its full layout.

use super::{Chat, ChatTemplate, Layout, Message, conversation::REASONING, prompt::Adapted};
use crate::Tokenizer;
use serde_json::{Map, Value};
use std::ops::Range;
use tensorite_base::{Error, Result, ensure};

/// Up to this many replies are each laid out in full.
const FEW_REPLIES: usize = 16;

/// System messages and tools of more bytes are left out while tracing, which would read them again for each reply.
const LARGEST_PREAMBLE: usize = 2048;

/// The most tokens in the full layouts of one chat. Only a template that rewrites earlier turns needs many of those.
const MOST_TOKENS: usize = 1 << 24;

/// The least that a message counts for. A template that prints only the last few is still given them all.
const TOKENS_OF_MESSAGE: usize = 8;

/// Tokens that end with a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transcript {
    /// The prompt for the last reply, and that reply.
    pub tokens: Vec<u32>,
    /// Where replies lie among them, each with the token that ends its turn.
    pub replies: Vec<Range<usize>>,
}

impl ChatTemplate {
    /// Each of the assistant's messages after the prompt that it would answer. They share one transcript, unless the
    /// template rewrites earlier turns, as those that drop old reasoning do. Without such a message there is none.
    pub fn transcripts(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<Transcript>> {
        self.transcripts_of_chat(tokenizer, &messages.into(), |_| Ok(()))
    }

    /// As [`transcripts`](Self::transcripts), with all that a [`Chat`] holds. `check` sees the length of each, the last
    /// one's first, so it can refuse a chat that is too long before the rest of the work.
    pub fn transcripts_of_chat(
        &self,
        tokenizer: &Tokenizer,
        chat: &Chat,
        check: impl Fn(usize) -> Result<()>,
    ) -> Result<Vec<Transcript>> {
        transcripts(Layout::new(self, tokenizer, chat)?, chat, &check)
    }

    /// The same, but a chat with tools is laid out as [`prompt`](Self::prompt) does it, so that a model learns calls in
    /// the form in which it will be asked for them.
    pub fn transcripts_with_tools(
        &self,
        tokenizer: &Tokenizer,
        chat: &Chat,
        check: impl Fn(usize) -> Result<()>,
    ) -> Result<Vec<Transcript>> {
        if !chat.involves_tools() {
            return self.transcripts_of_chat(tokenizer, chat, check);
        }
        let Adapted { chat, expected, writes_marks } = self.adapt(tokenizer, chat.clone(), false)?;
        transcripts(
            Layout::new(self, tokenizer, &chat)?.spelling(writes_marks.then_some(&expected.controls)),
            &chat,
            &check,
        )
    }
}

fn transcripts(layout: Layout<'_>, chat: &Chat, check: &dyn Fn(usize) -> Result<()>) -> Result<Vec<Transcript>> {
    let turns = Vec::from_iter((0..chat.messages.len()).filter(|&turn| chat.messages[turn]["role"] == "assistant"));
    let replies = Replies { layout, chat, turns, check };
    if replies.turns.len() > FEW_REPLIES
        && let Some(transcripts) = replies.all(Some(&preamble(chat)))?
    {
        return Ok(transcripts);
    }
    Ok(replies.all(None)?.expect("only tracing can go astray"))
}

struct Replies<'a> {
    layout: Layout<'a>,
    chat: &'a Chat,
    /// Which messages they are.
    turns: Vec<usize>,
    check: &'a dyn Fn(usize) -> Result<()>,
}

/// The tokens up to the end of a reply, and where it starts.
type Reply = (Vec<u32>, usize);

impl Replies<'_> {
    /// The transcripts. With a preamble, replies are traced, and there is no result if that goes astray.
    fn all(&self, mut preamble: Option<&Chat>) -> Result<Option<Vec<Transcript>>> {
        // Both the transcripts and their replies are gathered from last to first.
        let (mut transcripts, mut left) = (Vec::<Transcript>::new(), self.turns.len());
        let (mut layouts, mut total) = (0, 0usize);
        while left > 0 {
            left -= 1;
            let (tokens, start) = self.in_full(left)?;
            (self.check)(tokens.len())?;
            // The earlier layouts are shorter, by half on average.
            (layouts, total) = (layouts + 1, total + tokens.len().max(TOKENS_OF_MESSAGE * self.turns[left]));
            let expected = total.saturating_add((total / (self.turns.len() - left)).saturating_mul(left) / 2);
            if layouts > FEW_REPLIES && expected > MOST_TOKENS {
                return Err(Error::unsupported(format!(
                    "the chat template lays out the chat anew for each reply, in about {expected} tokens; the limit is \
                     {MOST_TOKENS}, so split the chat"
                )));
            }
            let reply = start..tokens.len();
            let goes_on = |later: &mut Transcript| later.tokens[..later.earliest().start].starts_with(&tokens);
            let mut transcript = transcripts.pop_if(goes_on).unwrap_or(Transcript { tokens, replies: Vec::new() });
            transcript.replies.push(reply);

            let untraced = left;
            while let Some(short) = preamble.filter(|_| left > 0) {
                // A template may refuse a part of a chat. A failed run pays no steps, so it is not tried again.
                let traced = self.trace(short, left, &transcript).inspect_err(|_| preamble = None);
                let Ok(Some(reply)) = traced else { break };
                transcript.replies.push(reply);
                left -= 1;
            }
            if left < untraced {
                let ((tokens, start), traced) = (self.in_full(left)?, transcript.earliest());
                if start != traced.start || tokens != transcript.tokens[..traced.end] {
                    return Ok(None);
                }
            }
            transcripts.push(transcript);
        }
        transcripts.reverse();
        transcripts.iter_mut().for_each(|transcript| transcript.replies.reverse());
        Ok(Some(transcripts))
    }

    fn in_full(&self, number: usize) -> Result<Reply> {
        self.last_of(&self.chat.messages[..=self.turns[number]], &self.chat.variables)
    }

    /// Where the reply before this one lies in a transcript whose earliest is this one, if it is there unchanged.
    fn trace(&self, preamble: &Chat, number: usize, transcript: &Transcript) -> Result<Option<Range<usize>>> {
        let all = &self.chat.messages;
        let first = number.checked_sub(2).map_or(instructions(all).len(), |earlier| self.turns[earlier] + 1);
        let up_to = |turn| self.last_of(&[&preamble.messages, &all[first..=turn]].concat(), &preamble.variables);
        let ((before, start), (after, next)) = (up_to(self.turns[number - 1])?, up_to(self.turns[number])?);
        let known = transcript.earliest();
        let is_there = after[..next].starts_with(&before)
            && after.len() - next == known.len()
            && transcript.tokens[..known.end].ends_with(&after[start..]);
        Ok(is_there.then(|| known.start - (next - start)..known.start - (next - before.len())))
    }

    /// The last of these messages, which is a reply, after the prompt that it would answer.
    fn last_of(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<Reply> {
        let encode = |messages, opens_turn| self.layout.encode(Chat::new(messages, variables.clone(), opens_turn));
        let (reply, earlier) = messages.split_last().expect("there is a reply");
        let (prompt, mut tokens) = (encode(earlier.to_vec(), true)?, encode(messages.to_vec(), false)?);
        // A reply's words begin where those of another reply would differ.
        let differs_at = |tokens: &[u32], dropped: &[&str]| {
            let mut other =
                Map::from_iter(reply.as_object().into_iter().flatten().map(|(a, b)| (a.clone(), b.clone())));
            other.retain(|key, _| key != "tool_calls" && !dropped.contains(&key.as_str()));
            let is_x = reply["content"].as_str().is_some_and(|content| content.trim_start().starts_with('x'));
            other.insert("content".into(), if is_x { "y" } else { "x" }.into());
            encode([earlier, &[other.into()]].concat(), false).map(|other| shared(tokens, &other))
        };
        // Some templates end the reasoning with a token that also ends turns.
        let has_reasoning = reply.get(REASONING[0]).is_some();
        let answer = has_reasoning.then(|| differs_at(&tokens, &[]).map(|at| tokens.len() - at)).transpose()?;
        let mut start = shared(&prompt, &tokens);
        if start < prompt.len() {
            // Some templates lay out the earlier turns anew.
            let reply = differs_at(&tokens, &REASONING)?;
            if start < reply {
                (start, tokens) = (prompt.len(), [&prompt, &tokens[reply..]].concat());
            }
        }
        // What follows the end of a turn is the template's, and a model never has to write it.
        let answer = answer.map_or(start, |len| tokens.len().saturating_sub(len).max(start));
        if let Some(last) = tokens[answer..].iter().position(|&token| self.layout.tokenizer.ends_turn(token)) {
            tokens.truncate(answer + last + 1);
        }
        ensure!(start < tokens.len(), "the chat template leaves out message {}, which is a reply", messages.len());
        Ok((tokens, start))
    }
}

impl Transcript {
    /// While replies are being gathered.
    fn earliest(&self) -> Range<usize> {
        self.replies[self.replies.len() - 1].clone()
    }
}

/// The messages before the first exchange.
fn instructions(messages: &[Value]) -> &[Value] {
    &messages[..messages.iter().take_while(|it| it["role"] == "system" || it["role"] == "developer").count()]
}

/// What comes before the two exchanges in tracing.
fn preamble(chat: &Chat) -> Chat {
    let is_short = |value: &Value| value.to_string().len() <= LARGEST_PREAMBLE;
    let messages = Some(instructions(&chat.messages).to_vec()).filter(|all| is_short(&all[..].into()));
    let mut variables = chat.variables.clone();
    variables.retain(|_, value| is_short(value));
    Chat::new(messages.unwrap_or_default(), variables, false)
}

/// How many tokens both start with.
fn shared(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
