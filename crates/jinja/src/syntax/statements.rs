//! Parses statements.

use super::lexer::{self, Token};
use super::{Action, Body, Expr, For, Macro, Statement, Step, Target, parser::Parser};
use crate::Result;
use std::mem;

pub(crate) fn parse(source: &str) -> Result<Body> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tokens = lexer::tokens(source.strip_suffix('\n').unwrap_or(&source))?;
    let mut parser = Parser { tokens, at: 0, depth: 0, is_in_loop: false };
    parser.statements(&[]).map_err(|error| error.at(parser.line()))
}

impl Parser<'_> {
    /// Statements up to the end of the source, or up to one of these words in a tag.
    fn statements(&mut self, ends: &[&str]) -> Result<Body> {
        let mut body = Vec::new();
        loop {
            let line = self.line();
            let action = if let Token::Text(text) = *self.ahead(0) {
                self.at += 1;
                Action::Text(text.into())
            } else if self.eat("{{") {
                let value = self.tuple(Self::expression)?;
                self.expect("}}").map(|()| Action::Print(value))?
            } else if !self.eat("{%") {
                return ends.last().map_or(Ok(body), |end| Err(self.expected(&format!("`{end}`"))));
            } else if ends.contains(&self.word()) {
                return Ok(body);
            } else {
                let action = self.nested(Self::action)?;
                self.expect("%}").map(|()| action)?
            };
            body.push(Statement { line, action });
        }
    }

    /// The end of a tag, and statements up to one of these words.
    fn body(&mut self, ends: &[&str]) -> Result<Body> {
        self.eat(":");
        self.expect("%}")?;
        self.statements(ends)
    }

    /// The same, and the one word that may end them.
    fn last_body(&mut self, end: &str) -> Result<Body> {
        let body = self.body(&[end])?;
        self.expect(end).map(|()| body)
    }

    fn in_loop<T>(&mut self, is_in_loop: bool, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = mem::replace(&mut self.is_in_loop, is_in_loop);
        let parsed = parse(self);
        self.is_in_loop = outer;
        parsed
    }

    fn action(&mut self) -> Result<Action> {
        Ok(match self.name()?.as_str() {
            "if" => self.branches()?,
            "for" => Action::For(self.for_loop()?.into()),
            "break" if self.is_in_loop => Action::Break,
            "continue" if self.is_in_loop => Action::Continue,
            "set" => {
                let target = self.target()?;
                if self.eat("=") {
                    Action::Set(target, self.tuple(Self::expression)?)
                } else {
                    Action::Capture(Some(target), self.filters(Vec::new())?, self.last_body("endset")?)
                }
            }
            "filter" => {
                let first = self.filter()?;
                Action::Capture(None, self.filters(vec![first])?, self.last_body("endfilter")?)
            }
            "with" => {
                let settings = self.list("%}", |this| {
                    let target = this.target()?;
                    this.expect("=")?;
                    Ok((target, this.expression()?))
                })?;
                self.at -= 1;
                Action::With(settings, self.last_body("endwith")?)
            }
            // Transformers marks the assistant's words with this.
            "generation" => Action::With(Vec::new(), self.last_body("endgeneration")?),
            "block" => {
                let (name, _) = (self.name()?, self.eat("scoped"));
                let body = self.last_body("endblock")?;
                self.eat(&name);
                Action::With(Vec::new(), body)
            }
            "print" => Action::Print(self.expression()?),
            "macro" => {
                let (name, parameters) = (self.name()?, self.parameters()?);
                Action::Macro(self.macro_body(name, parameters, "endmacro")?)
            }
            "call" => {
                let parameters = if self.word() == "(" { self.parameters()? } else { Vec::new() };
                let Expr::Chain(first, mut steps) = self.expression()? else { return Err(self.expected("a call")) };
                let Some(Step::Call(arguments)) = steps.pop() else { return Err(self.expected("a call")) };
                let caller = self.macro_body("caller".into(), parameters, "endcall")?;
                Action::Call(Expr::Chain(first, steps), arguments, caller)
            }
            word @ ("include" | "import" | "from" | "extends") => {
                fail!("`{word}` is refused: a template reads no file")
            }
            "autoescape" => fail!("`autoescape` is not supported"),
            word => fail!("syntax error: unexpected `{word}`"),
        })
    }

    fn branches(&mut self) -> Result<Action> {
        let mut branches = Vec::new();
        while branches.is_empty() || self.eat("elif") {
            branches.push((self.line(), self.tuple(Self::without_choice)?, self.body(&["elif", "else", "endif"])?));
        }
        Ok(Action::If(branches, self.otherwise("endif")?))
    }

    fn otherwise(&mut self, end: &str) -> Result<Body> {
        if self.eat("else") { self.last_body(end) } else { self.expect(end).map(|()| Vec::new()) }
    }

    fn for_loop(&mut self) -> Result<For> {
        let target = self.target()?;
        self.expect("in")?;
        let items = self.tuple(Self::without_choice)?;
        let condition = self.eat("if").then(|| self.expression()).transpose()?;
        let (is_recursive, start) = (self.eat("recursive"), self.at);
        let body = self.in_loop(true, |this| this.body(&["else", "endfor"]))?;
        let looks_ahead = self.tokens[start..self.at].windows(3).any(|tokens| match tokens {
            [(Token::Name("loop"), _), (Token::Symbol("."), _), (Token::Name(name), _)] => {
                matches!(*name, "last" | "length" | "revindex" | "revindex0" | "nextitem")
            }
            _ => tokens[0].0 == Token::Name("loop"),
        });
        Ok(For { target, items, condition, looks_ahead, is_recursive, body, otherwise: self.otherwise("endfor")? })
    }

    fn target(&mut self) -> Result<Target> {
        let single = |this: &mut Self| -> Result<Target> {
            if this.eat("(") {
                let inside = this.nested(Self::target)?;
                return this.expect(")").map(|()| inside);
            }
            let name = this.name()?;
            Ok(if this.eat(".") { Target::Attribute(name, this.name()?) } else { Target::Name(name) })
        };
        let first = single(self)?;
        if self.word() != "," {
            return Ok(first);
        }
        let mut targets = vec![first];
        while self.eat(",") && self.word() != ")" {
            targets.push(single(self)?);
        }
        Ok(Target::Tuple(targets))
    }

    fn filters(&mut self, mut filters: Vec<Step>) -> Result<Vec<Step>> {
        while self.eat("|") {
            filters.push(self.filter()?);
        }
        Ok(filters)
    }

    fn parameters(&mut self) -> Result<Vec<(String, Option<Expr>)>> {
        self.expect("(")?;
        self.list(")", |this| Ok((this.name()?, this.eat("=").then(|| this.expression()).transpose()?)))
    }

    fn macro_body(&mut self, name: String, parameters: Vec<(String, Option<Expr>)>, end: &str) -> Result<Box<Macro>> {
        let start = self.at;
        let body = self.in_loop(false, |this| this.last_body(end))?;
        let reads = ["varargs", "kwargs", "caller"].map(|special| {
            let is_read = self.tokens[start..self.at].iter().any(|(token, _)| *token == Token::Name(special));
            is_read && parameters.iter().all(|(name, _)| name != special)
        });
        Ok(Macro { name, parameters, reads, body }.into())
    }
}
