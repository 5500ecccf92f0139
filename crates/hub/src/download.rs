//! Downloads one file into the cache. It resumes, and the file takes its place only when it has the hub's hash.

use crate::{
    Observer,
    client::{Client, Failure},
    disk::{self, at},
    hash::Stamp,
    repository::{Blob, Repository},
};
use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};
use tensorite_base::ErrorKind;
use tensorite_gguf::Gguf;

/// Smaller files arrive before a progress bar could be read.
const WORTH_A_BAR: u64 = 1 << 22;
/// A try that gains less counts as failed. A server that only sends an error page must not be asked for ever.
const PROGRESS: u64 = 1 << 20;
/// A GGUF file's header is looked for each time the download has doubled, from the first size up to the second.
const HEADER_BYTES: (u64, u64) = (1 << 16, 1 << 27);

pub(crate) struct Download<'a> {
    pub(crate) client: &'a Client<'a>,
    pub(crate) repository: &'a Repository,
    pub(crate) commit: &'a str,
    pub(crate) name: &'a str,
    pub(crate) blob: &'a Blob,
    /// Whether the file starts a GGUF model, which the observer may turn down.
    pub(crate) has_header: bool,
    pub(crate) observer: &'a dyn Observer,
}

impl Download<'_> {
    /// The caller holds the repository's lock.
    pub(crate) fn run(&self) -> Result<(), Failure> {
        let (partial, hash) = (self.partial(), &self.blob.hash);
        for outdated in self.repository.partials(Some(self.name)).iter().filter(|path| **path != partial) {
            disk::delete(outdated)?;
        }
        disk::make_parent(&partial)?;
        let result = self.client.retry(&|| disk::size(&partial) / PROGRESS, || {
            self.fill(&partial)?;
            if hash.matches(&partial, self.observer)? {
                Ok(())
            } else {
                self.discard("what arrived has the wrong hash")
            }
        });
        if result.is_err() && disk::size(&partial) == 0 {
            disk::delete(&partial)?;
        }
        result?;
        let blob = self.repository.blob(hash);
        fs::rename(&partial, &blob).map_err(at(&blob))?;
        let _ = Stamp::write(&self.repository.stamp(hash), &blob, hash);
        Ok(())
    }

    fn partial(&self) -> PathBuf {
        self.repository.partial(self.name, &self.blob.hash)
    }

    fn discard(&self, problem: &str) -> Result<(), Failure> {
        disk::delete(&self.partial())?;
        Err(Failure::passing(problem))
    }

    /// One try at the bytes that the partial file lacks.
    fn fill(&self, partial: &Path) -> Result<(), Failure> {
        let total = self.blob.size;
        let from = total.map_or(0, |total| disk::size(partial).min(total));
        let mut file = File::options().create(true).append(true).open(partial).map_err(at(partial))?;
        if disk::size(partial) > from {
            File::options().write(true).open(partial).and_then(|file| file.set_len(from)).map_err(at(partial))?;
        }
        if Some(from) == total {
            return Ok(());
        }

        let shown = Path::new(self.name).file_name().unwrap_or_default().display();
        let bar = (total >= Some(WORTH_A_BAR)).then(|| self.observer.task(&format!("Downloading {shown}")));
        let (mut done, mut next_look) = (from, Some(HEADER_BYTES.0).filter(|_| self.has_header));
        let range = total.filter(|_| from > 0).map(|total| from..total);
        self.client.stream(self.commit, self.name, range, |piece, announced| {
            done += piece.len() as u64;
            if let (Some(total), Some(length)) = (total, announced)
                && ![total, total - from].contains(&length)
            {
                return Err(Failure::passing(format!("the server offers {length} bytes for a file of {total}")));
            }
            // This is also how a server shows that it sends no ranges.
            if total.is_some_and(|total| done > total) {
                return self.discard("the server sent more than the file holds");
            }
            file.write_all(piece).map_err(at(partial))?;
            let Some(total) = total else { return Ok(()) };
            bar.iter().for_each(|bar| bar(done, total));
            if next_look.is_some_and(|at| done >= at) {
                next_look = Some(2 * done).filter(|&at| at <= HEADER_BYTES.1);
                next_look = if self.shows_header(partial, total)? { None } else { next_look };
            }
            Ok(())
        })?;
        match total {
            Some(total) if done < total => Err(Failure::passing(format!("cut short at {done} of {total} bytes"))),
            _ => Ok(file.sync_all().map_err(at(partial))?),
        }
    }

    /// Shows the observer the header, if all of it has arrived.
    fn shows_header(&self, partial: &Path, total: u64) -> Result<bool, Failure> {
        match Gguf::preview(partial, total).map(|gguf| self.observer.accept(gguf.metadata(), Some(&gguf))) {
            Err(error) | Ok(Err(error)) if error.kind() == ErrorKind::Unsupported => {
                disk::delete(partial)?;
                Err(error.into())
            }
            // Other errors may only mean that the header is not whole yet, or that a tensor is in a later part.
            seen => Ok(seen.is_ok()),
        }
    }
}
