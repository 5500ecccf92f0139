//! Ways to respell a text that look at no more than a few characters at a time, and classes of characters.

use super::charsmap::Charsmap;
use std::str::Chars;
use tensorite_base::Result;
use unicode_categories::UnicodeCategories;
use unicode_normalization_alignments::{UnicodeNormalization, char::is_combining_mark};

/// SentencePiece's stand-in for a space.
pub(super) const SPACE: &str = "\u{2581}";

#[derive(PartialEq)]
pub(super) enum Spelling {
    Nfc,
    Nfd,
    Nfkc,
    Nfkd,
    Lowercase,
    /// Without combining marks of any kind.
    NoMarks,
    /// Without the marks that take no room.
    NoAccents,
    /// BERT's: without invisible characters, and with one kind of space.
    Clean,
    /// BERT's: with a space on each side of a Chinese character.
    SpacedIdeographs,
    /// SentencePiece's for translation: without most control characters, and with one kind of space.
    Nmt,
    /// GPT-2's: each byte as a printable character.
    Bytes,
    /// By a table from a `tokenizer.model`.
    Table(Box<Charsmap>),
}

impl Spelling {
    /// `None` if the text stays as it is.
    pub(super) fn apply(&self, text: &str) -> Result<Option<String>> {
        let chars = text.chars();
        Ok(Some(match self {
            Self::Bytes if text.bytes().all(|byte| byte.is_ascii_graphic()) => return Ok(None),
            Self::Bytes => text.bytes().map(printable).collect(),
            Self::Table(table) => table.apply(text)?,
            Self::Clean => chars.filter_map(cleaned).collect(),
            Self::Nmt => chars.filter_map(for_translation).collect(),
            // Not `str::to_lowercase`, which gives a word's last sigma another form.
            Self::Lowercase => {
                let mut lower = in_runs(text, |run, to| to.extend(run.flat_map(char::to_lowercase)));
                lower.make_ascii_lowercase();
                lower
            }
            _ if text.is_ascii() => return Ok(None),
            Self::Nfc => in_runs(text, |run, to| to.extend(run.nfc().map(|(c, _)| c))),
            Self::Nfd => in_runs(text, |run, to| to.extend(run.nfd().map(|(c, _)| c))),
            Self::Nfkc => in_runs(text, |run, to| to.extend(run.nfkc().map(|(c, _)| c))),
            Self::Nfkd => in_runs(text, |run, to| to.extend(run.nfkd().map(|(c, _)| c))),
            Self::NoMarks => in_runs(text, |run, to| to.extend(run.filter(|&c| !is_combining_mark(c)))),
            Self::NoAccents => in_runs(text, |run, to| to.extend(run.filter(|c| !c.is_mark_nonspacing()))),
            Self::SpacedIdeographs => chars.fold(String::with_capacity(text.len()), |mut spaced, c| {
                if is_ideograph(c) {
                    spaced.extend([' ', c, ' '])
                } else {
                    spaced.push(c)
                }
                spaced
            }),
        }))
    }
}

/// Most of most texts: no mark, no decomposition, and no need to look in Unicode's tables.
fn is_simple(c: char) -> bool {
    c.is_ascii() || ('\u{4E00}'..='\u{9FA5}').contains(&c)
}

/// Copies simple characters, and respells each run of others with the one before it, which a mark may join.
fn in_runs(mut text: &str, respell: impl Fn(Chars, &mut String)) -> String {
    let mut respelt = String::with_capacity(text.len());
    while let Some(first) = text.find(|c| !is_simple(c)) {
        let start = text.floor_char_boundary(first.saturating_sub(1));
        let end = text[first..].find(is_simple).map_or(text.len(), |length| first + length);
        respelt += &text[..start];
        respell(text[start..end].chars(), &mut respelt);
        text = &text[end..];
    }
    respelt + text
}

fn cleaned(c: char) -> Option<char> {
    match c {
        _ if is_simple(c) && !c.is_ascii_control() => Some(c),
        '\t' | '\n' | '\r' => Some(' '),
        _ if c == char::REPLACEMENT_CHARACTER || c.is_other() => None,
        _ => Some(if c.is_whitespace() { ' ' } else { c }),
    }
}

fn for_translation(c: char) -> Option<char> {
    match u32::from(c) {
        9 | 10 | 12 | 13 | 0x1680 | 0x200B..=0x200F | 0x2028 | 0x2029 | 0x2581 | 0xFEFF | 0xFFFD => Some(' '),
        1..0x20 | 0x7F | 0x8F | 0x9F => None,
        _ => Some(c),
    }
}

/// The blocks of CJK ideographs, with the bounds that Hugging Face's tokenizer gives them.
fn is_ideograph(c: char) -> bool {
    matches!(u32::from(c), 0x3400..0x4DC0 | 0x4E00..0xA000 | 0xF900..0xFB00)
        || matches!(u32::from(c), 0x20000..0x2A6E0 | 0x2A700..0x2B820 | 0x2B920..0x2CEB0 | 0x2F800..0x2FA20)
}

pub(super) fn is_punctuation(c: char) -> bool {
    if is_simple(c) { c.is_ascii_punctuation() } else { c.is_punctuation() }
}

/// GPT-2's spelling of a byte: itself if it is visible in Latin-1, and otherwise the next character from U+0100 on.
pub(super) fn printable(byte: u8) -> char {
    let shift = match byte {
        0..=0x20 => 0x100,
        0x7F..=0xA0 => 0x121 - 0x7F,
        0xAD => 0x143 - 0xAD,
        _ => 0,
    };
    char::from_u32(u32::from(byte) + shift).expect("all below U+0144 are characters")
}

/// The bytes that [`printable`] spells so, if it spells any so.
pub(super) fn printed_bytes(token: &str) -> Option<Vec<u8>> {
    token.chars().map(|c| [c as u8].into_iter().chain(0..=0xAD).find(|&byte| printable(byte) == c)).collect()
}

/// The byte that a token such as `<0x0A>` stands for.
pub(super) fn spelt_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
