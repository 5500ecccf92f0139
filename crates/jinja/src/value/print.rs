//! Values as Python's `str` and `repr` write them.

use super::{Kind, Str, Text, Value};
use crate::Result;
use unicode_categories::UnicodeCategories;

impl<'a> Text<'a> {
    pub(crate) fn print(&mut self, value: &Value<'a>) -> Result<()> {
        match value {
            Value::Undefined(_) => Ok(()),
            Value::Str(text) => self.add(text),
            _ => self.repr(value),
        }
    }

    pub(crate) fn repr(&mut self, value: &Value<'a>) -> Result<()> {
        self.budget().nested(|| match value {
            Value::Undefined(_) => self.put("Undefined"),
            Value::None => self.put("None"),
            Value::Bool(bool) => self.put(if *bool { "True" } else { "False" }),
            Value::Int(int) => self.number(&int.to_string()),
            Value::Float(float) => self.number(&shortest(*float)),
            Value::Str(text) if text.is_markup => self.list(["Markup(", ")"], [text], Self::quoted),
            Value::Str(text) => self.quoted(text),
            Value::Seq(seq) => match seq.kind {
                Kind::List => self.list(["[", "]"], seq.iter(), Self::repr),
                Kind::Tuple if seq.len() == 1 => self.list(["(", ",)"], seq.iter(), Self::repr),
                Kind::Tuple | Kind::Group => self.list(["(", ")"], seq.iter(), Self::repr),
                Kind::Range([start, stop, 1]) => self.put(&format!("range({start}, {stop})")),
                Kind::Range([start, stop, step]) => self.put(&format!("range({start}, {stop}, {step})")),
                Kind::View(name) => self.list([&format!("{name}(["), "])"], seq.iter(), Self::repr),
                Kind::Generator => self.put("<generator object>"),
            },
            Value::Dict(dict) => self.list(["{", "}"], dict.iter(), |text, (key, value)| text.entry(key, value)),
            Value::Namespace(scope) => {
                let variables = scope.variables.borrow();
                self.list(["<Namespace {", "}>"], variables.iter(), |text, (name, value)| {
                    text.entry(&Value::Str(name.clone()), value)
                })
            }
            Value::Cursor(at) => self.put(&format!("<LoopContext {}/{}>", at.round.get() + 1, at.items.len())),
            Value::Macro(definition, _) => self.put(&format!("<Macro '{}'>", definition.name)),
            Value::Method(method) => self.put(&format!("<built-in method {}>", method.name)),
            Value::Function(name) => self.put(&format!("<function {name}>")),
        })
    }

    /// Adds digits, and pays for having found them.
    pub(crate) fn number(&mut self, digits: &str) -> Result<()> {
        self.budget().spend(digits.len())?;
        self.put(digits)
    }

    fn list<T>(
        &mut self,
        [opening, closing]: [&str; 2],
        items: impl IntoIterator<Item = T>,
        write: impl Fn(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        self.put(opening)?;
        for (at, item) in items.into_iter().enumerate() {
            self.put(if at > 0 { ", " } else { "" })?;
            write(self, item)?;
        }
        self.put(closing)
    }

    fn entry(&mut self, key: &Value<'a>, value: &Value<'a>) -> Result<()> {
        self.repr(key)?;
        self.put(": ")?;
        self.repr(value)
    }

    fn quoted(&mut self, text: &Str<'a>) -> Result<()> {
        let quote = if text.contains('\'') && !text.contains('"') { "\"" } else { "'" };
        self.put(quote)?;
        self.add_mapped(text, |_, c, out| match c {
            '\n' | '\r' | '\t' | '\\' => out.extend(c.escape_default()),
            _ if quote.starts_with(c) => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            ..='\u{FF}' => *out += &format!("\\x{:02x}", c as u32),
            ..='\u{FFFF}' => *out += &format!("\\u{:04x}", c as u32),
            _ => *out += &format!("\\U{:08x}", c as u32),
        })?;
        self.put(quote)
    }
}

pub(crate) fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~') || !(c.is_other() || c.is_separator())
}

/// The fewest digits that give the number back.
pub(super) fn shortest(float: f64) -> String {
    let digits = format!("{float:?}");
    if float.is_nan() { "nan".into() } else { with_exponent(digits) }
}

/// Gives the exponent of a number, if it has one, a sign and two digits.
pub(crate) fn with_exponent(number: String) -> String {
    match number.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => number,
    }
}
