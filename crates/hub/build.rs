//! Fingerprints the converter's source, so that a changed converter makes the cached conversions again.
//!
//! A published crate has no sources beside it. Its converter never changes within a version, which is hashed too.

use std::{
    collections::BTreeSet,
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::Path,
};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let mut hasher = DefaultHasher::new();
    env!("CARGO_PKG_VERSION").hash(&mut hasher);
    let (mut due, mut seen) = (vec!["convert".to_owned()], BTreeSet::new());
    while let Some(name) = due.pop() {
        let folder = Path::new("..").join(&name);
        if let Ok(manifest) = fs::read_to_string(folder.join("Cargo.toml"))
            && seen.insert(name)
        {
            println!("cargo::rerun-if-changed={}", folder.join("src").display());
            hash_tree(&folder.join("src"), &mut hasher)?;
            let needed = manifest.lines().take_while(|line| *line != "[dev-dependencies]");
            due.extend(
                needed.filter_map(|line| Some(line.strip_prefix("tensorite-")?.split(['.', ' ']).next()?.into())),
            );
        }
    }
    println!("cargo::rustc-env=CONVERTER={:016x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        return fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<BTreeSet<_>>>()?;
    entries.iter().filter(|entry| entry.exists()).try_for_each(|entry| hash_tree(entry, hasher))
}
