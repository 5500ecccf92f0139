//! Chat templates: from a conversation to the prompt that a model was trained on.

mod abilities;
mod adapt;
mod conversation;
mod layout;
mod mask;
mod prompt;
mod transcript;

pub use adapt::content_text;
pub use conversation::{Chat, Message};
pub use prompt::Prompt;
pub use transcript::Transcript;

use crate::Tokenizer;
use abilities::Abilities;
use layout::Layout;
use std::sync::OnceLock;
use tensorite_base::{Error, Result, ensure};
use tensorite_gguf::Metadata;
use tensorite_jinja::Template;

/// A Jinja template that lays out a conversation and then opens the assistant's turn.
///
/// Templates come with models and are not trusted: they reach no file, and their time, memory and stack are bounded.
pub struct ChatTemplate {
    usual: Template,
    /// Some models have another for chats with tools. A fault in it spoils only those.
    with_tools: Option<Result<Template, tensorite_jinja::Error>>,
    /// Of both. It shows which marks the model knows.
    source: String,
    abilities: OnceLock<Abilities>,
}

impl ChatTemplate {
    /// The template of a GGUF file, if it has one.
    pub fn from_gguf(metadata: &Metadata) -> Result<Option<Self>> {
        // Converters pass on the empty string that some configurations write for "none".
        let Some(source) = metadata.optional::<&str>("tokenizer.chat_template")?.filter(|it| !it.is_empty()) else {
            let has_others = metadata.get("tokenizer.chat_templates").is_some();
            ensure!(!has_others, "the model has chat templates with names, and none of them is the default");
            return Ok(None);
        };
        let other = metadata.optional("tokenizer.chat_template.tool_use")?;
        let both = [source, other.unwrap_or_default()].concat();
        Ok(Some(Self { with_tools: other.map(parse), source: both, ..Self::new(source)? }))
    }

    /// Compiles a template written for the `transformers` library.
    pub fn new(source: &str) -> Result<Self> {
        ensure!(!source.trim().is_empty(), "the chat template is empty");
        let usual = parse(source).map_err(|error| failed(&error))?;
        Ok(Self { usual, with_tools: None, source: source.into(), abilities: OnceLock::new() })
    }

    /// The prompt as text, to look at. Only [`encode`](Self::encode) keeps messages apart from control tokens.
    pub fn render(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<String> {
        self.render_chat(tokenizer, &messages.into())
    }

    /// The prompt's tokens. Its control tokens all come from the template, and the start token comes at most once.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat(tokenizer, &messages.into())
    }

    /// As [`render`](Self::render), with all that a [`Chat`] holds.
    pub fn render_chat(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<String> {
        Ok(Layout::new(self, tokenizer, chat)?.render(chat.clone())?.text)
    }

    /// As [`encode`](Self::encode), with all that a [`Chat`] holds.
    pub fn encode_chat(&self, tokenizer: &Tokenizer, chat: &Chat) -> Result<Vec<u32>> {
        Layout::new(self, tokenizer, chat)?.encode(chat.clone())
    }
}

/// Converters copy a file's byte order mark into the metadata.
fn parse(source: &str) -> Result<Template, tensorite_jinja::Error> {
    Template::new(source.trim_start_matches('\u{FEFF}'))
}

fn failed(error: &tensorite_jinja::Error) -> Error {
    Error::invalid(format!("the chat template failed: {error}"))
}
