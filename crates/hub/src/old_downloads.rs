//! What release 0.1.0 downloaded: plain files in `hub/OWNER/REPO` of Tensorite's cache, from no known commit.
//!
//! They serve as they are while the hub is away. When it answers, those that have its hashes enter the standard cache.

use crate::{
    Hub, Observer,
    choose::{Wanted, choose},
    disk::{self, at, read_record},
    fetch::Fetched,
    hash::Hash,
    name::Remote,
    repository::Listing,
};
use std::{
    fs,
    path::{Path, PathBuf},
};
use tensorite_base::Result;

/// The names of the repository's files, written when a download was complete.
const LISTING: &str = ".listing";

pub(crate) struct OldDownload {
    pub(crate) folder: PathBuf,
}

impl OldDownload {
    pub(crate) fn new(hub: &Hub, id: &str) -> Result<Self> {
        Ok(Self { folder: hub.cache()?.join("hub").join(id) })
    }

    /// The ids of the repositories that are kept in this way.
    pub(crate) fn ids(hub: &Hub) -> Result<Vec<String>> {
        let all = hub.cache()?.join("hub");
        let of = |owner: String| disk::names(&all.join(&owner)).into_iter().map(move |name| format!("{owner}/{name}"));
        Ok(disk::names(&all).into_iter().flat_map(of).filter(|id| Remote::parse(id).is_ok()).collect())
    }

    pub(crate) fn model(&self, wanted: Wanted) -> Option<Fetched> {
        let names: Vec<String> = read_record(&self.folder.join(LISTING))?;
        let mut choice = choose(names.iter(), wanted).ok()?;
        choice.complete(&self.folder, |_| Ok(())).ok()?;
        // That release fetched the side files first, and fewer of them.
        let is_whole = choice.weights.iter().all(|name| self.folder.join(name).is_file());
        is_whole.then(|| Fetched { folder: self.folder.clone(), commit: None, listing: Listing::default(), choice })
    }

    /// Makes a file a blob too, if it has the blob's hash. Its old path stays, since scripts may name it.
    pub(crate) fn adopt(&self, name: &str, hash: &Hash, blob: &Path, observer: &dyn Observer) -> Result<bool> {
        let path = self.folder.join(name);
        if !hash.matches(&path, observer)? {
            return Ok(false);
        }
        disk::make_parent(blob)?;
        disk::delete(blob)?;
        fs::hard_link(&path, blob).or_else(|_| fs::copy(&path, blob).map(drop)).map_err(at(blob))?;
        Ok(true)
    }
}
