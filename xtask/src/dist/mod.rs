//! `cargo xtask dist`: the package, as a folder and as an archive.

mod archive;
pub(crate) mod layout;
mod portable;
mod static_library;

use crate::cargo::{self, Artifact, Workspace};
use anyhow::{Context, Result};
use std::{env::consts, fs};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// All that the package and the wheel hold. With one set of features for both, the second compiles nothing.
pub(crate) fn build(profile: &str) -> Result<(Workspace, Vec<Artifact>)> {
    portable::check()?;
    let workspace = Workspace::find()?;
    let mut packages = vec!["tensorite-cli", "tensorite-capi", "tensorite-python"];
    packages.extend(workspace.plugins.iter().map(String::as_str));
    cargo::build(&packages, profile).map(|artifacts| (workspace, artifacts))
}

pub(crate) fn run(profile: &str) -> Result<()> {
    let (workspace, artifacts) = build(profile)?;

    // Everything is made beside its place and then renamed, so nobody sees half a package.
    let drafts = tempfile::Builder::new().prefix(".dist").tempdir_in(&workspace.target)?;
    let [draft_folder, draft_archive, old] = ["folder", "archive", "old"].map(|name| drafts.path().join(name));
    let name = format!("tensorite-{VERSION}-{}-{}", consts::ARCH, consts::OS);
    layout::write(&draft_folder, &workspace.root, &artifacts)?;
    archive::write(&draft_archive, &draft_folder, &name).context("cannot write the archive")?;

    let (folder, archive) = (workspace.target.join("dist"), workspace.target.join(name + archive::SUFFIX));
    if folder.exists() {
        fs::rename(&folder, old).with_context(|| format!("cannot replace {}", folder.display()))?;
    }
    for (draft, place) in [(draft_folder, folder), (draft_archive, archive)] {
        fs::rename(draft, &place).with_context(|| format!("cannot write {}", place.display()))?;
        println!("{}", place.display());
    }
    Ok(())
}
