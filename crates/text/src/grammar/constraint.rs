//! Follows a reply through its grammar, and says which tokens may come next.

use super::{Grammar, brief};
use crate::Tokenizer;
use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie},
};
use std::{fmt::Display, mem, sync::Arc, thread};
use tensorite_base::{Error, Result, ensure};

/// Holds the deepest recursion that the limits allow, also without optimisation. Only the pages in use take memory.
const STACK: usize = 128 << 20;

/// Compiles grammars for one vocabulary. It is slow to make, so keep it, and share it between threads.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// Builds the tree of the tokenizer's tokens.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let count = tokenizer.vocabulary_size() as u32;
        let ends = Vec::from_iter((0..count).filter(|&token| tokenizer.ends_turn(token)));
        ensure!(!ends.is_empty(), "a reply cannot be held to a grammar: the model has no token that ends it");
        // Text never matches a token that starts with the marker.
        let word = |token| match tokenizer.bytes(token).filter(|_| !ends.contains(&token)) {
            Some(bytes) => bytes,
            None => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.spelling(token).as_bytes()].concat(),
        };
        let trie = TokTrie::from(&TokRxInfo::new(count, ends[0]), &Vec::from_iter((0..count).map(word)));
        // This leaves it to the model how to cut a text into tokens, even one that the grammar forces.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(uncompiled)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// The state before a reply's first token.
    pub fn compile(&self, grammar: &Grammar) -> Result<Constraint> {
        let compile = || {
            let whole = TopLevelGrammar { grammars: grammar.parts.clone(), max_tokens: None };
            let parser = self.0.create_parser(whole).map_err(uncompiled)?;
            if !parser.parser.grammar().lexer_spec().can_rollback() {
                return Err(uncompiled("a rule has `stop` or `max_tokens`, which are not supported"));
            }
            let tokens = self.0.tok_env().clone();
            let mut constraint =
                Constraint { matcher: Matcher::new(Ok(parser)), tokens, allowed: None, length: 0, has_ended: false };
            constraint.allowed()?;
            Ok(constraint)
        };
        thread::scope(|scope| {
            let worker = thread::Builder::new().stack_size(STACK).spawn_scoped(scope, compile).map_err(uncompiled)?;
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// How far one reply has come in its grammar. A clone is cheaper than compiling again.
///
/// A token that ends the turn is allowed once the text is complete, and no other control token unless the grammar names it.
pub struct Constraint {
    matcher: Matcher,
    tokens: TokEnv,
    allowed: Option<SimpleVob>,
    /// The tokens pushed, but for a turn's end, which the matcher refuses after a text that could not go on.
    length: usize,
    has_ended: bool,
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        // A shallow clone would share a lock, and the limit on the lexer's states.
        Self { matcher: self.matcher.deep_clone(), tokens: self.tokens.clone(), allowed: self.allowed.clone(), ..*self }
    }
}

impl Constraint {
    /// The tokens that may come next, as bits for [`Sampler::sample_at`](crate::Sampler::sample_at).
    ///
    /// It is an error if the grammar is so ambiguous here that finding them passes a limit.
    pub fn allowed(&mut self) -> Result<&[u32]> {
        let allowed = self.allowed.take().map_or_else(|| self.matcher.compute_mask_or_eos(), Ok).map_err(stuck)?;
        Ok(self.allowed.insert(allowed).as_slice())
    }

    /// Moves past a token. One that is not allowed is an error, and changes nothing.
    pub fn push(&mut self, token: u32) -> Result<()> {
        ensure!(self.accepted(&[token])? == 1, "the grammar does not allow token {token} here");
        self.has_ended = self.tokens.tok_trie().eos_tokens().contains(&token);
        if !self.has_ended {
            (self.allowed, self.length) = (None, self.length + 1);
            self.matcher.consume_token(token).map_err(stuck)?;
        }
        Ok(())
    }

    /// How many of a draft's first tokens could be pushed. None counts after a turn's end.
    pub fn accepted(&mut self, draft: &[u32]) -> Result<usize> {
        let trie = self.tokens.tok_trie();
        if self.has_ended {
            return Ok(0);
        }
        if self.matcher.is_stopped() && !self.matcher.is_error() {
            return Ok(usize::from(draft.first().is_some_and(|token| trie.eos_tokens().contains(token))));
        }
        let known = draft.iter().take_while(|&&token| (token as usize) < trie.vocab_size()).count();
        self.matcher.validate_tokens(&draft[..known]).map_err(stuck)
    }

    /// Takes back the last `count` tokens.
    pub fn rewind(&mut self, count: usize) -> Result<()> {
        let pushed = self.length + usize::from(self.has_ended);
        ensure!(count <= pushed, "{count} tokens cannot be taken back from a reply of {pushed}");
        if count == 0 {
            return Ok(());
        }
        let count = count - usize::from(mem::take(&mut self.has_ended));
        (self.allowed, self.length) = (None, self.length - count);
        // The matcher's own cache knows a place by its depth alone, which other tokens may now reach.
        self.matcher.invalidate_bias_cache();
        self.matcher.rollback(count).map_err(stuck)
    }
}

fn uncompiled(error: impl Display) -> Error {
    Error::invalid(format!("the schema or grammar cannot be compiled: {}", brief(error)))
}

fn stuck(error: impl Display) -> Error {
    Error::unsupported(format!("the reply cannot be held to its grammar: {}", brief(error)))
}
