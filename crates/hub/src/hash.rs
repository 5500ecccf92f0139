//! Checks a file against its hash, and remembers that it passed so that the next start need not read it.

use crate::{
    Observer,
    disk::{at, delete, read_record, size, write_record},
};
use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    path::Path,
    time::{Duration, UNIX_EPOCH},
};
use tensorite_base::Result;

/// Smaller files are hashed before a progress bar could be read.
const WORTH_A_BAR: u64 = 1 << 30;

/// How far the cache is trusted.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Care {
    /// A cached commit will do, and a file that has passed is good until it is written to.
    Usual,
    /// Only the newest commit will do, and every file is read.
    Thorough,
}

/// A file's SHA-256 if the hub keeps it in LFS, or else its git blob id. It is also the file's name in the cache.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Hash(String);

impl TryFrom<String> for Hash {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a hash")
    }
}

impl Hash {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        crate::name::is_commit(text).then(|| Self(text.to_ascii_lowercase()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn sha256(path: &Path, observer: &dyn Observer) -> Result<Self> {
        Self::finish(Context::new(&SHA256), path, observer)
    }

    /// Whether the file is there and has this hash.
    pub(crate) fn matches(&self, path: &Path, observer: &dyn Observer) -> Result<bool> {
        let mut context = Context::new(&SHA256);
        if self.0.len() == 2 * SHA1_FOR_LEGACY_USE_ONLY.output_len() {
            context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            context.update(format!("blob {}\0", size(path)).as_bytes());
        }
        Ok(path.is_file() && Self::finish(context, path, observer)? == *self)
    }

    fn finish(mut context: Context, path: &Path, observer: &dyn Observer) -> Result<Self> {
        let (mut done, total) = (0, size(path));
        let progress = (total >= WORTH_A_BAR).then(|| observer.task("Checking the weights"));
        let mut file = BufReader::with_capacity(1 << 18, File::open(path).map_err(at(path))?);
        while let piece @ [_, ..] = file.fill_buf().map_err(at(path))? {
            let len = piece.len();
            context.update(piece);
            file.consume(len);
            done += len as u64;
            progress.iter().for_each(|progress| progress(done, total));
        }
        Ok(Self(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()))
    }
}

/// What the file system says of a file. Any write changes it.
#[derive(PartialEq, Hash, Serialize, Deserialize)]
pub(crate) struct State {
    size: u64,
    modified: Duration,
    /// Unix's `ctime`, which no program can set back.
    changed: (i64, i64),
}

impl State {
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        #[cfg(unix)]
        let changed = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let changed = (0, 0);
        let modified = metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        Ok(Self { size: metadata.len(), modified, changed })
    }

    /// Whether this could be a copy of the other, as in an archive or a container's image.
    fn resembles(&self, other: &Self) -> bool {
        (self.size, self.modified.as_secs()) == (other.size, other.modified.as_secs())
    }
}

/// The record that a file had a hash while it had a state.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) hash: Hash,
    state: State,
}

impl Stamp {
    pub(crate) fn write(stamp: &Path, path: &Path, hash: &Hash) -> Result<()> {
        write_record(stamp, &Self { hash: hash.clone(), state: State::of(path).map_err(at(path))? })
    }

    /// Whether the file is there and has this hash, by its stamp if that still holds.
    pub(crate) fn verify(stamp: &Path, path: &Path, hash: &Hash, care: Care, observer: &dyn Observer) -> Result<bool> {
        let Ok(state) = State::of(path) else { return Ok(false) };
        // A cache that was copied and is read-only cannot be stamped anew, and would be read whole at every start.
        let is_read_only = || File::options().append(true).open(stamp).is_err();
        let holds =
            |old: Self| old.hash == *hash && (old.state == state || old.state.resembles(&state) && is_read_only());
        if care == Care::Usual && read_record(stamp).is_some_and(holds) {
            return Ok(true);
        }
        let matches = hash.matches(path, observer)?;
        // A stamp only saves time, so it is no failure if it cannot be written.
        let _ =
            if matches { write_record(stamp, &Self { hash: hash.clone(), state }) } else { delete(stamp).map(drop) };
        Ok(matches)
    }
}
