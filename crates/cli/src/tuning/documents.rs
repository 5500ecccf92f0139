//! A file of training data, as tokens: one plain text, or JSON objects that each hold a chat or a text.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use std::{fmt, path::Path};
use tensorite::gguf::Metadata;
use tensorite_models::Example;
use tensorite_text::{Chat, ChatTemplate, Tokenizer};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    /// The whole file is one text
    Text,
    /// Each line is {"messages": [{"role": ..., "content": ...}, ...]} or {"text": ...}. So is each entry of one JSON array
    Jsonl,
}

impl Format {
    /// By the file's name, or by how it begins, since a pipe has no name to go by. Broken JSON must not pass for text.
    fn of(path: &Path, text: &str) -> Self {
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        let start = String::from_iter(text.chars().filter(|it| !it.is_whitespace()).take(3));
        let is_json = ["jsonl", "ndjson", "json"].iter().any(|known| ending == *known);
        if is_json || start.starts_with("{\"") || start == "[{\"" { Self::Jsonl } else { Self::Text }
    }
}

pub(crate) enum Document {
    /// It is cut into windows. It begins with the start token, if the model has one.
    Text(Vec<u32>),
    /// It is kept whole. Only a template that rewrites earlier turns makes several examples of one.
    Chat(Vec<Example>),
}

/// Where a document is in its file: a line or an array's entry, from 1.
#[derive(Clone, Copy)]
struct Place(&'static str, usize);

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0, self.1)
    }
}

impl Document {
    /// How many tokens the model reads.
    pub(crate) fn inputs(&self) -> usize {
        match self {
            Self::Text(tokens) => tokens.len() - 1,
            Self::Chat(examples) => examples.iter().map(|example| example.inputs().len()).sum(),
        }
    }
}

/// The documents of a file with this name and these contents. There is at least one. No chat may have more inputs than
/// `limit`, and `reason` says who sets it.
pub(crate) fn read(
    (path, text): (&Path, &str),
    format: Option<Format>,
    tokenizer: &Tokenizer,
    model: &Metadata,
    (limit, reason): (usize, &str),
) -> Result<Vec<Document>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    ensure!(!text.trim().is_empty(), "it is empty");
    if format.unwrap_or_else(|| Format::of(path, &text)) == Format::Text {
        return Ok(vec![plain(&text, tokenizer)?]);
    }
    let template = ChatTemplate::from_gguf(model);
    let fits = |tokens: usize| {
        let inputs = tokens - 1;
        let too_long = || tensorite::Error::invalid(format!("the chat has {inputs} tokens, and {reason} {limit}"));
        if inputs <= limit { Ok(()) } else { Err(too_long()) }
    };
    let document = |entry: Value| {
        let messages = match (&entry["messages"], &entry["text"]) {
            (Value::Null, Value::String(text)) => return plain(text, tokenizer),
            (Value::Array(messages), _) => messages,
            _ => bail!(r#"it should be {{"messages": [{{"role": ..., "content": ...}}, ...]}} or {{"text": "..."}}"#),
        };
        let chat = chat(messages, &entry)?;
        let template = template.as_ref().map_err(|error| anyhow!("{error}"))?.as_ref();
        let template = template.context("it is a chat, and the model has no chat template: train it on text")?;
        let transcripts = template.transcripts_of_chat(tokenizer, &chat, fits)?;
        let examples = transcripts.into_iter().map(|it| Example::new(it.tokens, it.replies));
        Ok(Document::Chat(examples.collect::<Result<_, _>>()?))
    };
    let each = |place: Place, entry: Result<Value>| entry.and_then(document).context(place);
    // A first line that is a whole value, with more after it, is a line of JSONL whatever it holds.
    let is_lines = text.trim().split_once('\n').is_some_and(|(first, _)| parse(first).is_ok());
    let documents: Vec<_> = if text.trim_start().starts_with('[') && !is_lines {
        let entries: Vec<Value> = serde_json::from_str(&text).context("it is not one JSON array")?;
        (1..).zip(entries).map(|(number, entry)| each(Place("entry", number), Ok(entry))).collect::<Result<_>>()?
    } else {
        // Files that were joined have a byte order mark at each seam.
        let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{FEFF}')));
        let lines = lines.filter(|(_, text)| !text.trim().is_empty());
        lines.map(|(number, line)| each(Place("line", number), parse(line))).collect::<Result<_>>()?
    };
    ensure!(!documents.is_empty(), "it is empty");
    Ok(documents)
}

fn parse(line: &str) -> Result<Value> {
    serde_json::from_str(line).map_err(|error| {
        let cause = error.to_string();
        let cause = cause.split_once(" at line ").map_or(&cause[..], |(cause, _)| cause);
        anyhow!("it is not JSON: {cause} at column {} (each line holds one whole object)", error.column())
    })
}

fn plain(text: &str, tokenizer: &Tokenizer) -> Result<Document> {
    let tokens = [tokenizer.start_token().as_slice(), &tokenizer.encode(text)?].concat();
    ensure!(tokens.len() > 1, "the text is too short to have a token to predict");
    Ok(Document::Text(tokens))
}

fn chat(messages: &[Value], entry: &Value) -> Result<Chat> {
    let messages = (1..).zip(messages).map(|(number, it)| message(it).with_context(|| format!("message {number}")));
    let messages = messages.collect::<Result<Vec<_>>>()?;
    let has_reply = messages.iter().any(|message| message["role"] == "assistant");
    ensure!(has_reply, r#"no message has the role "assistant", so there is no reply to learn"#);
    // Data sets with typed columns keep the tools as JSON in a string.
    let tools = match &entry["tools"] {
        Value::String(text) if text.is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(text).context(r#"its "tools" are not JSON"#)?,
        tools => tools.clone(),
    };
    let mut chat = json!({"messages": messages, "tools": tools});
    for key in ["documents", "chat_template_kwargs"] {
        chat[key] = entry[key].clone();
    }
    Ok(Chat::from_json(&chat.to_string())?)
}

/// The message with its content as one string. Its other keys, such as the reasoning, are for the template.
fn message(message: &Value) -> Result<Value> {
    let role = message["role"].as_str().context(r#"its "role" is missing, or no string"#)?;
    // Templates take any role, so a misspelt reply would silently not be learnt.
    let roles = ["system", "developer", "user", "assistant", "tool"];
    ensure!(roles.contains(&role), "its role is {role:?}; the roles are {}", roles.join(", "));
    let is_empty = |calls: &Value| calls.is_null() || *calls == "" || *calls == json!([]);
    ensure!(
        is_empty(&message["tool_calls"]) && is_empty(&message["function_call"]),
        "it calls tools, which is not supported"
    );
    ensure!(message["weight"].is_null() || message["weight"] == 1.0, r#"it has a "weight", which is not supported"#);
    let content = match &message["content"] {
        Value::String(text) => text.clone(),
        Value::Array(parts) => {
            let text = parts.iter().map(|part| part["text"].as_str()).collect::<Option<String>>();
            text.context(r#"a part of its "content" is not text"#)?
        }
        _ => bail!(r#"its "content" is missing, or no string"#),
    };
    let mut message = message.clone();
    message["content"] = content.into();
    Ok(message)
}
