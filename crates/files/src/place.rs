//! Where a path leads.

use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};

/// Linux follows as many.
const MOST_LINKS: usize = 40;

/// What writing to a path would write to.
#[derive(PartialEq)]
pub(crate) enum Place {
    /// A regular file, or the place for a new one, with every link resolved.
    File(PathBuf),
    /// Our own standard output, whatever it was sent to.
    StandardOutput,
    /// A device, a pipe, or another file that is named by its descriptor.
    Stream,
}

impl Place {
    /// Follows links by hand, since the last may dangle.
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        let mut path = Path::new(".").join(path);
        for _ in 0..MOST_LINKS {
            let ends_as_folder = path.to_string_lossy().trim_end_matches('.').ends_with(path::is_separator);
            let (Some(folder), Some(name), false) = (path.parent(), path.file_name(), ends_as_folder || path.is_dir())
            else {
                return Err(io::Error::new(ErrorKind::IsADirectory, "this names a folder, not a file"));
            };
            if !folder.is_dir() {
                return Err(io::Error::new(ErrorKind::NotFound, "its folder does not exist"));
            }
            let folder = folder.canonicalize()?;
            if folder == Path::new("/dev/fd") || (folder.starts_with("/proc") && folder.ends_with("fd")) {
                let is_own = Path::new("/dev/fd").canonicalize().is_ok_and(|own| own == folder);
                return Ok(if is_own && name == "1" { Self::StandardOutput } else { Self::Stream });
            }
            match path.read_link() {
                Ok(target) => path = folder.join(target),
                Err(_) if path.exists() && !path.is_file() => return Ok(Self::Stream),
                Err(_) => return Ok(Self::File(folder.join(name))),
            }
        }
        Err(io::Error::other("its links form a loop"))
    }
}

/// Whether a path is a device, a pipe or an open descriptor, which is written to as it is and cannot be replaced.
pub fn is_stream(path: &Path) -> bool {
    matches!(Place::of(path), Ok(Place::StandardOutput | Place::Stream))
}

/// Whether two paths lead to one regular file, through any links and hard links, or to the place for one.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    // Comparing opens both, and opening a pipe would wait.
    if a.is_file() && b.is_file() && same_file::is_same_file(a, b).unwrap_or(false) {
        return true;
    }
    matches!((Place::of(a), Place::of(b)), (Ok(a @ Place::File(_)), Ok(b)) if a == b)
}
