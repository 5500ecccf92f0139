//! The archive that each system opens by itself. Everything in it lies under one folder.

use anyhow::Result;
use std::{fs::File, path::Path};
use walkdir::WalkDir;

pub(super) const SUFFIX: &str = if cfg!(windows) { ".zip" } else { ".tar.gz" };

/// Keeps symbolic links, and leaves out owners and dates.
#[cfg(unix)]
pub(super) fn write(archive: &Path, folder: &Path, top: &str) -> Result<()> {
    let mut tar = tar::Builder::new(flate2::write::GzEncoder::new(File::create(archive)?, Default::default()));
    tar.mode(tar::HeaderMode::Deterministic);
    tar.follow_symlinks(false);
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        tar.append_path_with_name(&path, Path::new(top).join(path.strip_prefix(folder)?))?;
    }
    Ok(tar.into_inner()?.finish()?.sync_all()?)
}

#[cfg(windows)]
pub(super) fn write(archive: &Path, folder: &Path, top: &str) -> Result<()> {
    let (mut zip, options) = (zip::ZipWriter::new(File::create(archive)?), zip::write::SimpleFileOptions::default());
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        if path.is_file() {
            zip.start_file_from_path(Path::new(top).join(path.strip_prefix(folder)?), options)?;
            std::io::copy(&mut File::open(path)?, &mut zip)?;
        }
    }
    Ok(zip.finish()?.sync_all()?)
}
