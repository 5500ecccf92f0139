//! Chat templates: from a conversation to the prompt that a model was trained on.

mod jinja;
mod mask;
mod transcript;

pub use transcript::Transcript;

use crate::Tokenizer;
use mask::Mask;
use minijinja::{Environment, Value, context};
use tensorite_base::{Error, Result};
use tensorite_gguf::Metadata;

/// The largest template, in bytes. The largest in use have a few tens of thousands.
const LARGEST_TEMPLATE: usize = 1 << 20;

const NAME: &str = "chat template";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, or another role that the template knows.
    pub role: String,
    /// What is said. It is always plain text, even if it spells a control token.
    pub content: String,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions that come before the conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// A Jinja template that lays out a conversation and then opens the assistant's turn.
///
/// Templates come with models and are not trusted: they reach no file, and their time and memory are bounded.
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// The template of a GGUF file, if it has one.
    pub fn from_gguf(metadata: &Metadata) -> Result<Option<Self>> {
        metadata.optional("tokenizer.chat_template")?.map(Self::new).transpose()
    }

    /// Compiles a template written for the `transformers` library.
    pub fn new(source: &str) -> Result<Self> {
        if source.len() > LARGEST_TEMPLATE {
            let size = source.len();
            return Err(Error::unsupported(format!("the {NAME} has {size} bytes; the limit is {LARGEST_TEMPLATE}")));
        }
        let mut environment = jinja::environment();
        environment.add_template_owned(NAME, jinja::without_generation_tags(source)).map_err(failed)?;
        Ok(Self { environment })
    }

    /// The prompt as text, to look at. Only [`encode`](Self::encode) keeps messages apart from control tokens.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String> {
        self.render_with(tokenizer, messages, true, str::to_owned)
    }

    /// The prompt's tokens. Its control tokens all come from the template, and the start token comes at most once.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_with(tokenizer, messages, true)
    }

    fn encode_with(&self, tokenizer: &Tokenizer, messages: &[Message], opens_turn: bool) -> Result<Vec<u32>> {
        let template = self.environment.get_template(NAME).map_err(failed)?;
        let mask = Mask::new(tokenizer, template.source(), messages)?;
        let prompt = self.render_with(tokenizer, messages, opens_turn, |content| mask.hide(content))?;
        tokenizer.encode_prompt_with(&prompt, |plain| mask.restore(plain).into())
    }

    fn render_with(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        opens_turn: bool,
        show: impl Fn(&str) -> String,
    ) -> Result<String> {
        let messages = messages.iter().map(|turn| context!(role => turn.role.as_str(), content => show(&turn.content)));
        let [bos_token, eos_token] = tokenizer.start_and_end();
        let messages = Value::from(messages.collect::<Vec<_>>());
        // Templates test these with `is not none`, which an undefined name would pass.
        let (tools, documents) = ((), ());
        let variables = context!(messages, tools, documents, bos_token, eos_token, add_generation_prompt => opens_turn);
        self.environment.get_template(NAME).and_then(|template| template.render(variables)).map_err(failed)
    }
}

fn failed(error: minijinja::Error) -> Error {
    let cause = match (error.kind(), error.detail()) {
        (minijinja::ErrorKind::OutOfFuel, _) => "it needs more time or memory than a template is allowed".into(),
        (minijinja::ErrorKind::InvalidOperation, Some(detail)) => detail.into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    Error::invalid(format!("the {NAME} failed at line {}: {cause}", error.line().unwrap_or(1)))
}
