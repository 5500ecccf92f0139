//! What the caches hold.

use crate::{
    Hub,
    choose::{SAFETENSORS, weights_type},
    conversions::Home,
    disk,
    name::{MAIN, Remote},
    old_downloads::OldDownload,
    repository::Repository,
};
use serde::Serialize;
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};
use tensorite_base::Result;

/// Weights in a cache.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Entry {
    /// What to call it, to run or remove it.
    pub name: String,
    /// How it got there.
    pub kind: Kind,
    /// `safetensors`, or a GGUF type. An unfinished download has none.
    #[serde(rename = "type")]
    pub ty: Option<String>,
    /// The commit that it is from, if that is known.
    pub commit: Option<String>,
    /// The size of the weights.
    pub bytes: u64,
    /// The GGUF file or its first part, or a folder.
    pub path: PathBuf,
}

/// How weights got into a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Fetched from the hub, by any client.
    Download,
    /// Made from safetensors.
    Conversion,
    /// The start of a download, which will resume.
    Unfinished,
}

impl Hub {
    /// The GGUF files and safetensors in the caches, by name. It needs no network.
    pub fn list(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for id in Repository::ids(self)? {
            let repository = Repository::new(self, &id)?;
            for commit in repository.commits() {
                let revision = revision(&repository, &commit);
                entries.extend(downloads(&id, revision, Some(&commit), &repository.snapshot(&commit)));
            }
            if let bytes @ 1.. = repository.partials(None).iter().map(|path| disk::size(path)).sum() {
                let (name, path) = (name(&id, None, None), repository.folder.join("blobs"));
                entries.push(Entry { name, kind: Kind::Unfinished, ty: None, commit: None, bytes, path });
            }
        }
        for id in OldDownload::ids(self)? {
            entries.extend(downloads(&id, None, None, &OldDownload::new(self, &id)?.folder));
        }
        for home in Home::all(self)? {
            let download = home.download();
            for (ty, path) in home.conversions() {
                let name = match &download {
                    Some((id, commit)) => name(id, revision(&Repository::new(self, id)?, commit), Some(&ty)),
                    // Release 0.1.0 did not record the source.
                    None => home.source().unwrap_or_else(|| home.0.clone()).display().to_string(),
                };
                let (commit, bytes) = (download.as_ref().map(|(_, commit)| commit.clone()), disk::size(&path));
                entries.push(Entry { name, kind: Kind::Conversion, ty: Some(ty), commit, bytes, path });
            }
        }
        entries.sort_by(|a, b| (&a.name, a.kind).cmp(&(&b.name, b.kind)));
        Ok(entries)
    }
}

/// The shortest way to name a commit.
fn revision(repository: &Repository, commit: &str) -> Option<String> {
    let refs = repository.refs(commit);
    (!refs.iter().any(|name| name == MAIN)).then(|| refs.first().map_or(commit, String::as_str).into())
}

fn name(id: &str, revision: Option<String>, ty: Option<&str>) -> String {
    Remote { id: id.into(), revision, ty: ty.map(String::from) }.to_string()
}

/// An entry for each type of weights in a folder.
fn downloads(id: &str, revision: Option<String>, commit: Option<&str>, folder: &Path) -> Vec<Entry> {
    let mut types = BTreeMap::<_, Vec<_>>::new();
    for file in disk::files(folder).iter().filter(|file| folder.join(file).is_file()) {
        weights_type(file).into_iter().for_each(|ty| types.entry(ty).or_default().push(folder.join(file)));
    }
    let entry = |(ty, files): (String, Vec<PathBuf>)| Entry {
        name: name(id, revision.clone(), Some(ty.as_str()).filter(|ty| *ty != SAFETENSORS)),
        kind: Kind::Download,
        commit: commit.map(String::from),
        bytes: files.iter().map(|file| disk::size(file)).sum(),
        path: if ty == SAFETENSORS { folder.into() } else { files[0].clone() },
        ty: Some(ty),
    };
    types.into_iter().map(entry).collect()
}
