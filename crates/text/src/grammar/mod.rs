//! Holds a reply to a JSON schema, a regular expression or a grammar, on Microsoft's `llguidance`.

mod constraint;
pub(crate) mod schema;

pub use constraint::{Constraint, GrammarCompiler};

use llguidance::{
    api::GrammarWithLexer,
    derivre::{RegexAst, RegexBuilder},
    regex_to_lark,
};
use regex_syntax::ast::{Ast, parse::Parser};
use serde_json::Value;
use std::fmt::Display;
use tensorite_base::{Error, Result, ensure};

/// The longest schema, expression or grammar, in bytes.
const LONGEST: usize = 1 << 20;

/// Rules that name each other are compiled by recursion, and each takes a line.
const MOST_LINES: usize = 4096;

/// The texts that a reply may be. A [`GrammarCompiler`] makes a [`Constraint`] of it.
#[derive(Clone, Debug)]
pub struct Grammar {
    /// The first is the start, and names the others.
    parts: Vec<GrammarWithLexer>,
}

impl Grammar {
    /// JSON that satisfies a schema. A keyword that cannot be enforced is an error, which names it.
    pub fn json_schema(schema: &str) -> Result<Self> {
        check_length("schema", schema)?;
        let schema: Value = serde_json::from_str(schema)
            .map_err(|error| Error::malformed(format!("the schema is no JSON: {error}")))?;
        let schema = schema::with_options(schema::checked(&schema, true)?, true);
        Ok(Self { parts: vec![GrammarWithLexer::from_json_schema(schema)] })
    }

    /// Text that an expression matches from start to end. The syntax is the crate `regex`'s, without `\b`.
    pub fn regex(expression: &str) -> Result<Self> {
        check_length("regular expression", expression)?;
        let expression = whole_match(expression, false)
            .map_err(|error| Error::invalid(format!("the regular expression cannot be compiled: {error}")))?;
        Ok(Self::generated(format!("start: /{expression}/"), None))
    }

    /// Text that a grammar derives from its rule `start`. The syntax is `llguidance`'s variant of Lark.
    pub fn lark(source: &str) -> Result<Self> {
        check_length("grammar", source)?;
        let lines = source.lines().count();
        ensure!(lines <= MOST_LINES, "the grammar has {lines} lines; the limit is {MOST_LINES}");
        let defines_root = |line: &str| line.split_once("::=").is_some_and(|(name, _)| name.trim() == "root");
        if source.lines().any(defines_root) {
            let advice = "write it in Lark, with `start:` for `root ::=` and /[a-z]/ for [a-z]";
            return Err(Error::unsupported(format!("the grammar is in GBNF, which is not supported: {advice}")));
        }
        let mut attributes = source.lines().filter_map(|line| Some(line.split_once(':')?.0.split_once('[')?.1));
        ensure!(!attributes.any(|all| all.contains("temperature")), "a rule of a grammar cannot set the `temperature`");
        for rest in source.split("%json").skip(1) {
            if let Some(Ok(schema @ Value::Object(_))) = serde_json::Deserializer::from_str(rest).into_iter().next() {
                schema::checked(&schema, true)?;
                ensure!(schema["x-guidance"]["lenient"] != true, "a schema cannot be \"lenient\"");
            }
        }
        Ok(Self::generated(source.into(), None))
    }

    /// Our own Lark, in which `@answer` is the other grammar.
    pub(crate) fn generated(lark: String, answer: Option<&Self>) -> Self {
        let mut parts = vec![GrammarWithLexer::from_lark(lark)];
        parts.extend(answer.into_iter().flat_map(|answer| answer.parts.clone()));
        parts.get_mut(1).into_iter().for_each(|part| part.name = Some("answer".into()));
        Self { parts }
    }
}

pub(crate) fn check_length(what: &str, text: &str) -> Result<()> {
    ensure!(text.len() <= LONGEST, "the {what} has {} bytes; the limit is {LONGEST}", text.len());
    Ok(())
}

/// An expression as Lark writes it between slashes, or why it cannot be compiled. A schema's `\d` and `\w` are ASCII.
fn whole_match(expression: &str, is_of_schema: bool) -> Result<String, String> {
    Parser::new().parse(expression).map_err(|error| error.kind().to_string())?;
    let expression = regex_to_lark(expression, if is_of_schema { "dw" } else { "" });
    let kind = if is_of_schema { RegexAst::SearchRegex } else { RegexAst::Regex };
    RegexBuilder::new().mk(&kind(expression.clone())).map_err(brief)?;
    Ok(if expression.is_empty() { "()".into() } else { expression })
}

/// An expression for the whole texts in which a schema's pattern finds a match. None if it has anchors within groups.
pub(crate) fn searched_for(pattern: &str) -> Option<String> {
    let whole = Parser::new().parse(pattern).ok()?;
    let branches = if let Ast::Alternation(all) = &whole { &all.asts[..] } else { std::slice::from_ref(&whole) };
    let padded = |branch: &Ast| {
        let parts = if let Ast::Concat(all) = branch { &all.asts[..] } else { std::slice::from_ref(branch) };
        let text = |part: &Ast| &pattern[part.span().start.offset..part.span().end.offset];
        let pad = |end: Option<&Ast>, anchor| if end.map(text) == Some(anchor) { "" } else { "(?s:.*)" };
        let inner = String::from_iter(parts.iter().map(text).filter(|&part| part != "^" && part != "$"));
        format!("{}(?:{inner}){}", pad(parts.first(), "^"), pad(parts.last(), "$"))
    };
    let expression = regex_to_lark(&Vec::from_iter(branches.iter().map(padded)).join("|"), "dw");
    whole_match(&expression, false).ok()
}

/// The library's messages may quote a whole grammar, and name its own options.
fn brief(error: impl Display) -> String {
    let message = error.to_string().replace(
        "oneOf constraints are not supported. Enable 'coerce_one_of' option to approximate oneOf with anyOf",
        "\"oneOf\" has options that may overlap; use \"anyOf\"",
    );
    let message = message.split("\n<").next().unwrap_or_default();
    message[..message.floor_char_boundary(500)].trim_end().into()
}
