//! The syntax tree. Runs of operators and of `elif` are flat, so its depth is bounded by the parser's limit on nesting.

mod expressions;
mod lexer;
mod parser;
mod statements;

pub(crate) use statements::parse;

pub(crate) struct Statement {
    pub(crate) line: usize,
    pub(crate) action: Action,
}

pub(crate) type Body = Vec<Statement>;

pub(crate) enum Action {
    Text(String),
    Print(Expr),
    /// Branches with their lines and conditions, and what follows `else`.
    If(Vec<(usize, Expr, Body)>, Body),
    For(Box<For>),
    Break,
    Continue,
    Set(Target, Expr),
    /// A body in its own scope, whose output goes through filters, and then into a variable or out.
    Capture(Option<Target>, Vec<Step>, Body),
    With(Vec<(Target, Expr)>, Body),
    Macro(Box<Macro>),
    /// A call whose callee gets the macro as `caller`.
    Call(Expr, Arguments, Box<Macro>),
}

pub(crate) struct For {
    pub(crate) target: Target,
    pub(crate) items: Expr,
    pub(crate) condition: Option<Expr>,
    /// Whether the body asks about items to come. If not, the condition sees what earlier rounds have done.
    pub(crate) looks_ahead: bool,
    pub(crate) is_recursive: bool,
    pub(crate) body: Body,
    pub(crate) otherwise: Body,
}

pub(crate) struct Macro {
    pub(crate) name: String,
    pub(crate) parameters: Vec<(String, Option<Expr>)>,
    /// Whether the body reads `varargs`, `kwargs` and `caller`. Only then does the macro take them.
    pub(crate) reads: [bool; 3],
    pub(crate) body: Body,
}

pub(crate) enum Target {
    Name(String),
    /// A namespace and its attribute.
    Attribute(String, String),
    Tuple(Vec<Target>),
}

pub(crate) enum Expr {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(String),
    Name(String),
    List(Vec<Expr>),
    Tuple(Vec<Expr>),
    Dict(Vec<(Expr, Expr)>),
    /// `yes if condition else no`, in that order.
    Choice(Box<(Expr, Expr, Option<Expr>)>),
    Compare(Box<Expr>, Vec<(Comparison, Expr)>),
    /// A value, and what is done to it from left to right.
    Chain(Box<Expr>, Vec<Step>),
}

pub(crate) enum Step {
    Not,
    Minus,
    Plus,
    And(Expr),
    Or(Expr),
    Binary(Operator, Expr),
    Attribute(String),
    Index(Expr),
    Slice(Box<[Expr; 3]>),
    Call(Arguments),
    Filter(String, Arguments),
    Test(String, Arguments),
}

pub(crate) type Arguments = Vec<(Passing, Expr)>;

pub(crate) enum Passing {
    Position,
    Name(String),
    /// `*list`
    Positions,
    /// `**dict`
    Names,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Concatenate,
    Multiply,
    Divide,
    FloorDivide,
    Remainder,
    Power,
}

#[derive(Clone, Copy)]
pub(crate) enum Comparison {
    Equal,
    Unequal,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
}

impl Comparison {
    /// By its operator, or by the name of its test.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "==" | "eq" | "equalto" => Self::Equal,
            "!=" | "ne" => Self::Unequal,
            "<" | "lt" | "lessthan" => Self::Less,
            "<=" | "le" => Self::LessOrEqual,
            ">" | "gt" | "greaterthan" => Self::Greater,
            ">=" | "ge" => Self::GreaterOrEqual,
            "in" => Self::In,
            _ => return None,
        })
    }
}
