//! From source to tokens, with Jinja's `trim_blocks` and `lstrip_blocks` applied to the text between tags.

use crate::Result;
use crate::value::is_space;

/// The longest name, in bytes. Names are compared whenever one is looked up.
const LONGEST_NAME: usize = 256;

const SYMBOLS: [&str; 25] = [
    "//", "**", "==", "!=", "<=", ">=", "+", "-", "/", "*", "%", "~", "[", "]", "(", ")", "{", "}", "<", ">", "=", ".",
    ":", "|", ",",
];

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'s> {
    Text(&'s str),
    /// An operator, a bracket, or a tag's delimiter.
    Symbol(&'static str),
    Name(&'s str),
    Str(String),
    Int(i128),
    Float(f64),
    End,
}

/// Tokens with their lines. The last is [`Token::End`].
pub(super) fn tokens(source: &str) -> Result<Vec<(Token<'_>, usize)>> {
    let mut lexer = Lexer { source, rest: source, line: 1, tokens: Vec::new() };
    while !lexer.rest.is_empty() {
        lexer.text_and_tag().map_err(|error| error.at(lexer.line))?;
    }
    lexer.push(Token::End);
    Ok(lexer.tokens)
}

struct Lexer<'s> {
    source: &'s str,
    rest: &'s str,
    line: usize,
    tokens: Vec<(Token<'s>, usize)>,
}

impl<'s> Lexer<'s> {
    fn push(&mut self, token: Token<'s>) {
        self.tokens.push((token, self.line));
    }

    fn take(&mut self, len: usize) -> &'s str {
        let (taken, rest) = self.rest.split_at(len);
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn skip_to(&mut self, rest: &str) {
        self.take(self.rest.len() - rest.len());
    }

    fn text_and_tag(&mut self) -> Result<()> {
        let mut braces = self.rest.match_indices('{').map(|(at, _)| at);
        let tag = braces.find(|at| self.rest[at + 1..].starts_with(['{', '%', '#']));
        self.text(tag.unwrap_or(self.rest.len()));
        if tag.is_none() {
            return Ok(());
        }
        if let Some(rest) = bare_tag(self.rest, "raw") {
            // No line end is trimmed after this tag.
            let is_trimmed = self.rest[..self.rest.len() - rest.len()].ends_with("%}\n");
            self.take(self.rest.len() - rest.len() - usize::from(is_trimmed && !self.closes_with_minus()));
            let mut tags = self.rest.match_indices("{%").map(|(at, _)| (at, bare_tag(&self.rest[at..], "endraw")));
            let Some((at, Some(rest))) = tags.find(|(_, rest)| rest.is_some()) else {
                fail!("syntax error: `raw` has no `endraw`")
            };
            self.text(at);
            self.skip_to(rest);
            return Ok(());
        }
        let opening = self.take(2);
        self.skip_to(self.rest.strip_prefix(['-', '+']).unwrap_or(self.rest));
        match opening {
            "{{" => self.tag("{{", "}}"),
            "{%" => self.tag("{%", "%}"),
            _ => {
                let Some(at) = self.rest.find("#}") else { fail!("syntax error: a comment has no end") };
                let at = at - usize::from(self.rest[..at].ends_with(['-', '+']));
                self.skip_to(after_closing(&self.rest[at..], "#}").expect("it was found"));
                Ok(())
            }
        }
    }

    fn closes_with_minus(&self) -> bool {
        self.rest.split_once("%}").is_some_and(|(tag, _)| tag.ends_with('-'))
    }

    /// Takes text up to a tag, without the white space that the tag strips.
    fn text(&mut self, len: usize) {
        let before = &self.source[..self.source.len() - self.rest.len()];
        let (text, tag) = self.rest.split_at(len);
        let kept = match tag.as_bytes() {
            [_, _, b'-', ..] => text.trim_end_matches(is_space),
            [] | [_, b'{', ..] | [_, _, b'+', ..] => text,
            _ => {
                let bare = text.trim_end_matches(|c| c != '\n' && is_space(c));
                let previous = bare.chars().next_back().or(before.chars().next_back());
                if previous.is_none_or(|c| c == '\n') { bare } else { text }
            }
        };
        if !kept.is_empty() {
            self.push(Token::Text(kept));
        }
        self.take(len);
    }

    fn tag(&mut self, opening: &'static str, closing: &'static str) -> Result<()> {
        self.push(Token::Symbol(opening));
        let mut brackets = 0;
        loop {
            self.skip_to(self.rest.trim_start_matches(is_space));
            if let Some(rest) = after_closing(self.rest, closing).filter(|_| brackets == 0) {
                self.push(Token::Symbol(closing));
                self.skip_to(rest);
                return Ok(());
            }
            let token = self.token()?;
            brackets += i32::from(matches!(token, Token::Symbol("(" | "[" | "{")));
            brackets -= i32::from(matches!(token, Token::Symbol(")" | "]" | "}")));
            self.push(token);
        }
    }

    fn token(&mut self) -> Result<Token<'s>> {
        let Some(first) = self.rest.chars().next() else { fail!("syntax error: a tag has no end") };
        if let Some(symbol) = SYMBOLS.into_iter().find(|symbol| self.rest.starts_with(symbol)) {
            self.take(symbol.len());
            return Ok(Token::Symbol(symbol));
        }
        match first {
            '0'..='9' => self.number(),
            '"' | '\'' => self.string(first),
            _ => match span(self.rest, |c| c == '_' || c.is_alphanumeric()) {
                0 => fail!("syntax error: unexpected {first:?}"),
                len @ 1..=LONGEST_NAME => Ok(Token::Name(self.take(len))),
                _ => fail!("a name is longer than the limit of {LONGEST_NAME} bytes"),
            },
        }
    }

    fn number(&mut self) -> Result<Token<'s>> {
        let radix = match self.rest.as_bytes() {
            [b'0', b'x' | b'X', ..] => 16,
            [b'0', b'o' | b'O', ..] => 8,
            [b'0', b'b' | b'B', ..] => 2,
            _ => 10,
        };
        self.take(if radix == 10 { 0 } else { 2 });
        let rest = self.rest;
        let digits = |at: usize| at + span(&rest[at..], |c| c == '_' || c.is_digit(radix));
        let part = |at: usize, marks: &[&str]| {
            let after = marks.iter().filter_map(|mark| rest[at..].strip_prefix(mark));
            let after = after.into_iter().find(|after| after.starts_with(|c: char| c.is_ascii_digit()));
            after.map_or(at, |after| digits(rest.len() - after.len()))
        };
        let whole = digits(0);
        // `rows.0.1` is two indices.
        let is_whole = radix != 10 || matches!(self.tokens.last(), Some((Token::Symbol("."), _)));
        let len = if is_whole { whole } else { part(part(whole, &["."]), &["e", "E", "e+", "E+", "e-", "E-"]) };
        let text = self.take(len).replace('_', "");
        match (i128::from_str_radix(&text, radix), text.parse()) {
            (Ok(int), _) => Ok(Token::Int(int)),
            (_, Ok(float)) if len > whole => Ok(Token::Float(float)),
            _ => fail!("syntax error: {text:?} is no number of up to 128 bits"),
        }
    }

    /// A string with Python's escapes.
    fn string(&mut self, quote: char) -> Result<Token<'s>> {
        let (mut chars, mut string) = (self.rest[1..].chars(), String::new());
        loop {
            match chars.next() {
                None => fail!("syntax error: a string has no end"),
                Some(c) if c == quote => break,
                Some('\\') => {
                    let (rest, escape) = (chars.as_str(), chars.next().unwrap_or('\n'));
                    let (start, len, radix) = match escape {
                        'x' => (1, 2, 16),
                        'u' => (1, 4, 16),
                        'U' => (1, 8, 16),
                        '0'..='7' => (0, rest.chars().take(3).take_while(|c| c.is_digit(8)).count(), 8),
                        'N' => fail!("the escape \\N is not supported"),
                        _ => {
                            match "\\'\"abfnrtv".find(escape) {
                                Some(at) => string.push(b"\\'\"\x07\x08\x0C\n\r\t\x0B"[at].into()),
                                None if escape == '\n' => {}
                                None => string.extend(['\\', escape]),
                            }
                            continue;
                        }
                    };
                    let code = rest.get(start..start + len).and_then(|digits| u32::from_str_radix(digits, radix).ok());
                    let Some(c) = code.and_then(char::from_u32) else { fail!("syntax error: a bad \\{escape} escape") };
                    string.push(c);
                    chars = rest[start + len..].chars();
                }
                Some(c) => string.push(c),
            }
        }
        self.skip_to(chars.as_str());
        Ok(Token::Str(string))
    }
}

/// The bytes at the start whose characters all pass.
fn span(text: &str, passes: impl Fn(char) -> bool) -> usize {
    text.len() - text.trim_start_matches(passes).len()
}

/// What follows a closing delimiter and the white space that it strips, if the text starts with one.
fn after_closing<'s>(text: &'s str, closing: &str) -> Option<&'s str> {
    let is_block = closing != "}}";
    if let Some(rest) = text.strip_prefix(closing) {
        return Some(rest.strip_prefix('\n').filter(|_| is_block).unwrap_or(rest));
    }
    let after = |sign: char| text.strip_prefix(sign)?.strip_prefix(closing);
    after('-').map(|rest| rest.trim_start_matches(is_space)).or(after('+').filter(|_| is_block))
}

/// What follows a tag that holds this word alone, if the text starts with one.
fn bare_tag<'s>(text: &'s str, word: &str) -> Option<&'s str> {
    let inside = text.strip_prefix("{%")?;
    let inside = inside.strip_prefix(['-', '+']).unwrap_or(inside).trim_start_matches(is_space);
    after_closing(inside.strip_prefix(word)?.trim_start_matches(is_space), "%}")
}
