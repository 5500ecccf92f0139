//! Shows what a model reads: `prompt MODEL.gguf < chats.jsonl`.
//!
//! Each line of input is a chat, and may bring its own `chat_template`. Each line of output has the `prompt`, its
//! `tokens` and the `transcripts` that training would use. An `error` stands in place of all, or of the last.

use serde_json::{Value, json};
use std::{env, error::Error, io};
use tensorite_gguf::Gguf;
use tensorite_text::{Chat, ChatTemplate, Tokenizer};

fn main() -> Result<(), Box<dyn Error>> {
    let model = Gguf::open(env::args().nth(1).ok_or("name a model")?)?;
    let tokenizer = Tokenizer::from_gguf(model.metadata())?;
    let show = |line: &str| -> Result<Value, Box<dyn Error>> {
        let template = match serde_json::from_str::<Value>(line)?["chat_template"].as_str() {
            Some(source) => ChatTemplate::new(source)?,
            None => ChatTemplate::from_gguf(model.metadata())?.ok_or("the model has no chat template")?,
        };
        let chat = Chat::from_json(line)?;
        let (prompt, tokens) = (template.render_chat(&tokenizer, &chat)?, template.encode_chat(&tokenizer, &chat)?);
        let transcripts = match template.transcripts_of_chat(&tokenizer, &chat, |_| Ok(())) {
            Ok(all) => all.iter().map(|it| json!({"tokens": it.tokens, "replies": it.replies})).collect(),
            Err(error) => json!({"error": error.to_string()}),
        };
        Ok(json!({"prompt": prompt, "tokens": tokens, "transcripts": transcripts}))
    };
    for line in io::stdin().lines() {
        println!("{}", show(&line?).unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}
