//! What the caches ask of the file system. Errors name the path.

use crate::Observer;
use serde::{Serialize, de::DeserializeOwned};
use std::{
    fs::{self, File, TryLockError},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    io::{self, Write},
    path::{Component, Path, PathBuf},
};
use tensorite_base::{Error, Result};
use tensorite_files::Output;
use walkdir::WalkDir;

pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::from(error).context(path.display())
}

/// Whether a name from a user or a server, joined to a folder, is something inside that folder.
pub(crate) fn is_inside(name: &str) -> bool {
    let mut parts = Path::new(name).components();
    !name.split('/').any(|part| ["", "."].contains(&part)) && parts.all(|part| matches!(part, Component::Normal(_)))
}

/// A name for a value, for use in the cache.
pub(crate) fn digest(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(value))
}

pub(crate) fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).map_err(at(folder)))
}

/// A record that is missing or damaged is none, and gets made again.
pub(crate) fn read_record<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

pub(crate) fn write_record(path: &Path, record: &impl Serialize) -> Result<()> {
    write(path, &serde_json::to_vec(record).map_err(io::Error::from)?)
}

pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    make_parent(path)?;
    Output::create(path).and_then(|mut out| out.write_all(bytes).and_then(|()| out.finish())).map_err(at(path))
}

/// The names in a folder, in order. A folder that is missing has none.
pub(crate) fn names(folder: &Path) -> Vec<String> {
    let entries = WalkDir::new(folder).min_depth(1).max_depth(1).sort_by_file_name().into_iter().flatten();
    entries.filter_map(|entry| Some(entry.file_name().to_str()?.to_owned())).collect()
}

/// The files and links at any depth, in order, by their names as a repository writes them.
pub(crate) fn files(folder: &Path) -> Vec<String> {
    let entries = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter().flatten();
    let name = |path: PathBuf| Some(path.strip_prefix(folder).ok()?.to_str()?.replace(std::path::MAIN_SEPARATOR, "/"));
    entries.filter(|entry| !entry.file_type().is_dir()).filter_map(|entry| name(entry.into_path())).collect()
}

pub(crate) fn size(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

/// Deletes a file or a link, if it is there, and gives the bytes that it held.
pub(crate) fn delete(path: &Path) -> Result<u64> {
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(0) };
    fs::remove_file(path).map_err(at(path))?;
    Ok(if metadata.is_file() { metadata.len() } else { 0 })
}

/// Deletes a folder, if it is there, and gives the bytes that it held. Links are not followed.
pub(crate) fn delete_folder(folder: &Path) -> Result<u64> {
    let bytes = files(folder).iter().map(|name| delete(&folder.join(name))).sum();
    prune(folder);
    bytes
}

/// Deletes the empty folders in a folder, and then that folder if it is empty.
pub(crate) fn prune(folder: &Path) {
    for entry in WalkDir::new(folder).contents_first(true).into_iter().flatten().filter(|it| it.file_type().is_dir()) {
        let _ = fs::remove_dir(entry.path());
    }
}

/// Keeps other processes out until the result is dropped.
pub(crate) fn lock(path: &Path, observer: &dyn Observer) -> Result<File> {
    make_parent(path)?;
    let file = File::options().create(true).append(true).open(path).map_err(at(path))?;
    // Some clusters' file systems have no locks. There the hashes catch what two writers spoil.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        observer.note("Waiting for another process that is at work on this model");
        file.lock().map_err(at(path))?;
    }
    Ok(file)
}
