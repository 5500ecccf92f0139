//! A file that takes another's place when it is whole.
//!
//! Where Linux allows it, a draft has no name while it is written, so a process that is killed leaves nothing. Elsewhere,
//! and for the instant before it replaces a file, it has one of a few fixed names. Its writer locks it, so the next
//! writer of the same file knows an abandoned draft, and removes it.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// The most drafts of one file that may have a name at once.
const NAMES: usize = 16;

#[derive(Debug)]
pub(crate) struct Draft {
    pub(crate) file: File,
    name: Option<PathBuf>,
    target: PathBuf,
}

impl Draft {
    /// `target` is absolute, and no link.
    pub(crate) fn new(target: PathBuf) -> io::Result<Self> {
        Self::start(target, unnamed::create)
    }

    fn start(target: PathBuf, unnamed: fn(&Path, OpenOptions) -> Option<File>) -> io::Result<Self> {
        names(&target).for_each(|name| drop(remove_if_abandoned(&name)));
        // Renaming would replace even a file that its owner has made read-only.
        let old = target.exists().then(|| File::options().write(true).open(&target)?.metadata()).transpose()?;
        let mut options = File::options();
        options.write(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, if old.is_some() { 0o600 } else { 0o666 });

        let (file, name) = match unnamed(folder(&target), options.clone()) {
            Some(file) => (locked(file), None),
            None => claim(&target, |name| {
                let file = locked(options.create_new(true).open(name)?);
                // Until it was locked, another writer could take it for abandoned.
                if has_name(&file, name) { Ok(file) } else { Err(ErrorKind::AlreadyExists.into()) }
            })
            .map(|(file, name)| (file, Some(name)))?,
        };
        if let Some(old) = old {
            // Only root may give a file away, and some file systems have neither owners nor modes.
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, fchown};
                let _ =
                    fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid())));
            }
            let _ = file.set_permissions(old.permissions());
        }
        Ok(Self { file, name, target })
    }

    pub(crate) fn commit(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        if self.name.is_none() {
            self.name = Some(claim(&self.target, |name| unnamed::link(&self.file, name))?.1);
            // Btrfs does not sync a file that has no name.
            self.file.sync_all()?;
        }
        self.name.iter().try_for_each(|name| fs::rename(name, &self.target))?;
        self.name = None;
        // The file is in place even where folders cannot be synced.
        let _ = File::open(folder(&self.target)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.name.iter().for_each(|name| drop(fs::remove_file(name)));
    }
}

fn folder(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

fn names(target: &Path) -> impl Iterator<Item = PathBuf> {
    // Cut so that it fits in 255 bytes.
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    (0..NAMES).map(move |number| target.with_file_name(format!(".{name:.56}.tensorite-draft-{number}")))
}

/// Takes the first name that is free.
fn claim<T>(target: &Path, mut take: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, PathBuf)> {
    for name in names(target) {
        match take(&name) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            taken => return taken.map(|taken| (taken, name)),
        }
    }
    Err(io::Error::other(format!("it has {NAMES} hidden drafts already; remove them if nothing is writing it")))
}

/// On a file system with no locks, nobody can take one, and so no draft counts as abandoned.
fn locked(file: File) -> File {
    let _ = file.lock();
    file
}

fn has_name(file: &File, name: &Path) -> bool {
    let own = file.try_clone().and_then(same_file::Handle::from_file);
    own.is_ok_and(|own| same_file::Handle::from_path(name).is_ok_and(|named| own == named))
}

fn remove_if_abandoned(name: &Path) -> io::Result<()> {
    if name.symlink_metadata()?.is_file() {
        let file = File::options().write(true).open(name)?;
        if file.try_lock().is_ok() && has_name(&file, name) {
            fs::remove_file(name)?;
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
mod unnamed {
    use super::*;
    use rustix::fs::{AtFlags, CWD, OFlags, linkat};
    use std::os::{fd::AsRawFd, unix::fs::OpenOptionsExt};

    fn by_descriptor(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    pub(super) fn create(folder: &Path, mut options: OpenOptions) -> Option<File> {
        let file = options.custom_flags(OFlags::TMPFILE.bits() as i32).open(folder);
        file.ok().filter(|file| by_descriptor(file).exists())
    }

    pub(super) fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(linkat(CWD, by_descriptor(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::*;

    pub(super) fn create(_: &Path, _: OpenOptions) -> Option<File> {
        None
    }

    pub(super) fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[test]
    fn the_next_writer_removes_a_killed_one_s_draft_and_spares_a_live_one_s() {
        let folder = tempfile::tempdir().unwrap();
        let (target, count) = (folder.path().join("é".repeat(127)), || fs::read_dir(&folder).unwrap().count());
        let named = || Draft::start(target.clone(), |_, _| None).unwrap();
        let (mut live, mut killed) = (named(), named());
        // A killed process's files are closed, and nothing else happens.
        killed.name = None;
        drop(killed);
        assert_eq!(count(), 2);

        Draft::new(target.clone()).unwrap().commit().unwrap();
        assert_eq!(count(), 2);
        live.file.write_all(b"whole").unwrap();
        live.commit().unwrap();
        drop(named());
        assert_eq!((count(), fs::read(&target).unwrap()), (1, b"whole".into()));
    }
}
