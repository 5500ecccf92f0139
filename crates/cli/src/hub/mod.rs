//! Models on the Hugging Face hub.
//!
//! A repository's folder in the cache holds the files fetched so far and the list of all its files. The list decides
//! what a request needs, so a request whose files are all there never touches the network.

mod choose;
mod client;

pub(crate) use choose::{SIDE_FILES, Wanted};

use crate::files::Output;
use anyhow::{Context, Result, ensure};
use choose::{CONFIG, Choice, WEIGHTS, WEIGHTS_INDEX, choose};
use client::{Client, Refused};
use serde_json::Value;
use std::{
    collections::BTreeSet,
    fs,
    path::{Component, Path, PathBuf},
};

/// The name of the cached list of files.
const LISTING: &str = ".listing";

pub(crate) struct Repository<'a> {
    id: &'a str,
    folder: PathBuf,
}

impl<'a> Repository<'a> {
    pub(crate) fn new(id: &'a str, cache: &Path) -> Result<Self> {
        let is_name = |name: &str| {
            name.starts_with(|c| c != '.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let valid = id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name));
        ensure!(valid, "a model on the hub is named hf:OWNER/REPO or hf:OWNER/REPO:TYPE");
        Ok(Self { id, folder: cache.join(id) })
    }

    /// A GGUF file (of a split model, the first part), or a folder of safetensors.
    pub(crate) fn fetch(&self, wanted: Wanted) -> Result<PathBuf> {
        if let Some(path) = self.cached(wanted) {
            return Ok(path);
        }
        fs::create_dir_all(&self.folder).with_context(|| format!("cannot create {}", self.folder.display()))?;
        // Two processes must not append to the same partial download.
        let lock = fs::File::create(self.folder.join(".lock"))?;
        lock.lock()?;

        let client = Client::from_environment();
        let listing = self.list(&client)?;
        let choice = choose(&listing, wanted)?;
        if let Choice::Safetensors(_) = choice {
            // A mistyped type, or a model that cannot be converted, should not cost a download of the weights.
            if let Wanted::Type(ty) = wanted {
                ty.parse::<tensorite_convert::Mix>()?;
            }
            self.download(&client, CONFIG)?;
            tensorite_convert::check_family(&self.folder)?;
        }
        choice.files().iter().try_for_each(|name| self.download(&client, name))?;
        Output::new(&self.folder.join(LISTING))?.write(|out| Ok(serde_json::to_writer(out, &listing)?))?;
        Ok(self.entry(&choice))
    }

    fn cached(&self, wanted: Wanted) -> Option<PathBuf> {
        let listing: Vec<String> = serde_json::from_slice(&fs::read(self.folder.join(LISTING)).ok()?).ok()?;
        let choice = choose(&listing, wanted).ok()?;
        choice.files().iter().all(|name| self.folder.join(name).is_file()).then(|| self.entry(&choice))
    }

    fn entry(&self, choice: &Choice) -> PathBuf {
        match choice {
            Choice::Gguf(parts) => self.folder.join(parts[0]),
            Choice::Safetensors(_) => self.folder.clone(),
        }
    }

    fn list(&self, client: &Client) -> Result<Vec<String>> {
        let info = match client.json(&format!("api/models/{}", self.id)) {
            Err(error) if error.is::<Refused>() => return self.list_by_name(client),
            info => info?,
        };
        let files = info["siblings"].as_array().context("the hub's answer has no list of files")?;
        Ok(files.iter().filter_map(|file| Some(file["rfilename"].as_str()?.to_owned())).collect())
    }

    /// Some mirrors serve files but no lists. Safetensors have standard names, so they can be had all the same.
    fn list_by_name(&self, client: &Client) -> Result<Vec<String>> {
        self.download(client, CONFIG)?;
        let mut found = BTreeSet::new();
        for name in SIDE_FILES {
            match self.download(client, name) {
                Ok(()) => drop(found.insert(name.to_owned())),
                Err(error) if error.is::<Refused>() => {}
                Err(error) => return Err(error),
            }
        }
        if found.contains(WEIGHTS_INDEX) {
            let index: Value =
                serde_json::from_slice(&fs::read(self.folder.join(WEIGHTS_INDEX))?).context(WEIGHTS_INDEX)?;
            let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
            found.extend(shards.filter_map(|shard| Some(shard.as_str()?.to_owned())));
        } else {
            found.insert(WEIGHTS.to_owned());
        }
        Ok(found.into_iter().collect())
    }

    fn download(&self, client: &Client, name: &str) -> Result<()> {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(inside, "the hub lists a file outside the repository: {name:?}");
        let path = self.folder.join(name);
        if path.is_file() {
            return Ok(());
        }
        client.download(&format!("{}/resolve/main/{name}", self.id), &path).with_context(|| format!("fetching {name}"))
    }
}
