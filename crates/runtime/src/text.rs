//! Names that users and plug-ins chose, made safe to print.

/// Spells out control characters, which would break a line or which a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}

/// A string of JSON. It is all that a trace needs, and saves every application the build of a JSON crate.
pub(crate) fn json(text: &str) -> String {
    let escape = |c| if matches!(c, '"' | '\\' | ..' ') { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    format!("\"{}\"", String::from_iter(text.chars().map(escape)))
}
