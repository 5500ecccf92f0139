//! The regular expressions of a `tokenizer.json` are written for Oniguruma. A few signs mean something else to our engines.

use crate::tokenizer::pattern::Pattern;
use fancy_regex::Regex;
use std::cell::LazyCell;
use tensorite_base::{Error, Result};

/// What `\w` is in a class: Unicode's word characters, less the two joiners.
const WORD: &str = r"\w&&\P{Join_Control}";
/// What it also matches outside a class.
const FRACTIONS: &str = "²³¹¼½¾";

pub(super) fn compile(source: &str) -> Result<Pattern> {
    let refuse =
        |what| Err(Error::unsupported(format!("the pattern {source:.200?} has {what}, which is not supported")));
    let word = format!("[[{WORD}]{FRACTIONS}]");
    let may_be_empty = LazyCell::new(|| Regex::new(source).is_ok_and(|regex| regex.is_match("").unwrap_or(true)));
    let (mut ours, mut rest, mut depth) = (String::new(), source, 0usize);
    while !rest.is_empty() {
        let (sign, after) = rest.split_at(sign_length(rest));
        let flags = || after[1..].split(|c: char| !c.is_ascii_alphabetic() && c != '-').next().unwrap_or_default();
        match (sign, depth > 0) {
            (r"\w", true) => ours += &format!("[{WORD}]"),
            (r"\W", true) => ours += &format!("[^{WORD}]"),
            (r"\w", false) => ours += &word,
            (r"\W", false) => ours += &format!("[^{word}]"),
            (r"\b", false) => ours += &format!("(?:(?<={word})(?!{word})|(?<!{word})(?={word}))"),
            (r"\B", false) => ours += &format!("(?:(?<={word})(?={word})|(?<!{word})(?!{word}))"),
            (r"\Z", false) => ours += r"(?=\n?\z)",
            (r"\<" | r"\>", _) => ours += &sign[1..],
            // No line starts after a text's last line end.
            ("^", false) if *may_be_empty => ours += r"(?:^(?!\z))",
            ("~", true) => ours += r"\x7E",
            ("-", true) if after.starts_with('-') => return refuse("-- in a class"),
            ("[", true) if after.starts_with(':') => return refuse("[[:class:]]"),
            ("(", false) if after.starts_with('?') && flags().contains('m') => return refuse("(?m)"),
            ("(", false)
                if after.starts_with('?') && !ours.is_empty() && after[1 + flags().len()..].starts_with(')') =>
            {
                return refuse("a flag in its middle");
            }
            (_, false) if sign.starts_with('{') && sign.ends_with('}') && after.starts_with('+') => {
                return refuse("{n}+");
            }
            (_, false) if sign.starts_with('{') && !sign.contains(',') && after.starts_with('?') => {
                return refuse("{n}?");
            }
            _ => ours += sign,
        }
        depth = (depth + usize::from(sign == "[")).saturating_sub(usize::from(sign == "]"));
        rest = after;
    }
    Pattern::regex(&ours)
}

/// The bytes of the character, the escape or the count that a pattern starts with.
fn sign_length(pattern: &str) -> usize {
    let first = pattern.ceil_char_boundary(1 + usize::from(pattern.starts_with('\\')));
    let braced = |start: usize, holds: fn(char) -> bool| {
        let inside = pattern[start..].strip_prefix('{')?;
        Some(pattern.len() - inside.trim_start_matches(holds).strip_prefix('}')?.len())
    };
    let long = match &pattern[..first] {
        r"\p" | r"\P" | r"\x" => braced(first, |c| c != '}' && c != '\\'),
        "{" => braced(0, |c| c.is_ascii_digit() || c == ','),
        _ => None,
    };
    long.unwrap_or(first)
}
