//! The files that a model consists of, which no output may replace.

use crate::folder::{SIDE_FILES, named_files, weight_files};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use tensorite_base::{Result, ensure};
use tensorite_files::is_same_file;
use tensorite_gguf::Gguf;

/// Fails if `output` is `input` or any part of it: a part of a split GGUF file, or a file of a model's folder.
pub fn refuse_overwriting(input: &Path, what: &str, output: &Path) -> Result<()> {
    let shown = output.display();
    ensure!(!is_same_file(input, output), "{shown} is the {what} itself; name another file");
    let is_part = model_files(input).iter().any(|part| is_same_file(part, output));
    ensure!(!is_part, "{shown} is a part of the {what} itself; name another file");
    Ok(())
}

/// The parts of a model. Of a folder, also the files that it lacks, since it would be another model with them. What is
/// damaged has no parts here, and fails when it is read.
pub fn model_files(input: &Path) -> BTreeSet<PathBuf> {
    if !input.is_dir() {
        return Gguf::open(input).map(|gguf| gguf.paths().map(Path::to_owned).collect()).unwrap_or_default();
    }
    let list = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut parts =
        BTreeSet::from_iter(list(input.into()).filter(|path| path.extension() == Some("safetensors".as_ref())));
    parts.extend(weight_files(input).into_iter().flatten().chain(named_files(input)).map(|name| input.join(name)));
    for name in SIDE_FILES.iter().chain(&["model.safetensors"]) {
        parts.extend(list(input.join(name)).chain([input.join(name)]));
    }
    parts
}
