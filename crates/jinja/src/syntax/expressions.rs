//! Parses expressions.

use super::{Arguments, Comparison, Expr, Operator, Passing, Step, lexer::Token, parser::Parser};
use crate::Result;

/// The most operators, filters and attributes in a row. Python's own limits stop Jinja earlier.
const LONGEST_CHAIN: usize = 1000;

/// How tightly operators bind.
const OR: u8 = 0;
const AND: u8 = 1;
const NOT: u8 = 2;
const COMPARE: u8 = 3;

fn operator(word: &str) -> Option<(Operator, u8)> {
    Some(match word {
        "+" => (Operator::Add, 4),
        "-" => (Operator::Subtract, 4),
        "~" => (Operator::Concatenate, 5),
        "*" => (Operator::Multiply, 6),
        "/" => (Operator::Divide, 6),
        "//" => (Operator::FloorDivide, 6),
        "%" => (Operator::Remainder, 6),
        "**" => (Operator::Power, 7),
        _ => return None,
    })
}

impl Expr {
    fn then(self, step: Step) -> Result<Self> {
        let Self::Chain(first, mut steps) = self else { return Ok(Self::Chain(self.into(), vec![step])) };
        if steps.len() == LONGEST_CHAIN {
            fail!("an expression has more operators in a row than the limit of {LONGEST_CHAIN}");
        }
        steps.push(step);
        Ok(Self::Chain(first, steps))
    }
}

