//! An open model: the parts, their metadata and their tensors.

use crate::header::{self, Entry, Header};
use crate::{Metadata, Tensor, limits, split::Place};
use memmap2::Mmap;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::{fmt, sync::OnceLock};
use tensorite_base::{Error, Result};

/// An open GGUF file, or all parts of a split one.
///
/// Opening reads and checks the header, and nothing else. The files must not change while they are open.
pub struct Gguf {
    version: u32,
    metadata: Metadata,
    parts: Vec<Part>,
    /// Each with the number of its part.
    tensors: Vec<(usize, Entry)>,
    places: HashMap<String, usize>,
}

impl Gguf {
    /// Opens a file. For a split model, name its first part. Errors start with the path.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::open_parts(path).map_err(|error| error.context(path.display()))
    }

    /// The header of one file that has not all arrived, and will have `len` bytes. For the hub's downloads.
    #[doc(hidden)]
    pub fn preview(path: &Path, len: u64) -> Result<Self> {
        let file = File::open(path)?;
        let Header { version, metadata, tensors } = header::read(BufReader::new(&file), len)?;
        let mut gguf = Self { version, metadata, parts: Vec::new(), tensors: Vec::new(), places: HashMap::new() };
        let map = OnceLock::from(Err(Error::invalid("the tensors have not arrived yet")));
        gguf.add(Part { path: path.to_owned(), file, map }, tensors)?;
        Ok(gguf)
    }

    fn open_parts(first: &Path) -> Result<Self> {
        let (part, Header { version, metadata, tensors }) = Part::open(first)?;
        let place = Place::of(&metadata)?;
        place.expect(Place { index: 0, ..place })?;
        let mut gguf = Self { version, metadata, parts: Vec::new(), tensors: Vec::new(), places: HashMap::new() };
        gguf.add(part, tensors)?;
        for wanted in (1..place.count).map(|index| Place { index, ..place }) {
            let path = wanted.path(first)?;
            let added = Part::open(&path).and_then(|(part, header)| {
                Place::of(&header.metadata)?.expect(wanted)?;
                gguf.add(part, header.tensors)
            });
            added.map_err(|error| error.context(format_args!("its part {}", path.display())))?;
        }
        match gguf.metadata.optional::<usize>("split.tensors.count")? {
            Some(count) if place.count > 1 && count != gguf.tensors.len() => {
                Err(Error::malformed(format!("the parts should hold {count} tensors, and hold {}", gguf.tensors.len())))
            }
            _ => Ok(gguf),
        }
    }

    fn add(&mut self, part: Part, tensors: Vec<Entry>) -> Result<()> {
        limits::check((self.tensors.len() + tensors.len()) as u64, limits::TENSORS, "tensors")?;
        for entry in tensors {
            if self.places.insert(entry.name.clone(), self.tensors.len()).is_some() {
                return Err(Error::malformed(format!("two tensors are named {:?}", entry.name)));
            }
            self.tensors.push((self.parts.len(), entry));
        }
        self.parts.push(part);
        Ok(())
    }

    /// The version of the format: 2 or 3.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The file, or all parts of a split model, by the paths that they were opened with.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.parts.iter().map(|part| part.path.as_path())
    }

    /// The keys and values; of a split model, its first part's.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensors of all parts, in order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = Tensor<'_>> + Clone {
        (0..self.tensors.len()).map(|place| self.at(place))
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        self.places.get(name).map(|&place| self.at(place))
    }

    fn at(&self, place: usize) -> Tensor<'_> {
        let (part, entry) = &self.tensors[place];
        Tensor { part: &self.parts[*part], entry }
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gguf({} keys, {} tensors)", self.metadata.iter().len(), self.tensors.len())
    }
}

/// One file.
pub(crate) struct Part {
    path: PathBuf,
    file: File,
    map: OnceLock<Result<Mmap>>,
}

impl Part {
    fn open(path: &Path) -> Result<(Self, Header)> {
        // Asked before opening, which would wait for ever on a pipe with no writer.
        let about = fs::metadata(path)?;
        if !about.is_file() {
            let what = if about.is_dir() { "a folder" } else { "a pipe or a device" };
            return Err(Error::invalid(format!("this is {what}, not a GGUF file")));
        }
        let file = File::open(path)?;
        // Read rather than mapped: the header's pages would stay resident beside what was parsed from them.
        let header = header::read(BufReader::with_capacity(1 << 16, &file), about.len())?;
        Ok((Self { path: path.to_owned(), file, map: OnceLock::new() }, header))
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        Ok(Self { path: self.path.clone(), file: self.file.try_clone()?, map: OnceLock::new() })
    }

    /// The whole file, mapped when first asked for.
    pub(crate) fn mapped(&self) -> Result<&[u8]> {
        #[allow(unsafe_code)]
        // SAFETY: the map is read-only and lives as long as `self`. No program can stop another from changing the file
        // under it, so `Gguf` documents that as a condition; `Writer` replaces files and never changes one in place.
        let map = self.map.get_or_init(|| Ok(unsafe { Mmap::map(&self.file) }?));
        map.as_deref().map_err(Error::clone)
    }

    #[cfg(unix)]
    pub(crate) fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::read_exact_at(&self.file, into, offset)
    }

    #[cfg(windows)]
    pub(crate) fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < into.len() {
            match std::os::windows::fs::FileExt::seek_read(&self.file, &mut into[done..], offset + done as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}
