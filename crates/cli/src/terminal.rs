//! Text from models, files and servers, made safe for a terminal, which would obey its control characters.

/// One line, with each control character spelt out.
pub(crate) fn one_line(text: &str) -> String {
    spelt_out(text, &[])
}

/// The same, but with its line ends and tabs.
pub(crate) fn printable(text: &str) -> String {
    spelt_out(&text.replace("\r\n", "\n"), &['\n', '\t'])
}

fn spelt_out(text: &str, kept: &[char]) -> String {
    let shown = |c: char| if c.is_control() && !kept.contains(&c) { c.escape_debug().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

/// The same JSON value. `serde_json` escapes only the control characters below a space.
pub(crate) fn json(value: &serde_json::Value) -> String {
    let shown = |c: char| if c.is_control() { format!("\\u{:04x}", c as u32) } else { c.into() };
    let text = value.to_string();
    if text.contains(char::is_control) { text.chars().map(shown).collect() } else { text }
}
