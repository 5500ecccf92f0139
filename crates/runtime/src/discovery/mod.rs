//! Finding plug-ins and loading them into a registry.

mod gpus;
mod location;

use crate::registry::{Candidate, Precedence};
use crate::{Origin, Registry};
use std::env::{self, consts};
use std::path::{self, Path, PathBuf};
use std::{collections::HashSet, fs, io};
use tensorite_base::{Error, Result};
use tensorite_ggml::Imported;
use tensorite_plugin::Plugin;

const PATH_VARIABLE: &str = "TENSORITE_BACKEND_PATH";

impl Registry {
    /// Loads the plug-ins that are installed with this program or named in the environment.
    pub fn discover(&mut self) {
        let mut search = Search::new(self);
        let variable = env::var_os(PATH_VARIABLE).unwrap_or_default();
        // To a shell, an empty entry would be the current folder.
        for entry in env::split_paths(&variable).filter(|entry| !entry.as_os_str().is_empty()) {
            match fs::metadata(&entry) {
                Ok(found) if found.is_dir() => search.folder(&entry, is_library, Precedence::Named),
                Ok(_) => search.file(&entry, Precedence::Named),
                Err(error) => search.fault(&entry, Error::from(error).context(format!("named in {PATH_VARIABLE}"))),
            }
        }
        for home in location::homes() {
            search.folder(&home, is_named_as_plugin, Precedence::Found);
            let dedicated = home.parent().unwrap_or(&home).join("lib").join("tensorite");
            if dedicated.is_dir() {
                search.folder(&dedicated, is_library, Precedence::Found);
            }
        }
        search.finish();
    }

    /// Loads one plug-in, or one back-end library of ggml 1.0.
    ///
    /// # Safety
    ///
    /// This runs the file's code, which must be sound and keep to the plug-in ABI, or to ggml's.
    pub unsafe fn load(&mut self, file: impl AsRef<Path>) -> Result<()> {
        let file = real(file.as_ref());
        let origin = Origin::File(file.clone());
        if !self.reconsider(&origin) {
            return Ok(());
        }
        // SAFETY: the caller vouches for the file.
        let outcome = unsafe { open(&file, Precedence::Named) }.and_then(|candidate| self.admit(&candidate));
        outcome.inspect_err(|error| self.skip(origin, error)).map_err(|error| error.context(file.display()))
    }

    /// Loads every library of a folder that is kept for plug-ins.
    ///
    /// # Safety
    ///
    /// As for [`load`](Self::load), for each file whose name ends as the system's libraries do.
    pub unsafe fn load_folder(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let files = list(folder, is_library).map_err(|error| Error::from(error).context(folder.display()))?;
        let mut search = Search::new(self);
        files.iter().for_each(|file| search.file(file, Precedence::Named));
        search.finish();
        Ok(())
    }
}

/// Opens files that are trusted, and admits them together, so that only the winners are asked for their devices.
struct Search<'a> {
    registry: &'a mut Registry,
    seen: HashSet<PathBuf>,
    candidates: Vec<Candidate>,
}

impl<'a> Search<'a> {
    fn new(registry: &'a mut Registry) -> Self {
        Self { registry, seen: HashSet::new(), candidates: Vec::new() }
    }

    fn folder(&mut self, folder: &Path, is_wanted: fn(&Path) -> bool, precedence: Precedence) {
        match list(folder, is_wanted) {
            Ok(files) => files.iter().for_each(|file| self.file(file, precedence)),
            Err(error) => self.fault(folder, Error::from(error).context("cannot list the folder")),
        }
    }

    fn file(&mut self, file: &Path, precedence: Precedence) {
        let Some(file) = self.first_sight(file) else { return };
        // SAFETY: the user installed or named the file, or the caller of `load_folder` vouches for it.
        match unsafe { open(&file, precedence) } {
            Ok(candidate) => self.candidates.push(candidate),
            Err(error) => self.registry.skip(Origin::File(file), &error),
        }
    }

    fn fault(&mut self, path: &Path, error: Error) {
        if let Some(path) = self.first_sight(path) {
            self.registry.skip(Origin::File(path), &error);
        }
    }

    /// The real path, unless this search has met it or the registry is using it.
    fn first_sight(&mut self, path: &Path) -> Option<PathBuf> {
        let path = real(path);
        (self.seen.insert(path.clone()) && self.registry.reconsider(&Origin::File(path.clone()))).then_some(path)
    }

    fn finish(self) {
        self.registry.admit_all(self.candidates);
    }
}

/// # Safety
///
/// As for [`Registry::load`].
unsafe fn open(file: &Path, precedence: Precedence) -> Result<Candidate> {
    let origin = Origin::File(file.to_owned());
    // SAFETY: the caller's promise.
    unsafe {
        Ok(match Imported::load(file)? {
            Some(imported) => Candidate::new(imported, origin, precedence),
            None => Candidate::new(Plugin::load(file)?, origin, precedence),
        })
    }
}

/// The one name that all paths to a file share. A path that leads nowhere stays as it is, to be reported.
fn real(path: &Path) -> PathBuf {
    dunce::canonicalize(path).or_else(|_| path::absolute(path)).unwrap_or_else(|_| path.to_owned())
}

/// Goes by names alone, so that a dangling link is tried and reported like any other file.
fn list(folder: &Path, is_wanted: fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(real(folder))?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| is_wanted(file));
    files.sort();
    Ok(files)
}

/// What is tried in a folder that is kept for plug-ins.
fn is_library(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(consts::DLL_EXTENSION))
}

/// What is tried in a folder such as `/usr/lib`, where opening a stranger would run its code.
fn is_named_as_plugin(file: &Path) -> bool {
    let prefix = format!("{}tensorite_", consts::DLL_PREFIX);
    is_library(file) && file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}
