//! A finished conversation as tokens, with the places of the assistant's replies: what a model is trained on.

use super::{ChatTemplate, Message};
use crate::Tokenizer;
use std::ops::Range;
use tensorite_base::{Result, ensure};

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
        let mut transcripts: Vec<Transcript> = Vec::new();
        for turn in (0..messages.len()).filter(|&turn| messages[turn].role == "assistant") {
            let prompt = self.encode(tokenizer, &messages[..turn])?;
            let mut tokens = self.encode_with(tokenizer, &messages[..=turn], false)?;
            let mut start = shared(&prompt, &tokens);
            if start < prompt.len() {
                // Some templates lay out the earlier turns anew. The reply is where another reply would differ.
                let mut other = messages[..=turn].to_vec();
                other[turn].content = if other[turn].content.trim_start().starts_with('x') { "y" } else { "x" }.into();
                let reply = shared(&tokens, &self.encode_with(tokenizer, &other, false)?);
                if start < reply {
                    (start, tokens) = (prompt.len(), [&prompt, &tokens[reply..]].concat());
                }
            }
            // What follows the end of a turn is the template's, and a model never has to write it.
            if let Some(last) = tokens[start..].iter().position(|&token| tokenizer.ends_turn(token)) {
                tokens.truncate(start + last + 1);
            }
            ensure!(start < tokens.len(), "the chat template leaves out message {}, which is a reply", turn + 1);
            let earlier = transcripts.pop_if(|earlier| tokens[..start].starts_with(&earlier.tokens));
            let mut replies = earlier.map_or_else(Vec::new, |earlier| earlier.replies);
            replies.push(start..tokens.len());
            transcripts.push(Transcript { tokens, replies });
        }
        Ok(transcripts)
    }
}

/// How many tokens both start with.
fn shared(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
