//! Text in and out of a language model: tokenizers, chat templates, samplers, grammars and calls of tools.
//!
//! All that they need comes from a GGUF file's metadata, or for a tokenizer from a `tokenizer.json`.
//! Nothing here runs a model.
//!
//! ```no_run
//! use tensorite_text::{ChatTemplate, Message, Sampler, SamplerOptions, Tokenizer};
//! # fn logits_after(_: &[u32]) -> Vec<f32> { Vec::new() }
//!
//! let file = tensorite_gguf::Gguf::open("model.gguf")?;
//! let tokenizer = Tokenizer::from_gguf(file.metadata())?;
//! let template = ChatTemplate::from_gguf(file.metadata())?.expect("a chat model");
//! let mut tokens = template.encode(&tokenizer, &[Message::user("What is the capital of France?")])?;
//!
//! let (mut sampler, mut decoder) = (Sampler::new(SamplerOptions::from_gguf(file.metadata())?)?, tokenizer.decoder());
//! loop {
//!     let token = sampler.sample(&logits_after(&tokens), &tokens)?;
//!     if tokenizer.ends_turn(token) {
//!         break;
//!     }
//!     print!("{}", decoder.push(token));
//!     tokens.push(token);
//! }
//! println!("{}", decoder.finish());
//! # Ok::<(), tensorite_base::Error>(())
//! ```

#![forbid(unsafe_code)]

mod chat;
mod grammar;
mod reply;
mod sampler;
mod stop;
mod tokenizer;

#[doc(hidden)]
pub use chat::content_text;
pub use chat::{Chat, ChatTemplate, Message, Prompt, Transcript};
pub use grammar::{Constraint, Grammar, GrammarCompiler};
pub use reply::{Channel, ReplyDecoder, ReplyEvent, ReplyParser};
#[doc(hidden)]
pub use sampler::{BANNED_TOKENS, Change, Changes, OTHER_SAMPLING};
pub use sampler::{LogProbabilities, Sampler, SamplerOptions, SamplerStep};
pub use stop::StopStrings;
#[doc(hidden)]
pub use tokenizer::describe;
pub use tokenizer::{Decoder, Pair, Sequence, Tokenizer};
