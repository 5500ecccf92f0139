//! What goes where in the package.

use super::VERSION;
use super::static_library::{self, SYSTEM_LIBRARIES};
use crate::cargo::Artifact;
use anyhow::{Context, Result};
use std::collections::BTreeSet;
use std::env::consts::{DLL_SUFFIX, EXE_SUFFIX};
use std::path::{Path, PathBuf};
use std::{fmt::Write, fs};

/// With the name before it, because an import library ends in `.dll.a` or `.dll.lib`.
const ARCHIVE_SUFFIX: &str = if cfg!(target_env = "msvc") { "tensorite.lib" } else { "tensorite.a" };

/// Fills `package` from the checkout at `root` and from what was built of it.
pub(super) fn write(package: &Path, root: &Path, artifacts: &[Artifact]) -> Result<()> {
    for folder in ["bin", "include", "lib/pkgconfig", "lib/tensorite"] {
        fs::create_dir_all(package.join(folder))?;
    }
    for artifact in artifacts.iter().filter(|it| is_ours(it, root)) {
        match (&*artifact.kind, &*artifact.name) {
            ("bin", _) => install_in(&package.join("bin"), file(artifact, EXE_SUFFIX)?)?,
            ("cdylib" | "staticlib", "libtensorite") => {
                install_library(package, artifact)?;
                let (header, to) = (fs::read_to_string(root.join("include/tensorite.h"))?, static_library::NAME);
                static_library::install(file(artifact, ARCHIVE_SUFFIX)?, &header, &package.join("lib").join(to))?;
            }
            ("cdylib", _) if is_plugin(artifact, root) => {
                install_in(&package.join("lib/tensorite"), file(artifact, DLL_SUFFIX)?)?
            }
            _ => {}
        }
    }
    for name in ["include/tensorite.h", "include/tensorite_backend.h", "LICENSE-APACHE", "LICENSE-MIT"] {
        copy(&root.join(name), &package.join(name))?;
    }
    write_pkg_config(&package.join("lib/pkgconfig"))?;
    Ok(fs::write(package.join("LICENSE-THIRD-PARTY"), notices(artifacts, root)?)?)
}

/// A linker takes the shared library for `-ltensorite` even after `pkg-config --static`, so the archive has a file too.
fn write_pkg_config(folder: &Path) -> Result<()> {
    let template = include_str!("../../../crates/capi/tensorite.pc.in").replace("@VERSION@", VERSION);
    let archive = format!("${{libdir}}/{} {SYSTEM_LIBRARIES}", static_library::NAME);
    for (name, libraries, private) in
        [("tensorite.pc", "-L${libdir} -ltensorite", SYSTEM_LIBRARIES), ("tensorite-static.pc", &archive, "")]
    {
        fs::write(folder.join(name), template.replace("@LIBS@", libraries).replace("@PRIVATE@", private))?;
    }
    Ok(())
}

/// Cargo's home or a folder of vendored crates may lie in the checkout too.
pub(crate) fn is_ours(artifact: &Artifact, root: &Path) -> bool {
    ["crates", "backends"].iter().any(|folder| artifact.source.starts_with(root.join(folder)))
}

pub(crate) fn is_plugin(artifact: &Artifact, root: &Path) -> bool {
    artifact.kind == "cdylib" && artifact.source.starts_with(root.join("backends"))
}

pub(crate) fn file<'a>(artifact: &'a Artifact, suffix: &str) -> Result<&'a Path> {
    let found = artifact.files.iter().find(|file| file.to_string_lossy().ends_with(suffix));
    found.map(PathBuf::as_path).with_context(|| format!("cargo built no {suffix} file for {}", artifact.name))
}

/// The file has the name that `crates/capi/build.rs` wrote into it, and the linker finds it through a link.
#[cfg(unix)]
fn install_library(package: &Path, library: &Artifact) -> Result<()> {
    let name = if cfg!(target_vendor = "apple") { "libtensorite.0.dylib" } else { "libtensorite.so.0" };
    install(file(library, DLL_SUFFIX)?, &package.join("lib").join(name))?;
    Ok(std::os::unix::fs::symlink(name, package.join(format!("lib/libtensorite{DLL_SUFFIX}")))?)
}

/// The DLL goes with the programs, and the linker finds it through its import library.
#[cfg(windows)]
fn install_library(package: &Path, library: &Artifact) -> Result<()> {
    let (suffix, name) =
        if cfg!(target_env = "msvc") { (".dll.lib", "tensorite.lib") } else { (".dll.a", "libtensorite.dll.a") };
    install_in(&package.join("bin"), file(library, DLL_SUFFIX)?)?;
    copy(file(library, suffix)?, &package.join("lib").join(name))
}

pub(crate) fn install_in(folder: &Path, binary: &Path) -> Result<()> {
    install(binary, &folder.join(binary.file_name().unwrap_or_default()))
}

/// Strips the copy, because cargo's own `strip` setting would compile everything again. MSVC keeps symbols apart.
pub(crate) fn install(binary: &Path, to: &Path) -> Result<()> {
    copy(binary, to)?;
    if !cfg!(target_env = "msvc") {
        let flag = if cfg!(target_vendor = "apple") { "-x" } else { "--strip-unneeded" };
        crate::output_of(std::process::Command::new("strip").arg(flag).arg(to))?;
    }
    Ok(())
}

pub(crate) fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

/// The licence files of the crates that are not ours, which ask to travel with binaries.
pub(crate) fn notices(artifacts: &[Artifact], root: &Path) -> Result<String> {
    let crates = BTreeSet::from_iter(artifacts.iter().filter(|it| !is_ours(it, root)).map(|it| &it.source));
    let mut text = "Tensorite is built with these crates, under their own licences.\n".to_owned();
    for folder in crates {
        writeln!(text, "\n======== {}", folder.file_name().unwrap_or_default().display())?;
        let names: BTreeSet<_> = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
        for name in names {
            let (file, upper) = (folder.join(&name), name.to_string_lossy().to_uppercase());
            if ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| upper.starts_with(start))
                && file.is_file()
            {
                writeln!(text, "\n-------- {}\n\n{}", name.display(), String::from_utf8_lossy(&fs::read(file)?))?;
            }
        }
    }
    Ok(text)
}
