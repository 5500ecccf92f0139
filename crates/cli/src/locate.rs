//! The `MODEL` argument: from a file, a folder or the hub to a GGUF file on this machine.

use crate::{
    files::protect,
    hub::{Repository, SIDE_FILES, Wanted},
    progress::Bar,
};
use anyhow::{Context, Result, bail, ensure};
use std::{
    collections::BTreeSet,
    env, fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    io::ErrorKind,
    path::{Path, PathBuf},
};
use tensorite::gguf::Gguf;

/// What safetensors become unless the user says otherwise: half the size, and all but lossless.
const DEFAULT_TYPE: &str = "q8_0";

#[derive(clap::Args)]
pub(crate) struct ModelArg {
    /// A GGUF file, a folder with config.json and safetensors, or hf:OWNER/REPO[:TYPE]
    #[arg(value_name = "MODEL")]
    model: PathBuf,
}

impl ModelArg {
    pub(crate) fn as_typed(&self) -> &Path {
        &self.model
    }

    /// Opens the model, after downloading and converting it if the cache lacks it.
    pub(crate) fn open(&self) -> Result<Gguf> {
        let mut path = self.fetch(Wanted::Usual)?;
        if path.is_dir() {
            protect(&path, "model")?;
            path = converted(&path, self.on_hub().and_then(|(_, ty)| ty).unwrap_or(DEFAULT_TYPE))?;
        }
        protect(&path, "model")?;
        tracing::debug!("opening {}", path.display());
        Ok(Gguf::open(path)?)
    }

    /// The weights as they were published, to convert from: a GGUF file, or a folder of safetensors.
    pub(crate) fn original(&self) -> Result<PathBuf> {
        self.fetch(Wanted::MostPrecise)
    }

    /// The repository and type of `hf:OWNER/REPO[:TYPE]`.
    fn on_hub(&self) -> Option<(&str, Option<&str>)> {
        let name = self.model.to_str()?.strip_prefix("hf:")?;
        Some(name.split_once(':').map_or((name, None), |(id, ty)| (id, Some(ty))))
    }

    fn on_disk(&self) -> Result<PathBuf> {
        if let Err(error) = fs::metadata(&self.model) {
            let hint = if error.kind() == ErrorKind::NotFound { "; a model on the hub is hf:OWNER/REPO" } else { "" };
            bail!("{}: {error}{hint}", self.model.display());
        }
        Ok(self.model.clone())
    }

    fn fetch(&self, without_type: Wanted) -> Result<PathBuf> {
        let Some((id, ty)) = self.on_hub() else { return self.on_disk() };
        let fetch = || Repository::new(id, &cache()?.join("hub"))?.fetch(ty.map_or(without_type, Wanted::Type));
        fetch().with_context(|| self.model.display().to_string())
    }
}

fn cache() -> Result<PathBuf> {
    let named = env::var_os("TENSORITE_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    named
        .or_else(|| Some(dirs::cache_dir()?.join("tensorite")))
        .context("there is no cache folder: set TENSORITE_CACHE")
}

/// The GGUF file for a folder of safetensors. Its name holds the folder's state, so a changed folder misses the cache.
fn converted(folder: &Path, ty: &str) -> Result<PathBuf> {
    let mut options = tensorite_convert::Options::default();
    options.mix = ty.parse()?;
    ensure!(folder.join("config.json").is_file(), "{} is a folder with no config.json", folder.display());

    let folder = folder.canonicalize()?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let home = cache()?.join("converted").join(format!("{name:.50}-{}", digest(&folder)));
    let state = state(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let path = home.join(format!("{state}-{}.gguf", ty.to_lowercase()));
    if path.is_file() {
        return Ok(path);
    }

    fs::create_dir_all(&home).with_context(|| format!("cannot create {}", home.display()))?;
    // Whoever holds the lock is the only writer, so any other file is out of date or was left by an interrupted run.
    let lock = fs::File::create(home.join("lock"))?;
    lock.lock()?;
    for entry in fs::read_dir(&home)? {
        let entry = entry?;
        if entry.file_name() != "lock" && !entry.file_name().to_string_lossy().starts_with(&state) {
            fs::remove_file(entry.path())?;
        }
    }
    if !path.is_file() {
        let bar = Bar::bytes(format_args!("Converting {name} to {ty}"));
        tensorite_convert::convert(&folder, &path, &options, &|done, total| bar.set(done, total))?;
    }
    Ok(path)
}

/// Changes with any file that conversion may read, and with the converter.
fn state(folder: &Path) -> Result<String> {
    let mut paths = BTreeSet::from_iter(SIDE_FILES.iter().map(|name| folder.join(name)).filter(|path| path.exists()));
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|end| ["safetensors", "json", "jinja", "model"].iter().any(|e| end == *e)) {
            paths.insert(path);
        }
    }
    let mut files = Vec::new();
    for path in paths {
        let metadata = fs::metadata(&path).with_context(|| path.display().to_string())?;
        files.push((path, metadata.len(), metadata.modified()?));
    }
    Ok(digest((files, env!("CARGO_PKG_VERSION"))))
}

/// A name for a value, for use in the cache.
pub(crate) fn digest(value: impl Hash) -> String {
    format!("{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(value))
}