impl Parser<'_> {
    /// An expression, or several between commas, which make a tuple.
    pub(super) fn tuple(&mut self, item: fn(&mut Self) -> Result<Expr>) -> Result<Expr> {
        let first = item(self)?;
        if self.word() != "," {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.eat(",") && !matches!(self.word(), ")" | "}}" | "%}") {
            items.push(item(self)?);
        }
        Ok(Expr::Tuple(items))
    }

    pub(super) fn expression(&mut self) -> Result<Expr> {
        let yes = self.without_choice()?;
        self.choice(yes)
    }

    fn choice(&mut self, yes: Expr) -> Result<Expr> {
        if !self.eat("if") {
            return Ok(yes);
        }
        let condition = self.without_choice()?;
        let no = self.eat("else").then(|| self.nested(Self::expression)).transpose()?;
        self.nested(|this| this.choice(Expr::Choice((yes, condition, no).into())))
    }

    /// An expression that ends before any `if`.
    pub(super) fn without_choice(&mut self) -> Result<Expr> {
        self.binary(OR)
    }

    /// Operands, with the operators between them that bind at least this tightly.
    fn binary(&mut self, least: u8) -> Result<Expr> {
        self.nested(|this| {
            let is_negated = least <= NOT && this.eat("not");
            let mut left = if is_negated { this.binary(NOT)?.then(Step::Not)? } else { this.filtered()? };
            loop {
                left = if least == OR && this.eat("or") {
                    left.then(Step::Or(this.binary(AND)?))?
                } else if least <= AND && this.eat("and") {
                    left.then(Step::And(this.binary(NOT)?))?
                } else if let Some((operator, level)) = operator(this.word()).filter(|&(_, level)| level >= least) {
                    this.at += 1;
                    left.then(Step::Binary(operator, this.binary(level + 1)?))?
                } else {
                    let mut others = Vec::new();
                    while let Some(comparison) = (least <= COMPARE).then(|| this.comparison()).flatten() {
                        others.push((comparison, this.binary(COMPARE + 1)?));
                    }
                    if others.is_empty() {
                        return Ok(left);
                    }
                    Expr::Compare(left.into(), others)
                };
            }
        })
    }

    fn comparison(&mut self) -> Option<Comparison> {
        let (comparison, len) = match (self.ahead(0), self.ahead(1)) {
            (Token::Name("not"), Token::Name("in")) => (Comparison::NotIn, 2),
            (Token::Name("in") | Token::Symbol(_), _) => (Comparison::named(self.word())?, 1),
            _ => return None,
        };
        self.at += len;
        Some(comparison)
    }

    /// An operand with its filters and tests.
    fn filtered(&mut self) -> Result<Expr> {
        let mut value = self.signed()?;
        loop {
            value = if self.eat("|") {
                value.then(self.filter()?)?
            } else if self.eat("is") {
                let is_negated = self.eat("not");
                let tested = value.then(Step::Test(self.name()?, self.test_arguments()?))?;
                if is_negated { tested.then(Step::Not)? } else { tested }
            } else if self.word() == "(" {
                value.then(Step::Call(self.arguments()?))?
            } else {
                return Ok(value);
            };
        }
    }

    pub(super) fn filter(&mut self) -> Result<Step> {
        Ok(Step::Filter(self.name()?, self.arguments()?))
    }

    /// A test may take one argument without brackets.
    fn test_arguments(&mut self) -> Result<Arguments> {
        match self.ahead(0) {
            Token::Name("else" | "or" | "and") => Ok(Vec::new()),
            Token::Name(_) | Token::Str(_) | Token::Int(_) | Token::Float(_) | Token::Symbol("[" | "{") => {
                Ok(vec![(Passing::Position, self.signed()?)])
            }
            _ => self.arguments(),
        }
    }

    /// An operand with its sign, attributes, indices and calls.
    fn signed(&mut self) -> Result<Expr> {
        for (sign, step) in [("-", Step::Minus), ("+", Step::Plus)] {
            if self.eat(sign) {
                return self.nested(Self::signed)?.then(step);
            }
        }
        let mut value = self.primary()?;
        loop {
            let step = if self.eat(".") {
                match self.ahead(0) {
                    Token::Int(_) => Step::Index(self.primary()?),
                    _ => Step::Attribute(self.name()?),
                }
            } else if self.eat("[") {
                self.subscript()?
            } else if self.word() == "(" {
                Step::Call(self.arguments()?)
            } else {
                return Ok(value);
            };
            value = value.then(step)?;
        }
    }

    fn subscript(&mut self) -> Result<Step> {
        let bound = |this: &mut Self| match this.word() {
            ":" | "]" => Ok(Expr::None),
            _ => this.tuple(Self::expression),
        };
        let first = bound(self)?;
        let step = if self.eat(":") {
            Step::Slice([first, bound(self)?, if self.eat(":") { bound(self)? } else { Expr::None }].into())
        } else {
            Step::Index(first)
        };
        self.expect("]").map(|()| step)
    }

    /// Arguments in brackets, or none if no bracket follows.
    fn arguments(&mut self) -> Result<Arguments> {
        if !self.eat("(") {
            return Ok(Vec::new());
        }
        self.list(")", |this| {
            let (passing, len) = match (this.ahead(0), this.ahead(1)) {
                (Token::Symbol("*"), _) => (Passing::Positions, 1),
                (Token::Symbol("**"), _) => (Passing::Names, 1),
                (&Token::Name(name), Token::Symbol("=")) => (Passing::Name(name.into()), 2),
                _ => (Passing::Position, 0),
            };
            this.at += len;
            Ok((passing, this.expression()?))
        })
    }

    fn primary(&mut self) -> Result<Expr> {
        let token = self.ahead(0).clone();
        self.at += 1;
        Ok(match token {
            Token::Name("true" | "True") => Expr::Bool(true),
            Token::Name("false" | "False") => Expr::Bool(false),
            Token::Name("none" | "None") => Expr::None,
            Token::Name(name) => Expr::Name(name.into()),
            Token::Int(int) => Expr::Int(int),
            Token::Float(float) => Expr::Float(float),
            Token::Str(mut string) => {
                while let Token::Str(more) = self.ahead(0) {
                    string += more;
                    self.at += 1;
                }
                Expr::Str(string)
            }
            Token::Symbol("(") => {
                let inside = if self.word() == ")" { Expr::Tuple(Vec::new()) } else { self.tuple(Self::expression)? };
                self.expect(")").map(|()| inside)?
            }
            Token::Symbol("[") => Expr::List(self.list("]", Self::expression)?),
            Token::Symbol("{") => Expr::Dict(self.list("}", |this| {
                let key = this.expression()?;
                this.expect(":")?;
                Ok((key, this.expression()?))
            })?),
            _ => {
                self.at -= 1;
                return Err(self.expected("a value"));
            }
        })
    }
}
