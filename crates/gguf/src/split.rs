//! Models in several files, named `STEM-00001-of-00003.gguf` and so on.
//!
//! Each part is a GGUF file with some of the tensors. The first has the model's metadata.

use crate::{Metadata, limits};
use std::path::{Path, PathBuf};
use tensorite_base::{Error, Result};

/// A file's place among the parts of its model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Place {
    /// From 0.
    pub(crate) index: u64,
    pub(crate) count: u64,
}

impl Place {
    pub(crate) fn of(metadata: &Metadata) -> Result<Self> {
        // A file that was merged from parts keeps the key, with a count of 0.
        let count = metadata.optional("split.count")?.unwrap_or(0u64).max(1);
        limits::check(count, limits::PARTS, "parts")?;
        let index = if count == 1 { 0 } else { metadata.require::<u16>("split.no")?.into() };
        Ok(Self { index, count })
    }

    fn suffix(self) -> String {
        format!("-{:05}-of-{:05}.gguf", self.index + 1, self.count)
    }

    /// Where this part should be, given the first.
    pub(crate) fn path(self, first: &Path) -> Result<PathBuf> {
        let suffix = Self { index: 0, ..self }.suffix();
        let beside = |first: &Path| {
            let stem = first.file_name()?.to_str()?.strip_suffix(&suffix)?;
            Some(first.with_file_name(stem.to_owned() + &self.suffix()))
        };
        // The telling name may be a link's, as in a download cache, or its target's.
        let mut places = [beside(first), beside(&first.canonicalize()?)].into_iter().flatten();
        places.clone().find(|path| path.exists()).or_else(|| places.next()).ok_or_else(|| {
            let count = self.count;
            Error::invalid(format!(
                "this is the first of {count} parts; to find the rest, its name must end in {suffix}"
            ))
        })
    }

    pub(crate) fn expect(self, wanted: Self) -> Result<()> {
        let found = format!("this is part {} of {}", self.index + 1, self.count);
        match wanted.index {
            _ if self == wanted => Ok(()),
            0 => Err(Error::invalid(format!("{found}; name the first, which ends in {}", wanted.suffix()))),
            index => Err(Error::malformed(format!("{found}, not part {} of {}", index + 1, wanted.count))),
        }
    }
}
