//! Asking cargo what there is, and having it built.

use crate::output_of;
use anyhow::{Context, Result};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::{env, process::Command};

/// The workspace that cargo finds from the current folder.
pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    pub(crate) target: PathBuf,
    /// The packages in `backends/*/plugin`, less those with `dist = false` under `[package.metadata.tensorite]`.
    pub(crate) plugins: Vec<String>,
}

/// What cargo made of one library or program, ours or a dependency.
pub(crate) struct Artifact {
    /// The folder of its package.
    pub(crate) source: PathBuf,
    /// The name of its target.
    pub(crate) name: String,
    /// Such as `bin` or `cdylib`.
    pub(crate) kind: String,
    pub(crate) files: Vec<PathBuf>,
}

impl Workspace {
    pub(crate) fn find() -> Result<Self> {
        let metadata = output_of(cargo().args(["metadata", "--no-deps", "--format-version", "1"]))?;
        Self::from_metadata(&serde_json::from_str(&metadata)?).context("cannot understand cargo's metadata")
    }

    fn from_metadata(metadata: &Value) -> Option<Self> {
        let (root, target) = (path(&metadata["workspace_root"])?, path(&metadata["target_directory"])?);
        let mut plugins = Vec::new();
        for package in metadata["packages"].as_array()? {
            let manifest = path(&package["manifest_path"])?;
            let is_plugin = manifest.starts_with(root.join("backends")) && manifest.ends_with("plugin/Cargo.toml");
            if is_plugin && package["metadata"]["tensorite"]["dist"] != false {
                plugins.push(package["name"].as_str()?.to_owned());
            }
        }
        Some(Self { root: root.into(), target: target.into(), plugins })
    }
}

/// Builds the packages together, so that what they share is compiled once.
pub(crate) fn build(packages: &[&str], profile: &str) -> Result<Vec<Artifact>> {
    let mut command = cargo();
    command.args(["build", "--locked", "--message-format", "json-render-diagnostics", "--profile", profile]);
    command.args(packages.iter().flat_map(|package| ["--package", package]));
    let messages: Vec<Value> = output_of(&mut command)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let artifacts = messages.iter().filter(|message| message["reason"] == "compiler-artifact").map(|message| {
        Some(Artifact {
            source: path(&message["manifest_path"])?.parent()?.into(),
            name: message["target"]["name"].as_str()?.into(),
            kind: message["target"]["kind"][0].as_str()?.into(),
            files: message["filenames"].as_array()?.iter().filter_map(path).map(PathBuf::from).collect(),
        })
    });
    artifacts.collect::<Option<_>>().context("cannot understand cargo's messages")
}

/// Builds a package's program and runs it.
pub(crate) fn run(package: &str, arguments: &[&Path]) -> Result<()> {
    output_of(cargo().args(["run", "--locked", "--package", package, "--"]).args(arguments)).map(drop)
}

fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` set these for us. Some build scripts watch them, and would not share a plain build's results.
    let is_ours = |name: &str| ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|ours| name.starts_with(ours));
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
        command.env_remove(name);
    }
    command
}

fn path(value: &Value) -> Option<&Path> {
    value.as_str().map(Path::new)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn plugins_are_known_by_their_place_and_may_stay_out() {
        let metadata = json!({"workspace_root": "/w", "target_directory": "/t", "packages": [
            {"name": "abi", "manifest_path": "/w/crates/plugin/Cargo.toml"},
            {"name": "gpu", "manifest_path": "/w/backends/gpu/Cargo.toml"},
            {"name": "gpu-plugin", "manifest_path": "/w/backends/gpu/plugin/Cargo.toml", "metadata": null},
            {"name": "toy", "manifest_path": "/w/backends/toy/plugin/Cargo.toml", "metadata": {"tensorite": {"dist": false}}},
        ]});
        assert_eq!(Workspace::from_metadata(&metadata).unwrap().plugins, ["gpu-plugin"]);
    }
}
