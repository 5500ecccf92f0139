//! Names that users and plug-ins chose, made safe to print.

/// Spells out control characters, which would break a line or which a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() }).collect()
}
