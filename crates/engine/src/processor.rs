//! All that a model's file says about text.

use crate::{LaidOut, Prompt, Request};
use std::{fmt, sync::OnceLock};
use tensorite::{Error, Result, gguf::Metadata};
use tensorite_text::{ChatTemplate, Grammar, GrammarCompiler, ReplyParser, SamplerOptions, Tokenizer};

/// A model's tokenizer, its chat template, and its defaults for sampling.
pub struct Processor {
    tokenizer: Tokenizer,
    /// A fault in one of these fails only the requests that need it.
    template: Result<Option<ChatTemplate>>,
    sampling: Result<SamplerOptions>,
    /// Made for the first request with a grammar, since that is slow.
    grammars: OnceLock<Result<GrammarCompiler>>,
}

impl Processor {
    /// From a GGUF file's metadata.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let (template, sampling) = (ChatTemplate::from_gguf(metadata), SamplerOptions::from_gguf(metadata));
        Ok(Self { tokenizer: Tokenizer::from_gguf(metadata)?, template, sampling, grammars: OnceLock::new() })
    }

    /// With another template than the model's.
    pub fn with_template(self, template: ChatTemplate) -> Self {
        Self { template: Ok(Some(template)), ..self }
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The chat template, if there is one, or why it does not compile.
    pub fn template(&self) -> Result<Option<&ChatTemplate>> {
        self.template.as_ref().map(Option::as_ref).map_err(Error::clone)
    }

    /// The model's own defaults, or why they cannot be followed.
    pub fn sampling(&self) -> Result<SamplerOptions> {
        self.sampling.clone()
    }

    /// The tokens that a model reads for a prompt.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        self.prepare(prompt, None).map(|(tokens, ..)| tokens)
    }

    /// The same, with what parts its reply, and the grammar of the whole reply if the answer must match `answer`.
    pub(crate) fn prepare(
        &self,
        prompt: &Prompt,
        answer: Option<Grammar>,
    ) -> Result<(Vec<u32>, ReplyParser, Option<Grammar>)> {
        let tokens = match prompt {
            Prompt::Chat(chat) => {
                let lacking = || Error::unsupported("the model has no chat template: give it a text to continue");
                let turn = self.template()?.ok_or_else(lacking)?.prompt(&self.tokenizer, chat, answer.as_ref())?;
                return Ok((turn.tokens, turn.parser, turn.grammar));
            }
            Prompt::Text(text) => self.tokenizer.encode_prompt(text)?,
            Prompt::Tokens(tokens) => tokens.clone(),
            Prompt::LaidOut(own) => return Ok((own.tokens.clone(), own.parser.clone(), answer)),
        };
        let parser = ReplyParser::new(&self.tokenizer, &tokens);
        Ok((tokens, parser, answer))
    }

    /// Gives a request's tokens, and keeps them in it, so that submitting it does not encode it again. Its grammar must
    /// be set by now.
    #[doc(hidden)]
    pub fn lay_out(&self, request: &mut Request) -> Result<Vec<u32>> {
        let (tokens, parser, grammar) = self.prepare(&request.prompt, request.grammar.clone())?;
        (request.prompt, request.grammar) = (Prompt::LaidOut(LaidOut { tokens: tokens.clone(), parser }), grammar);
        Ok(tokens)
    }

    pub(crate) fn grammars(&self) -> Result<&GrammarCompiler> {
        self.grammars.get_or_init(|| GrammarCompiler::new(&self.tokenizer)).as_ref().map_err(Error::clone)
    }
}

impl fmt::Debug for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Processor({} tokens)", self.tokenizer.vocabulary_size())
    }
}
