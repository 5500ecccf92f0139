//! Shows how a reply is read: `reply MODEL.gguf < chats.jsonl`.
//!
//! Each line of input is a chat with its `reply`, and may bring its own `chat_template`. The reply is a text, or a message,
//! which stands for the tokens that training would teach for it. Each line of output has the `prompt`, the reply's
//! `reasoning`, `text` and `calls`, and the `refused` rest if the grammar stops it.

use serde_json::{Value, json};
use std::{env, error::Error, io};
use tensorite_gguf::Gguf;
use tensorite_text::{Chat, ChatTemplate, GrammarCompiler, ReplyEvent, Tokenizer};

fn main() -> Result<(), Box<dyn Error>> {
    let model = Gguf::open(env::args().nth(1).ok_or("name a model")?)?;
    let tokenizer = Tokenizer::from_gguf(model.metadata())?;
    let compiler = GrammarCompiler::new(&tokenizer)?;
    let show = |line: &str| -> Result<Value, Box<dyn Error>> {
        let input: Value = serde_json::from_str(line)?;
        let template = match input["chat_template"].as_str() {
            Some(source) => ChatTemplate::new(source)?,
            None => ChatTemplate::from_gguf(model.metadata())?.ok_or("the model has no chat template")?,
        };
        let mut prompt = template.prompt(&tokenizer, &Chat::from_json(line)?, None)?;
        let mut reply = tokenizer.encode_prompt(input["reply"].as_str().unwrap_or_default())?;
        if input["reply"].is_object() {
            let mut whole = input.clone();
            whole["messages"].as_array_mut().ok_or("no messages")?.push(input["reply"].clone());
            let taught =
                template.transcripts_with_tools(&tokenizer, &Chat::from_json(&whole.to_string())?, |_| Ok(()))?;
            let tokens = &taught.last().ok_or("the reply is not the assistant's")?.tokens;
            reply = tokens.strip_prefix(&prompt.tokens[..]).ok_or("training has another prompt")?.to_vec();
        }
        reply.retain(|&token| Some(token) != tokenizer.start_token());
        reply.truncate(reply.iter().take_while(|&&token| !tokenizer.ends_turn(token)).count());
        let accepted = match &prompt.grammar {
            Some(grammar) => compiler.compile(grammar)?.accepted(&reply)?,
            None => reply.len(),
        };
        let refused = (accepted < reply.len()).then(|| tokenizer.decode(&reply[accepted..]));

        let mut events = Vec::from_iter(reply.iter().flat_map(|&token| prompt.parser.push(&tokenizer, token)));
        events.extend(prompt.parser.finish(&tokenizer));
        let (mut reasoning, mut text, mut calls) = (String::new(), String::new(), Vec::new());
        for event in events {
            match event {
                ReplyEvent::Reasoning(piece) => reasoning += &piece,
                ReplyEvent::Text(piece) => text += &piece,
                ReplyEvent::ToolCall { name, .. } => calls.push((name, String::new())),
                ReplyEvent::Arguments { index, json } => calls[index].1 += &json,
                _ => {}
            }
        }
        Ok(json!({"prompt": prompt.text, "reasoning": reasoning, "text": text, "calls": calls, "refused": refused}))
    };
    for line in io::stdin().lines() {
        println!("{}", show(&line?).unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}
