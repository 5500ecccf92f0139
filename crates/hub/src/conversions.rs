//! Keeps the GGUF files that were made from safetensors, and makes them again when they are damaged or outdated.
//!
//! ```text
//! converted/models--OWNER--REPO@COMMIT/, or converted/FOLDER-DIGEST/
//!   STATE-TYPE.gguf    STATE changes with the source's files, and with the converter
//!   STATE-TYPE.stamp   its hash
//!   source             the folder that it came from
//! ```

use crate::{
    Hub, Located, Observer,
    choose::CONFIG,
    disk::{self, at, read_record},
    fetch::Fetched,
    hash::{Care, Hash, Stamp, State},
    repository::{Repository, linked_hash},
};
use std::path::{Path, PathBuf};
use tensorite_base::{Result, ensure};
use tensorite_convert::{Mix, Options, model_files};

const LOCK: &str = "lock";
const SOURCE: &str = "source";

/// The folder that holds the conversions of one source.
pub(crate) struct Home(pub(crate) PathBuf);

impl Home {
    pub(crate) fn all(hub: &Hub) -> Result<Vec<Self>> {
        let all = hub.cache()?.join("converted");
        Ok(disk::names(&all).iter().map(|name| Self(all.join(name))).collect())
    }

    /// The folder need not exist any more.
    pub(crate) fn of_folder(hub: &Hub, folder: &Path) -> Result<Self> {
        let folder = resolved(folder)?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        Ok(Self(hub.cache()?.join("converted").join(format!("{name:.50}-{}", disk::digest(&folder)))))
    }

    pub(crate) fn of_commit(hub: &Hub, repository: &Repository, commit: &str) -> Result<Self> {
        Ok(Self(hub.cache()?.join("converted").join(format!("{}@{commit}", repository.name))))
    }

    /// The repository's id and the commit, if the source is a download.
    pub(crate) fn download(&self) -> Option<(String, String)> {
        let (name, commit) = self.0.file_name()?.to_str()?.split_once('@')?;
        Some((Repository::id(name)?, commit.into()))
    }

    pub(crate) fn source(&self) -> Option<PathBuf> {
        read_record(&self.0.join(SOURCE))
    }

    /// Each conversion's type and file.
    pub(crate) fn conversions(&self) -> Vec<(String, PathBuf)> {
        let of = |name: &String| Some((name.strip_suffix(".gguf")?.split_once('-')?.1.to_owned(), self.0.join(name)));
        disk::names(&self.0).iter().filter_map(of).collect()
    }

    /// Deletes the conversions of one type, or all. Gives the bytes that they held.
    pub(crate) fn delete(&self, ty: Option<&str>, observer: &dyn Observer) -> Result<u64> {
        if !self.0.is_dir() {
            return Ok(0);
        }
        let _lock = disk::lock(&self.0.join(LOCK), observer)?;
        let is_named = |other: &str| ty.is_none_or(|ty| ty.parse::<Mix>().is_ok_and(|mix| other.parse() == Ok(mix)));
        let mut bytes = 0;
        for (_, path) in self.conversions().iter().filter(|(ty, _)| is_named(ty)) {
            bytes += disk::delete(path)? + disk::delete(&path.with_extension("stamp"))?;
        }
        Ok(bytes + if self.conversions().is_empty() { disk::delete_folder(&self.0)? } else { 0 })
    }
}

/// A path without links, as far as it exists.
fn resolved(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).map_err(at(path))?;
    let real = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?).iter().collect());
    Ok(path.ancestors().find_map(real).unwrap_or_else(|| path.clone()))
}

/// A folder of safetensors, as it is now.
pub(crate) struct Source {
    folder: PathBuf,
    /// What to call it.
    name: String,
    home: Home,
    state: String,
}

impl Source {
    pub(crate) fn of_folder(hub: &Hub, folder: &Path) -> Result<Self> {
        ensure!(folder.join(CONFIG).is_file(), "{} is a folder with no {CONFIG}", folder.display());
        let folder = resolved(folder)?;
        let states = Vec::from_iter(model_files(&folder).into_iter().map(|path| (State::of(&path).ok(), path)));
        let name = folder.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(Self { name, home: Home::of_folder(hub, &folder)?, state: state(states), folder })
    }

    /// Its state is its files' hashes, so that a cache can be copied to another place.
    pub(crate) fn of_download(hub: &Hub, id: &str, model: &Fetched) -> Result<Self> {
        let Some(commit) = &model.commit else { return Self::of_folder(hub, &model.folder) };
        let hash = |name| model.listing.hash(name).cloned().or_else(|| linked_hash(&model.folder.join(name)));
        Ok(Self {
            folder: model.folder.clone(),
            name: hf_hub::split_id(id).1.into(),
            home: Home::of_commit(hub, &Repository::new(hub, id)?, commit)?,
            state: state(Vec::from_iter(model.choice.files().map(|name| (name, hash(name))))),
        })
    }

    /// The conversion to a type, from the cache if that has a sound one.
    pub(crate) fn convert(self, mix: Mix, care: Care, observer: &dyn Observer) -> Result<Located> {
        let Self { folder, name, home: Home(home), state } = self;
        let gguf = home.join(format!("{state}-{mix}.gguf"));
        let stamp = gguf.with_extension("stamp");
        let is_sound = |care| match read_record::<Stamp>(&stamp) {
            Some(Stamp { hash, .. }) => Stamp::verify(&stamp, &gguf, &hash, care, observer),
            None => Ok(false),
        };
        if !is_sound(care)? {
            let _lock = disk::lock(&home.join(LOCK), observer)?;
            // Another process may have made it meanwhile.
            if !is_sound(Care::Usual)? {
                // Whoever holds the lock is the only writer, so any other file is outdated or was abandoned.
                let is_current = |file: &String| file == LOCK || file.starts_with(&state);
                for file in disk::names(&home).iter().filter(|file| !is_current(file)) {
                    disk::delete(&home.join(file))?;
                }
                disk::delete(&gguf)?;
                disk::write_record(&home.join(SOURCE), &folder.to_string_lossy())?;
                let mut options = Options::default();
                options.mix = mix;
                let progress = observer.task(&format!("Converting {name} to {mix}"));
                tensorite_convert::convert(&folder, &gguf, &options, &progress)?;
                drop(progress);
                Stamp::write(&stamp, &gguf, &Hash::sha256(&gguf, observer)?)?;
            }
        }
        Ok(Located { gguf, source: Some(folder) })
    }
}

fn state(files: impl std::hash::Hash) -> String {
    disk::digest((files, env!("CONVERTER")))
}
