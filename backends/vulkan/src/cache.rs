//! The file that keeps a driver's compiled pipelines between processes. It only saves time, so it may fail quietly.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::{fs, path::Path};

/// Nothing ever leaves a driver's cache, so one that has grown past this starts again.
const LARGEST: usize = 64 << 20;

/// Drivers trust the bytes, so a file starts with their digest.
fn digest(bytes: &[u8]) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish().to_le_bytes()
}

/// What was saved, or nothing if the file is missing, damaged or too large.
pub(crate) fn load(path: &Path) -> Vec<u8> {
    let file = fs::read(path).unwrap_or_default();
    let whole = file.split_first_chunk().filter(|(head, rest)| rest.len() <= LARGEST && **head == digest(rest));
    whole.map_or(Vec::new(), |(_, rest)| rest.to_vec())
}

/// Replaces the file at once, since other processes may be reading it.
pub(crate) fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut draft = tensorite_files::Output::create(path)?;
    draft.write_all(&digest(bytes)).and_then(|()| draft.write_all(bytes))?;
    draft.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_counts_as_empty() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/pipelines");
        assert_eq!(load(&path), b"");
        save(&path, b"pipelines").unwrap();
        assert_eq!(load(&path), b"pipelines");
        let mut file = fs::read(&path).unwrap();
        file[10] ^= 1;
        for damaged in [&file[..], &file[..5]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(load(&path), b"");
        }
    }
}
