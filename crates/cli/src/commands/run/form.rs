//! The options that end an answer, or hold it to a form.

use crate::{Usage, files::read_prose};
use anyhow::Result;
use std::path::PathBuf;
use tensorite_engine::{Grammar, Prompt, Request};
use tensorite_text::StopStrings;

#[derive(clap::Args)]
#[command(next_help_heading = "The form of a reply")]
pub(super) struct FormArgs {
    /// End the answer before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Hold the answer to a JSON schema, given as a file or as the JSON itself
    #[arg(long, value_name = "FILE_OR_JSON", group = "form")]
    json_schema: Option<PathBuf>,

    /// Hold the answer to a regular expression
    #[arg(long, value_name = "EXPRESSION", group = "form", allow_hyphen_values = true)]
    regex: Option<String>,

    /// Hold the answer to a grammar in Lark's syntax
    #[arg(long, value_name = "FILE", group = "form")]
    grammar: Option<PathBuf>,
}

impl FormArgs {
    /// A request for such an answer, with no prompt yet.
    pub(super) fn request(&self) -> Result<Request> {
        StopStrings::new(&self.stop).map_err(|error| Usage(error.to_string()))?;
        let mut request = Request::new(Prompt::Tokens(Vec::new()));
        (request.stop, request.grammar) = (self.stop.clone(), self.grammar()?);
        Ok(request)
    }

    fn grammar(&self) -> Result<Option<Grammar>> {
        let is_json = |text: &&str| text.trim_start().starts_with('{');
        let grammar = match (&self.json_schema, &self.regex, &self.grammar) {
            (Some(given), ..) => match given.to_str().filter(is_json) {
                Some(schema) => Grammar::json_schema(schema),
                None => Grammar::json_schema(&read_prose(given, None)?),
            },
            (_, Some(expression), _) => Grammar::regex(expression),
            (.., Some(file)) => Grammar::lark(&read_prose(file, None)?),
            _ => return Ok(None),
        };
        Ok(Some(grammar?))
    }
}
