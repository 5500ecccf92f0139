//! Assembles files without the crate's writer, so that they can be anything.

use std::fs;
use tempfile::TempDir;
use tensorite_base::Result;
use tensorite_gguf::Gguf;

pub(crate) const F32: u32 = 0;

pub(crate) fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The start of an array: the type of its items, and their count.
pub(crate) fn array(item_type: u32, count: u64) -> Vec<u8> {
    [&item_type.to_le_bytes()[..], &count.to_le_bytes()].concat()
}

#[derive(Clone)]
pub(crate) struct Raw {
    pub(crate) version: u32,
    alignment: usize,
    keys: Vec<Vec<u8>>,
    table: Vec<Vec<u8>>,
    data: Vec<u8>,
}

impl Raw {
    pub(crate) fn new() -> Self {
        Self { version: 3, alignment: 32, keys: Vec::new(), table: Vec::new(), data: Vec::new() }
    }

    pub(crate) fn key(mut self, name: &str, ty: u32, value: &[u8]) -> Self {
        self.keys.push([&text(name), &ty.to_le_bytes()[..], value].concat());
        self
    }

    pub(crate) fn number(self, name: &str, value: u32) -> Self {
        self.key(name, 4, &value.to_le_bytes())
    }

    pub(crate) fn aligned(self, alignment: u32) -> Self {
        Self { alignment: alignment as usize, ..self.number("general.alignment", alignment) }
    }

    pub(crate) fn part(self, index: u16, count: u16, tensors: i32) -> Self {
        let raw = self.key("split.no", 2, &index.to_le_bytes()).key("split.count", 2, &count.to_le_bytes());
        raw.key("split.tensors.count", 5, &tensors.to_le_bytes())
    }

    /// `lengths` are in the file's order, innermost first.
    pub(crate) fn tensor(mut self, name: &str, lengths: &[u64], ty: u32, bytes: &[u8]) -> Self {
        let offset = self.data.len().next_multiple_of(self.alignment);
        self.data.resize(offset, 0);
        self.data.extend(bytes);
        self.row(name, lengths, ty, offset as u64)
    }

    pub(crate) fn row(mut self, name: &str, lengths: &[u64], ty: u32, offset: u64) -> Self {
        let mut row = text(name);
        row.extend((lengths.len() as u32).to_le_bytes());
        row.extend(lengths.iter().flat_map(|len| len.to_le_bytes()));
        self.table.push([&row, &ty.to_le_bytes()[..], &offset.to_le_bytes()].concat());
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let counts = [self.table.len(), self.keys.len()].map(|count| (count as u64).to_le_bytes()).concat();
        let mut file =
            [b"GGUF", &self.version.to_le_bytes()[..], &counts, &self.keys.concat(), &self.table.concat()].concat();
        file.resize(file.len().next_multiple_of(self.alignment), 0);
        [file, self.data.clone()].concat()
    }

    /// Some keys and two tensors.
    pub(crate) fn sample(self) -> Self {
        self.key("name", 8, &text("sample"))
            .key("tokens", 9, &[array(8, 3), text("a"), text(""), text("жук")].concat())
            .key("nested", 9, &[array(9, 2), array(0, 2), vec![1, 2], array(7, 1), vec![1]].concat())
            .tensor("first", &[3, 1], F32, &[1; 12])
            .tensor("second", &[32, 2], 8, &[2; 68])
    }
}

pub(crate) fn open(bytes: &[u8]) -> Result<Gguf> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("m.gguf"), bytes)?;
    Gguf::open(folder.path().join("m.gguf"))
}

/// Each tensor's name, type, shape and bytes.
pub(crate) fn contents(gguf: &Gguf) -> Vec<(String, Vec<u8>)> {
    gguf.tensors().map(|tensor| (format!("{tensor:?}"), tensor.bytes().unwrap().to_vec())).collect()
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
