//! The dialect of Jinja that the `transformers` library gives to chat templates.

use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, syntax::SyntaxConfig, value::Kwargs};
use regex_automata::meta::Regex;
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use std::{fmt::Write, io};

/// A unit is an instruction or about 64 bytes, so this bounds memory too. A turn takes about a hundred.
const FUEL: u64 = 2_000_000;

pub(super) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the default ones"));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", to_json);
    environment
}

/// `{% generation %}` marks the assistant's words for training. Here it becomes a block that always runs.
pub(super) fn without_generation_tags(source: &str) -> String {
    if !source.contains("endgeneration") {
        return source.to_owned();
    }
    let tags = Regex::new(r"\{%[-+]? *(end)?generation *[-+]?%\}").expect("the pattern is valid");
    let (mut plain, mut done) = (String::new(), 0);
    for tag in tags.find_iter(source) {
        plain += &source[done..tag.start()];
        plain += &source[tag.range()].replace("endgeneration", "endif").replace("generation", "if true");
        done = tag.end();
    }
    plain + &source[done..]
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("bad time format {format:?}")))?;
    Ok(text)
}

/// Python's `json.dumps`. Jinja's own filter is for web pages, and escapes `<`, `&` and `'`.
fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = Metered(state, Vec::new());
    let written = match options.get::<Option<u8>>("indent")? {
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
        Some(width) => {
            let indent = vec![b' '; width.into()];
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
    };
    written.map_err(|error| invalid(format!("tojson: {error}")))?;
    Ok(String::from_utf8_lossy(&json.1).into_owned())
}

/// Bytes that cost fuel: a list that holds another twice, and so on, is small until it is written out.
struct Metered<'a, 'template, 'env>(&'a State<'template, 'env>, Vec<u8>);

impl io::Write for Metered<'_, '_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.consume_fuel(1 + bytes.len() as u64 / 64).map_err(io::Error::other)?;
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
