//! A file that appears whole or not at all.

use crate::{draft::Draft, place::Place};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

/// A file that is being written. It appears, whole, only when [`finish`](Self::finish) succeeds; until then, what was
/// there stays.
///
/// Links are followed, even to a file that does not exist yet. A file that is replaced keeps its permissions, and one
/// that is read-only is refused. A [stream](crate::is_stream) gets the bytes as they come.
#[derive(Debug)]
pub struct Output(BufWriter<Sink>);

#[derive(Debug)]
enum Sink {
    Draft(Draft),
    Stream(File),
}

impl Output {
    /// Starts the file.
    pub fn create(path: &Path) -> io::Result<Self> {
        let sink = match Place::of(path)? {
            Place::File(target) => Sink::Draft(Draft::new(target)?),
            // The same descriptor, so that what is written before and after stays in order.
            #[cfg(unix)]
            Place::StandardOutput => Sink::Stream(std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned()?.into()),
            _ => Sink::Stream(File::options().append(path.is_file()).write(true).open(path)?),
        };
        Ok(Self(BufWriter::new(sink)))
    }

    /// Fails if the file could not be started. For asking before the work that fills it.
    pub fn check(path: &Path) -> io::Result<()> {
        match Place::of(path)? {
            Place::File(target) => Draft::new(target).map(drop),
            // Opening and closing a pipe would end its reader's input.
            Place::StandardOutput | Place::Stream => path.metadata().map(drop),
        }
    }

    /// Puts the file in its place.
    pub fn finish(self) -> io::Result<()> {
        match self.0.into_inner()? {
            Sink::Draft(draft) => draft.commit(),
            Sink::Stream(_) => Ok(()),
        }
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (Self::Draft(Draft { file, .. }) | Self::Stream(file)) = self;
        file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
