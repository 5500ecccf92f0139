//! From a path to a plug-in's entry point, or to the reason why there is none.

use crate::abi::{ENTRY, Entry};
use crate::inspect::{Names, inspect, no_plugin};
use libloading::Library;
use std::{error::Error as _, fs, io, mem::ManuallyDrop, path::Path, path::PathBuf};
use tensorite_base::{Error, ErrorKind, Result, ensure};

/// # Safety
/// As [`Plugin::load`](crate::Plugin::load).
pub(crate) unsafe fn entry(path: &Path) -> Result<Entry> {
    let file = Inspected::new(path)?;
    if file.names.exports.is_some() && !file.is_plugin() {
        return Err(no_plugin());
    }
    // SAFETY: by the caller. The header gives the symbol this type, and the library stays.
    unsafe { file.open()?.get::<Entry>(ENTRY).map(|entry| *entry).map_err(|_| no_plugin()) }
}

/// A whole library for this machine, none of whose code has run.
pub struct Inspected {
    path: PathBuf,
    names: Names,
}

impl Inspected {
    /// The error says why the file is no such library.
    pub fn new(path: &Path) -> Result<Self> {
        let path = resolve(path)?;
        Ok(Self { names: inspect(&path)?, path })
    }

    /// The symbols that its sections list.
    pub fn exports(&self) -> &[String] {
        self.names.exports.as_deref().unwrap_or_default()
    }

    /// Whether Tensorite's entry point is among them.
    pub fn is_plugin(&self) -> bool {
        self.exports().iter().any(|export| export == ENTRY)
    }

    /// Loads it for the rest of the process's life.
    ///
    /// Unloading is never safe to do on a library's behalf. It may have started threads or registered exit handlers,
    /// and Rust's standard library leaves thread-local destructors on each thread that has called into it.
    ///
    /// # Safety
    /// This runs the library's code, which must be sound.
    pub unsafe fn open(&self) -> Result<ManuallyDrop<Library>> {
        // SAFETY: by the caller.
        unsafe { open(&self.path, &self.names.needed) }.map(ManuallyDrop::new)
    }
}

/// The real file. No system searches for an absolute path, and what a plug-in needs lies beside it, not beside a link.
fn resolve(path: &Path) -> Result<PathBuf> {
    let real = fs::canonicalize(path).map_err(|error| match fs::read_link(path) {
        Ok(target) if error.kind() == io::ErrorKind::NotFound => {
            Error::new(ErrorKind::Io, format!("it is a dangling link to {}", target.display()))
        }
        _ => error.into(),
    })?;
    let metadata = fs::metadata(&real)?;
    ensure!(!metadata.is_dir(), "it is a folder, not a library");
    // Opening a pipe would wait for ever.
    ensure!(metadata.is_file(), "it is not a regular file");
    Ok(real)
}

/// The system's own words.
fn reason(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}

fn missing(library: &str) -> Error {
    Error::unsupported(format!("it needs {library}, which was not found"))
}

#[cfg(unix)]
unsafe fn open(path: &Path, _needed: &[String]) -> Result<Library> {
    use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};
    // Bound lazily, a missing symbol would end the process at its first call.
    // SAFETY: by the caller of `Inspected::open`.
    unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map(Library::from).map_err(|error| {
        let reason = reason(&error).replace(&format!("{}: ", path.display()), "");
        // This is how glibc names a missing library. Other loaders name it too, in words that need no help.
        match reason.strip_suffix(": cannot open shared object file: No such file or directory") {
            Some(library) => missing(library),
            None => Error::unsupported(format!("the system cannot load it: {reason}")),
        }
    })
}

#[cfg(windows)]
unsafe fn open(path: &Path, needed: &[String]) -> Result<Library> {
    use libloading::os::windows::{self, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR};
    // What it needs is looked for beside it, beside the program and in the system, never in the current folder or in
    // `PATH`. `libloading` turns the system's error dialogs off during the call.
    let flags = LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
    // SAFETY: by the caller of `Inspected::open`.
    unsafe { windows::Library::load_with_flags(path, flags) }.map(Library::from).map_err(|error| {
        // Windows says that a module was not found, and not which. So look for each one that the plug-in names.
        let reason = reason(&error);
        let mut suspects = needed.iter().filter(|_| reason.ends_with("(os error 126)"));
        // SAFETY: loading the plug-in would have run these libraries too, and they stay as it would.
        let load = |name| unsafe { windows::Library::load_with_flags(name, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS) };
        match suspects.find(|&name| !path.with_file_name(name).exists() && load(name).map(ManuallyDrop::new).is_err()) {
            Some(library) => missing(library),
            None => Error::unsupported(format!("the system cannot load it: {reason}")),
        }
    })
}
