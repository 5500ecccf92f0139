//! Training data as tokens: one plain text, or JSON objects that each hold a chat or a text.

use crate::entries::Entry;
use serde_json::Value;
use std::path::{Path, PathBuf};
use tensorite::{Error, Result, ensure, gguf::Metadata};
use tensorite_models::Example;
use tensorite_text::{Chat, ChatTemplate, Tokenizer};

/// What a model is to learn.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Data {
    /// What errors call it.
    pub name: PathBuf,
    /// Its contents.
    pub text: String,
    /// By default, its name or its beginning decides.
    pub format: Option<Format>,
}

impl Data {
    /// Data that is in memory, under the name of its file or any other.
    pub fn new(name: impl Into<PathBuf>, text: String) -> Self {
        Self { name: name.into(), text, format: None }
    }

    /// Reads a file in UTF-8, or in UTF-16 with a byte order mark.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self::new(path.as_ref(), tensorite_files::read_text(path.as_ref())?))
    }

    /// All of it as one stream of tokens to measure a model on, with chats laid out as they would be learnt.
    pub fn tokens(&self, model: &Metadata) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for document in read(self, &Tokenizer::from_gguf(model)?, model, (usize::MAX, String::new()))? {
            match document {
                Document::Text(own) => tokens.extend(own),
                Document::Chat(examples) => examples.iter().for_each(|own| {
                    tokens.extend(own.inputs().iter().copied().chain(own.targets().last().flatten()));
                }),
            }
        }
        Ok(tokens)
    }
}

/// How data is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// All of it is one text.
    Text,
    /// Each line, or each entry of one array, is a JSON object with a chat or a text.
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

impl Document {
    /// How many tokens the model reads.
    pub(crate) fn inputs(&self) -> usize {
        match self {
            Self::Text(tokens) => tokens.len() - 1,
            Self::Chat(examples) => examples.iter().map(|example| example.inputs().len()).sum(),
        }
    }
}

/// There is at least one. No chat may have more inputs than the `limit`, which comes with who sets it.
pub(crate) fn read(
    data: &Data,
    tokenizer: &Tokenizer,
    model: &Metadata,
    limit: (usize, String),
) -> Result<Vec<Document>> {
    let text = data.text.replace("\r\n", "\n").replace('\r', "\n");
    let reader = Reader { tokenizer, model, template: ChatTemplate::from_gguf(model), limit };
    ensure!(!text.trim().is_empty(), "it is empty");
    if data.format.unwrap_or_else(|| Format::of(&data.name, &text)) == Format::Text {
        return Ok(vec![reader.plain(&text)?]);
    }
    let each = |place: &str, number: usize, entry: Result<Value>| {
        entry.and_then(|entry| reader.document(entry)).map_err(|error| error.context(format_args!("{place} {number}")))
    };
    // A first line that is a whole value, with more after it, is a line of JSONL whatever it holds.
    let is_lines = text.trim().split_once('\n').is_some_and(|(first, _)| parse(first).is_ok());
    let documents: Vec<_> = if text.trim_start().starts_with('[') && !is_lines {
        let entries: Vec<Value> = serde_json::from_str(&text)
            .map_err(|error| Error::malformed(format!("it is not one JSON array: {error}")))?;
        (1..).zip(entries).map(|(number, entry)| each("entry", number, Ok(entry))).collect::<Result<_>>()?
    } else {
        // Files that were joined have a byte order mark at each seam.
        let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{FEFF}')));
        let lines = lines.filter(|(_, text)| !text.trim().is_empty());
        lines.map(|(number, line)| each("line", number, parse(line))).collect::<Result<_>>()?
    };
    ensure!(!documents.is_empty(), "it is empty");
    Ok(documents)
}

fn parse(line: &str) -> Result<Value> {
    serde_json::from_str(line).map_err(|error| {
        let (cause, column) = (error.to_string(), error.column());
        let cause = cause.split_once(" at line ").map_or(&cause[..], |(cause, _)| cause);
        Error::malformed(format!("it is not JSON: {cause} at column {column} (each line holds one whole object)"))
    })
}

struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    model: &'a Metadata,
    /// A fault in it spoils only chats.
    template: Result<Option<ChatTemplate>>,
    limit: (usize, String),
}

impl Reader<'_> {
    fn document(&self, entry: Value) -> Result<Document> {
        match Entry::read(entry, !matches!(self.template, Ok(None)))? {
            Entry::Text(text) => self.plain(&text),
            Entry::Completion { prompt, completion } => self.completion(&prompt, &completion),
            Entry::Chat { chat, counts } => self.chat(&chat, &counts),
        }
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok([self.tokenizer.start_token().as_slice(), &self.tokenizer.encode(text)?].concat())
    }

    fn fits(&self, tokens: usize) -> Result<()> {
        let (inputs, (limit, reason)) = (tokens - 1, &self.limit);
        ensure!(inputs <= *limit, "the chat has {inputs} tokens, and {reason} {limit}");
        Ok(())
    }

    fn plain(&self, text: &str) -> Result<Document> {
        let tokens = self.encode(text)?;
        ensure!(tokens.len() > 1, "the text is too short to have a token to predict");
        Ok(Document::Text(tokens))
    }

    /// The two are encoded together, as in any text, so a token that spans them counts for the completion.
    fn completion(&self, prompt: &str, completion: &str) -> Result<Document> {
        let mut tokens = self.encode(&[prompt, completion].concat())?;
        let start = self.encode(prompt)?.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
        tokens.extend(self.model.optional::<u32>("tokenizer.ggml.eos_token_id")?);
        let len = tokens.len();
        let example = Example::new(tokens, Some(start..len))?;
        self.fits(len).map(|()| Document::Chat(vec![example]))
    }

    fn chat(&self, chat: &Chat, counts: &[bool]) -> Result<Document> {
        let lacking = || Error::unsupported("it is a chat, and the model has no chat template: train it on text");
        let template = self.template.as_ref().map_err(Error::clone)?.as_ref().ok_or_else(lacking)?;
        let transcripts = template.transcripts_with_tools(self.tokenizer, chat, |tokens| self.fits(tokens))?;
        let replies: usize = transcripts.iter().map(|own| own.replies.len()).sum();
        ensure!(
            replies == counts.len() || !counts.contains(&false),
            "the template joins replies, of which only some count"
        );
        let (mut counts, mut examples) = (counts.iter(), Vec::new());
        for mut transcript in transcripts {
            transcript.replies.retain(|_| counts.next() == Some(&true));
            if !transcript.replies.is_empty() {
                examples.push(Example::new(transcript.tokens, transcript.replies)?);
            }
        }
        Ok(Document::Chat(examples))
    }
}
