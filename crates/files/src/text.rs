//! Bytes to text.

use std::{fs, path::Path};
use tensorite_base::{Error, Result};

/// A file's text, as [`decode_text`] gives it. An error names the file.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let text = fs::read(path).map_err(Error::from).and_then(|bytes| decode_text(&bytes));
    text.map_err(|error| error.context(format_args!("cannot read {}", path.display())))
}

/// Decodes UTF-8, or UTF-16 that starts with a byte order mark. The mark is dropped, and line ends stay as they are.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
        return Err(Error::malformed(format!("line {line} is not valid {}; save it as UTF-8", encoding.name())));
    }
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "naïve\r\n中文 🦀\n";

    fn utf16(to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{FEFF}{TEXT}").encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn each_of_notepads_unicode_forms_gives_the_same_text() {
        let marked = format!("\u{FEFF}{TEXT}").into_bytes();
        for bytes in [TEXT.into(), marked, utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode_text(&bytes).unwrap(), TEXT);
        }
    }

    #[test]
    fn bad_bytes_are_refused_by_file_and_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cut = utf16(u16::to_le_bytes)[..25].to_vec();
        for (bytes, words) in
            [(b"a\nb\ncaf\xE9\n".to_vec(), "line 3 is not valid UTF-8"), (cut, "2 is not valid UTF-16LE")]
        {
            fs::write(&file, bytes).unwrap();
            let message = read_text(&file).unwrap_err().to_string();
            assert!(message.contains(words) && message.contains(file.path().to_str().unwrap()), "{message}");
        }
    }
}
