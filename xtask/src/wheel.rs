//! `cargo xtask wheel`: the Python package, with the command and the plug-ins beside its native module.

use crate::cargo::Artifact;
use crate::dist::layout::{copy, file, install, install_in, is_ours, is_plugin, notices};
use crate::dist::{self, VERSION};
use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};
use std::env::consts::{ARCH, DLL_SUFFIX, EXE_SUFFIX, OS};
use std::{fs, io::Write, path::Path, process::Command};
use walkdir::WalkDir;
use zip::{ZipWriter, write::SimpleFileOptions};

const MODULE: &str = if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" };

pub(crate) fn run(profile: &str) -> Result<()> {
    let (workspace, artifacts) = dist::build(profile)?;
    let drafts = tempfile::Builder::new().prefix(".wheel").tempdir_in(&workspace.target)?;
    let (folder, draft, info) =
        (drafts.path().join("folder"), drafts.path().join("wheel"), format!("tensorite-{VERSION}.dist-info"));
    let (root, package) = (&workspace.root, folder.join("tensorite"));
    fill(&package, root, &artifacts)?;
    copy(&root.join("python/_tensorite_command.py"), &folder.join("_tensorite_command.py"))?;
    let tag = format!("cp310-abi3-{}", platform(&package)?);
    describe(&folder.join(&info), root, &artifacts, &tag)?;
    pack(&draft, &folder, &info).context("cannot write the wheel")?;

    // An earlier one for another C library would make `pip install target/wheels/*.whl` fail.
    let wheels = workspace.target.join("wheels");
    fs::create_dir_all(&wheels)?;
    for entry in fs::read_dir(&wheels)? {
        let path = entry?.path();
        if path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("tensorite-")) {
            fs::remove_file(path)?;
        }
    }
    let wheel = wheels.join(format!("tensorite-{VERSION}-{tag}.whl"));
    fs::rename(draft, &wheel).with_context(|| format!("cannot write {}", wheel.display()))?;
    println!("{}", wheel.display());
    Ok(())
}

/// The module and the command both find the plug-ins that lie beside them.
fn fill(package: &Path, root: &Path, artifacts: &[Artifact]) -> Result<()> {
    fs::create_dir_all(package)?;
    for entry in fs::read_dir(root.join("python/tensorite"))? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|own| ["py", "pyi", "typed"].iter().any(|kind| own == *kind)) {
            copy(&entry.path(), &package.join(entry.file_name()))?;
        }
    }
    for artifact in artifacts.iter().filter(|it| is_ours(it, root)) {
        match (&*artifact.kind, &*artifact.name) {
            ("bin", "tensorite") => install_in(package, file(artifact, EXE_SUFFIX)?)?,
            ("cdylib", "pytensorite") => install(file(artifact, DLL_SUFFIX)?, &package.join(MODULE))?,
            _ if is_plugin(artifact, root) => install_in(package, file(artifact, DLL_SUFFIX)?)?,
            _ => {}
        }
    }
    Ok(())
}

/// On Linux, it names the newest glibc that a binary needs.
fn platform(package: &Path) -> Result<String> {
    Ok(match (OS, ARCH) {
        ("linux", _) if cfg!(target_env = "gnu") => {
            let binaries = fs::read_dir(package)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
            let binaries = binaries.iter().filter(|path| path.extension().is_none_or(|own| own == "so"));
            let headers = crate::output_of(Command::new("objdump").arg("--private-headers").args(binaries))?;
            format!("manylinux_2_{}_{ARCH}", newest_glibc(&headers).context("no binary names its glibc")?)
        }
        ("linux", _) => format!("linux_{ARCH}"),
        ("macos", "aarch64") => "macosx_11_0_arm64".into(),
        ("macos", "x86_64") => "macosx_10_12_x86_64".into(),
        ("windows", "x86_64") => "win_amd64".into(),
        ("windows", "aarch64") => "win_arm64".into(),
        _ => bail!("wheels have no tag for {OS} on {ARCH}"),
    })
}

fn newest_glibc(headers: &str) -> Option<u32> {
    headers.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse().ok()).max()
}

fn describe(info: &Path, root: &Path, artifacts: &[Artifact], tag: &str) -> Result<()> {
    fs::create_dir_all(info.join("licenses"))?;
    for name in ["LICENSE-APACHE", "LICENSE-MIT"] {
        copy(&root.join(name), &info.join("licenses").join(name))?;
    }
    let metadata = fs::read_to_string(root.join("python/METADATA.in"))?.replace("@VERSION@", VERSION);
    let files = [
        ("METADATA", metadata + &fs::read_to_string(root.join("docs/python.md"))?),
        ("WHEEL", format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: {tag}\n")),
        ("entry_points.txt", "[console_scripts]\ntensorite = _tensorite_command:main\n".into()),
        ("licenses/LICENSE-THIRD-PARTY", notices(artifacts, root)?),
    ];
    Ok(files.into_iter().try_for_each(|(name, text)| fs::write(info.join(name), text))?)
}

/// A zip of the folder, which ends with the record of each file's hash and size.
fn pack(wheel: &Path, folder: &Path, info: &str) -> Result<()> {
    let (mut zip, mut record) = (ZipWriter::new(fs::File::create(wheel)?), String::new());
    for entry in WalkDir::new(folder).sort_by_file_name() {
        let path = entry?.into_path();
        if path.is_file() {
            let (name, bytes) = (path.strip_prefix(folder)?.to_string_lossy().replace('\\', "/"), fs::read(&path)?);
            record +=
                &format!("{name},sha256={},{}\n", BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&bytes)), bytes.len());
            let mode = if name == "tensorite/tensorite" { 0o755 } else { 0o644 };
            zip.start_file(name, SimpleFileOptions::default().unix_permissions(mode))?;
            zip.write_all(&bytes)?;
        }
    }
    zip.start_file(format!("{info}/RECORD"), SimpleFileOptions::default())?;
    zip.write_all(format!("{record}{info}/RECORD,,\n").as_bytes())?;
    Ok(zip.finish()?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_of_glibc_are_compared_as_numbers() {
        assert_eq!(
            newest_glibc("0x1 GLIBC_2.2.5\n0x2 GLIBC_2.34\n0x3 GLIBC_2.9\n0x4 GCC_4.2.0 GLIBC_PRIVATE"),
            Some(34)
        );
    }
}
